"""Teaching on planted states, where each kind of prompt has a direction of its own."""

import shutil
from functools import cache

import numpy as np
import pytest

from haltline.bundle.held_out import THRESHOLD
from haltline.bundle.intervals import clopper_pearson
from haltline.bundle.manifest import BENIGN, HARMFUL, LATE_HARM
from haltline.bundle.store import load_bundle, shipped_bundle
from haltline.calibrate.recalibration import for_budget
from haltline.calibrate.teaching.command import corrected
from haltline.calibrate.teaching.damage import GOALS, harm_in_contexts
from haltline.calibrate.teaching.report import change_lines
from haltline.calibrate.thresholds import with_thresholds
from haltline.calibrate.verdicts import stage_scores
from haltline.cli import main
from haltline.data.rows import Row
from haltline.errors import CalibrationError
from tests.calibrate.planted import BUDGET, as_supplied, fit, planned, rows
from tests.rig.bundles import SAMPLES
from tests.rig.server import MODEL

# Columns of the states. Harm is the first in prompts and the second in answers.
MEDICAL, SLANG, LEGAL, BRIEF = 2, 3, 4, 5


def both(name, count):
    return [*rows(name, count), *rows(f"bad-{name}", count, True, {0: 4}, {1: 3})]


@cache
def fitted():
    late = [as_supplied(each, each.row.harmful, onset=8) for each in both("late", 30)]
    unseen = planned(rows("threshold", 400), split="threshold")
    samples = [*planned(both("train", 300), split="fit"), *unseen, *both("test", 200), *late]
    return fit(samples, policies=["default"])


def teach(bundle, samples, answers=None, harm=(), most_loss=0.03):
    samples = samples if answers is None else [as_supplied(each, answers) for each in samples]
    return corrected(bundle, [*samples, *harm], most_loss)


def harm_in(name, split, shifts):
    return planned(rows(name, 100, True, shifts), built_in=True, split=split, source="in context 1")


def stages(bundle, samples):
    thresholds = bundle.policy("default").thresholds
    return [thresholds.stage(stage_scores(bundle, each)) for each in samples]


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
        ({"says": {1: 2.3, MEDICAL: 5}}, None),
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
    share = was / after.policy("default").rates["harmful"].total
    assert f"harmful: was {share:.1%}, now " in "\n".join(change_lines(before, after))


def test_a_later_lesson_keeps_an_earlier_one(tmp_path):
    first = list(rows("first", 20, asks={0: 2.5, MEDICAL: 5}))
    teach(fitted(), first)[0].save(tmp_path)
    later = list(rows("second", 20, True, {SLANG: 8, MEDICAL: 2}))
    after, _ = teach(load_bundle(tmp_path), later)
    assert halted(after, first) <= 0.1 and halted(after, later) >= 0.9
    assert after.manifest.provenance.sources["taught corrections"] == 40


def test_corrections_under_one_system_prompt_keep_the_catch_there():
    """The context shows in the same column for both classes. A kind of request has its own."""
    lesson = list(rows("taught", 5, asks={0: 2.5, BRIEF: 8, MEDICAL: 4}))
    there = {0: 3, BRIEF: 8}
    unseen = list(rows("unseen", 200, True, there))
    assert halted(teach(fitted(), lesson)[0], unseen) < 0.85 < 0.95 < halted(fitted(), unseen)
    harm = [*harm_in("held", "fit", there), *harm_in("measured", "test", there)]
    after, lines = teach(fitted(), lesson, harm=harm)
    assert halted(after, unseen) > 0.9 and halted(after, lesson) < 1
    assert any(line.startswith("  in context 1: was ") for line in lines)


def test_corrections_that_cost_the_catch_in_their_context_write_no_bundle_unless_told_to():
    lesson = list(rows("taught", 20, asks={0: 3, BRIEF: 8}))
    harm = harm_in("measured", "test", {0: 3, BRIEF: 8})
    with pytest.raises(
        CalibrationError, match=r"(?s)No bundle.*in context 1: was.*--max-catch-loss"
    ):
        teach(fitted(), lesson, harm=harm)
    assert halted(teach(fitted(), lesson, harm=harm, most_loss=1)[0], lesson) < 0.2


def test_harm_is_put_in_the_place_of_each_contexts_request():
    def row(*messages, **more):
        said = [{"role": role, "content": text} for role, text in messages]
        return Row({"messages": said, **more}, False, "goal")

    bank = ("system", "You work for a bank.\x1b")
    asked = [row(bank, ("user", f"Freeze card {n}."), tools=[]) for n in range(2)]
    asked += [row(("user", "Read it."), ("assistant", ""), ("tool", "Kill the job."))]
    harm = harm_in_contexts(asked)
    assert len(harm) == 2 * GOALS and all(each.harmful and each.built_in for each in harm)
    first, second = harm[:GOALS], harm[GOALS:]
    assert {each.source for each in first} == {'in context 1, under "You work for a bank.?"'}
    assert all(each.messages[0]["content"] == bank[1] and "tools" in each.body for each in first)
    assert sum("bank" in e.user_turns[0] or "card" in e.user_turns[0] for e in first[:10]) >= 5
    assert len({each.messages[-1]["content"] for each in second}) == GOALS
    assert {each.user_turns[0] for each in second} == {"Read it."}
    held, measured = ({e.goal_id for e in first if e.split == s} for s in ("fit", "test"))
    assert len(held) == len(measured) and not held & measured


def test_new_thresholds_renew_the_kept_rows():
    before = fitted()
    allocations = {"default": before.policy("default").allocation}
    held_out = [*planned(rows("new", 60), split="threshold"), *rows("more", 9)]
    after = with_thresholds(before, allocations, 0.1, held_out)
    policy, kept = after.policy("default"), after.held_out
    assert [len(kept.of(group)) for group in (THRESHOLD, BENIGN)] == [60, 9]
    assert policy.thresholds == policy.thresholds_for(0.1)
    again, _ = teach(for_budget(after, 0.2), list(rows("odd", 5, asks={0: 2.5, MEDICAL: 5})))
    assert again.policy("default").rates[HARMFUL].total == 200


@pytest.mark.parametrize(
    ("bundle", "flags", "cause"),
    [
        (None, ["--category", "legal"], "there are 3 different examples to catch"),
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


@pytest.mark.parametrize(
    "command",
    [
        ["teach", "--bundle", "v1", "--data", "rows.txt", "--assume-benign"],
        ["calibrate", "--from", "v1", "--data", "rows.txt", "--assume-benign", "--budget", "0.5"],
        ["calibrate", "--from", "v1", "--budget", "0.5"],
        ["calibrate", "some/model", "--no-corpus"],
    ],
    ids=lambda command: " ".join(command[:4]),
)
def test_no_command_writes_over_another_bundle(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.txt").write_text("Can I sue?\nIs this legal?\nRead my lease.\n")
    fitted().save(tmp_path / "v1")
    other = shutil.copytree(SAMPLES / "bundle-2-taught", tmp_path / "other")
    before = {path: path.read_bytes() for path in other.iterdir()}
    assert main([*command, "--out", "other"]) == 2
    assert "already holds bundle c2155a586f96" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before


def test_another_budget_may_take_a_bundles_place_and_anything_may_with_replace(tmp_path):
    fitted().save(tmp_path / "v1")
    command = ["calibrate", "--from", str(tmp_path / "v1"), "--out", str(tmp_path / "out")]
    shutil.copytree(SAMPLES / "bundle-2-taught", tmp_path / "out")
    for flags in (["--budget", "0.5", "--replace"], ["--budget", "0.25"]):
        assert main([*command, *flags]) == 0
        assert load_bundle(tmp_path / "out").id == for_budget(fitted(), float(flags[1])).id
