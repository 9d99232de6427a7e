"""The contrast phases that a model was trained on, and whether a scan is of one of them."""

from collections.abc import Mapping, Sequence

from mmrnet.codes import Message, Reason
from mmrnet.dicom.reading.phase_tags import TIMED_PHASES

_MIN_SHARE = 0.1
_ENOUGH_CASES = 30  # A phase with this many cases counts, however large the cohort is.


def trained_phases(cases_by_phase: Mapping[str, int]) -> tuple[str, ...]:
    """Return the phases of at least a tenth of the development cases, or of 30 of them.

    One case alone never counts. If the phase of most cases is unknown (""), there are none.

    Examples
    --------
    >>> trained_phases({"portal venous": 200, "arterial": 1, "": 1})
    ('portal venous',)
    """
    counts = {phase: count for phase, count in cases_by_phase.items() if phase}
    cases = sum(cases_by_phase.values())
    if sum(counts.values()) < cases / 2:
        return ()
    needed = max(2, min(_ENOUGH_CASES, _MIN_SHARE * cases))
    return tuple(sorted(phase for phase, count in counts.items() if count >= needed))


def phase_rejection_reason(
    facts: Mapping[str, str | float], trained: Sequence[str], *, wanted: str
) -> Message | None:
    """Say why a case's phase allows no call, or return None. An unknown phase allows a call.

    Parameters
    ----------
    trained
        What `trained_phases` gave for the model.
    wanted
        The recipe's `ct.selection.phase`, which is used if `trained` is empty.
    """
    phase, known = facts.get("phase"), set(trained or [wanted])
    if "enhanced" in known:
        # Images alone can show the arterial phase, so enhanced scans of no known phase are later.
        known.remove("enhanced")
        known |= {"portal venous"} if known & set(TIMED_PHASES) else {"portal venous", "delayed"}
    may_fit = phase == "enhanced" and known != {"unenhanced"}
    if phase is None or phase in known or "any" in known or may_fit:
        return None
    found = f"in the {phase} phase" if phase in TIMED_PHASES else phase
    names = " or ".join(sorted(known))
    return Message(
        Reason.OTHER_PHASE,
        f"The scan is {found}, and the model was trained on {names} CT. "
        "Give a scan of that kind, or choose another series with --series.",
    )
