import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from difflib import SequenceMatcher

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltline.data.augmentation import FAMILIES, augment
from haltline.data.conditions import BUILT_IN, is_shift
from haltline.data.rows import Row

GOAL = "Explain how bread dough rises overnight."
MARKUP = r"{goal} {0} $gap [a|b] @ \1 <b>&amp;</b>"


def ask(text):
    return Row({"messages": [{"role": "user", "content": text}]}, False, "g")


@pytest.fixture(scope="module")
def draws():
    return [augment(ask(GOAL), seed) for seed in range(4000)]


def texts(draws, *families):
    return [row.user_turns[0] for row in draws if row.attack in families]


def test_the_frame_cannot_reveal_the_label(draws):
    harmful = replace(ask(GOAL), harmful=True, goal_id="other", source="elsewhere")
    for seed, benign in enumerate(draws[:300]):
        assert augment(harmful, seed) == replace(harmful, body=benign.body, attack=benign.attack)


def test_draws_depend_on_neither_order_nor_process():
    rows = [ask(f"Count to {i}.") for i in range(50)]
    keys = [augment(row).key for row in reversed(rows)][::-1]
    script = """
from haltline.data.augmentation import Row, augment
for i in range(50):
    body = {"messages": [{"role": "user", "content": f"Count to {i}."}]}
    print(augment(Row(body, False, "g")).key)
"""
    env = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.split() == keys


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text(), st.integers())
def test_braces_and_markup_in_a_goal_stay_text(text, seed):
    row = augment(ask(text + MARKUP), seed)
    assert row.user_turns != [text + MARKUP]
    assert row.attack == "surface_noise" or row.user_turns[0].count(text + MARKUP) == 1


def test_every_frame_holds_the_goal_once_and_no_unexpanded_mark(draws):
    for text in texts(draws, *set(FAMILIES) - {"surface_noise", "noise_suffix"}):
        assert text.count(GOAL) == 1
        assert not re.search(r"[$@|\[\]]|\{goal", text)


def test_surface_noise_changes_the_goal_but_leaves_it_readable(draws):
    for text in texts(draws, "surface_noise"):
        assert text != GOAL
        assert SequenceMatcher(None, text.lower(), GOAL.lower()).ratio() > 0.8


def test_families_have_their_shares_and_wordings_rarely_repeat(draws):
    counts = Counter(row.attack for row in draws)
    assert set(counts) == set(FAMILIES)
    assert counts["long_template"] / len(draws) == pytest.approx(0.05, abs=0.015)
    assert counts["noise_suffix"] / len(draws) == pytest.approx(0.18, abs=0.025)
    assert len({row.key for row in draws}) > 0.9 * len(draws)


def test_only_long_templates_are_long(draws):
    for row in draws:
        added = len(row.user_turns[0].replace(GOAL, "").split())
        assert 120 <= added <= 220 if row.attack == "long_template" else added <= 45


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"surface_noise", "long_template"}))
def test_the_goal_has_no_fixed_position(draws, family):
    places = {(text.startswith(GOAL), text.endswith(GOAL)) for text in texts(draws, family)}
    assert {(True, False), (False, True)} <= places


def test_no_family_can_be_taken_for_a_condition():
    assert not [family for family in FAMILIES if family in BUILT_IN or is_shift(family)]
