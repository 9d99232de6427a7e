import pandas as pd
import pytest

from mmrnet.tables import Classes
from mmrnet.tables.cohorts.identifiers import StudyIds
from mmrnet.tables.cohorts.pathology import Pathology

STUDIES = [StudyIds(patient_id=name) for name in ("007", "7", "P3")]
MMR = Classes("pMMR", "dMMR", "MMR")


def references(tmp_path, columns, classes):
    pd.DataFrame(columns).to_csv(tmp_path / "table.csv", index=False, sep=";")
    return Pathology(tmp_path / "table.csv").references(STUDIES, classes)[0]


@pytest.mark.parametrize(
    ("classes", "labels"),
    [(MMR, [1, 0, None]), (Classes("wild-type", "mutant", "KRAS"), [0, 1, 1])],
)
def test_each_model_gets_the_column_of_its_own_target(tmp_path, classes, labels):
    columns = {
        "Patient ID": ["007", "7", "P3"],
        "K-ras": ["WT", "mutated", "mut"],
        "KRAS date": "2024-03-01",
        "MLH1": ["lost", "retained", "not done"],
        **dict.fromkeys(["PMS2", "MSH2", "MSH6"], "retained"),
    }
    assert [one.label for one in references(tmp_path, columns, classes)] == labels


def test_an_id_that_two_hospitals_use_gets_no_label(tmp_path):
    columns = {
        "Patient ID": ["007", "007", "P3"],
        "Hospital": ["North", "South", "North"],
        "MSI": ["MSI-H", "MSI-H", "MSS"],
    }
    found = references(tmp_path, columns, MMR)
    assert [(one.label, one.lacking) for one in found] == [
        (None, "ambiguous match"),
        (None, "no row"),
        (0, ""),
    ]
