import numpy as np
import pandas as pd
import pytest

from mmrnet.errors import TableError
from mmrnet.tables import as_predictions
from mmrnet.tables.cohorts.clinical import clinical_columns

PERSONAL = {
    "Name, Vorname": "Aaa, Bbb|Ccc, Ddd|Eee, Fff|Ggg, Hhh|Iii, Jjj",
    "N. paziente": "Aaa Bbb|Ccc Ddd|Eee Fff|Ggg Hhh|Iii Jjj",
    "Sukunimi": "Aaa|Ccc|Eee|Aaa|Iii",
    "氏名": "甲乙|丙丁|戊己|庚辛|壬癸",
    "ФИО": "жжж|ддд|щщщ|ююю|яяя",
    "Syntynyt": "01.02.1950|13.02.1951|14.02.1962||16.02.1974",
    "Født": "01/02/50|03/02/51|04/02/62|05/05/66|06/02/74",
    "Ur.": "19500201|19510213|19620214|19660505|19740216",
    "Doğum": "1 Şubat 1950|3 Mart 1951|4 Nisan 1962|5 Ocak 1966|6 Eylül 1974",
    "Fødd": "2004-02-01|2005-02-13|2006-02-14|2003-05-05|2005-02-16",
    "Path no": "1|2|3|4|5",
    "Histology": "H21-1|H21-2|H21-3|H21-4|H21-5",
    "PAD": "4400/21|4401/21|4410/21|312/22|77/22",
    "Eingangsnummer": "4400|4401|4410|5312|5377",
    "BSN": "123456782|234567893|345678904|456789015|567890126",
    "AHV": "756.1234.5678.97|756.2234.5678.97|756.3234.5678.97||",
    "DNI": "12.345.678|23.456.789|34.567.891|45.678.912|56.789.123",
    "Status note": "seen Aaa|seen Bbb|seen Ccc|seen Ddd|seen Eee",
    "Remark": "||rang her son on Monday||",
}
CLINICAL = {
    "age": "61|45|>89|70|58",
    "CEA (ng/ml)": "<0.5|3.1|12|n.d.|>100",
    "Tumorgröße": "45 mm|3.2 cm|12 x 8 mm|70|22",
    "Estadio": "I|IIA|IIIB|IV|IIC",
    "Klassifikation": "pT3 N1 M0|pT2N0M0|ypT4aN2b|pT1|pTis",
    "LK": "0/12|3/15|1/22|7/31|0/18",
    "Where": "Caecum|Sigmoid|Rectum|Ascending colon|Hepatic flexure",
    "Histological type": "adenocarcinoma|mucinous|signet ring|medullary|serrated",
    "treatment": "none|NAT|FOLFOX|CAPOX|radiotherapy",
    "Platelets": "251000|310000|198000|402000|275000",
    "Plaquetas": "251000|310000|198000|402000|275000",
    "GTV": "25113|31027|198456|40291|27534",
    "Befund": "pT3 pN1 (2/15) M0|pT2 N0 L0 V0 R0|pT4a pN2b (9/21) G3|pT1 N0 (0/12)|pT3 Pn1",
    "RR": "120/80|135/85|160/100|110/70|145/90",
    "Data operacji": "01.02.2005|13.02.2005|14.03.2006|15.04.2006|16.05.2007",
    "OS": "1203|88|2210|940|365",
    "feature": "0.123456|12345.678|-3.2|1.5e-07|88.1",
    "OP-Datum": "01.02.2021|13.02.2021|14.03.2021|15.04.2022|16.05.2022",
    "Leikkaus": "2021-02-01|2021-02-13|2021-03-14|2022-04-15|2022-05-16",
    "Raucher": "ja|nein|nein|ja|früher",
    "KRAS": "G12D|G13D|WT|p.G12V|A146T",
}


def sheet(rows_each=1):
    columns = {name: cells.split("|") for name, cells in (PERSONAL | CLINICAL).items()}
    table = pd.DataFrame({"id": list("ABCDE"), **columns})
    return table.loc[table.index.repeat(rows_each)].reset_index(drop=True)


def chosen(table, **options):
    return clinical_columns(table, used=["id"], taken=(), patients=table["id"], **options)


@pytest.mark.parametrize("rows_each", [1, 3])
def test_five_patients_lose_what_identifies_them_and_keep_their_clinical_facts(rows_each):
    columns = chosen(sheet(rows_each))
    assert set(columns.dropped) == set(PERSONAL)
    assert set(columns.names) == set(CLINICAL)
    assert all(repr(header) in columns.notes[0] for header in PERSONAL)
    assert "'Syntynyt' (its dates look like dates of birth)" in columns.notes[0]


@pytest.mark.parametrize("patients", [60, 1800])
def test_given_names_are_dropped_although_they_repeat(patients):
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice(list("abcdefgh"), 6)).title() for _ in range(200)]
    common = 1 / np.arange(1, 201)
    table = pd.DataFrame(
        {
            "id": np.arange(patients),
            "Etunimi": rng.choice(names, patients, p=common / common.sum()),
            "Osasto": rng.choice(names[:8], patients),
            "Paino": rng.integers(40, 140, patients),
        }
    ).astype(str)
    assert chosen(table).dropped == {"Etunimi": "text"}


def test_a_column_is_kept_on_request():
    columns = chosen(sheet(), keep=["path_no", "bsn"])
    assert set(columns.names) == {*CLINICAL, "Path no", "BSN"}
    with pytest.raises(TableError, match="no column 'absent'"):
        chosen(sheet(), keep=["absent"])


@pytest.mark.parametrize("column", ["Sukunimi", "Syntynyt"])
def test_a_report_shows_no_names_or_birth_dates_as_subgroups(column):
    table = sheet().assign(label=list("01010"), score=list("12345"))
    with pytest.raises(TableError, match=f"'{column}' cannot be shown in a report"):
        as_predictions(table, patient_id="id", facts=["Estadio", column])
