"""From exported images and a spreadsheet to a cohort table."""

import datetime
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mmrnet.core.modality import Progress, modality_named, modality_of, silent
from mmrnet.core.recipe import Recipe, load_recipe
from mmrnet.errors import TableError
from mmrnet.tables import SplitConfig, find_column, optional_column, read_table, roles, write_table
from mmrnet.tables.clinical import clinical_columns
from mmrnet.tables.cohort import LABEL_TARGET, one_spelling
from mmrnet.tables.criteria import Condition
from mmrnet.tables.ihc import PROTEINS
from mmrnet.tables.label_columns import named_label_columns, usual_label_columns
from mmrnet.tables.labels import is_msi_low
from mmrnet.tables.matching import Kind, Match, Matcher
from mmrnet.tables.messages import listed
from mmrnet.tables.spreadsheet import Spreadsheet, label_texts
from mmrnet.tables.values import without_missing_markers
from mmrnet.workflows.enrolment import Enrolment, LeftOut, Member
from mmrnet.workflows.exports import Folders, exports_of, survey

__all__ = ["BuiltCohort", "build_cohort"]

_USUAL_HEADERS = (
    "patient id",
    "id",
    "mrn",
    "accession number",
    "label",
    "mmr",
    "mmr status",
    "msi",
    "msi status",
    "sex",
    "age",
    *PROTEINS,
)


@dataclass(frozen=True, kw_only=True)
class BuiltCohort:
    """The two tables that were written, and what they hold.

    Attributes
    ----------
    classes, splits
        The number of patients in each class, and in each part of the split if there is one.
    excluded
        The number of studies and rows left out, by kind.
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
    notes: tuple[str, ...]


def build_cohort(
    folders: Folders,
    labels: Path | str,
    out: Path | str,
    *,
    id_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    positive: str | None = None,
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
        A CSV, TSV or xlsx file with an id and a label for each patient.
    out
        The CSV file to write. What is left out goes beside it, as `NAME.excluded.csv`.
    id_column, label_column, positive
        Needed only where the spreadsheet leaves them in doubt. `label_column` is one column, or
        the four of the stains for MLH1, PMS2, MSH2 and MSH6.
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
    labels, out = Path(labels), Path(out)
    excluded_path = out.with_suffix(".excluded.csv")
    _check_outputs(labels, out, excluded_path)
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
    modality = modality_named(recipe.modality)(recipe)

    named = _several(label_column or ())
    table = read_table(labels, expect=[*filter(None, (id_column, *named)), *_USUAL_HEADERS])
    if table.empty:
        raise TableError(f"{labels.name} has only a header. Add a row for each patient.")
    id_column = id_column and find_column(table, id_column)
    before = before and find_column(table, before)
    label = named_label_columns(table, named) or usual_label_columns(table)
    site = roles.site_column(table, [export.site or export.folder.name for export in exports])
    sites = pd.Series(one_spelling(table[site].tolist()) if site else "", table.index, dtype=str)

    known_sites = set(sites) - {""}
    external = [roles.site_among(name, known_sites) or name for name in _several(external)]
    split = SplitConfig.model_validate({"test_from": test_from, "external_sites": external})

    found = survey(exports, modality, known_sites, progress)
    clues = [one.clues for one in found]
    id_column = id_column or roles.id_column(table, clues, skip=(*label, site))
    matcher = Matcher(table, id_column, sites)
    matches = matcher.match(clues)
    if all(one.objection and one.objection.kind == Kind.NO_ROW for one in matches) and not site:
        raise roles.no_match(table, clues, [id_column])

    facts = dict.fromkeys(name for one in found for name in one.listing.facts)
    copies_of_id = [header for header in table if table[header].equals(table[id_column])]
    clinical = clinical_columns(
        table, used=(*copies_of_id, *label, site), taken=(*modality.options, *facts)
    )
    on_images = [one for one in conditions if _is_about_images(one, table, facts)]
    sheet = Spreadsheet(
        table[[bool(id_) for id_ in matcher.ids.values()]],
        label=label,
        positive=positive,
        conditions=[one for one in conditions if one not in on_images],
        before=before,
    )
    enrolment = Enrolment(sheet, sites.to_dict())
    enrolment.admit(found, matches, clinical)
    enrolment.account_for(matcher, matches)
    enrolment.require(on_images)
    if before:
        enrolment.require_window(before, within_days)
    enrolment.settle()
    parts = enrolment.split(split)

    folder = out.absolute().parent.resolve()
    write_table(_excluded_table(enrolment.left_out, folder), excluded_path)
    members = sorted(enrolment.members, key=lambda one: (one.patient, one.listing.path))
    excluded = dict(Counter(str(one.objection.kind) for one in enrolment.left_out).most_common())
    if not members:
        if out.exists() and len(stamps) == 1:
            shutil.copystat(out, excluded_path)
        kinds = ", ".join(f"{count} {kind}" for kind, count in excluded.items())
        raise TableError(f"No patient is left ({kinds}). {excluded_path} gives each reason.")
    texts, target = label_texts(sheet.classes)
    write_table(_cohort_table(members, label[0], texts, target, parts, folder), out)
    shutil.copystat(out, excluded_path)

    patients = {member.patient: member.record.label for member in members}
    counts = Counter(patients.values())
    return BuiltCohort(
        path=out,
        excluded_path=excluded_path,
        patients=len(patients),
        studies=len(members),
        classes={sheet.classes.positive: counts[1], sheet.classes.negative: counts[0]},
        splits=dict(Counter(parts.values()).most_common()),
        excluded=excluded,
        notes=(
            _how_matched(id_column, site, matches),
            *sheet.notes,
            f"In {out.name}, the positive class is written {texts[1]!r}, the other {texts[0]!r}.",
            *clinical.notes,
            *_cautions(members, enrolment.left_out),
        ),
    )


def _several(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _check_outputs(labels: Path, *outputs: Path) -> None:
    for output in outputs:
        if output.exists() and labels.exists() and output.samefile(labels):
            raise TableError(f"{output} is the table of labels. Give --out another name.")
        if output.suffix.lower() != ".csv" or output.is_dir():
            raise TableError(f"{output} is no name for a CSV file. Give --out one like cohort.csv.")


def _is_about_images(condition: Condition, table: pd.DataFrame, facts: Iterable[str]) -> bool:
    is_fact = condition.column.casefold() in ("site", "date", *facts)
    return is_fact and optional_column(table, condition.column) is None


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
    options = sorted({name for member in members for name in member.listing.options})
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
            **{name: member.listing.options.get(name, "") for name in options},
            **member.facts,
        }
        for member in members
    )


def _excluded_table(left_out: Sequence[LeftOut], folder: Path) -> pd.DataFrame:
    rows = [
        (one.patient_id, one.site, _relative(one.path, folder), why.reason, str(why.kind))
        for one in left_out
        for why in [one.objection]
    ]
    return pd.DataFrame(sorted(rows), columns=["patient_id", "site", "path", "reason", "kind"])


def _how_matched(id_column: str, site: str | None, matches: Sequence[Match]) -> str:
    ways = Counter(match.by for match in matches if match.rows)
    counts = ", ".join(f"{count} by {way}" for way, count in ways.most_common())
    sites = f" Sites are in {site!r}." if site else ""
    return (
        f"Column {id_column!r} matched {ways.total()} of {len(matches)} studies: {counts}.{sites}"
    )


def _cautions(members: Sequence[Member], left_out: Sequence[LeftOut]) -> list[str]:
    notes = []
    counts = Counter(member.patient for member in members)
    if several := [id_ for (_, id_), count in counts.items() if count > 1]:
        notes.append(
            f"{len(several)} patient(s) have several studies, and all are kept: {listed(several)}. "
            "To narrow them down, use --before COLUMN --within DAYS or delete rows."
        )
    if zeros := sum(roles.ZEROS_REMEDY in one.objection.reason for one in left_out):
        notes.append(f"{zeros} studies would match but for leading zeros. {roles.ZEROS_REMEDY}")
    if len({member.record.label for member in members}) < 2:
        notes.append("All patients are of one class, and training needs both.")
    return notes
