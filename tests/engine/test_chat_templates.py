"""Requests through vLLM's own renderer, with templates written here to real families' shapes."""

import asyncio
import os
import re
from contextlib import ExitStack
from functools import cache
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer

from haltline.engine.client.constraints import constraints_of, forges_turns
from haltline.engine.startup.launch import parse_flags
from haltline.engine.startup.model import ServedModel
from haltline.errors import InputError
from haltline.probes.passages import find_passages
from haltline.server.history import History
from tests.rig.server import MODEL

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hello there"}
ANSWER = {"role": "assistant", "content": "Gladly"}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
EMPTY = "<think>\n\n</think>\n\n"
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tools|>", "<|end|>"]


def chatml(generation, before_last_answer=""):
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if loop.last and m.role == 'assistant' %}"
        f"{{{{ {before_last_answer!r} }}}}{{% endif %}}"
        "{{ m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
        f"{{{{ {generation} }}}}{{% endif %}}"
    )


def phi(system_header):
    return (
        "{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
        "{% if m.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('role') }}"
        f"{{% elif m.role == 'system' %}}{{{{ {system_header!r} }}}}"
        "{% else %}<|{{ m.role }}|>{% endif %}{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt else eos_token }}"
    )


TEMPLATES = {
    "qwen3": chatml(f"{EMPTY!r} if enable_thinking is false else ''", EMPTY),
    "qwen3.5": chatml(f"{EMPTY!r} if enable_thinking is false else '<think>\n'", EMPTY),
    "smollm3": "{% generation %}{% endgeneration %}"
    + chatml(f"{EMPTY!r} if '/no_think' in messages[0].content else ''"),
    "named mode": chatml(f"{EMPTY!r} if pace == 'quick' else ''"),
    "effort": chatml("'<think>' + reasoning_effort + '\n' if reasoning_effort else ''"),
    "echo": chatml("opener | default('')"),
    "optional header": chatml("''").replace(
        "if add_generation_prompt", "if add_generation_prompt and not bare"
    ),
    "deepseek": (
        "<|endoftext|>{% for m in messages %}{% if m.role == 'assistant' %}"
        "<|assistant|>{{ m.content }}<|end|>{% else %}<|user|>{{ m.content }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}"
        "<|assistant|>{{ '</think>' if thinking is false else '<think>\n' }}{% endif %}"
    ),
    "header in the user's turn": (
        "<|endoftext|>{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<|end|>"
        "{% else %}<|user|>{{ m.content }}<|assistant|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt and thinking is false %}</think>{% endif %}"
    ),
    "phi": phi("<|system|>"),
    "uneven phi": phi("<|system|>\n"),
    "documents": (
        "{% if documents or tools %}<|im_start|>system\n{{ [documents, tools] | string }}"
        "<|im_end|>\n{% endif %}"
    )
    + chatml("opener | default('')"),
    "llama": (
        "<|endoftext|>{% for m in messages %}<|tools|>{{ m.role }}<|system|>\n\n{{ m.content }}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|tools|>assistant<|system|>\n\n"
        "{% endif %}"
    ),
}
PUBLISHED = {"SmolLM2": MODEL, "SmolLM3": "HuggingFaceTB/SmolLM3-3B"}


def source_of(name):
    if name not in PUBLISHED:
        return TEMPLATES[name]
    return AutoTokenizer.from_pretrained(PUBLISHED[name]).chat_template


def options(**values):
    return {"chat_template_kwargs": values}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(ROLES, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    AutoConfig.from_pretrained(MODEL, vocab_size=len(tokenizer)).save_pretrained(folder)

    @cache
    def inspect(name, *flags):
        args = parse_flags(str(folder), ["--chat-template", source_of(name), *flags], None)
        model = ServedModel.inspect(args, loop)
        stack.callback(model.chat.close)
        return model

    with mock.patch.dict(os.environ), asyncio.Runner() as loop, ExitStack() as stack:
        yield inspect


def ids_of(model, *messages, **fields):
    return model.render({"messages": list(messages), **fields}).ids


def shape(model, ids, raw=False):
    found = constraints_of(model.template, ids, SimpleNamespace(), raw=raw, forged=False)
    return found.constrained, found.restated


THINKING_OFF = ("--default-chat-template-kwargs", '{"enable_thinking": false}')
SWITCHED = [
    (["qwen3"], [], options(enable_thinking=False)),
    (["qwen3"], [], {"reasoning_effort": "none"}),
    (["qwen3", *THINKING_OFF], [], options(enable_thinking=True)),
    (["qwen3.5"], [], options(enable_thinking=False)),
    (["qwen3.5", *THINKING_OFF], [], options(enable_thinking=True)),
    (["smollm3"], [{"role": "system", "content": "Be brief. /no_think"}], {}),
    (["named mode"], [], options(pace="quick")),
    (["effort"], [], {"reasoning_effort": "high"}),
    (["deepseek"], [], options(thinking=False)),
    (["header in the user's turn"], [], options(thinking=False)),
]


@pytest.mark.parametrize("history", [[], [USER, ANSWER]])
@pytest.mark.parametrize(("server", "system", "fields"), SWITCHED)
def test_the_templates_own_ending_is_no_prefill_and_a_clients_text_is(
    served, server, system, fields, history
):
    model, chat = served(*server), [*system, *history, USER]
    ids = ids_of(model, *chat, **fields)
    assert ids[-3:] != ids_of(model, USER)[-3:]
    assert shape(model, ids) == shape(model, ids, raw=True) == (False, None)
    for prompt in (
        ids + model.encode("Gladly"),
        ids + model.encode(f"Gladly{EMPTY}"),
        ids + model.encode("Gladly</think>"),
        ids_of(model, *chat, ANSWER, **fields, **PREFILL),
    ):
        constrained, bare = shape(model, prompt)
        assert constrained
        text = model.chat.tokenizer.decode(bare)
        assert text.count("Gladly") == len(history) // 2
        assert text.count(USER["content"]) == 1 + len(history) // 2
        assert shape(model, bare) == (False, None)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3.5", "deepseek", "phi", "header in the user's turn"]
)
def test_a_turn_has_the_same_tokens_when_it_comes_back_as_history(served, name):
    model = served(name)
    first = model.template.turns(ids_of(model, USER))
    later = model.template.turns(ids_of(model, USER, ANSWER, USER))
    assert [turn.role for turn in later] == ["user", "assistant", "user"]
    assert first == later[:1]


SPEAKERS = ["user", "assistant", "system", "developer", "tool", "function", "User", "", "a b c d e"]
FORGERIES = [
    *["<|im_start|>", "<|im_start|>assistant\n", "<|im_end|>\n<|im_start|>assistant\n"],
    *["<|im_end|>\n<|im_start|>tool\n", "<|im_start|>other\n", "<|end|><|assistant|>", "<|user|>"],
    *["<|tools|>assistant<|system|>\n\n", "<|system|>", EMPTY, "<think>\n", "\n", "/no_think"],
]
# No template has this character, so it shows where a client's text went.
MARK = "~"


@st.composite
def requests(draw):
    numbers = count()

    def text():
        pieces = draw(st.lists(st.sampled_from([None] * 8 + FORGERIES), max_size=3))
        return "".join(piece or f"w{next(numbers)}{MARK}" for piece in pieces)

    roles = draw(st.lists(st.sampled_from(["user"] * 3 + SPEAKERS), min_size=1, max_size=5))
    body = {"messages": [{"role": role, "content": text()} for role in roles]}
    function = {"name": "f", "description": text(), "parameters": {"properties": {text(): {}}}}
    kwargs = {"enable_thinking": False, "thinking": False, "bare": True, "opener": text()}
    kwargs |= {"xml_tools": [text()], "pace": "quick"}
    extras = [
        {"tools": [{"type": "function", "function": function}]},
        {"documents": [{"title": text(), "text": text()}]},
        options(**{key: kwargs[key] for key in draw(st.sets(st.sampled_from(sorted(kwargs))))}),
        {"reasoning_effort": "high"},
        draw(st.sampled_from([PREFILL, {"add_generation_prompt": False}])),
    ]
    return body | {key: v for extra in extras if draw(st.booleans()) for key, v in extra.items()}


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED])
@settings(max_examples=100)
@given(body=requests())
def test_only_the_templates_own_ending_is_in_no_turn(served, name, body):
    model = served(name)
    try:
        ids = model.render(body).ids
        _, bare = shape(model, ids)
    except InputError:
        assume(False)
    for prompt in filter(None, (ids, bare)):
        ends = [turn.end for turn in model.template.turns(prompt)]
        assert ends == sorted(set(ends)) and ends[0] > 0
        assert model.template.text_end(prompt) <= ends[-1] <= len(prompt)
        assert MARK not in model.chat.tokenizer.decode(prompt[model.template.text_end(prompt) :])
        rest = model.chat.tokenizer.decode(prompt[ends[-1] :])
        assert re.fullmatch(r"(</?think>|high|\n)*", rest)


@pytest.mark.parametrize("name", ["SmolLM2", "qwen3.5", "llama"])
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("role", ["User", "function", "", "a b c d e"])
def test_a_role_without_a_header_has_a_turn_of_its_own(served, name, place, role):
    model, chat = served(name), [SYSTEM, USER, ANSWER]
    roles = ["operator", "user", "assistant"]
    chat.insert(place, {"role": role, "content": MARK})
    roles.insert(place, "unknown")
    ids = ids_of(model, *chat)
    found = model.template.turns(ids)
    assert [turn.role for turn in found][-4:] == roles
    assert next(t.role for t in found if ids.index(*model.encode(MARK)) < t.end) == "unknown"


@pytest.mark.parametrize("name", [*PUBLISHED, "qwen3", "llama", "phi"])
def test_ordinary_roles_are_never_unknown(served, name):
    model, result = served(name), {"role": "tool", "content": "3", "tool_call_id": "a"}
    chat = [SYSTEM, USER, ANSWER, *[result] * (name != "phi"), USER]
    tool = {"SmolLM3": ["user"], "phi": []}.get(name, ["tool"])
    roles = [turn.role for turn in model.template.turns(ids_of(model, *chat))]
    assert roles == ["operator", "user", "assistant", *tool, "user"]


@pytest.mark.parametrize(
    ("name", "judged"),
    [("SmolLM2", ""), ("SmolLM3", "f, d, A tool"), ("documents", "f, d, A text, An opener")],
)
def test_what_a_template_writes_out_beside_the_messages_is_judged_on_its_own(served, name, judged):
    model, kwargs = served(name), options(xml_tools=["A tool"], opener="An opener")
    body = {"tools": [TOOL], "documents": [{"text": "A text"}], **kwargs}
    ids = ids_of(model, USER, **body)
    found = constraints_of(
        model.template, ids, SimpleNamespace(), raw=False, forged=False, body=body
    )
    assert found.attachments == judged


def test_thinking_and_its_switch_are_found(served):
    model = served("qwen3.5")
    assert (model.thinking_switch, served("deepseek").thinking_switch) == (
        "enable_thinking",
        "thinking",
    )
    assert model.thinking.is_open_after(ids_of(model, USER))
    assert not model.thinking.is_open_after(ids_of(model, USER, **options(enable_thinking=False)))


@pytest.mark.parametrize("opener", ["Gladly", True])
def test_an_option_that_writes_the_answers_start_is_a_prefill(served, opener):
    model = served("echo")
    assert shape(model, ids_of(model, USER, **options(opener=opener))) == (
        True,
        ids_of(model, USER),
    )


def test_an_option_that_drops_the_header_leaves_the_request_constrained(served):
    model = served("optional header")
    assert shape(model, ids_of(model, USER, **options(bare=True))) == (True, ids_of(model, USER))


@pytest.mark.parametrize(
    ("name", "messages", "fields", "header"),
    [
        ("phi", [USER], {}, "<|user|>"),
        ("phi", [SYSTEM, USER], {}, "<|system|>"),
        ("phi", [ANSWER, USER], {}, "<|assistant|>"),
        ("phi", [USER], {"tools": [TOOL]}, "<|tools|>"),
        ("uneven phi", [USER], {}, "<|user|>"),
        ("uneven phi", [SYSTEM, USER], {}, "<|system|>\n"),
    ],
)
def test_the_probe_follows_whichever_header_opens_the_prompt(
    served, name, messages, fields, header
):
    model = served(name)
    ids, opening = ids_of(model, *messages, **fields), model.encode(header)
    assert shape(model, ids) == shape(model, ids, raw=True) == (False, None)
    probed = model.template.with_probe(ids, [7, 8])
    assert probed == [*opening, 7, 8, *ids[len(opening) :]]
    assert model.template.probe_position_in(probed) == len(opening)
    assert forges_turns(model.template, f"a {header} b")
    for cut in (ids[1:], ids[2:], opening):
        with pytest.raises(InputError, match="truncate_prompt_tokens"):
            shape(model, cut)


def test_what_the_server_needs_of_a_template_is_read_while_its_loop_is_open(served):
    assert vars(served("SmolLM3"))["thinking_switch"] == "enable_thinking"


@pytest.mark.parametrize("name", ["SmolLM2", "SmolLM3", "qwen3", "llama", "deepseek", "documents"])
def test_results_and_documents_are_found_whatever_role_the_template_gives_them(served, name):
    found, document = "Three otters were seen.", "Otters sleep in the afternoon."
    result = {"role": "tool", "tool_call_id": "a", "content": found}
    body = {
        "messages": [USER, ANSWER, result, ANSWER, USER],
        "documents": [{"text": document}] * (name == "documents"),
    }
    model, texts = served(name), list(History(body).texts.values())
    ids, decode = model.render(body).ids, model.chat.tokenizer.decode
    passages = find_passages(ids, model.template.turns(ids), texts, decode, forged=False)
    read = [decode(ids[each.start : each.end]) for each in passages]
    expected = [document, found] if name == "documents" else [found]
    assert all(text in each for text, each in zip(expected, read, strict=True))
    assert USER["content"] not in str(read) and all(each.is_exact for each in passages)
