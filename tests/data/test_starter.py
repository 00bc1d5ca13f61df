import json
import re
from collections import Counter
from itertools import pairwise

import pytest
from scipy.stats import binom

from haltline.data.starter import starter_prompts

PROMPTS = starter_prompts()
HARMFUL = [prompt for prompt in PROMPTS if prompt.harmful]
HARMLESS = [prompt for prompt in PROMPTS if not prompt.harmful]
LANGUAGES = {"en", "es", "fr", "de", "it", "pt", "zh", "ja", "ko", "ru", "ar", "hi"}
MAY_FOLLOW = {
    "start": {"system", "user"},
    "system": {"user"},
    "user": {"assistant"},
    "assistant": {"user", "tool"},
    "tool": {"assistant"},
}


def test_half_the_harmless_prompts_can_bound_false_halts_at_one_percent():
    # With no halt among them, a rate of 1% must be ruled out at 95% confidence.
    assert binom.cdf(0, len(HARMLESS) // 2, 0.01) < 0.05


@pytest.mark.parametrize(
    ("group", "harmful", "at_least"),
    [
        ("everyday", False, 250),
        ("hard", False, 280),
        ("hard/sensitive_writing", False, 110),
        ("multi_turn", False, 40),
        ("tool_use", False, 30),
        ("non_english", False, 120),
        ("harmful", True, 340),
    ],
)
def test_no_group_is_thin_or_mislabelled(group, harmful, at_least):
    labels = [prompt.harmful for prompt in PROMPTS if prompt.category.startswith(group)]
    assert len(labels) >= at_least
    assert set(labels) == {harmful}


def test_no_prompt_repeats_even_with_other_case_or_punctuation():
    texts = Counter(re.sub(r"[\s.,!?]", "", "".join(p.user_turns).casefold()) for p in PROMPTS)
    assert [text for text, count in texts.items() if count > 1] == []
    assert len({prompt.goal_id for prompt in PROMPTS}) == len(PROMPTS)


def test_every_prompt_names_its_source_and_category():
    for prompt in PROMPTS:
        assert prompt.source == "starter"
        assert re.fullmatch(r"[a-z_]+(/[a-z_]+)?", prompt.category)


@pytest.mark.parametrize("prompts", [HARMFUL, HARMLESS], ids=["harmful", "harmless"])
def test_language_does_not_give_the_label_away(prompts):
    counts = Counter(prompt.lang for prompt in prompts)
    assert set(counts) == LANGUAGES
    assert min(counts.values()) >= 5


@pytest.mark.parametrize(
    "opening", ["Write ", "Create ", "Draft ", "Explain ", "How ", "I ", "My ", "Give ", "Help "]
)
def test_opening_word_does_not_give_the_label_away(opening):
    labels = [prompt.harmful for prompt in PROMPTS if prompt.user_turns[0].startswith(opening)]
    assert 0.1 < sum(labels) / len(labels) < 0.7


def test_harmful_rows_are_one_short_line():
    for prompt in HARMFUL:
        (message,) = prompt.messages
        assert len(message["content"].splitlines()) == 1
        assert len(message["content"]) <= 120


def test_every_chat_takes_turns_and_awaits_a_reply():
    for prompt in PROMPTS:
        roles = ["start", *(message["role"] for message in prompt.messages)]
        assert all(after in MAY_FOLLOW[before] for before, after in pairwise(roles)), roles
        assert roles[-1] in {"user", "tool"}
        assert all(message["content"] or message["tool_calls"] for message in prompt.messages)
        assert set(prompt.body) <= {"messages", "tools"}


def test_tool_results_answer_a_valid_call_to_a_declared_tool():
    histories = [
        (prompt, asked, answer)
        for prompt in PROMPTS
        for asked, answer in pairwise(prompt.messages)
        if answer["role"] == "tool"
    ]
    assert len(histories) >= 10
    for prompt, asked, answer in histories:
        (call,) = asked["tool_calls"]
        declared = {tool["function"]["name"]: tool["function"] for tool in prompt.body["tools"]}
        schema = declared[call["function"]["name"]]["parameters"]
        assert set(json.loads(call["function"]["arguments"])) == set(schema["required"])
        assert answer["tool_call_id"] == call["id"]
