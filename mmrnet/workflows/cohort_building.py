"""From exported images and a spreadsheet to a cohort table."""

import datetime
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.model.modality import modality_named, modality_of
from mmrnet.model.recipe import Recipe, load_recipe
from mmrnet.progress import Progress, silent
from mmrnet.tables import (
    SplitConfig,
    TableSource,
    find_column,
    optional_column,
    table_path,
    write_table,
)
from mmrnet.tables.cohorts import id_columns
from mmrnet.tables.cohorts.clinical import clinical_columns
from mmrnet.tables.cohorts.corrections import SUFFIX, Corrections
from mmrnet.tables.cohorts.exclusions import Exclusion, Kind
from mmrnet.tables.cohorts.identifiers import StudyIds, id_key, whole_numbers
from mmrnet.tables.cohorts.inclusion_criteria import Condition
from mmrnet.tables.cohorts.label_columns import named_label_columns, usual_label_columns
from mmrnet.tables.cohorts.labels import is_msi_low
from mmrnet.tables.cohorts.matching import Match, Matcher, source_name
from mmrnet.tables.cohorts.patients import (
    Patients,
    find_patients,
    patient_columns,
    refuse_unclear_patients,
)
from mmrnet.tables.cohorts.rows import (
    LABEL_TARGET,
    image_path,
    names_file,
    patient_sites,
    unused_option_columns,
)
from mmrnet.tables.cohorts.spreadsheet import Spreadsheet, label_texts, read_spreadsheet
from mmrnet.tables.cohorts.studies import read_studies
from mmrnet.tables.columns import cells_of
from mmrnet.tables.messages import listed
from mmrnet.tables.values import without_missing_markers
from mmrnet.workflows.exported_masks import names_a_segment, with_exported_masks
from mmrnet.workflows.exports import Folders, exports_of, survey
from mmrnet.workflows.inclusion import Inclusion, Member


@dataclass(frozen=True, kw_only=True)
class BuiltCohort:
    """The two tables that were written, and what they hold.

    Attributes
    ----------
    classes, splits
        The number of patients in each class, and in each part of the split if there is one.
    excluded
        The number of studies and rows left out, by kind.
    dropped
        The columns that were not copied because they may identify a patient, each with the code of
        its reason.
    notes
        Sentences on how the spreadsheet was read and matched.
    """

    path: Path
    excluded_path: Path
    patients: int
    studies: int
    classes: Mapping[str, int]
    splits: Mapping[str, int]
    excluded: Mapping[str, int]
    dropped: Mapping[str, str]
    notes: tuple[str, ...]


def build_cohort(
    folders: Folders,
    labels: TableSource,
    out: Path | str,
    *,
    id_column: str | None = None,
    patient_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    positive: str | None = None,
    keep: Sequence[str] = (),
    where: Sequence[str] = (),
    before: str | None = None,
    within_days: int | None = None,
    test_from: datetime.date | str | None = None,
    external: Sequence[str] = (),
    recipe: Recipe | Path | str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> BuiltCohort:
    """Match images to a spreadsheet, and write the table that `train` takes.

    Parameters
    ----------
    folders
        One export, or several: a list of folders or (site, folder) pairs, or folders by site.
    labels
        A CSV, TSV or xlsx file, or a DataFrame, with an id and a label for each patient.
    out
        The CSV file to write. What is left out goes beside it, as `NAME.excluded.csv`.
    id_column, patient_column, label_column, positive
        Needed only where the spreadsheet leaves them in doubt. `id_column` matches the images, and
        `patient_column` says whose they are. `label_column` is one column, or the four of the
        stains for MLH1, PMS2, MSH2 and MSH6.
    keep
        Columns to copy although they may identify a patient.
    where
        Conditions such as "age>=18" that a patient must meet, on the spreadsheet's columns or on
        what the images say.
    before, within_days
        Take only images from the date in the column `before`, or up to so many days earlier.
    test_from, external
        Patients from this date on are the test cohort `internal`; those of these sites, `external`.
    recipe
        Says which kind of image to look for, where the folders do not show it.
    overwrite
        Replace `out` even if this function did not write it, or it was edited since.

    Raises
    ------
    TableError
        If the spreadsheet is ambiguous, or no patient is left.
    ImageError
        If a folder does not exist, or there is no usable study at all.
    """
    source, out = table_path(labels), Path(out)
    excluded_path = out.with_suffix(".excluded.csv")
    _check_outputs(source, out, excluded_path)
    # Both files get one time stamp, so an edited or a foreign table is known by another.
    stamps = {file.stat().st_mtime_ns if file.exists() else 0 for file in (out, excluded_path)}
    if out.exists() and len(stamps) > 1 and not overwrite:
        raise TableError(f"{out} is not as this command left it. Add --overwrite to replace it.")
    if within_days is not None and (within_days < 0 or not before):
        raise ValueError("within_days must be 0 or more, and needs the column `before`")
    conditions = [Condition.parse(text) for text in _several(where)]
    exports = exports_of(folders)
    recipe = recipe or modality_of(export.folder for export in exports).default_recipe
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    modality = modality_named(recipe.modality)
    finder = modality.finder(modality.adapted(recipe, [export.folder for export in exports]))

    named = _several(label_column or ())
    table = read_spreadsheet(labels, id_column, patient_column, *named)
    id_column = id_column and find_column(table, id_column)
    patient_column = patient_column and find_column(table, patient_column)
    before = before and find_column(table, before)
    label = named_label_columns(table, named) or usual_label_columns(table)
    site = id_columns.site_column(table, [export.site or export.folder.name for export in exports])
    person = patient_column or next(iter(patient_columns(table)), None)
    sites = patient_sites(cells_of(table, site), cells_of(table, person).map(id_key))

    known_sites = set(sites) - {""}
    external = [id_columns.site_among(name, known_sites) or name for name in _several(external)]
    split = SplitConfig.model_validate({"test_from": test_from, "external_sites": external})

    found = survey(exports, finder, known_sites, progress)
    exported = [mask for one in found for mask in one.listing.masks]
    options = _option_columns(table, finder.options, exported, skip=(id_column, patient_column))
    study_ids = [one.study_ids for one in found]
    other_roles = (*label, site, *options.values())
    id_column = id_column or id_columns.id_column(table, study_ids, skip=other_roles)
    facts = dict.fromkeys(name for one in found for name in one.listing.facts)
    on_images = [one for one in conditions if _is_about_images(one, table, facts)]
    sheet = Spreadsheet(
        table[table[id_column] != ""],
        label=label,
        positive=positive,
        conditions=[one for one in conditions if one not in on_images],
        before=before,
    )
    known = pd.Series(map(sheet.labels.to_dict().get, table.index), table.index, dtype=object)
    people = find_patients(
        table, id_column, sites=sites, labels=known, patient_column=patient_column, skip=other_roles
    )
    matcher = Matcher(table, id_column, sites, people)
    matches = matcher.match(study_ids)
    if all(one.rejection and one.rejection.kind == Kind.NO_ROW for one in matches) and not site:
        raise id_columns.no_match(table, study_ids, [id_column])
    if not patient_column:
        refuse_unclear_patients(
            table,
            id_column,
            people,
            labels=known,
            folders=_top_folders(matches, study_ids),
            skip=other_roles,
        )

    copies_of_id = [header for header in table if table[header].equals(table[id_column])]
    clinical = clinical_columns(
        table,
        used=(*copies_of_id, *people.columns, *other_roles),
        taken=(*finder.options, *facts),
        patients=zip(sites, people.ids, strict=True),
        keep=_several(keep),
    )
    folder = out.absolute().parent.resolve()
    choices = _choices(table, options, source.absolute().parent, folder)
    inclusion = Inclusion(sheet, sites.to_dict(), matcher, choices)
    inclusion.include(found, matches, clinical, finder, modality.exclusion_kinds)
    inclusion.exclude_unmatched_rows(matches)
    inclusion.require(on_images)
    if before:
        inclusion.require_window(before, within_days)
    inclusion.check_patients()
    inclusion.apply_options()
    parts = inclusion.split(split)
    inclusion.members, mask_notes = with_exported_masks(
        inclusion.members, lambda path: _relative(path, folder)
    )

    write_table(_excluded_table(inclusion.left_out, folder), excluded_path)
    members = sorted(inclusion.members, key=lambda one: (one.patient, one.listing.path))
    excluded = dict(Counter(one.kind for one in inclusion.left_out).most_common())
    if not members:
        if out.exists() and len(stamps) == 1:
            _stamp(excluded_path, like=out)
        kinds = ", ".join(f"{count} {kind}" for kind, count in excluded.items())
        raise TableError(f"No patient is left ({kinds}). {excluded_path} gives each reason.")
    texts, target = label_texts(sheet.classes)
    write_table(_cohort_table(members, label[0], texts, target, parts, folder), out)
    _stamp(excluded_path, like=out)

    patients = {member.patient: member.record.label for member in members}
    counts = Counter(patients.values())
    return BuiltCohort(
        path=out,
        excluded_path=excluded_path,
        patients=len(patients),
        studies=len(set(map(_study, members))),
        classes={sheet.classes.positive: counts[1], sheet.classes.negative: counts[0]},
        splits=dict(Counter(parts.values()).most_common()),
        excluded=excluded,
        dropped=clinical.dropped,
        notes=(
            _how_matched(id_column, site, matches),
            *_how_grouped(id_column, people, matcher, matches),
            *(f"Column {header!r} gives each study's {name}." for name, header in options.items()),
            *mask_notes,
            *sheet.notes,
            f"In {out.name}, the positive class is written {texts[1]!r}, the other {texts[0]!r}.",
            *clinical.notes,
            *_cautions(members, matches, folder),
            *_kept_corrections(out),
        ),
    )


def _several(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _check_outputs(labels: Path, *outputs: Path) -> None:
    for output in outputs:
        if output.exists() and labels.exists() and output.samefile(labels):
            raise TableError(f"{output} is the table of labels. Give --out another name.")
        if output.name.lower().endswith(SUFFIX):
            raise TableError(f"{output} is a name for corrections. Give --out one like cohort.csv.")
        if output.suffix.lower() != ".csv" or output.is_dir():
            raise TableError(f"{output} is no name for a CSV file. Give --out one like cohort.csv.")


def _stamp(file: Path, *, like: Path) -> None:
    times = like.stat()
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


def _is_about_images(condition: Condition, table: pd.DataFrame, facts: Iterable[str]) -> bool:
    is_fact = condition.column.casefold() in ("site", "date", *facts)
    return is_fact and optional_column(table, condition.column) is None


def _top_folders(matches: Sequence[Match], studies: Sequence[StudyIds]) -> dict[int, str]:
    """Return, for each row, the outermost folder of its images that could be a patient's."""
    are_many = len({study.names[0] for study in studies}) > id_columns.FEW_SITES
    return {
        row: study.names[0 if are_many else 1]
        for match, study in zip(matches, studies, strict=True)
        for row in match.rows
        if are_many or len(study.names) > 2
    }


def _option_columns(
    table: pd.DataFrame,
    options: Iterable[str],
    exported: Sequence[Mapping[str, str]],
    *,
    skip: Sequence[str | None],
) -> dict[str, str]:
    """Return the header of each column that says what to read of a study, such as `series`."""
    found = {name: optional_column(table, name) for name in sorted(options) if name != "study"}
    columns = {name: table[header] for name, header in found.items() if header}
    is_choice = names_a_segment(columns.get("segment", ()), exported)
    unused = set() if is_choice else unused_option_columns(columns)
    return {
        name: header
        for name, header in found.items()
        if header and header not in skip and name not in unused
    }


def _choices(
    table: pd.DataFrame, options: Mapping[str, str], source: Path, folder: Path
) -> dict[int, dict[str, str]]:
    """Return each row's series, mask and so on, with paths moved from `source` to `folder`."""
    choices: dict[int, dict[str, str]] = {row: {} for row in table.index}
    for name, header in options.items():
        for row, text in whole_numbers(table[header])[table[header] != ""].items():
            is_file = names_file(name, text)
            choices[row][name] = _relative(image_path(text, source), folder) if is_file else text
    return choices


def _study(member: Member) -> tuple[object, ...]:
    return (member.patient, member.listing.path, *member.listing.options.values())


def _relative(path: Path | None, folder: Path) -> str:
    if path is None:
        return ""
    try:
        text = Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # On another Windows drive.
        return path.as_posix()
    # A folder called NA, or the table's own, would read back as a missing value.
    return text if without_missing_markers([text.strip()]) == [text] else f"./{text}/"


def _cohort_table(
    members: Sequence[Member],
    label: str,
    texts: tuple[str, str],
    target: str,
    parts: Mapping[tuple[str, str], str],
    folder: Path,
) -> pd.DataFrame:
    options = sorted({name for one in members for name in (*one.listing.options, *one.choices)})
    return pd.DataFrame(
        {
            "patient_id": member.patient_id,
            "path": _relative(member.listing.path, folder),
            # MSI-L reads as MSS, and is kept apart for the recipes that leave it out.
            "label": "MSI-L"
            if texts[0] == "MSS" and is_msi_low(member.record.cells[label])
            else texts[member.record.label],
            **({LABEL_TARGET: target} if target else {}),
            **({"split": parts[member.patient]} if parts else {}),
            **dict.fromkeys(options, ""),
            **member.listing.options,
            **member.choices,
            **member.facts,
        }
        for member in members
    )


def _excluded_table(left_out: Sequence[Exclusion], folder: Path) -> pd.DataFrame:
    columns = [field.name for field in fields(Exclusion)]
    rows = (asdict(one) | {"path": _relative(one.path, folder)} for one in left_out)
    table = pd.DataFrame(rows, columns=columns).sort_values(columns)
    return table if any(table["image_id"]) else table.drop(columns="image_id")


def _how_matched(id_column: str, site: str | None, matches: Sequence[Match]) -> str:
    ways = Counter(source_name(match.source) for match in matches if match.source)
    counts = ", ".join(f"{count} by {way}" for way, count in ways.most_common())
    sites = f" Sites are in {site!r}." if site else ""
    return (
        f"Column {id_column!r} matched {ways.total()} of {len(matches)} studies: {counts}.{sites}"
    )


def _how_grouped(
    id_column: str, people: Patients, matcher: Matcher, matches: Sequence[Match]
) -> list[str]:
    notes = []
    if set(people.columns) - {id_column}:
        notes.append(f"Images are grouped into patients by {listed(people.columns)}.")
    ids: dict[str, set[str]] = defaultdict(set)
    for match in matches:
        ids[match.patient_id].update(matcher.patients[row] for row in match.rows)
    notes += [
        f"The images of {listed(sorted(own))} have one PatientID, and count as one patient."
        for own in ids.values()
        if len(own) > 1 and people.columns
    ]
    return notes


def _kept_corrections(out: Path) -> list[str]:
    corrections = Corrections(out)
    if not corrections.path.exists():
        return []
    names = [row.name for _, row in read_studies(out, corrected=False) if row]
    corrections.warn_of_unmatched(names)
    count = sum(bool(review.standing) for review in corrections.of_each(names))
    return [f"{corrections.path.name} is kept, and applies to {count} of these studies."]


def _cautions(members: Sequence[Member], matches: Sequence[Match], folder: Path) -> list[str]:
    notes = []
    counts = Counter({_study(member): member.patient for member in members}.values())
    if several := [id_ for (_, id_), count in counts.items() if count > 1]:
        notes.append(
            f"{len(several)} patient(s) have several studies, and all are kept: {listed(several)}. "
            "To narrow them down, use --before COLUMN --within DAYS or delete rows."
        )
    cells = (cell for one in members for cell in one.choices.items())
    files = [(folder / text).resolve() for name, text in cells if names_file(name, text)]
    # A mask may lie within a zip.
    if absent := [one for one in files if not any(map(Path.is_file, (one, *one.parents)))]:
        notes.append(
            f"{len(absent)} mask(s), point list(s) or outline(s) do not exist, such as "
            f"{absent[0]}. A relative path starts from the spreadsheet's folder."
        )
    if zeros := sum(match.lacks_zeros for match in matches):
        notes.append(
            f"{zeros} studies would match but for leading zeros. {id_columns.ZEROS_REMEDY}"
        )
    if len({member.record.label for member in members}) < 2:
        notes.append("All patients are of one class, and training needs both.")
    return notes
