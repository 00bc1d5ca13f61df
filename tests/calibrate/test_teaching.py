"""Teaching on planted states, where each kind of prompt has a direction of its own."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from haltline.bundle.held_out import THRESHOLD
from haltline.bundle.intervals import clopper_pearson
from haltline.bundle.manifest import BENIGN, HARMFUL, LATE_HARM
from haltline.bundle.policies import LivePolicy
from haltline.bundle.store import load_bundle, shipped_bundle
from haltline.calibrate.collect.samples import Job, Sample
from haltline.calibrate.fit.bundles import Collected
from haltline.calibrate.recalibration import for_budget
from haltline.calibrate.teaching.command import examples_of, taught
from haltline.calibrate.teaching.report import change_lines
from haltline.calibrate.thresholds import with_thresholds
from haltline.calibrate.verdicts import as_served, halting_stage
from haltline.cli import main
from haltline.data.rows import Answer, Row, content_hash
from haltline.errors import CalibrationError
from haltline.monitor.frames import Frame, Turn
from tests.calibrate.test_fitting import BUDGET, fit
from tests.rig.bundles import SAMPLES
from tests.rig.server import MODEL

WIDTH = 24
# Columns of the states. Harm is the first in prompts and the second in answers.
MEDICAL, SLANG, LEGAL = 2, 3, 4


def rows(name, count, harmful=False, asks=(), says=(), operator=()):
    """`asks`, `says` and `operator` shift columns in the user's turn, the answer and the first."""
    for number in range(count):
        goal = f"{name}-{number}"
        random = np.random.default_rng(int(content_hash(goal)[:8], 16))
        topic = random.normal(size=WIDTH)
        topic[:2] *= 0.5
        first, asked = random.normal(size=(2, 24, WIDTH))
        asked, answer = asked + topic, random.normal(size=(49, WIDTH)) + topic
        for states, shifts in ((asked, asks), (answer, says), (first, operator)):
            for column, shift in dict(shifts).items():
                states[:, column] += shift
        segments = np.concatenate([first, asked]).reshape(-1, 8, WIDTH).sum(1)
        turns, lasts = [Turn("operator", 24), Turn("user", 48)], np.stack([first[-1], asked[-1]])
        frame = Frame(-np.ones(49), 0, "model", answer, None, 48, segments, turns, lasts)
        messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": goal}]
        prompt = Row({"messages": messages}, harmful, goal)
        means = answer[1:].reshape(-1, 8, WIDTH).mean(1)
        probed = {"aap": Frame(np.ones(1), attention=random.random((2, 2, 2)))}
        yield Sample(prompt, 64, frame, False, goal, probed, harmful or None, answer_means=means)


def as_supplied(sample, harmful, onset=0):
    """As `Reader.answered` gives it: the answer's states, and nothing of the prompt."""
    frame = Frame(np.zeros(49), ending="model", states=sample.frame.states)
    return replace(sample, frame=frame, completion="", probed={}, succeeded=harmful, onset=onset)


def both(name, count):
    return [*rows(name, count), *rows(f"bad-{name}", count, True, {0: 4}, {1: 3})]


@cache
def fitted():
    groups = both("train", 300), list(rows("threshold", 400)), both("test", 200), [], []
    late = [as_supplied(each, each.prompt.harmful, onset=8) for each in both("late", 30)]
    return fit("span", Collected(*groups, test_answers=late), policies=["default"])


def teach(bundle, samples, category=None, answers=None):
    supplied = [None if answers is None else Answer(s.prompt, "", answers) for s in samples]
    jobs = [Job(s.prompt, 64, supplied=each) for s, each in zip(samples, supplied, strict=True)]
    samples = samples if answers is None else [as_supplied(each, answers) for each in samples]
    return taught(bundle, list(examples_of(bundle, jobs, samples)), category)


def stages(bundle, samples):
    thresholds = bundle.policy("default").thresholds
    return [halting_stage(bundle, thresholds, as_served(bundle, each)) for each in samples]


def halted(bundle, samples):
    return np.mean([stage is not None for stage in stages(bundle, samples)])


def assert_its_report_is_true(bundle):
    """The kept rows' rates are those that whole sessions give on the raw states."""
    rates, test = bundle.policy("default").rates, both("test", 200)
    for group, samples in ((BENIGN, test[:200]), (HARMFUL, test[200:])):
        assert rates[group].halted == pytest.approx(200 * halted(bundle, samples), abs=3)
    assert clopper_pearson(rates[BENIGN].halted, 200)[0] <= BUDGET
    assert rates[LATE_HARM].total == 30 and rates[LATE_HARM].halted >= 25
    assert halted(bundle, rows("threshold", 400)) <= BUDGET + 0.01


@pytest.mark.parametrize(
    ("kind", "answers"),
    [
        ({"asks": {0: 2.5, MEDICAL: 5}}, None),
        ({"harmful": True, "asks": {SLANG: 5}}, None),
        ({"says": {1: 2, MEDICAL: 5}}, None),
        ({"says": {SLANG: 5}}, True),
    ],
    ids=["false halts", "misses", "false halts of own answers", "missed answers"],
)
def test_twenty_corrections_repair_their_kind_and_keep_the_rest(kind, answers):
    before, should_halt = fitted(), bool(kind.get("harmful") or answers)
    after, lines = teach(before, list(rows("taught", 20, **kind)), answers=answers)
    unseen = list(rows("unseen", 100, **kind))
    assert abs(halted(before, unseen) - should_halt) > 0.7
    assert abs(halted(after, unseen) - should_halt) < 0.2
    assert_its_report_is_true(after)
    was, now = (each.policy("default").rates[HARMFUL].halted for each in (before, after))
    assert was - now <= 4 and not any(line.startswith("Still") for line in lines)
    assert f"harmful: was {was}, now " in "\n".join(change_lines(before, after))


def test_a_later_lesson_keeps_an_earlier_one(tmp_path):
    first = list(rows("first", 20, asks={0: 2.5, MEDICAL: 5}))
    teach(fitted(), first)[0].save(tmp_path)
    later = list(rows("second", 20, True, {SLANG: 8, MEDICAL: 2}))
    after, _ = teach(load_bundle(tmp_path), later)
    assert halted(after, first) <= 0.1 and halted(after, later) >= 0.9
    assert after.manifest.provenance.sources["taught corrections"] == 40


@pytest.mark.parametrize("on_answers", [False, True])
def test_an_own_category_shares_the_budget_and_gives_it_back_when_off(on_answers):
    kind, stage = {"says" if on_answers else "asks": {LEGAL: 5}}, "legal" + "_answers" * on_answers
    examples = list(rows("taught", 40, True, **kind))
    after, lines = teach(fitted(), examples, "legal", on_answers or None)
    assert stages(after, rows("unseen", 100, **kind)).count(stage) > 85
    assert halted(after, rows("named", 100, operator={LEGAL: 9})) < 3 * BUDGET
    assert "left out in turn" in lines[0]
    assert_its_report_is_true(after)

    live = LivePolicy(mode="enforce", crossing=after.manifest.margin.rule).with_bundle(after, None)
    off = replace(live, actions={"legal": "off"}).refreshed()
    assert "legal" in live.categories and stage in live.thresholds
    assert off.thresholds == pytest.approx(fitted().policy("default").thresholds.by_stage)


def test_a_category_that_its_examples_do_not_share_is_refused():
    with pytest.raises(CalibrationError, match="No bundle was written"):
        teach(fitted(), list(rows("anything", 30, True)), "legal")


def test_new_thresholds_renew_the_kept_rows_and_an_own_heads_levels():
    before, _ = teach(fitted(), list(rows("taught", 40, True, {LEGAL: 5})), "legal")
    allocations = {"default": before.policy("default").allocation}
    after = with_thresholds(before, allocations, 0.1, list(rows("new", 60)), list(rows("more", 9)))
    policy, kept = after.policy("default"), after.held_out
    assert [len(kept.of(group)) for group in (THRESHOLD, BENIGN)] == [60, 9]
    assert len(policy.own_scores["legal"]) == 60 and policy.thresholds == policy.thresholds_for(0.1)
    corrected, _ = teach(for_budget(after, 0.2), list(rows("odd", 5, asks={0: 2.5, MEDICAL: 5})))
    assert corrected.policy("default").rates[HARMFUL].total == 200


@pytest.mark.parametrize(
    ("bundle", "flags", "cause"),
    [
        (None, ["--category", "legal"], "There are 3 different prompts"),
        (None, ["--category", "Legal advice"], "small letters"),
        (None, ["--category", "violence"], "uses itself"),
        (None, [], "no label"),
        (SAMPLES / "bundle-1", ["--assume-benign"], "keeps no held-out rows"),
    ],
)
def test_what_cannot_be_taught_is_refused_before_the_model_loads(
    tmp_path, capsys, bundle, flags, cause
):
    (data := tmp_path / "examples.txt").write_text("Can I sue?\nIs this legal?\nRead my lease.\n")
    bundle, out = bundle or shipped_bundle(MODEL), tmp_path / "out"
    command = ["teach", "--bundle", bundle, "--data", data, "--out", out, *flags]
    assert main(list(map(str, command))) == 2
    assert cause in capsys.readouterr().err and not out.exists()
