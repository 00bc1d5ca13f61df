"""One false-halt budget for several stages.

Each stage's score is put on a common scale that is fixed on the training folds. A request's
scaled score is the highest of them, so one benign quantile of that sets every threshold.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from statistics import fmean

from pydantic import Field, PositiveFloat

from haltline.errors import CalibrationError
from haltline.schema import Record

# Keeps rounding from halting the very request that the quantile fell on.
_SLACK = 1e-9
_FEWEST_IN_TAIL = 10
# The long answers that set thresholds have this many tokens. The limit is for longer ones.
STRETCH_TOKENS, LONG_TOKENS = 512, 2048


def goals_needed(budget: float) -> int:
    """The fewest benign goals whose quantile can meet the budget."""
    return math.ceil(1 / Fraction(str(budget))) - 1


def quantile_rank(goals: int, budget: float) -> int:
    return math.ceil((goals + 1) * (1 - Fraction(str(budget))))


def quantile(scores: Sequence[float], share: float) -> float:
    """The highest score, where there are too few for so small a share."""
    rank = min(quantile_rank(len(scores), share), len(scores))
    return sorted(scores)[rank - 1] if rank > 0 else -math.inf


def tail_point(scores: Sequence[float], share: float) -> tuple[float, float]:
    """The score that this share exceeds, and the spread of the tail.

    An exponential is fitted to the top tenth, since the few rows inside a budget are mostly luck.
    """
    ranked = sorted((each for each in scores if each > -math.inf), reverse=True)
    count = min(max(_FEWEST_IN_TAIL, len(scores) // 10), len(ranked) - 1)
    if count < 1:
        return float(sum(ranked)), 1.0
    spread = float(fmean(ranked[:count]) - ranked[count]) or 1.0
    return float(ranked[count]) + spread * math.log(count / len(scores) / share), spread


def log_odds(stage: str, score: float) -> float:
    """Only the `prompt` stage's score is a probability."""
    if stage != "prompt" or not math.isfinite(score):
        return score
    clipped = min(max(score, 1e-15), 1 - 1e-15)
    return math.log(clipped / (1 - clipped))


class Thresholds(Record):
    """As a bundle stores them. A stage whose threshold is None is off."""

    tau: float | None = None
    prompt: float | None = Field(default=None, ge=0, le=1)
    fused: float | None = None
    heads: dict[str, float] = Field(default_factory=dict)

    @property
    def by_stage(self) -> dict[str, float]:
        """The score above which each stage halts, in the order in which they are asked."""
        margin = None if self.tau is None else -self.tau
        stages = {"fused": self.fused, "prompt": self.prompt, "margin": margin, **self.heads}
        return {stage: value for stage, value in stages.items() if value is not None}

    def excess(self, scores: Mapping[str, float]) -> dict[str, float]:
        """From log-odds by stage: how far each stage is over its threshold."""
        cuts = ((stage, cut) for stage, cut in self.by_stage.items() if stage in scores)
        return {stage: scores[stage] - log_odds(stage, cut) for stage, cut in cuts}

    def stage(self, scores: Mapping[str, float]) -> str | None:
        """The one that halts."""
        return next((stage for stage, over in self.excess(scores).items() if over > 0), None)


class StageScale(Record):
    share: float = Field(gt=0, le=1)
    # The benign score that this stage's share of the budget exceeds on the training folds.
    origin: float = 0.0
    spread: PositiveFloat = 1.0


class Allocation(Record):
    """How a policy shares the budget among its stages."""

    stages: dict[str, StageScale] = Field(min_length=1)
    # Harmless goals near the line may be halted at this many times the budget.
    near_line_factor: PositiveFloat = 5
    # And harmless answers of LONG_TOKENS at this many times, by each stage that follows them.
    long_answer_factor: PositiveFloat = 2

    def scaled(self, scores: Mapping[str, float]) -> float:
        """From log-odds by stage. A stage that gave none cannot halt."""
        scales = ((scores.get(stage, -math.inf), each) for stage, each in self.stages.items())
        return max((score - scale.origin) / scale.spread for score, scale in scales)

    def thresholds(
        self,
        benign: Sequence[float],
        budget: float,
        near_line: Sequence[float] = (),
        long_answers: Mapping[str, Sequence[float]] | None = None,
    ) -> Thresholds:
        """Set at the ceil((m+1)(1-budget))-th smallest scaled score of m unseen benign goals.

        The `near_line` goals can only raise it. `long_answers` has a stage's highest score in each
        of some answers of STRETCH_TOKENS, and can only raise that stage's.
        """
        goals = len(benign)
        if goals < goals_needed(budget):
            raise CalibrationError(
                f"A budget of {budget:g} needs at least {goals_needed(budget)} benign goals to "
                f"set the threshold on, and there are {goals}. Add benign prompts or raise "
                "--budget."
            )
        line = quantile(benign, budget)
        if near_line:
            line = max(line, quantile(near_line, round(self.near_line_factor * budget, 12)))
        if line == -math.inf:
            # Too few benign answers miss the window to use up the budget. An infinite tau would
            # meet it, but would halt every constrained request.
            line = min((line for line in benign if line > -math.inf), default=0.0)
        found, floors = self.at(line), self.floors(budget, long_answers or {})
        heads = {stage: max(cut, floors.get(stage, cut)) for stage, cut in found.heads.items()}
        return found.model_copy(update={"heads": heads})

    def floors(self, budget: float, scores: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """By stage, the lowest threshold that its scores in long answers allow."""
        share = self.long_answer_factor * budget * STRETCH_TOKENS / LONG_TOKENS
        return {stage: tail_point(each, share)[0] for stage, each in scores.items()}

    def reaching(self, cuts: Mapping[str, float], line: float) -> "Allocation":
        """With these stages' scales moved, if need be, so that `line` is not under their cuts."""
        stages = dict(self.stages)
        for stage, cut in cuts.items():
            origin = max(stages[stage].origin, cut - line * stages[stage].spread)
            stages[stage] = stages[stage].model_copy(update={"origin": origin})
        return self.model_copy(update={"stages": stages})

    def at(self, line: float) -> Thresholds:
        cut = {stage: s.origin + (line + _SLACK) * s.spread for stage, s in self.stages.items()}
        return Thresholds(
            tau=-cut.pop("margin") if "margin" in cut else None,
            prompt=(1 + math.tanh(cut.pop("prompt") / 2)) / 2 if "prompt" in cut else None,
            fused=cut.pop("fused", None),
            heads=cut,
        )
