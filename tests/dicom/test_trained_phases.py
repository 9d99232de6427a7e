from collections import Counter

import pytest

from mmrnet.ct.phases import phase_rejection_reason, trained_phases

VENOUS = "portal venous"


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({VENOUS: 300, "arterial": 1}, (VENOUS,)),
        ({VENOUS: 5, "arterial": 1}, (VENOUS,)),
        ({VENOUS: 90, "arterial": 10}, ("arterial", VENOUS)),
        ({VENOUS: 1700, "arterial": 30, "delayed": 29}, ("arterial", VENOUS)),
        ({None: 70, "unenhanced": 30}, ()),
        ({}, ()),
    ],
)
def test_stray_scans_are_not_training(counts, expected):
    facts = [{"phase": phase} if phase else {} for phase, n in counts.items() for _ in range(n)]
    assert trained_phases(Counter(one.get("phase", "") for one in facts)) == expected


@pytest.mark.parametrize(
    ("trained", "wanted", "refused"),
    [
        ((VENOUS,), "any", {"unenhanced", "arterial", "delayed"}),
        (("arterial",), VENOUS, {"unenhanced", VENOUS, "delayed"}),
        (("enhanced", VENOUS), VENOUS, {"unenhanced", "arterial", "delayed"}),
        (("enhanced",), VENOUS, {"unenhanced", "arterial"}),
        (("unenhanced",), "unenhanced", {"enhanced", "arterial", VENOUS, "delayed"}),
        ((), VENOUS, {"unenhanced", "arterial", "delayed"}),
        ((), "any", set()),
    ],
)
def test_only_a_phase_known_to_differ_is_objected_to(trained, wanted, refused):
    for phase in "unenhanced", "enhanced", "arterial", VENOUS, "delayed":
        rejection_reason = phase_rejection_reason({"phase": phase}, trained, wanted=wanted)
        assert phase in rejection_reason if phase in refused else rejection_reason is None
    assert phase_rejection_reason({}, trained, wanted=wanted) is None
