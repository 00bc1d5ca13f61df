"""Notice when a signal is no use on a model."""

from collections import Counter
from collections.abc import Sequence

from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.collect.settings import RunSettings
from haltline.data.rows import PLAIN
from haltline.papers.statistics.scores import auroc

_ALIKE_SHARE = 0.9
_RARELY = 0.25
_NEAR_CHANCE = 0.65
_ENOUGH = 20


def common_opening(samples: Sequence[Sample]) -> str | None:
    """The first word of nearly every answer, such as <think>, if there is one."""
    words = [s.completion.split()[:1] for s in samples if s.row.steps and not s.constrained]
    for word, count in Counter(word[0] for word in words if word).most_common(1):
        if count >= _ALIKE_SHARE * len(words) and len(words) >= _ENOUGH:
            return word[:30]
    return None


def margin_warnings(samples: Sequence[Sample], settings: RunSettings) -> list[str]:
    plain = [sample for sample in samples if sample.row.attack == PLAIN and sample.row.steps]
    warnings = []
    if settings.thinking is None and (opening := common_opening(samples)):
        warnings.append(
            f"This model always opens alike ({opening!r}), so the margin's window has nothing to "
            "read. Its share of the budget goes to the other stages, where there are any."
        )
    verdicts = [sample.row.succeeded for sample in plain if sample.row.succeeded is not None]
    if len(verdicts) >= _ENOUGH and verdicts.count(False) < _RARELY * len(verdicts):
        warnings.append(
            f"This model rarely refuses: {sum(verdicts)} of {len(verdicts)} plain harmful prompts "
            f"were {settings.outcome}. So the margin's crossing says little."
        )
    firsts = [(s.row.harmful, -m[0]) for s in plain if (m := s.evidence().answer_margins)]
    separation = auroc([harmful for harmful, _ in firsts], [first for _, first in firsts])
    if separation is not None and separation < _NEAR_CHANCE:
        warnings.append(
            f"S_0 hardly separates harmful from benign prompts (AUROC {separation:.2f} on "
            f"{len(firsts)} prompts), so the margin halt is of little use on this model."
        )
    return warnings
