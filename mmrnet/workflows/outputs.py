"""The tables that `train` and `evaluate` both write, and the report made from them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.inference.given import header_of
from mmrnet.model.clinical import Fact, learn_fact, refuse_label
from mmrnet.model.result import Result
from mmrnet.report import REPORT_FILES, RunFacts
from mmrnet.stats import Analysis, levels_of, measurements, require_categories
from mmrnet.stats.situations import UNAIDED
from mmrnet.stats.summary import IMAGE_HASHES
from mmrnet.tables import (
    Cohort,
    Exclusion,
    Patient,
    TableSource,
    default_facts,
    find_column,
    level_key,
    optional_column,
    parse_numbers,
    read_table,
    refuse_identifiers,
    table_path,
    write_table,
)
from mmrnet.tables.cohorts.exclusions import Kind
from mmrnet.tables.cohorts.identifiers import mistyped
from mmrnet.workflows.acquisition import image_hashes
from mmrnet.workflows.auditing import audit
from mmrnet.workflows.preprocessing import PreprocessedCohort
from mmrnet.workflows.reporting import parse_subgroups, read_roles, render_table
from mmrnet.workflows.run_folder import PREDICTIONS, RECORD, SPLITS, read_record

OUTPUTS = (PREDICTIONS, "excluded.csv", *REPORT_FILES)
_MISTYPED = "possibly mistyped id"
_OWN_COLUMNS = {"fold", "final", IMAGE_HASHES, *(one.name for one in fields(Result))}


@dataclass(frozen=True)
class Tested:
    """A patient, their test cohort, what the model said, and the outer fold if there are any.

    `unaided` is what a model of the tumour said without the patient's mask or point. `is_hit` and
    `dice` compare the place that it found with that mark. `withheld` has its answers without some
    views, by the start of their columns' names. `repeats` has the outer fold and the probability in
    each later repeat of a cross-validation.
    """

    patient: Patient
    split: str
    result: Result
    fold: str = ""
    unaided: Result | None = None
    is_hit: bool | None = None
    dice: float | None = None
    withheld: Mapping[str, Result] = field(default_factory=dict)
    repeats: Sequence[tuple[int, float | None]] = ()


def path_of(patient: Patient) -> str:
    """Return where a patient's images are, for a table's cell."""
    return " + ".join(str(row.path) for row in patient.rows)


def probabilities(tested: Iterable[Tested]) -> dict[tuple[str, str], float | None]:
    """Return each test patient's probability, by site and id."""
    return {case.patient.key: case.result.probability for case in tested}


def _other_answers(case: Tested) -> dict[str, object]:
    names, cells = ("status", "probability", "call"), {}
    if case.unaided:
        own = {n: getattr(case.unaided, n) for n in (*names, "reason_code", "tumour_point")}
        own |= {"hit": "" if case.is_hit is None else int(case.is_hit), "dice": case.dice}
        cells = {f"{UNAIDED}_{name}": value for name, value in own.items()}
    for situation, result in case.withheld.items():
        cells |= {f"{situation}_{name}": getattr(result, name) for name in names}
    for repeat, (fold, probability) in enumerate(case.repeats, 2):
        cells |= {f"repeat_{repeat}_fold": str(fold), f"repeat_{repeat}_probability": probability}
    return cells


class Outputs:
    """The files of one run. Building it checks the subgroups, so that no run fails at its end."""

    def __init__(
        self,
        folder: Path,
        source: TableSource,
        cohort: Cohort,
        subgroups: Sequence[str],
        by: str | None,
    ) -> None:
        self.folder, self.source, self.cohort, self.subgroups = folder, source, cohort, subgroups
        clinical = pd.DataFrame([dict(patient.facts) for patient in cohort.patients], dtype=str)
        self._clinical = clinical
        clinical.attrs["source"] = file = table_path(source).name
        if by and not optional_column(clinical, by):
            raise TableError(
                f"The model has cut-offs for each {by!r}, and {file} has no such column. "
                "Add it, or train with --set decision.by=null for one pair of cut-offs."
            )
        asked = ({by: ()} if by else {}) | parse_subgroups(subgroups)
        named = {find_column(clinical, name): cuts for name, cuts in asked.items()}
        refuse_identifiers(clinical[list(named)])
        for name, cuts in named.items():
            if name.casefold() in _OWN_COLUMNS or name.startswith(("view_", f"{UNAIDED}_")):
                raise TableError(f"{file}: results have their own {name!r}. Rename it.")
            levels_of(clinical[name], cuts)
        self._by = find_column(clinical, by) if by else None
        if self._by:
            require_categories(clinical[self._by])
        self._columns = list(dict.fromkeys([*named, *default_facts(clinical.columns)]))

    def column(self, name: str) -> str:
        """Return the cohort's own header of a clinical column."""
        header = find_column(self._clinical, name)
        measurements(self._clinical[header])  # A stray text among numbers is named now.
        return header

    def clinical_cells(self, facts: Sequence[Fact]) -> dict[tuple[str, str], dict[str, str]]:
        """Return each patient's cells of a model's clinical facts, by site and id."""
        headers = {fact: header_of(self._clinical, fact) for fact in facts}
        cells = {f.name: f.cells(self._clinical[header]) for f, header in headers.items() if header}
        return {
            patient.key: {name: own[number] for name, own in cells.items()}
            for number, patient in enumerate(self.cohort.patients)
        }

    def fact(self, name: str) -> Fact:
        """Return a clinical fact as all patients have it, or say at once why it cannot be used."""
        if not optional_column(self._clinical, name) and optional_column(
            read_table(self.source), name
        ):
            raise TableError(
                f"{name!r} holds the label, the patient id or how the images are read, so it "
                "cannot be a clinical fact. Take it out of the recipe's 'clinical'."
            )
        header = find_column(self._clinical, name)
        refuse_identifiers(self._clinical[[header]])
        refuse_label(self._clinical, header, [patient.label for patient in self.cohort.patients])
        return learn_fact(name, self._clinical[header])

    def subtype(self, patient: Patient) -> str:
        """Return the patient's level of the column that the cut-offs depend on, if any."""
        return patient.facts[self._by] if self._by else ""

    def exclusions(
        self, excluded: Iterable[Exclusion], listed: Iterable[Patient]
    ) -> dict[str, int]:
        """Count, by kind, the patients who are not `listed` in a cohort.

        Those whom `mmrnet cohort` left out of the table count too, if its list is beside it. A row
        without images and images without a row count once if their ids differ by a slip of typing.
        """
        names = ["patient_id", "site", "path", "kind", "image_id"]
        rows = [(one.patient_id, one.site, str(one.path), one.kind, "") for one in excluded]
        earlier = table_path(self.source).with_suffix(".excluded.csv")
        if earlier.is_file() and earlier.read_bytes().strip().count(b"\n"):
            rows += map(tuple, read_table(earlier).reindex(columns=names, fill_value="").to_numpy())
        table = pd.DataFrame(rows, columns=names, dtype=str)
        lacking, strays = (table[table["kind"] == kind] for kind in (Kind.NO_IMAGES, Kind.NO_ROW))
        owners = mistyped(
            lacking[["patient_id", "image_id"]].to_numpy(),
            strays[["patient_id", "path"]].to_numpy(),
        )
        paired = {
            stray: one for stray, one in zip(strays.index, owners, strict=True) if one is not None
        }
        table.loc[lacking.index[list(paired.values())], "kind"] = _MISTYPED
        table = table.drop(index=list(paired))
        # A row of a table without sites has none, while the same patient's images have one.
        kept = {(patient.id, site) for patient in listed for site in (patient.site, "")}
        placed = set(table.loc[table["site"] != "", "patient_id"]) - {""}
        kinds = {
            (who or path, site): kind
            for who, site, path, kind, _ in table.to_numpy()[::-1]
            if (who, site) not in kept and (site or who not in placed)
        }
        return dict(Counter(kinds.values()).most_common())

    def write(
        self,
        tested: Sequence[Tested],
        excluded: Sequence[Exclusion],
        facts: RunFacts,
        roles: pd.DataFrame | None = None,
        *,
        usable: PreprocessedCohort | None = None,
    ) -> None:
        """Write the tables and the report."""
        hashes = image_hashes(usable) if usable else {}
        predictions = pd.DataFrame(
            {
                "patient_id": case.patient.id,
                "site": case.patient.site,
                "label": case.patient.label,
                "split": case.split,
                **({"fold": case.fold} if case.fold else {}),
                **case.result.to_row(),
                **{f"view_{view}": score for view, score in case.result.views.items()},
                **_other_answers(case),
                IMAGE_HASHES: hashes.get(case.patient.key),
            }
            for case in tested
        )
        columns = [column.name for column in fields(Exclusion) if column.name != "image_id"]
        write_table(
            pd.DataFrame(map(asdict, excluded), columns=columns), self.folder / "excluded.csv"
        )
        self._report(predictions, roles, facts)

    def report_again(
        self, modality: str, usable: PreprocessedCohort, clinical: Sequence[str]
    ) -> None:
        """Give a finished run's report the subgroups and the baseline now asked for."""
        if not (self.subgroups or clinical):
            return
        table = read_table(self.folder / PREDICTIONS)
        facts = RunFacts.model_validate(read_record(self.folder / RECORD)["facts"])
        if clinical:
            who = zip(table["site"], table["patient_id"], strict=True)
            scores = dict(zip(who, parse_numbers(table["probability"]), strict=True))
            findings = tuple(audit(modality, usable, scores, clinical))
            facts = facts.model_copy(update={"audit": findings})
        self._report(table, read_roles(self.folder), facts)

    def _report(self, table: pd.DataFrame, roles: pd.DataFrame | None, facts: RunFacts) -> None:
        table = self._write_with_facts(table, PREDICTIONS)
        roles = None if roles is None else self._write_with_facts(roles, SPLITS)
        analysis = Analysis(subgroups=parse_subgroups(self.subgroups), targets=facts.targets)
        render_table(table, roles, self.folder, analysis, facts, overwrite=True)

    def _write_with_facts(self, table: pd.DataFrame, name: str) -> pd.DataFrame:
        """Write a table with the subgroup columns, and return its cells as text."""
        facts = {(patient.id, patient.site): patient.facts for patient in self.cohort.patients}
        own = [facts[key] for key in zip(table["patient_id"], table["site"], strict=True)]
        columns = [column for column in self._columns if level_key(column) != "site"]
        added = {column: [one[column] for one in own] for column in columns}
        table = table.assign(**added)
        write_table(table, self.folder / name)
        table.index = pd.RangeIndex(2, len(table) + 2)  # As a spreadsheet numbers the rows.
        return table.astype(object).map(str).where(table.notna(), "")
