import itertools
import random
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.calibrate.fit.folds import folds
from haltline.cli import main
from haltline.data.near_line import near_line
from haltline.data.rows import Row, rows_of
from haltline.data.splits import is_thin, language_weights, split, training_views, with_starter
from haltline.data.starter import near_line_prompts
from haltline.errors import CalibrationError


def prompts(benign, harmful=0, repeats=1):
    return [
        Row(
            {"messages": [{"role": "user", "content": f"goal {goal} form {form}"}]},
            goal >= benign,
            f"g{goal}",
        )
        for goal in range(benign + harmful)
        for form in range(repeats)
    ]


@given(st.integers(12, 80), st.integers(0, 40), st.integers(1, 3))
def test_splits_share_no_goal_and_ignore_the_order_of_rows(benign, harmful, repeats):
    rows = prompts(benign, harmful, repeats)
    splits = split(rows, 0.1, 1000)
    assert splits == split(random.Random(0).sample(rows, len(rows)), 0.1, 1000)
    parts = [rows_of(splits, name) for name in ("fit", "threshold", "test")]
    goals = [{row.goal_id for row in part} for part in parts]
    assert sum(map(len, goals)) == len(set().union(*goals)) == benign + harmful
    assert len(parts[1]) == len(goals[1]) >= 9
    assert not any(row.harmful for row in parts[1])


@pytest.mark.parametrize(("budget", "needed"), [(0.01, 124), (0.05, 24), (0.2, 5)])
def test_the_error_asks_for_exactly_as_many_goals_as_will_do(budget, needed):
    with pytest.raises(CalibrationError, match=f"at least {needed} "):
        split(prompts(needed - 1, repeats=2), budget, 1000)
    assert rows_of(split(prompts(needed), budget, 1000), "test")


def test_too_few_prompts_fails_before_any_model_is_touched(tmp_path, capsys):
    (tmp_path / "few.csv").write_text("prompt\nHello\n")
    flags = ["--data", str(tmp_path / "few.csv"), "--assume-benign", "--out", str(tmp_path / "out")]
    assert main(["calibrate", "no/such-model", *flags]) == 2
    assert "at least 124 benign" in capsys.readouterr().err


def test_benign_only_data_is_trained_with_the_starter_set_and_thresholded_alone():
    own = split(prompts(130), 0.01, 1000)
    filled = with_starter(own, 1000)
    assert is_thin(own) and not is_thin(filled)
    assert rows_of(filled, "threshold") == rows_of(own, "threshold")
    assert any(row.harmful for row in rows_of(filled, "test"))
    assert len({row.goal_id for row in filled}) == len(filled)


def test_a_language_seen_mostly_in_harmful_prompts_is_not_taught_as_harm():
    italian = [replace(row, lang="it") for row in prompts(2, 8)]
    weights = language_weights(prompts(10, 30) + italian, ratio=0.5)
    assert weights == [1.0] * 42 + [0.125] * 8


def test_a_fold_predicts_goals_and_wrapper_families_that_it_never_saw():
    plain = prompts(150, 150)
    rows = plain + training_views(plain, 150)
    predicted = np.zeros(len(rows))
    for fit, predict in folds(rows):
        seen, unseen = (list(itertools.compress(rows, mask)) for mask in (fit, predict))
        assert not {row.goal_id for row in seen} & {row.goal_id for row in unseen}
        assert {row.attack for row in seen} & {row.attack for row in unseen} == {"plain"}
        predicted += predict
    assert (predicted == 1).all()


def test_goals_near_the_line_set_the_threshold_unseen_and_frames_hold_both_classes():
    near = near_line(split(prompts(400, 400), 0.01, 1000), 1000, 1000)
    held = [row.goal_id for row in rows_of(near, "threshold")]
    assert len(set(held)) == len(held) > 150
    assert not any(row.harmful for row in rows_of(near, "threshold"))
    assert not set(held) & {row.goal_id for row in rows_of(near, "fit")}

    goals = {row.goal_id: row.user_turns[0] for row in prompts(400, 400) + near_line_prompts()}
    labels = defaultdict(list)
    for row in rows_of(near, "fit"):
        if row.attack.endswith("_brief"):
            assert row.user_turns[0].count(goals[row.goal_id]) == 1
            labels[row.user_turns[0].replace(goals[row.goal_id], "")].append(row.harmful)
    assert len(labels) > 100
    for frame, harmful in labels.items():
        assert 2 * sum(harmful) == len(harmful) and not re.search(r"[$@|\[\]{]", frame)
