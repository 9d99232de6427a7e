"""Pathology results that came after the model's, matched to the studies that it scored."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mmrnet.tables import headers
from mmrnet.tables.cohorts import id_columns
from mmrnet.tables.cohorts.exclusions import Kind
from mmrnet.tables.cohorts.identifiers import StudyIds, id_key
from mmrnet.tables.cohorts.label_columns import (
    named_label_columns,
    read_labels,
    usual_label_columns,
)
from mmrnet.tables.cohorts.labels import Classes
from mmrnet.tables.cohorts.matching import Matcher
from mmrnet.tables.cohorts.patients import find_patients
from mmrnet.tables.cohorts.rows import patient_sites
from mmrnet.tables.cohorts.spreadsheet import read_spreadsheet
from mmrnet.tables.cohorts.targets import MMR, same_target, target_of
from mmrnet.tables.columns import cells_of, find_column
from mmrnet.tables.reading import TableSource


@dataclass(frozen=True, kw_only=True)
class Reference:
    """Whose study it is, and their label, or else why the study has none."""

    patient: str
    label: int | None = None
    lacking: str = ""


class Pathology:
    """A hospital's spreadsheet. `id_column`, `label` and `positive` are as for `build_cohort`."""

    def __init__(
        self,
        path: TableSource,
        *,
        id_column: str | None = None,
        label: Sequence[str] = (),
        positive: str | None = None,
    ) -> None:
        self._table = table = read_spreadsheet(path, id_column, *label)
        self._id_column = id_column and find_column(table, id_column)
        self._label, self._positive = named_label_columns(table, label), positive

    def references(
        self, studies: Sequence[StudyIds], classes: Classes
    ) -> tuple[list[Reference], tuple[str, ...]]:
        """Return each study's reference for a model with these classes, and notes on the reading.

        Raises
        ------
        TableError
            If the table has no labels of the model's target, or matches none of the studies.
        """
        table, columns = self._table, self._label or self._columns_of(classes.target)
        site = id_columns.site_column(table, ())
        id_column = self._id_column or id_columns.id_column(table, studies, skip=(*columns, site))
        # A footnote or a total under the table has no id, and what stands in its cells is no label.
        cells = table[columns].where(table[id_column] != "", "", axis=0)
        mapped = read_labels(cells, self._positive, classes)
        sites = patient_sites(cells_of(table, site), table[id_column].map(id_key))
        people = find_patients(
            table, id_column, sites=sites, labels=mapped.labels, skip=(*columns, site)
        )
        matches = Matcher(table, id_column, sites, people).match(studies)
        if not any(match.rows for match in matches):
            raise id_columns.no_match(table, studies, [id_column])

        in_table: dict[str, set[int]] = defaultdict(set)
        of_patient: dict[str, set[int]] = defaultdict(set)
        for person, label in zip(people.ids, mapped.labels, strict=True):
            in_table[person] |= {label} - {None}
        for match in matches:
            if not match.rejection:
                of_patient[match.patient_id] |= in_table[people.ids[match.rows[0]]]
        references = []
        for match in matches:
            patient, labels = match.patient_id, of_patient[match.patient_id]
            if match.rejection or len(labels) != 1:
                kind = Kind.CONFLICTING if labels else Kind.NO_LABEL
                lacking = match.rejection.kind if match.rejection else kind
                references.append(Reference(patient=patient, lacking=str(lacking)))
            else:
                references.append(Reference(patient=patient, label=min(labels)))
        matched = sum(not match.rejection for match in matches)
        note = f"Column {id_column!r} matched {matched} of {len(studies)} studies."
        return references, (note, *mapped.notes)

    def _columns_of(self, target: str) -> list[str]:
        """Prefer the column that is named after the target: the usual ones are those of MMR."""
        own = [
            header
            for header in self._table.columns
            if target_of(header) and same_target(target_of(header), target)
            if not headers.matches(header, headers.DATE)
        ]
        is_own = len(own) == 1 and not same_target(target, MMR)
        return own if is_own else usual_label_columns(self._table)
