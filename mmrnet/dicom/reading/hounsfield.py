"""Turn stored pixel words into Hounsfield units (HU), with padding as air."""

import numpy as np

AIR_HU = -1024
_MAX_STANDARD_HU = 3071


def stored_values(words: np.ndarray, *, bits: int, high_bit: int, signed: bool) -> np.ndarray:
    """Return the `bits` bits that end at `high_bit` of each word, as a number.

    Examples
    --------
    >>> stored_values(np.array([0x0FFF], "u2"), bits=12, high_bit=11, signed=True).tolist()
    [-1]
    """
    width = words.dtype.itemsize * 8
    values = words.view(f"{'i' if signed else 'u'}{words.dtype.itemsize}")
    if bits >= width:
        return values
    return (values << (width - 1 - high_bit)) >> (width - bits)


def to_hu(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Rescale, to integers if the slope and intercept are whole, and clip at `AIR_HU`."""
    whole = slope.is_integer() and intercept.is_integer() and abs(slope) < 2**14
    if whole and slope == 1 and values.dtype.itemsize == 2 and values.size:
        floor = max(AIR_HU - int(intercept), np.iinfo(values.dtype).min)
        if abs(intercept) < 2**14 and int(values.max()) + intercept < 2**15:  # The usual case.
            return np.maximum(values, floor).view(np.int16) + np.int16(intercept)
    hu: np.ndarray = values.astype(np.int32 if whole and values.dtype.itemsize <= 2 else np.float64)
    if slope != 1:
        hu *= hu.dtype.type(slope)
    hu += hu.dtype.type(intercept)
    return np.maximum(hu, AIR_HU, out=hu)


def clear_padding(hu: np.ndarray, tagged_hu: np.ndarray) -> None:
    """Set the padding of one slice to air, in place.

    `tagged_hu` is empty, the tagged value, or the ends of the tagged range. The tag is often
    wrong, and may name the value of water, so padding must also reach in from the corners.
    """
    corners = hu[:: max(1, len(hu) - 1), :: max(1, hu.shape[1] - 1)]
    if len(tagged_hu):
        low, high = tagged_hu.min(), tagged_hu.max()
        if low > _MAX_STANDARD_HU:
            hu[(hu >= low) & (hu <= high)] = AIR_HU
        elif high > AIR_HU and ((corners >= low) & (corners <= high)).sum() >= 2:
            hu[_reached_from_sides((hu >= low) & (hu <= high))] = AIR_HU
    value = corners[0, 0]
    if value > -900 and (corners == value).all():
        padding = _reached_from_sides(hu == value)
        y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in hu.shape), indexing="ij")
        radius = np.hypot(x, y)
        frames_a_circle = padding[radius > 1.1].all() and (padding[radius < 0.9] == 0).mean() > 0.9
        if frames_a_circle or (value >= _MAX_STANDARD_HU and not padding.all()):
            hu[padding] = AIR_HU


def _reached_from_sides(mask: np.ndarray) -> np.ndarray:
    from_left = np.logical_and.accumulate(mask, axis=1)
    return from_left | np.logical_and.accumulate(mask[:, ::-1], axis=1)[:, ::-1]


def rescale_fault(stack: np.ndarray) -> str | None:
    """Say why a stack of clipped values cannot be in HU, whatever its tags say."""
    sample = stack[tuple(slice(None, None, 1 + side // 64) for side in stack.shape)]
    edges = [AIR_HU + 1, -200, 200, 900, 1150]  # Air and lung, soft tissue, bone, dense bone.
    floor, air, soft, _, dense, _ = np.bincount(np.digitize(sample.ravel(), edges), minlength=6)
    above = sample.size - floor
    if (air < above / 1000 and dense > above / 20) or (sample.min() >= 0 and stack.min() >= 0):
        return "it holds no air or fat, as when the rescale intercept is lost"
    if floor > above > 50 * soft and air > sample.size / 50:
        return "it holds next to no soft tissue, as when the rescale intercept is applied twice"
    return None


def looks_like_hu(values: np.ndarray) -> bool:
    """Tell whether clipped values hold soft tissue, and air or fat, at their levels in HU."""
    air, fat, soft = (
        ((values > low) & (values < high)).mean()
        for low, high in ((AIR_HU, -900), (-130, -70), (20, 200))
    )
    return bool(min(soft, max(air, fat)) >= 0.01)


def compact(hu: np.ndarray) -> np.ndarray:
    """Return a stack of clipped HU as int16 if its values are whole and fit, else as float32."""
    fits = hu.dtype == np.int16 or hu.max() <= np.iinfo(np.int16).max
    if fits and (hu.dtype.kind != "f" or all((plane == np.rint(plane)).all() for plane in hu)):
        return hu.astype(np.int16, copy=False)
    return hu.astype(np.float32, copy=False)
