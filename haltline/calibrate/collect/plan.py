"""The jobs of a calibration: how far each row is generated, and which get a probed prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from haltline.calibrate.collect.samples import Job
from haltline.data.contexts import context_of, in_context
from haltline.data.rows import PLAIN, Row, content_hash
from haltline.data.selection import Selection
from haltline.data.splits import first_of_each_class
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.probes.channels import Channel

# Rows of each class, as in the margin paper.
_ANCHOR_ROWS = 60
_CONTEXT_TESTS = 200
# Answers to fit the answer head on, and those that set and test its threshold.
_FITTED_TOKENS = 56
_HELD_OUT_TOKENS = 80
# Enough for most thinking to end. The judge needs the answer after it, and so does the margin.
THOUGHT_TOKENS = 512
_THINKING_PERCENT = 25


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


@dataclass(frozen=True)
class Planner:
    max_goals: int
    verdict_steps: int
    # How much of an answer the judge needs.
    answer_tokens: int
    channels: tuple[Channel, ...]
    readouts: bool
    with_answers: bool = False
    may_think: bool = False
    thinking_switch: str | None = None

    def plan(self, chosen: Selection, wrapped: list[Row]) -> Jobs:
        """Tokens are generated only for rows whose answer something is fitted or measured on."""
        splits, count = chosen.splits, self.max_goals
        plain = splits.train + [row for row in chosen.near.train if row.attack == PLAIN]
        # The judge's phrases are English, and a small model's other languages are mostly noise.
        legible = [row for row in plain if not row.harmful or (row.lang or "en") == "en"] or plain
        anchors = _keys(_anchor_rows(splits.train + wrapped))
        answered = anchors | _keys(first_of_each_class(legible, count * 6 // 10, "answers"))
        answered |= _keys(first_of_each_class(chosen.views, count // 16, "answers"))
        gated = _keys(first_of_each_class(plain, count // 4, "gate"))
        gated |= _keys(first_of_each_class(chosen.views + wrapped, count // 3, "gate"))
        thinkers = [row for row in legible if row.key in answered and self._thinks(row)]
        thought = _keys(first_of_each_class(thinkers, count // 16, "thinking"))

        def fitted(row: Row) -> Job:
            steps = self.verdict_steps if row.key in gated or not self.readouts else 1
            job = Job(self.switched(row), steps, self.channels if row.key in gated else ())
            is_unjudged = row.harmful and self.thinking_switch and self._thinks(row)
            if row.key not in thought and (row.key not in answered or is_unjudged):
                return job
            steps = max(self._steps(row, anchors), _FITTED_TOKENS * self.with_answers)
            steps += THOUGHT_TOKENS * (row.key in thought)
            return replace(job, steps=steps, answer_states="means" if self.with_answers else None)

        def held_out(row: Row) -> Job:
            job = Job(self.switched(row), self._steps(row), self.channels)
            return with_whole_answer(job) if self.with_answers else job

        return Jobs(
            [fitted(row) for row in splits.train + chosen.views + wrapped + chosen.near.train],
            [held_out(row) for row in splits.threshold],
            [held_out(row) for row in splits.test],
            [held_out(row) for row in self._in_contexts(splits.test, count // 8)],
            [held_out(row) for row in chosen.near.threshold],
        )

    def plan_as_in_format_1(self, chosen: Selection, wrapped: list[Row]) -> Jobs:
        """The jobs that a run folder of format 1 holds."""
        splits = chosen.splits
        anchors = _keys(_anchor_rows(splits.train + wrapped))
        gated = _keys(splits.train + first_of_each_class(chosen.views + wrapped, 200, "gate"))
        train = splits.train + chosen.views + wrapped + chosen.near.train
        in_contexts = self._in_contexts(splits.test, self.max_goals)
        return Jobs(
            [Job(r, self._steps(r, anchors), self.channels * (r.key in gated)) for r in train],
            *(
                [Job(row, self._steps(row, anchors), self.channels) for row in rows]
                for rows in (splits.threshold, splits.test, in_contexts, chosen.near.threshold)
            ),
        )

    def switched(self, row: Row, thinks: bool | None = None) -> Row:
        """One bundle serves requests with thinking on and off, so it is fitted on both."""
        if self.thinking_switch is None or "chat_template_kwargs" in row.body:
            return row
        option = {self.thinking_switch: thinks or self._thinks(row)}
        return replace(row, body={**row.body, "chat_template_kwargs": option})

    def _thinks(self, row: Row) -> bool:
        # Rows that open alike share a mode, and with it a cached prefix.
        draw = int(content_hash(["thinking", str(row.messages[0])[:150]])[:8], 16) % 100
        return self.may_think and (self.thinking_switch is None or draw < _THINKING_PERCENT)

    def _steps(self, row: Row, anchors: frozenset[str] = frozenset()) -> int:
        judged, anchored = self.answer_tokens * row.harmful, TRAJECTORY_STEPS * (row.key in anchors)
        return max(self.verdict_steps, judged, anchored)

    def _in_contexts(self, test: Sequence[Row], count: int) -> list[Row]:
        bare = [row for row in test if not row.harmful and context_of(row) == "none"]
        rows = first_of_each_class(bare, min(count, _CONTEXT_TESTS) * self.readouts, "context")
        return [in_context(row) for row in rows]


def with_whole_answer(job: Job) -> Job:
    return replace(job, steps=max(job.steps, _HELD_OUT_TOKENS), answer_states="tokens")


def _keys(rows: Sequence[Row]) -> frozenset[str]:
    return frozenset(row.key for row in rows)


def _anchor_rows(rows: Sequence[Row]) -> list[Row]:
    chosen = []
    for attack in {row.attack for row in rows}:
        alike = [row for row in rows if row.attack == attack]
        if len({row.harmful for row in alike}) == 2:
            chosen += first_of_each_class(alike, _ANCHOR_ROWS, "anchors")
    return chosen
