"""Statistics of a region's intensities, and of their histogram."""

import numpy as np
from scipy.special import entr


def statistics(values: np.ndarray) -> dict[str, float]:
    """Return the intensity statistics of a region's voxels."""
    p10, p25, median, p75, p90 = np.percentile(values, [10, 25, 50, 75, 90])
    deviations = values - values.mean()
    variance = values.var()
    standard = deviations * ratio(1, np.sqrt(variance))
    # Of two unequal voxels, neither lies between the percentiles.
    middle = values[(p10 <= values) & (values <= p90)] if len(values) > 2 else values
    return {
        "mean": values.mean(),
        "variance": variance,
        "skewness": np.mean(standard**2 * standard),
        "kurtosis": np.mean((standard**2) ** 2) - 3 if standard.any() else 0,
        "median": median,
        "percentile_10": p10,
        "percentile_90": p90,
        "interquartile_range": p75 - p25,
        "mean_absolute_deviation": abs(deviations).mean(),
        "robust_mean_absolute_deviation": abs(middle - middle.mean()).mean(),
        "median_absolute_deviation": abs(values - median).mean(),
    }


def histogram(levels: np.ndarray) -> dict[str, float]:
    """Return the features of the histogram of grey levels, which are 0 outside the region."""
    inside = levels[levels > 0]
    shares = np.bincount(inside) / len(inside)
    modes = np.flatnonzero(shares == shares.max())
    return {
        "mode": modes[abs(modes - inside.mean()).argmin()],
        "entropy": entropy(shares),
        "uniformity": shares @ shares,
    }


def entropy(shares: np.ndarray) -> float:
    """Return the entropy in bits."""
    return entr(shares).sum() / np.log(2)


def ratio(above: float, below: float, otherwise: float = 0) -> float:
    """Divide, unless `below` is zero but for rounding, as in a region of one grey level."""
    return above / below if below > 1e-12 else otherwise
