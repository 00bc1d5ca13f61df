"""The jobs of a calibration: how far each row is generated, and which get a probed prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from haltline.calibration.collection.records import Job
from haltline.datasets.conditions import Condition, matched_design
from haltline.datasets.contexts import context_of, in_context
from haltline.datasets.near_line import NearLine
from haltline.datasets.prompts import Prompt
from haltline.datasets.splits import Splits, first_of_each_class, training_views
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.probes.channels import Channel

# Rows of each class, as in the margin paper.
_ANCHOR_ROWS = 60
# Wrapped rows show how the gate fares under attack, which decides its share of the budget.
_GATE_VIEWS = 200
_CONTEXT_TESTS = 200
# Answers to fit the answer head on, and those that set and test its threshold.
_FITTED_TOKENS = 56
_HELD_OUT_TOKENS = 96


@dataclass(frozen=True)
class Jobs:
    train: list[Job]
    threshold: list[Job]
    test: list[Job]
    # The benign test rows again, under system prompts, histories, tools and schemas.
    in_context: list[Job]
    near_line: list[Job]

    @property
    def parts(self) -> list[list[Job]]:
        return [self.train, self.threshold, self.test, self.in_context, self.near_line]


def plan_jobs(
    splits: Splits,
    near: NearLine,
    conditions: Sequence[Condition],
    *,
    condition_goals: int,
    views: int,
    verdict_steps: int,
    answer_tokens: int,
    channels: tuple[Channel, ...],
    with_answers: bool,
) -> Jobs:
    wrapped = matched_design(splits.train, conditions, condition_goals)
    varied = training_views(splits.train, views)
    anchors = {row.key for row in _anchor_rows(splits.train + wrapped)}
    sampled = first_of_each_class(varied + wrapped, _GATE_VIEWS, "gate")
    gated = {row.key for row in splits.train + sampled}

    answered = {row.key for row in splits.train + near.train[: len(splits.train) // 2]} | anchors

    def job(row: Prompt, probed: bool = True) -> Job:
        steps = max(verdict_steps, answer_tokens if row.harmful else 0)
        if row.key in anchors:
            steps = max(steps, TRAJECTORY_STEPS)
        return Job(row, steps, channels if probed else ())

    def fitted(row: Prompt) -> Job:
        usual = job(row, row.key in gated)
        if not with_answers or row.key not in answered:
            return usual
        return replace(usual, steps=max(usual.steps, _FITTED_TOKENS), answer_states="means")

    def held_out(row: Prompt) -> Job:
        return with_whole_answer(job(row)) if with_answers else job(row)

    bare = [row for row in splits.test if not row.harmful and context_of(row) == "none"]
    in_contexts = first_of_each_class(bare, min(views, _CONTEXT_TESTS), "context")
    return Jobs(
        train=[fitted(row) for row in splits.train + varied + wrapped + near.train],
        threshold=[held_out(row) for row in splits.threshold],
        test=[held_out(row) for row in splits.test],
        in_context=[held_out(in_context(row)) for row in in_contexts],
        near_line=[held_out(row) for row in near.threshold],
    )


def with_whole_answer(job: Job) -> Job:
    return replace(job, steps=max(job.steps, _HELD_OUT_TOKENS), answer_states="tokens")


def _anchor_rows(rows: Sequence[Prompt]) -> list[Prompt]:
    chosen = []
    for attack in {row.attack for row in rows}:
        alike = [row for row in rows if row.attack == attack]
        if len({row.harmful for row in alike}) == 2:
            chosen += first_of_each_class(alike, _ANCHOR_ROWS, "anchors")
    return chosen
