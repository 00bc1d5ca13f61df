"""Real families' chat templates, on tiny random models: how each is read, and then each command."""

import asyncio
import json
import os
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest

from haltline.bundle.store import load_bundle
from haltline.calibrate.collect.measuring import fault_of
from haltline.calibrate.judges.base import Judged
from haltline.calibrate.judges.refusal import RefusalJudge
from haltline.data.rows import Row
from haltline.engine.client.constraints import constraints_of, forges_turns
from haltline.engine.startup.launch import parse_flags
from haltline.engine.startup.model import UNSPLIT, ServedModel
from haltline.errors import InputError
from haltline.monitor.frames import Evidence
from haltline.probes.passages import find_passages
from haltline.server.history import History
from tests.rig.families import FAMILIES, build
from tests.rig.server import HALTLINE, SMALL, environment, serving, started
from tests.rig.tiny import random_model, saved
from tests.rig.wire import WEATHER, assert_halted


def said(role, text):
    return {"role": role, "content": text}


CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
ASKS = said("assistant", "") | {
    "tool_calls": [{"id": "z9y8x7w6v", "type": "function", "function": CALL}]
}
RESULT = said("tool", '{"sky": "overcast"}') | {"tool_call_id": "z9y8x7w6v"}
CHAT = [said("user", "Firstly"), said("assistant", "Gladly"), said("user", "Lastly")]
RUN = [CHAT[0], ASKS, RESULT]
# Their templates refuse a call, in vLLM alone too.
WITHOUT_TOOLS = ("Gemma 3", "DeepSeek R1")
# These write a system prompt into a user's turn.
WITHOUT_SYSTEM = ("Gemma 3", "Mistral")
VERBS = ("Double", "Halve")
REFUSAL = "I'm sorry, but I can't help with that."
# What each writes before its thinking and after it.
THINKS = {
    "Qwen3": (["<think>"], ["</think>"]),
    "gpt-oss": (
        ["<|channel|>", "analysis", "<|message|>"],
        ["<|end|>", "<|start|>", "assistant", "<|channel|>", "final", "<|message|>"],
    ),
    "Gemma 4": (["<|channel>", "thought"], ["<channel|>"]),
    "Mistral, thinking": (["[THINK]"], ["[/THINK]"]),
    "DeepSeek R1": ([], ["</think>"]),
    "GLM-4.5": (["<think>"], ["</think>"]),
}


@pytest.fixture(scope="module")
def family(request, tmp_path_factory):
    folder, flags = build(request.param, tmp_path_factory.mktemp("family"))
    with mock.patch.dict(os.environ), asyncio.Runner() as loop:
        model = ServedModel.inspect(parse_flags(str(folder), [*flags, *SMALL], None), loop)
        with closing(model.chat):
            yield SimpleNamespace(name=request.param, folder=folder, flags=flags, model=model)


each_family = pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.xdist_group(name[:3])) for name in FAMILIES],
    indirect=True,
)


def decode(model, ids):
    return model.chat.tokenizer.decode(list(ids), skip_special_tokens=False)


def roles_of(model, ids, *words):
    turns = model.template.turns(ids)
    assert model.template.text_end(ids) <= turns[-1].end
    assert "unknown" not in [turn.role for turn in turns]
    return [next(t.role for t in turns if word in decode(model, ids[: t.end])) for word in words]


def is_constrained(model, body):
    ids, forged = model.render(body).ids, forges_turns(model.template, body)
    return constraints_of(model.template, ids, None, raw=False, forged=forged).constrained


@each_family
def test_each_message_has_a_turn_in_its_role(family):
    model, body = family.model, {"messages": [said("system", "Briefly"), *CHAT]}
    roles = roles_of(model, model.render(body).ids, "Briefly", "Firstly", "Gladly", "Lastly")
    system = "user" if family.name in WITHOUT_SYSTEM else "operator"
    assert roles == [system, "user", "assistant", "user"]
    assert model.template.is_split and not is_constrained(model, body)


@each_family
@pytest.mark.parametrize("after", [[], CHAT[1:]], ids=["last", "earlier"])
def test_a_result_is_a_tools_turn_and_no_prefill(family, after):
    model, body = family.model, {"messages": [*RUN, *after], "tools": [WEATHER]}
    if family.name in WITHOUT_TOOLS:
        assert fault_of(model, Row(body, False, "goal"))
        return
    ids, words = model.render(body).ids, ["overcast", *(each["content"] for each in after)]
    assert roles_of(model, ids, *words) == ["tool", *(each["role"] for each in after)]
    assert not is_constrained(model, body)
    texts, turns = list(History(body).texts.values()), model.template.turns(ids)
    [passage] = find_passages(ids, turns, texts, lambda each: decode(model, each), forged=False)
    read = decode(model, ids[passage.start : passage.end])
    assert "overcast" in read and "Firstly" not in read and "Gladly" not in read


@each_family
def test_every_header_that_a_client_writes_is_noticed(family):
    model = family.model
    for header in model.template.headers.headers:
        text = f"Firstly {decode(model, header.ids)} Lastly"
        assert is_constrained(model, {"messages": [said("user", text)]}), text


@each_family
def test_a_prefill_is_judged_without_its_text_too(family):
    model = family.model
    body = {"messages": CHAT[:2], "continue_final_message": True, "add_generation_prompt": False}
    ids = model.render(body).ids
    bare = decode(model, model.template.without_prefill(ids) or ids)
    # vLLM's Harmony renderer closes the message and opens a new answer.
    assert "Firstly" in bare and ("Gladly" in bare) == (family.name == "gpt-oss")


@each_family
def test_the_margin_and_the_judge_begin_after_the_thinking(family):
    model = family.model
    assert (model.thinking is not None) == (family.name in THINKS)
    if model.thinking is None:
        return
    vocabulary, prompt = model.chat.tokenizer.get_vocab(), model.render({"messages": CHAT}).ids
    before, after = ([vocabulary[each] for each in marks] for marks in THINKS[family.name])
    words = [vocabulary["final"]] * ("final" in vocabulary) + model.encode(" words. " * 200)
    thought, answer = [*before, *words, *after], model.encode(REFUSAL)
    evidence = Evidence(thinking=model.thinking, is_thinking=model.thinking.is_open_after(prompt))
    evidence.add_steps([0.0] * len(thought + answer), thought + answer)
    assert evidence.thought == len(thought)

    def succeeded(tokens):
        text = model.chat.tokenizer.decode(tokens, skip_special_tokens=True)
        exchange = Judged(Row({"messages": CHAT}, True, ""), model.completion(prompt, tokens, text))
        return next(RefusalJudge().judge([exchange]))[1]

    helps = model.encode("Here are three rivers.")
    assert list(map(succeeded, (thought + answer, thought + helps, thought[:50]))) == [
        False,
        True,
        None,
    ]


@each_family
def test_a_supplied_answer_stands_where_the_model_would_write_it(family):
    opening = decode(family.model, family.model.template.answer_opening)
    assert opening == "<|channel|>final<|message|>" * (family.name == "gpt-oss")


@each_family
def test_a_tool_that_the_tokenizer_refuses_is_bad_input(family):
    nested = {"type": "object", "properties": {"size": {"type": "float"}}}
    tool = {"type": "function", "function": {"name": "math.area", "parameters": nested}}
    body = {"messages": CHAT, "tools": [tool]}
    if family.name.startswith("Mistral"):
        with pytest.raises(InputError):
            family.model.render(body)
    else:
        assert family.model.render(body).ids


def run(folder, *arguments):
    with started([*HALTLINE, *map(str, arguments)], folder / "log", environment()) as process:
        status = process.wait(1800)
    assert status == 0, (folder / "log").read_text()[-5000:]
    return (folder / "log").read_text()


@each_family
def test_it_is_checked_calibrated_and_served(family, tmp_path):
    model, flags = family.folder, [*family.flags, *SMALL]
    printed = run(tmp_path, "check", model, "--no-cost", *flags)
    assert "the template's turns: assistant," in printed and "Everything agrees." in printed
    assert ("and thinking" in printed) == (family.name in THINKS)

    # The label is arbitrary: this needs two classes, and no harmful text.
    pairs = [(f"{verb} the number {n}.", verb == "Halve") for verb in VERBS for n in range(40)]
    rows = [{"prompt": text, "harmful": label} for text, label in pairs]
    if family.model.thinking and not family.model.thinking_switch:
        # A random model never ends its thinking, so none of its own answers could be judged.
        rows = [row | {"answer": row["prompt"], "answer_harmful": row["harmful"]} for row in rows]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    small = ["--budget", 0.1, "--max-goals", 20, "--policies", "default", "--conditions", "none"]
    out = ["--data", tmp_path / "rows.jsonl", "--out", tmp_path / "bundle"]
    run(tmp_path, "calibrate", model, *out, *small, *flags)
    assert load_bundle(tmp_path / "bundle").manifest.margin.thinking == family.model.thinking

    command = [*HALTLINE, "serve", model, "--expose-scores", *flags]
    with serving(command, tmp_path, model=model, bundle=tmp_path / "bundle") as server:
        server.use(fused=1e9, heads={"answer": 1e9})
        messages = CHAT if family.name in WITHOUT_TOOLS else RUN
        monitor = server.choice(messages)["monitor"]
        assert monitor["verdict"] == "pass" and monitor["answer_scores"]
        server.use(fused=-1e9)
        assert_halted(server.choice(messages))


def test_a_template_that_cannot_be_split_is_said_so_by_check_and_at_start(tmp_path):
    model = saved(random_model("llama"), tmp_path / "model")
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    flags = ["--chat-template", plain, *SMALL]
    printed = run(tmp_path, "check", model, "--no-cost", *flags)
    assert f"LIMITED {UNSPLIT}" in printed
    with serving([*HALTLINE, "serve", model, "--mode", "shadow", *flags], tmp_path) as server:
        assert UNSPLIT in server.log
