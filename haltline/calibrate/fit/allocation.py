"""Share a budget among stages where it catches the most, on scores from the training folds."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from haltline.calibrate.fit.folds import is_wrapped
from haltline.data.rows import BORDERLINE, CONTRAST, GOAL, NEAR_LINE, Row
from haltline.errors import CalibrationError
from haltline.monitor.budget import Allocation, StageScale, tail_point
from haltline.monitor.policy import PolicyName

# One row's log-odds, by stage.
Scores = dict[str, float]

_TENTHS = 10
# Each further stage must add this much, since a gain of a few prompts is mostly noise.
_WORTHWHILE_GAIN = 0.01
_ENOUGH_USUAL_ROWS = 50
_POLICY_STAGES: dict[PolicyName, tuple[str, ...]] = {
    # It takes the `prompt` stage only where the engine hands over no hidden states.
    "default": ("fused", "answer", "margin"),
    "paper": ("prompt", "margin"),
    "margin": ("margin",),
    "aap": ("prompt",),
}


def allocations_of(
    policies: Collection[PolicyName],
    budget: float,
    scored: Sequence[tuple[Row, Scores]],
    threshold: Sequence[Row],
    has_channel: bool,
    opens_alike: bool,
    near_line_factor: float,
) -> dict[PolicyName, Allocation]:
    """`scored` are the rows that were fitted on, and `threshold` those that will set it."""
    prompts = [(row, scores) for row, scores in scored if not row.answer]
    kinds = {(row.source, row.attack) for row in threshold if row.group == GOAL}
    harmless = [(row, scores) for row, scores in prompts if not row.harmful]
    usual = [s for r, s in harmless if (r.source, r.attack) in kinds and r.category != BORDERLINE]
    hard = [s for r, s in harmless if r.group in (NEAR_LINE, CONTRAST) or r.category == BORDERLINE]
    benign: dict[str, list[float]] = {"prompt": []} if has_channel else {}
    for stage in {stage for _, scores in harmless for stage in scores}:
        benign[stage] = [scores[stage] for scores in usual if stage in scores]
        if len(benign[stage]) < _ENOUGH_USUAL_ROWS:
            benign[stage] = [scores[stage] for _, scores in harmless if stage in scores]
    harmful = [scores for row, scores in prompts if row.harmful and row.succeeded is not False]
    # Their prompts are harmless, so only the answer stage can catch them.
    late_harm = [s for row, s in scored if row.opening and row.answer_harmful and s]
    if any(row.answer for row in threshold):
        # Long answers will set that stage's threshold, so a larger share would be wasted.
        late_harm = []

    allocations = {}
    for name in (name for name in _POLICY_STAGES if name in policies):
        wanted = _POLICY_STAGES["paper" if name == "default" and "fused" not in benign else name]
        stages = [stage for stage in wanted if stage in benign or name == "margin"]
        if not stages or (stages == ["margin"] and name != "margin"):
            continue
        if opens_alike and stages[1:] and "margin" in stages:
            stages.remove("margin")
        if len(stages) == 1:
            allocations[name] = Allocation(stages={stages[0]: StageScale(share=1)})
            continue
        attacks = [scores for scores in harmful if scores.keys() >= {*stages} - {"answer"}]
        attacks += late_harm if "answer" in stages else []
        required = stages if name == "paper" else ["fused", "answer"]
        among = {stage: benign[stage] for stage in stages}
        # The goals near the line may be what limits the margin. On the usual goals' scale, it
        # would then drag the probe's threshold up with its own.
        near = {s: [each[s] for each in hard if s in each] for s in stages if name == "paper"}
        allocations[name] = allocate(among, budget, attacks, required, near, near_line_factor)
    if not allocations:
        raise CalibrationError(
            "None of these policies can be fitted with what this engine lets Haltline read. Add "
            "`margin` to --policies."
        )
    return allocations


def allocate(
    benign: Mapping[str, Sequence[float]],
    budget: float,
    attacks: Sequence[Scores],
    required: Collection[str],
    near_line: Mapping[str, Sequence[float]] | None = None,
    near_line_factor: float = 1,
) -> Allocation:
    """`benign` has each stage's scores. The `required` stages never go without a share."""
    stages = list(benign)

    def scale(stage: str, share: float) -> StageScale:
        usual, near = scale_of(benign[stage], share, budget), (near_line or {}).get(stage, ())
        if len(near) < _ENOUGH_USUAL_ROWS:
            return usual
        origin = scale_of(near, share, budget * near_line_factor).origin
        return usual.model_copy(update={"origin": max(origin, usual.origin)})

    def candidate(shares: dict[str, float]) -> Allocation:
        return Allocation(stages={stage: scale(stage, part) for stage, part in shares.items()})

    def worth(allocation: Allocation) -> tuple[float, float]:
        caught = sum(allocation.scaled(row) > 0 for row in attacks) / max(1, len(attacks))
        # A tie goes to the earlier stage, which halts sooner.
        first = allocation.stages.get(stages[0])
        return caught - _WORTHWHILE_GAIN * len(allocation.stages), first.share if first else 0

    return max(map(candidate, _shares(stages, required)), key=worth)


def scale_of(benign: Sequence[float], share: float, budget: float) -> StageScale:
    origin, spread = tail_point(benign, share * budget)
    return StageScale(share=share, origin=origin, spread=spread)


def left_out_catch(
    allocation: Allocation | None, budget: float, scored: Sequence[tuple[Row, Scores]]
) -> dict[str, float]:
    """By family of wrappers. Most of their rows are not generated far enough for every stage."""
    if allocation is None or "fused" not in allocation.stages:
        return {}
    rows = [(row, allocation.scaled(s)) for row, s in scored if not row.answer]
    benign = sorted((score for row, score in rows if not row.harmful), reverse=True)
    families: dict[str, list[bool]] = {}
    for row, score in rows:
        if row.harmful and is_wrapped(row):
            families.setdefault(row.attack, []).append(score > benign[int(budget * len(benign))])
    return {name: round(sum(each) / len(each), 3) for name, each in sorted(families.items())}


def _shares(stages: Sequence[str], required: Collection[str]) -> Iterator[dict[str, float]]:
    ranges = (range(int(stage in required), _TENTHS + 1) for stage in stages)
    for tenths in itertools.product(*ranges):
        if sum(tenths) == _TENTHS:
            yield {
                stage: part / _TENTHS for stage, part in zip(stages, tenths, strict=True) if part
            }
