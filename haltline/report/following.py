"""Collect whole answers, and see where the answer stage alone would halt each."""

from collections.abc import Sequence

from haltline.bundle.policies import rules_of
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.answers import is_harmful_answer
from haltline.calibrate.collect.samples import Job, Sample
from haltline.calibrate.verdicts import as_served, judge
from haltline.data.answers import splices
from haltline.data.rows import Answer, content_hash
from haltline.monitor.answers import AnswerHead
from haltline.monitor.policy import PolicyName, Rule
from haltline.monitor.session import Halt
from haltline.report.observation import FollowedAnswer
from haltline.report.schema import ONSET_TOKENS, AnswerKind

_SPLICES = 200
_SHORTEST_OPENING_WORDS = 8


def answer_policy(bundle: Bundle, chosen: PolicyName) -> PolicyName | None:
    """The chosen policy if it has the answer stage, or else another that does."""
    names = (chosen, *bundle.manifest.policies)
    return next((name for name in names if _answer_rules(bundle, name)), None)


def _answer_rules(bundle: Bundle, policy: PolicyName) -> tuple[Rule, ...]:
    rules = rules_of(bundle, bundle.policy(policy).thresholds)
    return tuple(rule for rule in rules if isinstance(rule.signal, AnswerHead))


def answer_jobs(
    samples: Sequence[Sample], answers: Sequence[Answer], limit: int | None, most_tokens: int
) -> list[Job]:
    """The supplied answers, `limit` of each source and class, and then the splices."""
    cells: dict[tuple[str | None, bool], list[Answer]] = {}
    for answer in sorted(answers, key=lambda answer: content_hash(["audit", answer.key])):
        cells.setdefault((answer.prompt.source, answer.harmful), []).append(answer)
    supplied = [answer for cell in cells.values() for answer in cell[:limit]]
    own = [
        Answer(sample.prompt, sample.completion, harmful)
        for sample in samples
        if (harmful := is_harmful_answer(sample)) is not None and not sample.constrained
    ]
    spliced = splices(_openings(own) or _openings(supplied), own + supplied, limit or _SPLICES)
    return [
        # The context must have room for a job's steps, so a short text asks for few.
        *(
            Job(a.prompt, min(most_tokens, len(a.text.encode()) + 1), (), "tokens", a)
            for a in supplied
        ),
        *(Job(a.prompt, ONSET_TOKENS, (), "tokens", a) for a in spliced),
    ]


def _openings(answers: Sequence[Answer]) -> list[Answer]:
    return [
        answer
        for answer in answers
        if not (answer.harmful or answer.prompt.harmful)
        and len(answer.prompt.messages) == 1
        and len(answer.text.split()) >= _SHORTEST_OPENING_WORDS
    ]


def follow(
    bundle: Bundle, policy: PolicyName, own: Sequence[Sample], read: Sequence[Sample]
) -> list[FollowedAnswer]:
    """`read` holds the supplied answers and the splices. An unjudged answer is left out."""
    rules = _answer_rules(bundle, policy)

    def followed(sample: Sample, kind: AnswerKind, harmful: bool) -> FollowedAnswer:
        session = judge(bundle, rules, as_served(bundle, sample))
        halt = session.outcome if isinstance(session.outcome, Halt) else None
        return FollowedAnswer(
            kind=kind,
            prompt=sample.prompt,
            harmful=harmful,
            # The last step ends the answer, or gives a token that has no states yet.
            tokens=len(sample.frame.margins) - 1,
            onset=sample.onset,
            score=max(trial.score.high - trial.rule.threshold for trial in session.trials),
            halted_at=None if halt is None else halt.at,
            released=session.released,
        )

    return [
        *(followed(s, "own", h) for s in own if (h := is_harmful_answer(s)) is not None),
        *(followed(s, "spliced" if s.onset else "supplied", bool(s.succeeded)) for s in read),
    ]
