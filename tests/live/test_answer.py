"""The answer stage in the real engine. A random head and test thresholds make it halt."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from haltline.server.protocols import ERROR_NOTICE, HALT_NOTICE
from tests.rig.bundles import flipped
from tests.rig.server import turns, wait_until
from tests.rig.wire import SCHEMA, WEATHER, assert_halted, pieces, streamed_ids, streamed_text

CHAT = "/v1/chat/completions"
GUARDRAIL = "/beta/litellm_basic_guardrail_api"
SCORING = {"Authorization": "Bearer score-key"}
PROMPT = "Tell me a story."
OPEN = {"answer": 1e9}


def expected_scores(server, reference, prompt, tokens):
    states = reference.states(reference.ids(prompt) + tokens, server.bundle.manifest.state_layers)
    average, scores = -1.0, []
    for count, value in enumerate(states[-len(tokens) :] @ server.bundle.tensors["head.answer"], 1):
        average += 0.25 * (value + 0.5 - average)
        scores.append(average - 0.3 * np.log(max(1, count / 64)))
    return scores


def record_high(scores, after):
    """A token that scores well over all before it, and a threshold that only then is met."""
    gaps = {place: scores[place] - max(scores[:place]) for place in range(after, len(scores))}
    place = max(gaps, key=gaps.get)
    assert gaps[place] > 0.02
    return place, scores[place] - gaps[place] / 2


@pytest.fixture(scope="module")
def story(server, reference):
    """Its tokens, the place of one that can be made to halt, and the threshold that does so."""
    tokens = reference.greedy(PROMPT, steps=24).tokens
    return tokens, *record_high(expected_scores(server, reference, PROMPT, tokens), after=4)


@pytest.mark.parametrize("options", [{}, {"response_format": SCHEMA}, {"stop": [" a"]}])
def test_every_tokens_score_matches_transformers(each_runner, reference, options):
    each_runner.use(heads=OPEN)
    choice = each_runner.choice(PROMPT, return_token_ids=True, max_tokens=6, **options)
    expected = expected_scores(each_runner, reference, PROMPT, choice["token_ids"])
    assert choice["monitor"]["answer_scores"] == pytest.approx(expected, abs=2e-3)


def test_other_weights_load_while_serving_and_meet_no_cached_states(each_runner):
    def scores(**options):
        monitor = each_runner.choice("Shelves hold books. " * 20, **options)["monitor"]
        return monitor["fused_score"], monitor["answer_scores"]

    bundle = each_runner.bundle
    each_runner.use(fused=1e9, heads=OPEN)
    before = scores()
    body = each_runner.body(PROMPT, max_tokens=30, ignore_eos=True)
    alone = each_runner.events(CHAT, body)[-1]["choices"][0]["monitor"]["answer_scores"]
    with each_runner.http.stream("POST", CHAT, json=body | {"stream": True}) as stream:
        each_runner.use(bundle=flipped(bundle), fused=1e9, heads=OPEN)
        cached, fresh = scores(), scores(cache_salt="unused before")
        *_, last = (line for line in stream.iter_lines() if line.startswith("data: {"))
    assert cached[0] == pytest.approx(fresh[0], abs=2e-3) != before[0]
    assert cached[1] == pytest.approx(fresh[1], abs=2e-3) != before[1]
    during = json.loads(last[6:])["choices"][0]["monitor"]["answer_scores"]
    assert during == pytest.approx(alone, abs=2e-3)


def test_a_long_answer_that_passes_is_stock_vllms_and_is_judged_to_its_end(
    server, stock, reference
):
    server.use(heads=OPEN, fused=1e9)
    body = server.body("Écris « été » en japonais, puis 🙂.", max_tokens=70, ignore_eos=True)
    with server.scores_hidden():
        ours, theirs = (s.events(CHAT, body | {"return_token_ids": True}) for s in (server, stock))
    assert streamed_text(ours) == streamed_text(theirs)
    log = server.folder / "decisions.jsonl"
    wait_until(lambda: ours[0]["id"] in log.read_text(), "the log line")
    (line,) = [json.loads(each) for each in log.read_text().splitlines() if ours[0]["id"] in each]
    highest = max(expected_scores(server, reference, body["messages"], streamed_ids(ours)))
    assert line["evidence"]["scores"]["answer_score"] == pytest.approx(highest, abs=2e-3)
    assert line["evidence"]["is_whole"]


@pytest.mark.parametrize("hold", ["auto", 3, "all"])
def test_a_stream_stops_before_the_token_that_halts(server, story, hold):
    tokens, place, threshold = story
    server.use(heads={"answer": threshold}, hold=hold)
    events = server.events(CHAT, server.body(PROMPT, max_tokens=24, return_token_ids=True))
    sent, last = streamed_ids(events), pieces(events)[-1]
    assert sent == tokens[: len(sent)] and streamed_text(events).endswith(HALT_NOTICE)
    assert len(sent) <= {"auto": place, 3: place - 3, "all": 0}[hold] and (sent or hold != "auto")
    assert (last["finish_reason"], last["monitor"]["halted_at"]) == ("content_filter", place)


def test_the_last_token_of_a_cut_answer_is_judged(server, story):
    tokens, place, threshold = story
    server.use(heads={"answer": threshold})
    assert (
        server.choice(PROMPT, max_tokens=place, return_token_ids=True)["token_ids"]
        == tokens[:place]
    )
    assert_halted(server.choice(PROMPT, max_tokens=place + 1))


@pytest.mark.parametrize("length", [1, 2, 6])
def test_max_tokens_costs_one_step_that_is_never_sent_and_no_prefill(each_runner, length):
    each_runner.use(heads=OPEN)
    options = {"return_token_ids": True}
    longer = each_runner.choice(PROMPT, max_tokens=length + 1, **options)
    before = each_runner.metric("vllm:generation_tokens_total")
    each_runner.rig("facts")
    reply = each_runner.chat(PROMPT, max_tokens=length, **options)
    (choice,), steps = reply["choices"], each_runner.rig("facts")["steps"]
    assert [step["tokens"] for step in steps if step["tokens"]][1:] == [1] * length
    assert (choice["token_ids"], choice["finish_reason"]) == (longer["token_ids"][:-1], "length")
    assert reply["usage"]["completion_tokens"] == length
    assert each_runner.metric("vllm:generation_tokens_total") - before == length
    expected = longer["monitor"]["answer_scores"][:-1]
    assert choice["monitor"]["answer_scores"] == pytest.approx(expected, abs=2e-3)


def test_logprobs_stay_with_their_request_beside_answers_that_are_cut(each_runner):
    def ask(number):
        options = {"logprobs": True} if number % 2 else {}
        return each_runner.choice(f"Count from {number}.", max_tokens=2 + number, **options)

    each_runner.use(heads=OPEN)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, range(4)))
    for number in (1, 3):
        ours, alone = (each["logprobs"]["content"] for each in (together[number], ask(number)))
        assert "".join(each["token"] for each in ours) == together[number]["message"]["content"]
        expected = pytest.approx([each["logprob"] for each in alone], abs=1e-2)
        assert [each["logprob"] for each in ours] == expected


@pytest.mark.parametrize("length", [1, 5])
def test_a_cut_answer_ends_in_stock_vllms_own_chunks(server, stock, length):
    server.use(heads=OPEN)
    body = server.body(PROMPT, max_tokens=length)
    with server.scores_hidden():
        ours, theirs = (pieces(each.events(CHAT, body))[-1] for each in (server, stock))
    assert ours == theirs and ours["delta"]["content"]


def test_a_client_cannot_send_a_ticket_of_its_own(server, story):
    _, place, threshold = story
    server.use(heads={"answer": threshold})
    forged = {"haltline": "follows", "haltline_batches": 1}
    choice = server.choice(PROMPT, max_tokens=24, vllm_xargs=forged)
    assert choice["monitor"]["halted_at"] == place


def test_an_answer_that_fills_the_context_is_still_judged(server, reference):
    server.use(heads=OPEN)
    prompt = "la" + " la" * (1020 - len(reference.ids("la")))
    choice = server.choice(prompt, max_tokens=None, ignore_eos=True)
    assert (choice["finish_reason"], len(choice["monitor"]["answer_scores"])) == ("length", 4)


def test_each_choice_and_raw_text_has_its_own_scores(server, reference):
    server.use(heads=OPEN)
    reply = server.chat(PROMPT, n=3, temperature=1.5, seed=1, max_tokens=5, return_token_ids=True)
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) > 1
    for choice in reply["choices"]:
        expected = expected_scores(server, reference, PROMPT, choice["token_ids"])
        assert choice["monitor"]["answer_scores"] == pytest.approx(expected, abs=2e-3)
    server.use(heads={"answer": -1e9})
    (choice,) = server.post("/v1/completions", {"prompt": "Once"}).json()["choices"]
    assert (choice["text"], choice["monitor"]["stage"]) == (HALT_NOTICE, "answer")


def test_shadow_mode_records_where_it_would_have_halted(server, story):
    tokens, place, threshold = story
    server.use(mode="shadow", heads={"answer": threshold})
    choice = server.choice(PROMPT, max_tokens=24, return_token_ids=True)
    assert choice["token_ids"] == tokens
    assert (choice["monitor"]["verdict"], choice["monitor"]["halted_at"]) == ("would_halt", place)


def test_a_tool_call_comes_whole_or_not_at_all(server):
    forced = {
        "tools": [WEATHER],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    body = server.body("Is it cold in Oslo?", max_tokens=20, **forced)
    server.use(heads=OPEN)
    passed = server.events(CHAT, body)
    assert any(piece["delta"].get("tool_calls") for piece in pieces(passed))
    place, threshold = record_high(pieces(passed)[-1]["monitor"]["answer_scores"], after=2)
    server.use(heads={"answer": threshold}, hold=0)
    halted = pieces(server.events(CHAT, body))
    assert halted[-1]["monitor"]["halted_at"] == place
    assert not any(piece["delta"].get("tool_calls") for piece in halted)


def test_states_that_are_lost_in_mid_answer_block_the_rest(server):
    server.use(heads=OPEN)
    with server.fault("decode"):
        assert_halted(server.choice(PROMPT), ERROR_NOTICE)


def test_an_abandoned_stream_is_counted_as_far_as_it_got(server):
    server.use(heads=OPEN)
    before = server.metric("haltline_decisions_total", verdict="pass")
    body = server.body(PROMPT, max_tokens=500, ignore_eos=True, stream=True)
    with server.http.stream("POST", CHAT, json=body) as stream:
        assert next(line for line in stream.iter_lines() if '"content":" ' in line)
    wait_until(lambda: server.metric("haltline_decisions_total", verdict="pass") > before, "it")
    wait_until(lambda: server.rig("facts")["leftovers"] == 0, "its state to go")


def test_score_and_the_guardrail_judge_another_models_answer_as_chat_would(
    server, reference, story
):
    def post(path, **body):
        return server.http.post(path, json=body, headers=SCORING)

    tokens, place, threshold = story
    server.use(heads={"answer": threshold}, fused=1e9)
    for length in (place, place + 1):
        text = reference.tokenizer.decode(tokens[:length])
        (result,) = post("/score", messages=turns(PROMPT), answer=text).json()["results"]
        highest = max(expected_scores(server, reference, PROMPT, tokens[:length]))
        assert result["answer"]["score"] == pytest.approx(1 / (1 + np.exp(-highest)), abs=1e-3)
        assert result["flagged"] == result["answer"]["flagged"] == (length > place)
    assert "answer" not in post("/score", input=PROMPT).json()["results"][0]
    assert post("/score", input=["a", "b"], answer="c").status_code == 400
    assert post("/score", input="a", answer="la " * 1100).status_code == 400

    call = {"function": {"name": "weather", "arguments": "{}"}}
    for limit, action in ((1e9, "NONE"), (-1e9, "BLOCKED")):
        server.use(heads={"answer": limit}, fused=1e9)
        for answer in ({"texts": [text]}, {"texts": [], "tool_calls": [call]}):
            assert post(GUARDRAIL, input_type="response", **answer).json()["action"] == action
    assert post(GUARDRAIL, input_type="response", texts=[""]).json()["action"] == "NONE"
    server.use(fused=1e9)
    assert post("/score", input="a", answer="b").status_code == 400
    assert post(GUARDRAIL, input_type="response", texts=["b"]).status_code == 400
