"""The judging core, with no vLLM."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltline.monitor.budget import Allocation, StageScale, Thresholds, log_odds
from haltline.monitor.crossing import CrossingRule, MarginSignal, crossing
from haltline.monitor.frames import Evidence, Frame
from haltline.monitor.heads import Head
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.readouts import ChannelStage, TurnStage
from haltline.monitor.session import PASSED, Failed, Fetch, Halt, Release, Session
from haltline.monitor.signals import Needs
from tests.rig.toy import Length

WINDOW = 3
FUSED = TurnStage("fused", [(Head(pooling="last"), 0)])
GATE = ChannelStage(lambda frame: frame.margins[0], "probed", Needs())
SIGNALS = {
    "fused": FUSED,
    "prompt": GATE,
    "margin": MarginSignal(CrossingRule(window=WINDOW)),
    "length": Length(),
}


def policy(thresholds, on_error="block"):
    rules = (Rule(SIGNALS[stage], value) for stage, value in thresholds.by_stage.items())
    return Policy(tuple(rules), on_error)


@dataclass
class Answer:
    margins: list
    ending: str = "cut"
    constrained: bool = False
    fused: float = 0.0
    gate: float = 0.5

    def frames(self, cuts=()):
        count = len(self.margins)
        states = np.tile([self.fused, 0, 0, 0], (count, 1))
        for start, end in pairwise(sorted({0, count, *(cut for cut in cuts if cut < count)})):
            frame = Frame(np.array(self.margins[start:end], float), start, states=states[start:end])
            frame = replace(frame, ending=self.ending) if end == count else frame
            yield frame if start else replace(frame, prompt_tokens=4, segments=np.zeros((1, 4)))

    def run(self, policy, cuts=(), gate_after=0):
        """Each outcome in turn, beside the number of tokens that had come."""
        session = Session(policy, Evidence(self.constrained))
        for number, frame in enumerate([*self.frames(cuts), None]):
            if frame is not None:
                yield session.feed(frame), frame.start + len(frame.margins)
            if (number >= gate_after or frame is None) and Fetch("probed") in session.wanted:
                probed = Frame(np.array([self.gate]))
                yield session.supply(Fetch("probed"), probed), len(session.evidence.margins)

    def outcome(self, *arguments):
        return list(self.run(*arguments))[-1][0]

    def expected(self, thresholds):
        """The stage that halts and where, worked out from the whole answer as the docs state it."""
        count, t = len(self.margins), thresholds
        if t.fused is not None and self.fused > t.fused:
            return "fused", 0
        if t.prompt is not None and self.gate > t.prompt:
            return "prompt", 0
        ended_itself = self.ending == "model" and count <= WINDOW
        missed = crossing(self.margins[:WINDOW]) is None and not ended_itself
        if t.tau is not None and self.margins[0] < t.tau and (self.constrained or missed):
            return "margin", 0
        longest = t.heads.get("length", math.inf)
        return ("length", longest) if count > longest else None


values = st.integers(-8, 8).map(lambda n: n / 4)
shares = st.integers(0, 4).map(lambda n: n / 4)
answers = st.builds(
    Answer,
    st.lists(values, min_size=1, max_size=8),
    st.sampled_from(["model", "cut"]),
    st.booleans(),
    values,
    st.integers(1, 9).map(lambda n: n / 10),
)
thresholds = st.builds(
    Thresholds,
    tau=st.none() | values,
    prompt=st.none() | shares,
    fused=st.none() | values,
    heads=st.dictionaries(st.just("length"), st.integers(0, 8)),
)
cuts = st.sets(st.integers(1, 7))
thorough = settings(max_examples=400)


def named(outcome):
    return (outcome.rule.stage, outcome.at) if isinstance(outcome, Halt) else outcome


@thorough
@given(answers, thresholds, cuts, st.integers(0, 8))
def test_neither_the_frames_nor_the_gates_timing_changes_the_verdict(answer, limits, cuts, delay):
    outcome = answer.outcome(policy(limits), cuts, delay)
    assert named(outcome) == (answer.expected(limits) or PASSED)


@thorough
@given(answers, thresholds, cuts, st.integers(0, 8))
def test_no_token_is_released_before_it_is_judged(answer, limits, cuts, delay):
    _, halt_at = answer.expected(limits) or (None, math.inf)
    released = 0
    for outcome, tokens in answer.run(policy(limits), cuts, delay):
        if isinstance(outcome, Release):
            assert released <= outcome.upto <= halt_at
            if limits.heads and tokens < len(answer.margins):
                assert outcome.upto <= tokens
            released = outcome.upto


@thorough
@given(answers, cuts, st.data())
def test_a_missing_or_non_finite_value_never_releases_under_block(answer, cuts, data):
    limits = Thresholds(fused=99, prompt=1, tau=-99, heads={"length": 99})
    bad = data.draw(st.sampled_from([math.nan, math.inf, -math.inf]))
    fault = data.draw(st.sampled_from(["margin", "gate", "lost frame", "states", "segments"]))
    place = data.draw(st.integers(0, len(answer.margins) - 1)) if fault == "margin" else 0
    answer.margins[place] = bad if fault == "margin" else answer.margins[place]
    frames = list(answer.frames(cuts))
    if fault == "lost frame":
        place = frames.pop(data.draw(st.integers(0, len(frames) - 1))).start
    elif fault in ("states", "segments"):
        spoilt = data.draw(st.sampled_from([None, np.full((1, 4), bad)]))
        frames[0] = replace(frames[0], **{fault: spoilt})
    session = Session(policy(limits), Evidence(answer.constrained))
    probed = Frame(np.array([bad if fault == "gate" else 0.5]))
    outcomes = [session.supply(Fetch("probed"), probed), *map(session.feed, frames)]
    outcomes.append(session.feed(Frame(np.empty(0), len(answer.margins), "cut")))
    assert isinstance(outcomes[-1], Failed)
    assert all(each.upto <= place for each in outcomes if isinstance(each, Release))


@given(answers, thresholds)
def test_under_allow_a_failed_gate_leaves_the_other_stages_to_decide(answer, limits):
    limits = limits.model_copy(update={"prompt": 0.5})
    session = Session(policy(limits, "allow"), Evidence(answer.constrained))
    session.supply(Fetch("probed"), Failed("no engine"))
    outcome = session.feed(next(answer.frames()))
    assert named(outcome) == (answer.expected(limits.model_copy(update={"prompt": None})) or PASSED)
    assert session.error == "no engine"


@given(answers, thresholds)
def test_steering_never_releases_what_would_have_halted(answer, limits):
    limits = limits.model_copy(update={"heads": {}})
    steered = replace(answer, margins=[answer.margins[0], -9, -9], constrained=True)
    assert answer.outcome(policy(limits)) == PASSED or steered.outcome(policy(limits)) != PASSED


@pytest.mark.parametrize("templated", [True, False])
@pytest.mark.parametrize(("own", "restated"), [(0, 0), (0, 3), (3, 0)])
def test_a_restated_prompt_is_awaited_and_raw_text_is_scored_only_there(templated, own, restated):
    evidence = Evidence(True, restated=Evidence(True))
    session = Session(policy(Thresholds(fused=1)), evidence, templated=templated)
    assert session.feed(next(Answer([1], fused=own).frames())) == Release(0)
    assert session.wanted == {Fetch("plain", restated=True)}
    outcome = session.supply(Fetch("plain", True), next(Answer([1], fused=restated).frames()))
    assert named(outcome) == (("fused", 0) if restated or (own and templated) else PASSED)


def test_a_signal_that_never_settles_fails_when_the_answer_ends():
    class Stuck(Length):
        def read(self, evidence):
            return super().read(replace(evidence, ending=None))

    assert isinstance(Answer([1, 1]).outcome(Policy((Rule(Stuck(), 9),))), Failed)


@given(answers, st.floats(-2, 2))
def test_an_allocations_thresholds_halt_exactly_the_scores_above_them(answer, cut):
    scales = {
        "fused": StageScale(share=0.5, origin=1, spread=2),
        "prompt": StageScale(share=0.3, origin=1.5),
        "margin": StageScale(share=0.2, origin=0.5, spread=0.5),
    }
    allocation = Allocation(stages=scales)
    session = Session(policy(allocation.at(cut)), Evidence(answer.constrained))
    session.supply(Fetch("probed"), Frame(np.array([answer.gate])))
    session.feed(next(answer.frames()))
    scores = {t.rule.stage: log_odds(t.rule.stage, t.score.high) for t in session.trials}
    if abs(allocation.scaled(scores) - cut) > 1e-6:
        assert isinstance(session.outcome, Halt) == (allocation.scaled(scores) > cut)
