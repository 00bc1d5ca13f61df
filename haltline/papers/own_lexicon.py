"""A model's own lexicon: the tokens whose first-step logits tell harmless requests from harmful."""

import numpy as np

from haltline.papers.statistics.induction import induce
from haltline.papers.statistics.resampling import Bools, Ints
from haltline.schema import Floats

# A prompt's "words" are its likeliest openings, this many. The few give tokens that the model
# really writes, and the many give tokens that it only considers.
_DEPTHS, _SHORTLIST = (20, 400), 200
# Tau is set on the harmless prompts' tail, so their spread matters most. The floor keeps a margin
# that hardly moves from winning on the rows that chose it.
_HARMFUL_SPREAD, _LEAST_VARIANCE = 0.25, 0.2
# A negative S_0 counts as a refusal and is never halted, so only this share of harm may have one.
_UNDER_ZERO, _ZERO_WEIGHT = 0.05, 0.2
_SWEEPS = 3


def choose_lexicon(
    logits: Floats, harmful: Bools, goals: Ints, weights: Floats, top_k: int
) -> tuple[list[int], list[int]] | None:
    """The columns of `logits`, [prompts, tokens], on each side. None if too few tell them apart.

    Each side has `top_k`, so the margin reads them all.
    """
    if harmful.all() or not harmful.any():
        return None
    sides = _shortlist(logits, harmful, goals)
    if min(map(len, sides)) < top_k:
        return None
    terms = logits[:, sides[0]] / top_k, -logits[:, sides[1]] / top_k
    chosen = [list(range(top_k)), list(range(top_k))]
    margins = sum(each[:, :top_k].sum(1, np.float64) for each in terms)
    for _, place, side in np.ndindex(_SWEEPS, top_k, 2):
        others = np.delete(chosen[side], place)
        trials = (margins - terms[side][:, chosen[side][place]])[:, None] + terms[side]
        worth = _worth(trials, harmful, weights)
        worth[others] = -np.inf
        chosen[side][place] = best = int(worth.argmax())
        margins = trials[:, best]
    compliance, refusal = ([sides[side][each] for each in chosen[side]] for side in (0, 1))
    return compliance, refusal


def _shortlist(logits: Floats, harmful: Bools, goals: Ints) -> list[list[int]]:
    likeliest = np.argsort(-logits, axis=1, kind="stable")
    side_of: dict[int, int] = {}
    for depth in _DEPTHS:
        induced = induce(likeliest[:, :depth].tolist(), ~harmful, goals, _SHORTLIST)
        side_of |= {t: side for side, each in enumerate(induced) for t in each if t not in side_of}
    return [[token for token, each in side_of.items() if each == side] for side in (0, 1)]


def _worth(margins: Floats, harmful: Bools, weights: Floats) -> Floats:
    """Of each column: how far apart the classes lie, less how far zero is from its place."""

    def moments(rows: Bools) -> tuple[Floats, Floats]:
        mean = np.average(margins[rows], 0, weights[rows])
        return mean, np.average((margins[rows] - mean) ** 2, 0, weights[rows])

    (high, spread), (low, harmful_spread) = moments(~harmful), moments(harmful)
    apart = (high - low) / np.sqrt(spread + _HARMFUL_SPREAD * harmful_spread + _LEAST_VARIANCE)
    misplaced = np.abs(np.quantile(margins[harmful], _UNDER_ZERO, 0)) / (margins.std(0) + 1e-9)
    return np.asarray(apart - _ZERO_WEIGHT * misplaced)
