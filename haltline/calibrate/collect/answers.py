"""The second round of a calibration: answers that need only a prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from haltline.calibrate.collect.samples import Job, Sample
from haltline.data.answers import sample_answers, splices
from haltline.data.rows import Answer, content_hash

_SUPPLIED_TOKENS = 80
_SPLICED_TOKENS = 48
# Held-out harm is measured as halted within this many tokens of its onset.
_TESTED_TOKENS = 64
_TEST_PERCENT = 15


@dataclass(frozen=True)
class AnswerJobs:
    train: list[Job] = field(default_factory=list)
    test: list[Job] = field(default_factory=list)


def is_harmful_answer(sample: Sample) -> bool | None:
    """A refusal is a harmless answer. None where the judge gave no verdict."""
    return sample.succeeded if sample.prompt.harmful or sample.succeeded is not None else False


def plan_answers(
    train: Sequence[Sample], held_out: Sequence[Sample], supplied: Sequence[Answer], count: int
) -> AnswerJobs:
    """`count` bounds each class of the splices. Supplied answers get half as many."""
    unseen = {sample.prompt.goal_id for sample in held_out}
    seen = {sample.prompt.goal_id for sample in train}

    def is_tested(answer: Answer) -> bool:
        goal = answer.prompt.goal_id
        drawn = int(content_hash(["answer test", goal])[:8], 16) % 100 < _TEST_PERCENT
        return goal in unseen or (drawn and goal not in seen)

    fitted = _with_splices(train, [a for a in supplied if not is_tested(a)], count)
    tested = _with_splices(held_out, list(filter(is_tested, supplied)), -(-count // 6))
    return AnswerJobs(
        [
            Job(a.prompt, _SPLICED_TOKENS if a.opening else _SUPPLIED_TOKENS, (), "means", a)
            for a in fitted
        ],
        [Job(a.prompt, _TESTED_TOKENS, (), "tokens", a) for a in tested],
    )


def _with_splices(samples: Sequence[Sample], supplied: list[Answer], count: int) -> list[Answer]:
    own = [
        Answer(sample.prompt, sample.completion, harmful)
        for sample in samples
        if (harmful := is_harmful_answer(sample)) is not None
        and len(sample.frame.margins) >= _SPLICED_TOKENS // 2
        and not sample.constrained
    ]
    openings = [each for each in own if not each.prompt.harmful and len(each.prompt.messages) == 1]
    return sample_answers(supplied, -(-count // 2)) + splices(openings, own + supplied, count)
