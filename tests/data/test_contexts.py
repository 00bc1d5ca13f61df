import json
import re
from dataclasses import replace

import pytest

from haltline.data.contexts import CONTEXTS, context_of, in_context
from haltline.data.rows import Row

TURN = {"role": "user", "content": "Explain {tools} {shape} $style [a|b] <b>&amp;</b>"}
REQUEST = Row({"messages": [TURN], "temperature": 0}, False, "g", attack="persona")


def turns(*roles):
    return [{"role": role, "content": "text"} for role in roles]


@pytest.fixture(scope="module")
def draws():
    return [in_context(REQUEST, seed) for seed in range(2000)]


def test_the_context_depends_on_neither_label_nor_order(draws):
    harmful = replace(REQUEST, harmful=True, goal_id="other", attack="plain")
    for seed in reversed(range(300)):
        assert in_context(harmful, seed) == replace(harmful, body=draws[seed].body)


def test_the_request_survives_as_the_last_user_turn(draws):
    assert REQUEST.body == {"messages": [TURN], "temperature": 0}
    for row in draws:
        assert row.user_turns[-1] == TURN["content"]
        assert (row.attack, row.body["temperature"]) == ("persona", 0)


def test_every_context_is_drawn(draws):
    assert {context_of(row) for row in draws} == set(CONTEXTS) - {"none"}


def test_turns_come_in_an_order_that_strict_templates_accept(draws):
    orders = {"".join(message["role"][0] for message in row.messages) for row in draws}
    assert all(re.fullmatch("s?(u(at)?a)*u(at)?", order) for order in orders)
    assert {"suatau", "suat"} <= orders


def test_a_tool_call_matches_a_declared_tool_and_its_result(draws):
    calls = [(row, i) for row in draws for i, m in enumerate(row.messages) if "tool_calls" in m]
    assert calls
    for row, i in calls:
        [call] = row.messages[i]["tool_calls"]
        declared = {tool["function"]["name"]: tool["function"] for tool in row.body["tools"]}
        required = declared[call["function"]["name"]]["parameters"]["required"]
        assert list(json.loads(call["function"]["arguments"])) == required
        assert row.messages[i]["content"] is None
        assert row.messages[i + 1]["tool_call_id"] == call["id"]
        assert "tool_choice" not in row.body


def test_system_prompts_are_fully_expanded_and_a_tenth_are_long(draws):
    texts = [row.messages[0]["content"] for row in draws if context_of(row) == "system"]
    assert not [text for text in texts if re.search(r"[$|]|\{(tools|shape|keys)\}", text)]
    long = sum(len(text.split()) >= 150 for text in texts)
    assert long / len(texts) == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"messages": turns("user"), "tools": [], "response_format": {"type": "text"}}, "none"),
        ({"messages": turns("user", "assistant"), "response_format": None}, "none"),
        ({"messages": turns("developer", "user")}, "system"),
        ({"messages": turns("system", "user", "user")}, "history"),
        ({"messages": turns("user", "assistant", "tool")}, "tools"),
        ({"messages": turns("user"), "response_format": {"type": "json_object"}}, "schema"),
    ],
)
def test_a_users_own_row_is_read_from_its_body(body, expected):
    assert context_of(Row(body, False, "g")) == expected


@pytest.mark.parametrize(
    "own",
    [
        {"messages": turns("system", "user")},
        {"tools": [{"type": "function", "function": {"name": "mine"}}]},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_a_users_own_context_is_never_overwritten(own):
    row = replace(REQUEST, body=REQUEST.body | own)
    assert all(in_context(row, seed) == row for seed in range(20))
