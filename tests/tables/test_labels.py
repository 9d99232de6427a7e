import pytest

from mmrnet.errors import TableError
from mmrnet.tables import Classes, map_labels, read_table

MMR = Classes("pMMR", "dMMR")
MSI = Classes("MSS", "MSI-H")
PLAIN = Classes("negative", "positive")
MUTATION = Classes("wild-type", "mutant")


@pytest.mark.parametrize(
    ("header", "values", "positive", "classes"),
    [
        ("MMR", ["PMMR", "dmmr"], None, MMR),
        ("MMR", ["Proficient", "MMR-deficient"], None, MMR),
        ("label", ["pMMR/MSS", "dMMR (MSI-H)"], None, MMR),
        ("label", ["mss", "MSI_H"], None, MSI),
        ("label", ["nonMSIH", "MSIH"], None, MSI),
        ("EGFR", ["Wild type", "Mutant"], None, MUTATION),
        ("PTEN", ["intact", "loss"], None, Classes("retained", "lost")),
        ("label", ["0", "1"], None, PLAIN),
        ("label", [0.0, 1.0], None, PLAIN),
        ("label", ["FALSE", "True"], None, PLAIN),
        ("EGFR", ["-", "+"], None, PLAIN),
        ("is_dMMR", ["no", "yes"], None, MMR),
        ("MMR", ["0", "1"], "1", PLAIN),
        ("MMR", ["1", "0"], "0", Classes("1", "0")),
        ("label", ["dMMR", "pMMR"], "pmmr", Classes("dMMR", "pMMR")),
        ("label", ["1", "2"], "2", Classes("1", "2")),
        ("label", ["HER2-", "HER2+"], "her2+", Classes("HER2-", "HER2+")),
    ],
)
def test_a_negative_and_a_positive_value(header, values, positive, classes):
    mapped = map_labels([*values, "[Not Available]"], header=header, positive=positive)
    assert mapped.labels.tolist() == [0, 1, None]
    assert mapped.classes == classes
    assert f"'{values[1]}' read as the positive class" in mapped.notes[0]


def test_msi_low_is_negative_and_that_is_said():
    mapped = map_labels(["MSI-L", "MSS", "MSI-H"], header="label")
    assert mapped.labels.tolist() == [0, 0, 1]
    assert "MSI-L counts as negative" in mapped.notes[-1]


@pytest.mark.parametrize(
    "header", ["MMR", "MMR status", "mmr_ihc", "MLH1", "pMMR", "MSI/MSS", "MMR/MSI", "non-dMMR"]
)
@pytest.mark.parametrize("values", [["1", "0"], ["positive", "negative"]])
@pytest.mark.parametrize("classes", [None, MMR, PLAIN])
def test_yes_and_no_under_a_two_way_header_ask_for_the_positive_value(header, values, classes):
    with pytest.raises(TableError, match=r"either class.*--positive"):
        map_labels(values, header=header, classes=classes)


@pytest.mark.parametrize(
    ("values", "positive", "message"),
    [
        (["dMMR", "pMMR", "equivocal"], None, "row 3.*'equivocal' is not a known label"),
        (["dMMR", "pMMR", "equivocal"], "dMMR", "'equivocal' is not a known label"),
        (["dMMR", "pMMR", "dMMR?"], None, r"'dMMR\?' is not a known label"),
        (["1", "-1"], None, "'-1' is not a known label"),
        (["a", "b"], None, "--positive"),
        (["a", "b"], "c", "no value 'c'"),
        (["dMMR", "0"], None, "mixes kinds"),
        (["", "NA"], None, "no labels"),
    ],
)
def test_unknown_labels_are_named(values, positive, message):
    with pytest.raises(TableError, match=message):
        map_labels(values, header="label", positive=positive)


@pytest.mark.parametrize(
    ("classes", "values", "positive", "labels"),
    [
        (MMR, ["pMMR"], None, [0]),
        (MMR, ["MSI-H", "MSI-L"], None, [1, 0]),
        (MMR, ["1", "0"], None, [1, 0]),
        (MMR, ["1", "0"], "0", [0, 1]),
        (MMR, ["0"], "1", [0]),
        (PLAIN, ["dMMR", "pMMR"], "dMMR", [1, 0]),
        (Classes("dMMR", "pMMR"), ["dMMR", "pMMR"], None, [0, 1]),
        (Classes("1", "0"), ["1", "0"], None, [0, 1]),
        (Classes("left", "right"), ["LEFT"], None, [0]),
    ],
)
def test_labels_follow_the_models_positive_class(classes, values, positive, labels):
    mapped = map_labels(values, header="label", positive=positive, classes=classes)
    assert (mapped.labels.tolist(), mapped.classes) == (labels, classes)


@pytest.mark.parametrize(
    ("classes", "values", "positive"),
    [
        (MMR, ["dMMR", "pMMR"], "pMMR"),
        (MMR, ["mutant", "wild-type"], None),
        (MMR, ["dMMR", "other"], None),
        (PLAIN, ["dMMR", "pMMR"], None),
        (Classes("dMMR", "pMMR"), ["1", "0"], None),
    ],
)
def test_labels_that_may_contradict_the_model_are_refused(classes, values, positive):
    with pytest.raises(TableError, match="the model"):
        map_labels(values, header="label", positive=positive, classes=classes)


def test_real_msi_labels(real_data):
    column = read_table(real_data / "tables" / "COAD_MSI_CLASS.csv")["MSI.gel"]
    labels = map_labels(column, header="MSI.gel").labels
    assert (labels == 1).tolist() == (column == "MSI_H").tolist()


@pytest.mark.parametrize(
    "text", ["Not tested", "n.d.", "ND", "unknown", "pending", "test failed", "nicht untersucht"]
)
def test_a_test_without_a_result_joins_no_class(text):
    values = ["G12C", "G12D", "none", text, "equivocal"]
    mapped = map_labels(values, header="KRAS", positive="G12C vs rest")
    assert mapped.labels.tolist() == [1, 0, 0, None, None]
    assert text in mapped.notes[-1]
    assert map_labels(["dMMR", text], header="MMR", positive="dMMR").labels.tolist() == [1, None]


def test_an_undecided_result_is_never_the_other_class():
    with pytest.raises(TableError, match="neither class"):
        map_labels(["dMMR", "equivocal"], header="MMR", positive="dMMR")


@pytest.mark.parametrize(
    ("header", "values", "target"),
    [
        ("Befund", ["dMMR", "pMMR"], "MMR"),
        ("MSI status", ["1", "0"], "MSI"),
        ("K-ras mutation", ["yes", "no"], "KRAS"),
        ("BRAF V600E", ["mut", "wt"], "BRAF"),
        ("label", ["EGFR mutant", "wild-type"], "EGFR"),
        ("Recurrence (1 = yes)", ["1", "0"], "Recurrence"),
        ("label", ["mutant", "wild-type"], ""),
    ],
)
def test_the_target_is_named_by_the_header_or_the_values(header, values, target):
    assert map_labels(values, header=header).classes.target == target


@pytest.mark.parametrize(
    ("header", "values", "classes"),
    [
        ("KRAS", ["mutant", "wild-type"], Classes("wild-type", "mutant", "EGFR")),
        ("KRAS", ["1", "0"], MMR),
        ("label", ["dMMR", "pMMR"], Classes("negative", "positive", "KRAS")),
    ],
)
def test_labels_of_another_target_are_refused_whatever_is_called_positive(header, values, classes):
    for positive in (None, values[0]):
        with pytest.raises(TableError, match="but the model predicts"):
            map_labels(values, header=header, positive=positive, classes=classes)


@pytest.mark.parametrize(
    "text", ["no realizado", "non eseguito", "niet verricht", "未检", "미시행"]
)
def test_a_test_that_was_not_done_never_joins_the_rest_in_other_languages(text):
    mapped = map_labels(["MSI", "CIN", "GS", text], header="subtype", positive="MSI vs rest")
    assert mapped.labels.tolist() == [1, 0, 0, None]


@pytest.mark.parametrize("header", ["KRAS (0=mutant)", "MSI (0=positive, 1=negative)"])
def test_a_legend_that_turns_the_classes_round_is_not_ignored(header):
    with pytest.raises(TableError, match="could mean either class"):
        map_labels(["0", "1"], header=header)
    assert map_labels(["0", "1"], header=header, positive="0").labels.tolist() == [1, 0]
    assert map_labels(["0", "1"], header="KRAS (1=mutant)").labels.tolist() == [0, 1]
