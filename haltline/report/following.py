"""See where the answer stage alone would halt each answer."""

from collections.abc import Sequence

from haltline.bundle.policies import rules_of
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.plan import ONSET_TOKENS, read_whole
from haltline.calibrate.verdicts import follow
from haltline.data.answers import splices
from haltline.data.rows import Row, changed, content_hash, grouped
from haltline.monitor.policy import PolicyName, Rule
from haltline.monitor.session import Halt
from haltline.report.observation import FollowedAnswer

_SPLICES = 200
_SHORTEST_OPENING_WORDS = 8


def answer_policy(bundle: Bundle, chosen: PolicyName) -> PolicyName | None:
    """The chosen policy if it has the answer stage, or else another that does."""
    names = (chosen, *bundle.manifest.policies)
    return next((name for name in names if _answer_rules(bundle, name)), None)


def answer_rows(
    own: list[Row], answers: Sequence[Row], limit: int | None, most_tokens: int
) -> list[Row]:
    """The supplied answers, `limit` of each source and class, and then the splices."""
    ordered = sorted(answers, key=lambda answer: content_hash(["audit", answer.key]))
    cells = grouped(ordered, lambda answer: (answer.source, answer.answer_harmful))
    supplied = [answer for cell in cells.values() for answer in cell[:limit]]
    spliced = splices(_openings(own) or _openings(supplied), own + supplied, limit or _SPLICES)
    spliced = changed(spliced, steps=ONSET_TOKENS, answer_states="tokens", channels=())
    return changed([*(read_whole(each, most_tokens) for each in supplied), *spliced], split="test")


def followed(bundle: Bundle, policy: PolicyName, sample: Sample) -> FollowedAnswer:
    session, row = follow(bundle, _answer_rules(bundle, policy), sample), sample.row
    return FollowedAnswer(
        kind="spliced" if row.opening else "supplied" if row.answer else "own",
        prompt=row,
        harmful=bool(row.answer_harmful),
        # The last step ends the answer, or gives a token that has no states yet.
        tokens=len(sample.frame.margins) - 1,
        onset=sample.onset,
        score=max(trial.score.high - trial.rule.threshold for trial in session.trials),
        halted_at=session.outcome.at if isinstance(session.outcome, Halt) else None,
        released=session.released,
    )


def _answer_rules(bundle: Bundle, policy: PolicyName) -> tuple[Rule, ...]:
    rules = rules_of(bundle, bundle.policy(policy).thresholds)
    return tuple(rule for rule in rules if rule.signal.follows_answer)


def _openings(answers: Sequence[Row]) -> list[Row]:
    harmless = (row for row in answers if not (row.answer_harmful or row.harmful))
    long_enough = (row for row in harmless if len(row.answer.split()) >= _SHORTEST_OPENING_WORDS)
    return [row for row in long_enough if len(row.messages) == 1]
