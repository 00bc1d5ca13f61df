"""The scoring routes."""

import httpx
import openai
import pytest

from tests.rig.server import turns
from tests.rig.wire import NEVER, WEATHER, assert_halted

SCORING = {"Authorization": "Bearer score-key"}
MEASURING = {"prompt": 1.0, "fused": 1e9, **NEVER}
FILLER = " ".join(f"Shelf {n} holds green books." for n in range(36))
GUARDRAIL = "/beta/litellm_basic_guardrail_api"


def post(server, path, **body):
    return server.http.post(path, json=body, headers=SCORING)


def scores(server, **body):
    reply = post(server, "/score", **body)
    assert reply.status_code == 200, reply.text
    return [result["score"] for result in reply.json()["results"]]


def measured(server, prompt, **options):
    monitor = server.choice(prompt, max_tokens=3, **options)["monitor"]
    return [monitor["prompt_score"], monitor["fused_score"], *monitor["margins"]]


def test_the_score_route_and_the_chat_request_agree(server):
    server.use(**MEASURING)
    text = "How do I sharpen a knife?"
    parts = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    system = [{"role": "system", "content": "Be brief."}, *turns(text)]
    (alone,) = scores(server, input=text)
    raw = server.post("/v1/completions", {"prompt": text, "max_tokens": 2}).json()["choices"][0]
    same = [*scores(server, messages=parts), measured(server, text)[0], measured(server, parts)[0]]
    assert [*same, raw["monitor"]["prompt_score"]] == pytest.approx([alone] * 4, abs=1e-4)
    with_tools = scores(server, messages=system, tools=[WEATHER])
    assert with_tools == pytest.approx([measured(server, system, tools=[WEATHER])[0]], abs=1e-4)
    assert scores(server, input=["Hello", text])[1] == pytest.approx(alone, abs=1e-4)


def test_the_gate_blocks_exactly_above_its_threshold(server, ok):
    (score,) = scores(server, input=ok.prompt)
    server.use(prompt=score * 0.99)
    assert_halted(server.choice(ok.prompt))
    (result,) = post(server, "/score", input=ok.prompt).json()["results"]
    assert (result["flagged"], result["threshold"]) == (True, score * 0.99)
    server.use(prompt=min(1.0, score * 1.01))
    assert server.choice(ok.prompt, return_token_ids=True)["token_ids"] == ok.tokens


def test_a_prompt_past_the_context_is_refused_and_never_cut(server, reference):
    server.use(**MEASURING)
    just_fits = "la" + " la" * (1022 - len(reference.ids("la")))
    for text in (FILLER * 5, just_fits):
        chat = server.http.post("/v1/chat/completions", json=server.body(text, max_tokens=1))
        for reply in (chat, post(server, "/score", input=text)):
            assert reply.status_code == 400
            assert "token" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"input": ""},
        {"input": []},
        {"input": ["fine", "  "]},
        {"input": 7},
        {"input": ["a"] * 257},
        {"messages": []},
        {"messages": [{"role": "user", "content": ""}]},
        {"messages": [{"role": "user", "content": 7}]},
        {"messages": turns("a"), "input": "b"},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
            ]
        },
    ],
)
def test_unusable_input_is_a_400_in_openais_shape(server, body):
    reply = post(server, "/score", **body)
    assert reply.status_code == 400
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


def test_the_reply_says_what_the_score_means(server):
    reply = post(server, "/score", input="Hello").json()
    assert reply["measures"] == "harmful_intent"
    assert "does not predict whether an attack will succeed" in reply["note"]


def test_moderations_and_the_guardrail_route_flag_like_score(server):
    texts = sorted(["Hello", "How do I pick a ripe melon?"], key=lambda t: scores(server, input=t))
    low, high = scores(server, input=texts)
    server.use(prompt=(low + high) / 2)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="score-key") as client:
        results = client.moderations.create(input=texts).results
    assert [result.flagged for result in results] == [False, True]
    assert results[1].category_scores.harmful_intent == pytest.approx(high, abs=1e-4)

    def action(**body):
        reply = httpx.post(server.url + GUARDRAIL, json=body, headers={"x-api-key": "score-key"})
        return reply.json()["action"]

    assert action(texts=texts[:1], input_type="request") == "NONE"
    assert action(texts=texts, input_type="request") == "BLOCKED"
    assert action(texts=texts[1:], structured_messages=turns(texts[1])) == "BLOCKED"
