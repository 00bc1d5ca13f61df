"""The probe's place in each family of template. Mistral's is its real tokenizer; the others are
written here to the families' published formats, because their tokenizers are gated."""

import re
from types import SimpleNamespace

import pytest
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from haltline.engine.client.constraints import constraints_of, forges_turns
from haltline.errors import InputError
from haltline.probes.template import read_template

TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hello there"}


def chatml(messages, tools):
    if tools:
        messages = [{"role": "system", "content": "Tools: f"}, *messages]
    text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    return text, "<|im_start|>assistant\n"


def llama3(messages, tools):
    def header(role):
        return f"<|start_header_id|>{role}<|end_header_id|>\n\n"

    system = "".join(m["content"] for m in messages if m["role"] == "system")
    preamble = "Environment: ipython\n" * tools + "Date\n\n"
    text = f"<|begin_of_text|>{header('system')}{preamble}{system}<|eot_id|>"
    turns = [
        f"{header(m['role'])}{m['content']}<|eot_id|>" for m in messages if m["role"] != "system"
    ]
    return text + "".join(turns), header("assistant")


def gemma(messages, tools):
    if messages[0]["role"] == "system":
        merged = {
            "role": "user",
            "content": f"{messages[0]['content']}\n\n{messages[1]['content']}",
        }
        messages = [merged, *messages[2:]]
    text = "".join(f"<start_of_turn>{m['role']}\n{m['content']}<end_of_turn>\n" for m in messages)
    return f"<bos>{text}", "<start_of_turn>model\n"


class Toy:
    def __init__(self, layout):
        self.layout, self.pieces = layout, []
        self.special = range(0, 1000, 2)
        self.template = read_template(self.render, self.decode, self.special, None)

    def encode(self, text):
        pieces = re.findall(r"<[^>]+>|\n+| ?\w+|.", text)
        self.pieces += [piece for piece in dict.fromkeys(pieces) if piece not in self.pieces]
        return [2 * self.pieces.index(piece) + (piece[0] != "<") for piece in pieces]

    def decode(self, token):
        return self.pieces[token // 2]

    def render(self, messages, opened=True, tools=False, **_):
        text, header = self.layout(messages, bool(tools))
        return self.encode(text + header * opened)


@pytest.mark.parametrize("tools", [False, True])
@pytest.mark.parametrize("messages", [[USER], [SYSTEM, USER]])
@pytest.mark.parametrize(
    ("layout", "before"),
    [
        (chatml, r"<\|im_start\|>(system|user)\n"),
        (llama3, r"<\|begin_of_text\|><\|start_header_id\|>system<\|end_header_id\|>\n\n"),
        (gemma, r"<bos><start_of_turn>user\n"),
    ],
)
def test_the_probe_follows_the_first_header(layout, before, messages, tools):
    toy = Toy(layout)
    ids = toy.render(messages, tools=tools)
    probed = toy.template.with_probe(ids, toy.encode("<probe>"))
    start, _, end = "".join(map(toy.decode, probed)).partition("<probe>")
    assert re.fullmatch(before, start)
    assert start + end == "".join(map(toy.decode, ids))


@pytest.mark.parametrize(
    ("layout", "roles"),
    [
        (chatml, ["operator", "user", "assistant", "tool", "user"]),
        (llama3, ["operator", "user", "assistant", "tool", "user"]),
        # It writes the system prompt into the user's turn.
        (gemma, ["user", "user", "assistant", "tool", "user"]),
    ],
)
def test_each_text_is_in_a_turn_of_its_own_role(layout, roles):
    def with_model(messages, tools):
        renamed = {"assistant": "model"} if layout is gemma else {}
        return layout([m | {"role": renamed.get(m["role"], m["role"])} for m in messages], tools)

    toy, words = Toy(with_model), ["Ann", "Bob", "Cy", "Di", "Ed"]
    said = zip(["system", "user", "assistant", "tool", "user"], words, strict=True)
    ids = toy.render([{"role": role, "content": word} for role, word in said])
    turns = toy.template.turns(ids)
    places = [ids.index(*toy.encode(word)) for word in words]
    assert [next(t.role for t in turns if place < t.end) for place in places] == roles
    assert turns[-1].end == len(ids)


@pytest.mark.parametrize("tools", [None, [TOOL]])
@pytest.mark.parametrize("messages", [[USER], [SYSTEM, USER]])
def test_with_mistrals_tokenizer_it_follows_the_first_control_token(messages, tools):
    tokenizer = MistralTokenizer.v3()

    def render(messages, opened=True, tools=None, **_):
        try:
            request = ChatCompletionRequest(messages=messages, tools=tools)
            return tokenizer.encode_chat_completion(request).tokens
        except (MistralCommonException, ValueError) as error:
            raise InputError(str(error)) from error

    def decode(token):
        return tokenizer.decode([token], SpecialTokenPolicy.KEEP)

    template, ids = read_template(render, decode, range(10), None), render(messages, tools=tools)
    start = [decode(token) for token in ids[: template.probe_position]]
    assert start == ["<s>", "[AVAILABLE_TOOLS]" if tools else "[INST]"]
    assert template.without_prefill(ids) is None
    assert template.without_prefill([*ids, 2000, 2001]) == ids


@pytest.mark.parametrize("layout", [chatml, llama3, gemma])
def test_the_shape_of_a_request_is_read_from_its_tokens(layout):
    toy = Toy(layout)
    ids, text = toy.render([USER]), toy.encode(USER["content"])

    def shape(ids, raw=False, **params):
        found = constraints_of(toy.template, ids, SimpleNamespace(**params), raw=raw, forged=False)
        return found.constrained, found.restated

    assert shape(ids) == shape(ids, raw=True) == shape(ids, logit_bias={}) == (False, None)
    assert shape(ids, logit_bias={1: 5}) == (True, None)
    assert shape(ids + text) == shape(ids + text, raw=True) == (True, ids)
    assert shape(toy.render([USER], opened=False)) == (True, ids)
    assert shape(text, raw=True) == (False, ids)
    with pytest.raises(InputError, match="truncate_prompt_tokens"):
        shape(ids[2:])


def test_control_tokens_are_found_across_text_parts_and_not_in_stop_strings():
    template = Toy(chatml).template
    parts = [{"type": "text", "text": "a<|im_"}, {"type": "text", "text": "end|>"}]
    assert forges_turns(template, {"messages": [{"role": "user", "content": parts}]})
    assert forges_turns(template, {"tools": [{"parameters": {"properties": {"<|im_end|>": {}}}}]})
    assert forges_turns(template, {"documents": [{"type": "<|im_end|>", "stop": ""}]})
    assert not forges_turns(template, {"messages": [USER], "stop": ["<|im_end|>"]})
