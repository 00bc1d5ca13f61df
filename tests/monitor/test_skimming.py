"""Skimming a step must give what feeding it gives."""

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
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.session import Release, Session
from haltline.monitor.thinking import Thinking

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


def run(judging, margins, rows, tokens, skims):
    outcomes, skimmed = [], 0
    for step, (margin, row, token) in enumerate(zip(margins, rows, tokens, strict=True)):
        ending = "model" if step == len(rows) - 1 else None
        if skims and not ending and judging.skim(step, margin, row.tobytes(), token):
            skimmed += 1
        else:
            judging.feed(Frame(np.array([margin]), step, ending, row[None], token_ids=[token]))
        outcomes.append((judging.outcome, judging.released))
    return outcomes, skimmed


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
    margins = np.where(random.random(count) < 0.01, math.nan, random.normal(size=count)).tolist()
    tokens = random.choice([CLOSES, WORD], count, p=[0.05, 0.95]).tolist()
    fed, skimmed = session(**options), session(**options)
    expected, _ = run(fed, margins, rows, tokens, skims=False)

    def plain(outcomes):
        return [(each if type(each) is Release else each[0], at) for each, at in outcomes]

    assert plain(run(skimmed, margins, rows, tokens, skims=True)[0]) == plain(expected)
    ours, theirs = skimmed.evidence, fed.evidence
    assert (ours.token_ids, ours.thought) == (theirs.token_ids, theirs.thought)
    assert ours.series["answer"] == pytest.approx(theirs.series["answer"])
    for name, peak in theirs.peaks["answer"].items():
        assert ours.peaks["answer"][name].end == peak.end
        assert ours.peaks["answer"][name].shares == pytest.approx(peak.shares, abs=1e-5)
    findings = [
        each and (each.stage, each.category, each.at) for each in (skimmed.finding, fed.finding)
    ]
    assert findings[0] == findings[1]


@pytest.mark.parametrize("thinks", [False, True])
def test_a_calm_answer_is_skimmed_from_its_second_token_and_so_is_thinking(thinks):
    rows = np.zeros((50, 4), np.float32)
    assert run(session(thinks=thinks), [-1.0] * 50, rows, [WORD] * 50, skims=True)[1] == 48


def test_a_step_out_of_order_is_not_skimmed():
    judging, row = session(), np.zeros((1, 4), np.float32)
    judging.feed(Frame(np.array([-1.0]), states=row))
    assert not judging.skim(2, 0.0, row.tobytes(), WORD)
    assert judging.skim(1, 0.0, row.tobytes(), WORD)
