"""Use the instance numbers of a stack to find missing images before it and after it."""

from collections.abc import Sequence

import numpy as np

from mmrnet.dicom.reading.series import Series

TOLERATED_IMAGES = 2  # A localiser or two may take numbers, and a lost slice is interpolated.


def instance_numbers(series: Series) -> np.ndarray | None:
    """Return the slices' numbers, or None unless they rise or fall along the stack."""
    if not series.frames or any(frame.instance is None for frame in series.frames):
        return None
    numbers = np.array([frame.instance for frame in series.frames])
    jumps = np.diff(numbers)
    return numbers if (jumps > 0).all() or (jumps < 0).all() else None


def absent_before(series: Series, others: Sequence[Series]) -> int:
    """Count the numbers before the first, back to 1 or to the last of another stack."""
    numbers = instance_numbers(series)
    if numbers is None:
        return 0
    lasts = [found.max() for found in map(instance_numbers, others) if found is not None]
    absent = numbers.min() - 1 - max((last for last in lasts if last < numbers.min()), default=0)
    return int(absent) if absent > TOLERATED_IMAGES else 0


def numbering_continues(series: Series, others: Sequence[Series]) -> bool:
    """Tell whether another pass of the same series takes up the numbering where this one ends."""
    numbers = instance_numbers(series)
    passes = [instance_numbers(one) for one in others if one.uid == series.uid]
    return numbers is not None and any(
        found is not None and found.min() == numbers.max() + 1 for found in passes
    )
