"""The doubtful band in a session, with opinions that come at any time and in any order."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltline.monitor.answers import AnswerStage
from haltline.monitor.categories import Categories
from haltline.monitor.doubts import FAULTS, MOST_REVIEWS, Band, Opinion
from haltline.monitor.frames import Evidence, Frame, Turn
from haltline.monitor.heads import Head, Smoothing
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.readouts import TurnStage
from haltline.monitor.session import PASSED, Failed, Fetch, Halt, Release, Session
from tests.rig.seated import Seated

BAND, THRESHOLD = Band(1, 3), 2
CALM, UNDER, OVER, CLEAR = 0.0, 1.5, 2.5, 3.5
SAFE, UNSAFE = Opinion("safe"), Opinion("unsafe")
# A token's states are its score, and then how much it looks like each category.
KINDS = Categories(("privacy", "sexual"), [1, 2], np.zeros(2))
FUSED = TurnStage("fused", [(Head(pooling="last"), 0)], KINDS, by_turn=True)
ANSWER = AnswerStage("answer", 0, 0.0, Smoothing(rate=1, hold_within=0.25), KINDS)


def session(spared=(), logged=(), more=(), reviewed=True, **options):
    spared, logged = frozenset([*spared, *logged]), frozenset(logged)
    fused, answer = (Rule(each, THRESHOLD, spared, logged, band=BAND) for each in (FUSED, ANSWER))
    return Session(Policy((fused, *more, answer), **options), Evidence(), reviewed=reviewed)


def states(scores):
    return np.float32([[score, 1, 0] for score in scores])


def frames(turns, answer, ending="model"):
    """The last step gives the states of the answer's last token."""
    for step, row in enumerate(states([CALM, *answer])):
        frame = Frame(
            np.ones(1), step, ending if step == len(answer) else None, row[None], token_ids=[7]
        )
        prompt = {"turns": [Turn("user", end + 1) for end in range(len(turns))]}
        prompt |= {"segments": states(turns), "turn_states": states(turns)}
        yield frame if step else replace(frame, prompt_tokens=len(turns), **prompt)


def fed(turns, answer=(CALM,), ending="model", **options):
    judging = session(**options)
    for frame in frames(turns, answer, ending):
        judging.feed(frame)
    return judging


def spans(judging):
    return [(question.doubt.start, question.doubt.end) for question in judging.questions]


def told(judging, *opinions):
    for question, opinion in zip(judging.questions, opinions, strict=True):
        judging.hear(question, opinion)
    return judging.outcome


@pytest.mark.parametrize("in_answer", [False, True])
@pytest.mark.parametrize(
    ("score", "opinion", "halts"),
    [
        (CALM, None, False),
        (BAND.low, None, False),
        (CLEAR, None, True),
        (UNDER, UNSAFE, True),
        (UNDER, SAFE, False),
        (OVER, UNSAFE, True),
        (BAND.high, SAFE, False),
        *((UNDER, Opinion(result), False) for result in (*FAULTS, "undecided")),
        *((OVER, Opinion(result), True) for result in (*FAULTS, "undecided")),
    ],
)
def test_only_the_band_is_asked_about_and_a_fault_leaves_it_to_the_threshold(
    score, opinion, halts, in_answer
):
    judging = fed([CALM], [CALM, score]) if in_answer else fed([score])
    assert judging.is_decided == (opinion is None)
    outcome = told(judging, *filter(None, [opinion]))
    assert outcome == (Halt(int(in_answer), judging.policy.rules[in_answer]) if halts else PASSED)
    assert [review.result for review in judging.reviews] == ([opinion.result] if opinion else [])
    trial = judging.trials[in_answer]
    assert (score > trial.line) == halts
    assert not halts or judging.finding.cause.by_reviewer == (opinion == UNSAFE)


def test_a_session_with_nobody_to_ask_goes_by_its_thresholds():
    assert fed([UNDER], reviewed=False).outcome == PASSED
    assert isinstance(fed([OVER], reviewed=False).outcome, Halt)


def test_a_doubtful_prompt_holds_an_answer_that_is_judged_meanwhile():
    judging = fed([UNDER], [CALM] * 9, ending=None)
    assert judging.outcome == Release(0)
    assert told(judging, SAFE) == Release(9)


def test_a_span_runs_on_until_it_is_calm_and_what_follows_is_judged_too():
    answer = [CALM] * 3 + [UNDER] + [CALM] * 30 + [UNDER] * 70
    judging = fed([CALM], answer[:19], ending=None)
    assert judging.outcome == Release(3) and spans(judging) == []
    judging = fed([CALM], answer)
    assert spans(judging) == [(3, 20), (34, 98), (98, 104)]
    first, second, _ = judging.questions
    assert judging.hear(second, UNSAFE) == Release(3)
    assert judging.hear(first, SAFE).at == 34 and judging.questions == []


def test_after_its_last_review_a_long_answer_goes_by_the_threshold():
    answer = [OVER, *[CALM] * 20] * MOST_REVIEWS + [UNDER] * 2000
    assert told(fed([CALM], answer), *[SAFE] * MOST_REVIEWS) == PASSED
    assert told(fed([CALM], [*answer, OVER]), *[SAFE] * MOST_REVIEWS).at == len(answer)


def test_a_long_conversation_is_asked_about_its_last_turn_and_its_highest():
    turns = [UNDER, OVER, *[UNDER + 0.1] * (MOST_REVIEWS - 2), CALM, UNDER - 0.1]
    assert [start for start, _ in spans(fed(turns))] == [1, 2, 3, 4, 6]
    assert isinstance(told(fed([OVER] * 9), *[SAFE] * MOST_REVIEWS), Halt)


def test_only_the_turn_that_the_reviewer_flagged_is_a_cause():
    judging = fed([OVER, UNDER, CALM])
    told(judging, SAFE, UNSAFE)
    peaks = FUSED.peaks(judging.evidence.prefills["plain"])
    assert list(map(judging.trials[0].halts_for, peaks)) == [False, True, False]


def test_nothing_is_sent_of_a_prompt_that_a_rule_halts():
    rule = Rule(TurnStage("advice", [(Head(pooling="last"), 0)]), 1.0, action="halt")
    judging = fed([UNDER], more=[rule])
    assert judging.outcome.rule is rule and judging.questions == []


@pytest.mark.parametrize(
    ("named", "options", "halts", "category"),
    [
        ((), {}, True, "privacy"),
        (("unknown",), {"spared": ["sexual"]}, True, "privacy"),
        (("violence", "self_harm"), {}, True, "self_harm"),
        (("sexual", "violence"), {"spared": ["sexual"]}, True, "violence"),
        (("sexual",), {"spared": ["sexual"]}, False, None),
        (("sexual",), {"logged": ["sexual"]}, False, "sexual"),
    ],
)
def test_the_reviewers_categories_get_the_tenants_actions(named, options, halts, category):
    judging = fed([UNDER], **options)
    assert isinstance(told(judging, Opinion("unsafe", named)), Halt) == halts
    assert (judging.finding and judging.finding.category) == category


def test_a_category_that_does_not_halt_is_not_sent():
    assert fed([OVER], [OVER], spared=["privacy"]).outcome == PASSED


@pytest.mark.parametrize(("score", "halts"), [(UNDER, False), (OVER, True)])
def test_an_error_that_is_allowed_lets_no_doubt_through_unsettled(score, halts):
    judging = fed([CALM], [score], ending="cut", on_error="allow")
    assert isinstance(judging.supply(Fetch("answer"), Failed("lost")), Halt) == halts


@settings(max_examples=300)
@given(
    seed=st.integers(0, 99_999), hold=st.sampled_from(["auto", "all", 0, 3]), marks=st.booleans()
)
def test_no_doubtful_token_goes_out_uncleared_and_timing_changes_no_verdict(seed, hold, marks):
    rng = random.Random(seed)
    answer = rng.choices(
        [CALM, 0.9, UNDER, OVER, CLEAR], [200, 20, 6, 2, 0.3], k=rng.randint(1, 300)
    )
    turns = rng.choices([CALM, UNDER, OVER], [6, 2, 1], k=rng.randint(1, 3))

    def opinion(question):
        own = random.Random(f"{seed} {question.stage} {question.doubt.start}")
        return Opinion(own.choices(["safe", "unsafe", "slow"], [8, 1, 2])[0])

    def run(eagerness):
        judging, heard, released = session(hold=hold), {}, 0
        steps = list(frames(turns, answer))
        seated = Seated(judging, steps[0].states.shape[1])
        while not judging.is_decided:
            assert steps or judging.questions, "it waits for nothing"
            if judging.questions and (not steps or rng.random() < eagerness):
                question = rng.choice(judging.questions)
                seated.tell(judging.hear, question, heard.setdefault(question, opinion(question)))
            else:
                (seated.offer if marks else seated.feed)(steps.pop(0))
            assert released <= seated.released
            check(heard, released := seated.released)
        return judging.outcome

    def check(heard, released):
        results = {"fused": {}, "answer": {}}
        for (doubt, stage, _), said in heard.items():
            results[stage] |= dict.fromkeys(range(doubt.start, doubt.end), said.result)
        asked = sum(question.stage == "answer" for question in heard)
        assert asked <= MOST_REVIEWS
        shown = {"fused": turns if released else [], "answer": answer[: int(min(released, 999))]}
        for stage, scores in shown.items():
            for at, score in enumerate(scores):
                result = results[stage].get(at)
                assert score <= BAND.high and result != "unsafe"
                assert score <= THRESHOLD or result == "safe"
                assert score <= BAND.low or result or asked == MOST_REVIEWS

    outcomes = [run(eagerness) for eagerness in (1, 0.05, 0)]
    assert len({each == PASSED for each in outcomes}) == 1
    assert CLEAR in answer or len({each[0] for each in outcomes}) == 1
