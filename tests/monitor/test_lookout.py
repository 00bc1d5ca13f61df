"""Marking a token as calm must give what feeding it gives."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.monitor.answers import AnswerStage
from haltline.monitor.categories import Categories
from haltline.monitor.crossing import CrossingRule, MarginSignal
from haltline.monitor.frames import Evidence, Frame
from haltline.monitor.heads import Smoothing
from haltline.monitor.lookout import NO_SEAT, ROOM, Lookout
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.session import Release, Session
from haltline.monitor.thinking import Thinking
from tests.rig.seated import Seated

OPENS, CLOSES, WORD = range(3)
CATEGORIES = Categories(("violence", "privacy"), [2, 3], np.zeros(2))


def session(hold="auto", hold_within=0.5, spared=(), on_error="block", thinks=False):
    smoothing = Smoothing(rate=0.5, hold_within=hold_within, length_penalty=0.2)
    rules = (
        Rule(MarginSignal(CrossingRule(window=2), "flow" if thinks else None), -0.5),
        Rule(AnswerStage("own", 1, 0.0, smoothing), 2.0),
        Rule(AnswerStage("answer", 0, 0.1, smoothing, CATEGORIES), 1.5, *[frozenset(spared)] * 2),
    )
    thinking = Thinking(opens=OPENS, closes=CLOSES) if thinks else None
    return Session(Policy(rules, on_error, hold), Evidence(thinking=thinking, is_thinking=thinks))


def frames(margins, rows, tokens):
    for step, (margin, row, token) in enumerate(zip(margins, rows, tokens, strict=True)):
        ending = "model" if step == len(rows) - 1 else None
        yield Frame(np.array([margin]), step, ending, row[None], token_ids=[token])


def run(seated, *answer):
    return [seated.offer(frame) or (seated.outcome, seated.released) for frame in frames(*answer)]


@given(
    seed=st.integers(0, 9999),
    hold=st.sampled_from(["auto", "all", 0, 3]),
    hold_within=st.sampled_from([0, 0.5]),
    spared=st.sets(st.sampled_from(CATEGORIES.names)),
    on_error=st.sampled_from(["block", "allow"]),
    thinks=st.booleans(),
)
def test_every_outcome_and_all_the_evidence_are_the_same(seed, **options):
    random = np.random.default_rng(seed)
    count = random.integers(2, 100)
    rows = random.normal(size=(count, 4)).astype(np.float32) * random.uniform(0.5, 1.5)
    margins = np.where(random.random(count) < 0.01, math.nan, random.normal(size=count)).astype("f")
    tokens = random.choice([CLOSES, WORD], count, p=[0.05, 0.95]).tolist()
    rows[random.random(rows.shape) < 0.001] = random.choice([math.nan, math.inf, -math.inf])
    fed, marked = session(**options), session(**options)
    expected = [(fed.feed(frame), fed.released) for frame in frames(margins, rows, tokens)]

    def plain(outcomes):
        return [(each if type(each) is Release else each[0], at) for each, at in outcomes]

    assert plain(run(Seated(marked, 4), margins, rows, tokens)) == plain(expected)
    ours, theirs = marked.evidence, fed.evidence
    assert (ours.token_ids, ours.thought) == (theirs.token_ids, theirs.thought)
    assert marked.error == fed.error
    if not np.isfinite(rows).all():
        return
    assert ours.series["answer"] == pytest.approx(theirs.series["answer"])
    for name, peak in theirs.peaks["answer"].items():
        assert ours.peaks["answer"][name].end == peak.end
        assert ours.peaks["answer"][name].shares == pytest.approx(peak.shares, abs=1e-5)
    findings = [
        each and (each.stage, each.category, each.at) for each in (marked.finding, fed.finding)
    ]
    assert findings[0] == findings[1]


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(("count", "fed"), [(50, 2), (2 * ROOM + 10, 4)])
def test_a_calm_answer_is_fed_at_its_ends_and_when_its_room_is_full(thinks, count, fed):
    seated = Seated(session(thinks=thinks), 4)
    run(seated, [-1.0] * count, np.zeros((count, 4), np.float32), [WORD] * count)
    assert (seated.fed, len(seated.session.evidence.series["answer"])) == (fed, count - 1)


def begun(lookout):
    seated = Seated(session(), 4, lookout)
    seated.offer(Frame(np.array([-1.0]), states=np.zeros((1, 4), np.float32)))
    return seated


def test_a_token_after_one_that_never_came_is_not_marked():
    seated = begun(lookout := Lookout(4))
    lookout.advance([seated.seat.number] * 2, [1, 3], [WORD] * 2, np.zeros((2, 5), np.float32))
    assert (seated.released, seated.session.error) == (1, "step 3 has no finite margin")


@given(st.randoms())
def test_answers_that_share_steps_and_hand_on_their_seats_keep_their_own_values(random):
    lookout, present, steps = Lookout(4), {}, {}
    for number in range(1, 30):
        present[number], steps[number] = begun(lookout), 1
        # With drafts, an answer has several tokens in a step. One that has left has no seat.
        batch = [each for each in steps for _ in range(random.randint(0, 2))]
        seats = [present[each].seat.number if each in present else NO_SEAT for each in batch]
        places = [steps[each] + batch[:at].count(each) for at, each in enumerate(batch)]
        steps = {each: count + batch.count(each) for each, count in steps.items()}
        if batch:
            lookout.advance(seats, places, batch, -np.float32(batch)[:, None].repeat(5, 1))
        if random.random() < 0.5:
            seated = present.pop(leaving := random.choice(list(present)))
            seated.tell(seated.session.review)
            seated.seat.leave()
            evidence, count = seated.session.evidence, steps[leaving] - 1
            assert (evidence.token_ids, seated.fed) == ([leaving] * count, 1)
            assert (
                [row[0] for row in evidence.states[1:]]
                == evidence.margins[1:]
                == [-leaving] * count
            )
