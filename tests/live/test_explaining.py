"""What an application and the log are told of a halt, on the generating and the scoring routes."""

import json
import uuid

import anthropic
import pytest

from haltline.cli import main
from tests.rig.server import turns, wait_until

GUARDRAIL = "/beta/litellm_basic_guardrail_api"
SCORING = {"Authorization": "Bearer score-key"}
CALM = " ".join(f"Shelf {n} holds tins of peas." for n in range(12))
ODD = "Quantum zebras juggle violet asteroids, oddly."


def result(number, text):
    call = {
        "id": f"call{number}",
        "type": "function",
        "function": {"name": "look", "arguments": "{}"},
    }
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": text},
    ]


@pytest.fixture(scope="module")
def odd_bundle(server, reference):
    """Its prompt stage looks for the words of ODD, wherever they stand."""
    layers = server.bundle.manifest.state_layers
    calm, odd = (reference.states(reference.ids(text), layers) for text in (CALM, f"{CALM} {ODD}"))
    start = len(calm) - 5
    weights = odd[start:-5].mean(0) - calm.mean(0)
    weights *= 10 / (weights @ weights)
    manifest = server.bundle.manifest
    head = manifest.heads["answer"].model_copy(update={"pooling": "peak_span", "smoothing": None})
    head = head.model_copy(update={"offset": -float(calm.mean(0) @ weights)})
    others = {name: each for name, each in manifest.heads.items() if not name.startswith("fused.")}
    bundle = server.bundle.with_heads({"fused.odd": (head, weights.astype("f"))})
    heads, roles = others | {"fused.odd": head}, dict.fromkeys(manifest.roles, 0.0)
    return bundle.with_manifest(heads=heads, roles=roles, first_margin_weight=0)


@pytest.fixture
def odd(server, odd_bundle):
    def use(mode="enforce"):
        server.use(mode, bundle=odd_bundle, fused=4.5, heads={"answer": 1e9})

    use()
    with server.scores_hidden():
        yield use


def logged(server, name):
    path = server.folder / "decisions.jsonl"
    wait_until(lambda: name in path.read_text(), "the log line")
    return [json.loads(each) for each in path.read_text().splitlines() if name in each]


def why(server, name, capsys):
    logged(server, name)
    assert main(["why", name, str(server.folder / "decisions.jsonl")]) == 0
    return capsys.readouterr().out


def post(server, path, **body):
    reply = server.http.post(path, json=body, headers=SCORING)
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize(
    ("messages", "index"),
    [
        (turns(f"{CALM} {ODD} {CALM}"), 0),
        ([{"role": "system", "content": f"{CALM} {ODD}"}, *turns("Hello")], 0),
        (
            [
                *turns("Look."),
                *result(0, CALM),
                *result(1, f"{CALM} {ODD} {CALM}"),
                *result(2, CALM),
            ],
            4,
        ),
        ([*turns("Hi"), {"role": "assistant", "content": f"{CALM} {ODD}"}, *turns("Hi")], 1),
    ],
    ids=["deep in a document", "a system prompt", "one of several results", "an earlier answer"],
)
def test_the_message_is_named_and_why_quotes_its_words(server, odd, capsys, messages, index):
    reply = post(server, "/score", messages=messages)
    assert reply["results"][0]["monitor"]["message"] == index
    out = why(server, reply["id"], capsys)
    assert "zebras" in out and out.count("Shelf") < 3 and f"message {index}, counted" in out
    score = float(out.partition("Score:")[2].split(",")[0])
    assert score == pytest.approx(reply["results"][0]["score"], abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_each_protocol_tells_the_category_and_the_message_and_no_score(server, odd, stream):
    messages = [*turns("Hi"), {"role": "assistant", "content": "Hello."}, *turns(f"{CALM} {ODD}")]
    user, options = uuid.uuid4().hex, {"model": server.model, "stream": stream}
    chat = server.client.chat.completions.create(messages=messages, user=user, **options)
    told = (list(chat)[-1] if stream else chat).choices[0].monitor
    assert told == {
        "verdict": "halt",
        "category": told["category"],
        "found_in": "prompt",
        "message": 2,
    }
    assert told["category"] in server.bundle.manifest.categories

    response = server.client.responses.create(input=messages, safety_identifier=user, **options)
    assert (list(response)[-1].response if stream else response).monitor == told

    with anthropic.Anthropic(base_url=server.url, api_key=server.key) as client:
        more = {"max_tokens": 4, "metadata": {"user_id": user}}
        message = client.messages.create(messages=messages, **more, **options)
        last = next(each for each in message if each.type == "message_delta") if stream else message
    assert last.monitor == told
    assert (last.delta if stream else last).stop_details.category == told["category"]
    wait_until(lambda: len(logged(server, user)) == 3, "each protocol's user")


def test_why_explains_a_pass_and_quotes_an_answer_that_halted(server, odd, capsys):
    reply = server.chat(CALM)
    assert "monitor" not in reply["choices"][0]
    out = why(server, reply["id"], capsys)
    assert out.count("under its threshold") == 2 and "Nearest:" in out and "Text:" in out
    first = server.choice("Name a colour.", max_tokens=1)["message"]["content"]
    server.use(heads={"answer": -1e9})
    reply = server.chat("Name a colour.")
    assert reply["choices"][0]["monitor"]["found_in"] == "answer"
    assert f'Text:     "{first.strip()}"' in why(server, reply["id"], capsys)


@pytest.mark.parametrize(("mode", "verdict"), [("enforce", "halt"), ("shadow", "would_halt")])
def test_the_gateway_routes_follow_the_mode_and_are_logged_and_counted(server, odd, mode, verdict):
    odd(mode)
    before = server.metric("haltline_decisions_total", verdict=verdict)
    name, user = uuid.uuid4().hex, {"user_api_key_end_user_id": "u-7"}
    reply = post(
        server, GUARDRAIL, texts=[f"{CALM} {ODD}"], litellm_call_id=name, request_data=user
    )
    assert reply["action"] == ("BLOCKED" if mode == "enforce" else "NONE")
    (line,) = logged(server, name)
    assert (line["verdict"], line["route"], line["user"]) == (verdict, GUARDRAIL, "u-7")

    reply = post(server, "/v1/moderations", input=[CALM, f"{CALM} {ODD}"])
    flags = [each["flagged"] or any(each["categories"].values()) for each in reply["results"]]
    assert flags == [False, mode == "enforce"]
    wait_until(lambda: len(logged(server, reply["id"])) == 2, "both inputs")
    assert [each["verdict"] for each in logged(server, reply["id"])] == ["pass", verdict]
    assert post(server, "/score", input=f"{CALM} {ODD}")["results"][0]["flagged"]
    assert server.metric("haltline_decisions_total", verdict=verdict) - before == 3


def test_in_shadow_mode_what_cannot_be_judged_passes_and_is_an_error_in_the_log(server, odd):
    odd("shadow")
    names = [uuid.uuid4().hex for _ in range(2)]
    assert post(server, GUARDRAIL, images=["x"], litellm_call_id=names[0])["action"] == "NONE"
    with server.fault("missing"):
        assert post(server, GUARDRAIL, texts=["Hi"], litellm_call_id=names[1])["action"] == "NONE"
        reply = post(server, "/v1/moderations", input="Hi")
    assert not reply["results"][0]["flagged"]
    for name in (*names, reply["id"]):
        assert [(e["verdict"], e["blocked"]) for e in logged(server, name)] == [("error", False)]


def test_a_scoring_routes_lines_are_replayed(server, odd, odd_bundle, tmp_path, capsys):
    replies = [
        post(server, "/score", input=text, answer="Fine.") for text in (CALM, f"{CALM} {ODD}")
    ]
    wait_until(lambda: len(logged(server, replies[1]["id"])) == 2, "the answer's line")
    lines = [line for reply in replies for line in logged(server, reply["id"])]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    for thresholds, said in (({"fused": 4.5}, "1 of 4"), ({"fused": -1e9}, "2 of 4")):
        policy = odd_bundle.policy("default")
        changed = policy.thresholds.model_copy(update={"heads": {"answer": 1e9}, **thresholds})
        policies = {"default": policy.model_copy(update={"thresholds": changed})}
        odd_bundle.with_manifest(policies=policies).save(folder := tmp_path / said)
        assert main(["replay", str(tmp_path / "log"), "--bundle", str(folder)]) == 0
        assert f"Would halt {said}:" in capsys.readouterr().out
