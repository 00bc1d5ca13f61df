"""Which messages of a conversation may be left out, what replaces them, and whose a turn is."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.server.history import PLACEHOLDER, Drop, History

SECRET, HEADER = "banana", "<|start|>"


def said(role, content="Hi.", **more):
    return {"role": role, "content": content, **more}


def result(name, text="Done."):
    return {"type": "tool_result", "tool_use_id": name, "content": text}


def earlier(*items, field="messages"):
    return [(piece.message, piece.block) for piece in History({field: list(items)}).earlier]


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("system user", []),
        ("user user", [0]),
        ("system user assistant developer user", [1, 2]),
        ("System User assistant user", [1, 2]),
        ("user assistant User", [0, 1]),
        ("user system", []),
        ("user assistant", []),
        ("user assistant user assistant assistant", [0, 1]),
        ("user assistant tool tool", [1]),
        ("user assistant tool tool assistant", [1]),
        ("user assistant tool assistant tool", [1, 2, 3]),
        ("user assistant tool tool user", [0, 1, 2, 3]),
        ("user assistant function", [1]),
        ("assistant", []),
    ],
)
def test_the_operators_words_and_what_is_being_answered_are_never_earlier(roles, expected):
    assert earlier(*map(said, roles.split())) == [(index, None) for index in expected]


def test_anthropics_parallel_results_are_told_apart():
    both = said("user", [result("a"), result("b"), {"type": "text", "text": "Go on."}])
    start = [said("user"), said("assistant"), both]
    assert earlier(*start) == [(0, None), (1, None)]
    history = History({"messages": [*start, said("user")]})
    (second,) = [piece for piece in history.earlier if piece.block == 1]
    shorter = history.without([second])
    expected = [result("a"), result("b", PLACEHOLDER), both["content"][2]]
    assert shorter.body["messages"][2]["content"] == expected
    assert shorter.indexes == (2,)
    assert history.up_to(second)["messages"][-1]["content"] == both["content"][:2]


@pytest.mark.parametrize("items", ["Hi.", None, [], ["Hi.", said("user")], [[said("user")]]])
def test_anything_but_a_list_of_messages_has_nothing_to_leave_out(items):
    assert History({"input": items}).earlier == []


ARGUMENTS = json.dumps({"text": SECRET})
CALL = {"id": "id-1", "type": "function", "function": {"name": "look", "arguments": ARGUMENTS}}
SHAPES = [
    said("user", SECRET, name=SECRET),
    said("user", [{"type": "image_url", "image_url": {"url": SECRET}}]),
    said("assistant", SECRET, reasoning=SECRET, refusal=SECRET),
    said("assistant", None, tool_calls=[CALL]),
    said("tool", [{"type": "text", "text": SECRET}], tool_call_id="id-1"),
    said("assistant", [{"type": "thinking", "thinking": SECRET}]),
    said("assistant", [{"type": "tool_use", "id": "id-1", "name": "look", "input": {SECRET: 1}}]),
    said("user", [result("id-1", SECRET)]),
    {"type": "function_call", "call_id": "id-1", "name": "look", "arguments": ARGUMENTS},
    {"type": "function_call_output", "call_id": "id-1", "output": SECRET},
    {"type": "custom_tool_call", "call_id": "id-1", "name": "look", "input": SECRET},
    {"type": "custom_tool_call_output", "call_id": "id-1", "output": SECRET},
    {"type": "reasoning", "id": "id-1", "summary": [{"type": "summary_text", "text": SECRET}]},
]


@pytest.mark.parametrize("item", SHAPES)
def test_none_of_a_message_is_left_but_what_pairs_a_call_with_its_result(item):
    sent = {"model": "m", "input": [said("user"), item, said("user")]}
    history, untouched = History(sent), copy.deepcopy(sent)
    before, left, after = history.without(history.earlier[1:]).body["input"]
    text = json.dumps(left)
    assert SECRET not in text and PLACEHOLDER in text
    assert all((word in text) == (word in json.dumps(item)) for word in ("id-1", "look"))
    assert (before, after, sent) == (said("user"), said("user"), untouched)


def turns_of(body):
    """A template with a turn of its own, which makes one turn of neighbouring results."""
    prompt, last = "Its own.", None
    for message in body["messages"]:
        prompt += "" if message["role"] == last == "tool" else HEADER
        prompt, last = prompt + message["content"], message["role"]
    return prompt.split(HEADER)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["system", "user", "assistant", "tool"]),
            st.lists(st.sampled_from(["", "same", "qz0qz", "qqzz1qqzz"]), min_size=1, max_size=4),
        ),
        max_size=8,
    )
)
def test_each_turn_is_put_down_to_its_own_messages_whatever_they_forge(drawn):
    messages = [
        said(role, "Rules." if role == "system" else HEADER.join(f"{p}({index})" for p in parts))
        for index, (role, parts) in enumerate([*drawn, ("user", ["last"])])
    ]
    history = History({"messages": messages})
    owners = history.owners(turns_of(history.marked(lambda text: HEADER in text)))
    for turn, pieces in zip(turns_of(history.body), owners, strict=True):
        expected = [index for index in range(len(messages)) if f"({index})" in turn]
        assert [piece.message for piece in pieces] == expected


def test_a_dropped_document_or_result_is_the_notice_and_is_named_by_its_index():
    documents = [{"title": "Hi", "text": "Fine."}, {"title": SECRET, "text": f"{SECRET} {SECRET}"}]
    blocks = [result("a", [{"type": "text", "text": SECRET}]), result("b")]
    history = History({"messages": [said("user"), said("user", blocks)], "documents": documents})
    planted = [piece for piece, text in history.texts.items() if SECRET in text.parts]
    after = history.dropping(dict.fromkeys(planted, Drop("injection", "Gone.")))
    assert SECRET not in str(after.body) and str(after.body).count("Gone.") == 2
    assert after.body["documents"][0] == documents[0] and "Done." in str(after.body)
    assert [(each.message, each.document) for each in after.dropped] == [(1, None), (None, 1)]
    assert [text.is_notice for text in after.texts.values()] == [False, True, False, False, True]
