"""Choose the margin rule's w, as its tau is chosen: for the most catch under the budget."""

from collections.abc import Sequence

from haltline.calibrate.collect.samples import Sample
from haltline.data.rows import BORDERLINE, CONTRAST, NEAR_LINE
from haltline.monitor.budget import tail_point
from haltline.monitor.crossing import CrossingRule, MarginSignal

# A narrower window halts more of what the model was about to refuse, so it must add this much.
_WORTHWHILE_GAIN = 0.02


def best_rule(train: Sequence[Sample], widest: CrossingRule, budget: float) -> CrossingRule:
    readable = [sample for sample in train if sample.has_window(widest)]
    evidence = [(sample.row, sample.evidence()) for sample in readable]
    attacks = [each for row, each in evidence if row.harmful and row.succeeded is not False]
    usual = [
        each
        for row, each in evidence
        if not row.harmful and row.group not in (CONTRAST, NEAR_LINE) and row.category != BORDERLINE
    ]
    if not attacks or not usual:
        return widest
    catches = {}
    for window in range(1, widest.window + 1):
        signal = MarginSignal(widest.model_copy(update={"window": window}))
        cut, _ = tail_point([signal.read(each).high for each in usual], budget)
        catches[window] = sum(signal.read(each).high > cut for each in attacks) / len(attacks)
    enough = max(catches.values()) - _WORTHWHILE_GAIN
    window = max(each for each, catch in catches.items() if catch >= enough)
    return widest.model_copy(update={"window": window})
