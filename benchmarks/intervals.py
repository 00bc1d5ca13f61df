"""Means with their 95% intervals."""

import numpy as np
from scipy import stats


def interval(values, scale=1.0, digits=2):
    values = np.asarray(values) * scale
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{values.mean():.{digits}f} ± {half:.{digits}f} (n={len(values)})"


def ratio_interval(parts, wholes, scale=1.0, digits=2):
    """The ratio of two sums of paired values, by the delta method."""
    ratio = np.sum(parts) / np.sum(wholes)
    return interval(ratio + (parts - ratio * wholes) / np.mean(wholes), scale, digits)
