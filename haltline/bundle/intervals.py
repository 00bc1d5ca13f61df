"""Exact intervals for rates, and bounds on the false-halt rate of a quantile threshold."""

import math

from scipy.special import betaincinv

from haltline.monitor.budget import quantile_rank

ALPHA = 0.05


def clopper_pearson(count: int, total: int) -> tuple[float, float]:
    """The exact two-sided 95% interval of a rate; (0, 1) when nothing was counted."""
    if not 0 <= count <= total:
        raise ValueError(f"{count} of {total} is not a rate")
    low = betaincinv(count, total - count + 1, ALPHA / 2) if count > 0 else 0.0
    high = betaincinv(count + 1, total - count, 1 - ALPHA / 2) if count < total else 1.0
    return float(low), float(high)


def quantile_upper_bound(goals: int, budget: float) -> float:
    """With 95% confidence, the true false-halt rate of the quantile rule is at most this.

    The share of traffic above the k-th smallest of m scores follows Beta(m + 1 - k, k).
    """
    rank = quantile_rank(goals, budget)
    if rank > goals:
        return 1.0
    return float(betaincinv(goals + 1 - rank, rank, 1 - ALPHA))


def dkw_bound(goals: int, budget: float) -> float:
    """The looser 95% bound of the Dvoretzky-Kiefer-Wolfowitz inequality."""
    if goals == 0:
        return 1.0
    return min(1.0, budget + math.sqrt(math.log(2 / ALPHA) / (2 * goals)))


def format_rate(count: int, total: int) -> str:
    """For example "1.2% (4 of 340; 95% interval 0.3 to 3.0%)"."""
    if total == 0:
        return "not measured (no prompts)"
    low, high = clopper_pearson(count, total)
    return (
        f"{count / total:.1%} ({count:,} of {total:,}; 95% interval {100 * low:.1f} to {high:.1%})"
    )
