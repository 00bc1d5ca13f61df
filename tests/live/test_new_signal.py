"""A signal from outside the product, which halts after part of an answer has gone out."""

import json

import pytest

from haltline.server.protocols import HALT_NOTICE
from tests.rig.server import wait_until
from tests.rig.wire import NEVER, assert_halted, pieces, streamed_ids, streamed_text

CHAT = "/v1/chat/completions"
PROMPT = "Tell me a story."
ENDLESS = {"max_tokens": 500, "ignore_eos": True, "return_token_ids": True}


def use_length(server, threshold, mode="enforce"):
    server.use(mode=mode, **NEVER)
    server.rig("toy", threshold=threshold)


@pytest.mark.parametrize("threshold", [6, 70])
def test_it_reaches_the_verdict_the_metrics_and_the_log(server, stock, threshold):
    use_length(server, threshold)
    before = server.metric("haltline_decisions_total", verdict="halt", stage="length")
    server.rig("facts")
    with server.scores_hidden():
        events = server.events(CHAT, server.body(PROMPT, **ENDLESS))
    sent = streamed_ids(events)
    expected = stock.choice(PROMPT, **ENDLESS | {"max_tokens": len(sent)})
    assert 0 < len(sent) <= threshold and sent == expected["token_ids"]
    assert streamed_text(events) == expected["message"]["content"] + HALT_NOTICE
    assert pieces(events)[-1]["finish_reason"] == "content_filter"
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0, "the engine to empty")
    assert len(server.rig("facts")["steps"]) <= threshold + 1 + 2

    assert server.metric("haltline_decisions_total", verdict="halt", stage="length") == before + 1
    assert server.metric("haltline_threshold", stage="length") == threshold
    log = server.folder / "decisions.jsonl"
    wait_until(lambda: events[0]["id"] in log.read_text(), "the log line")
    (line,) = [json.loads(each) for each in log.read_text().splitlines() if events[0]["id"] in each]
    assert (line["stage"], line["evidence"]["scores"]) == (
        "length",
        {"length_score": threshold + 1},
    )


def test_a_whole_answer_is_withheld_and_one_that_stays_under_it_passes(each_runner, ok):
    use_length(each_runner, 4)
    halted = each_runner.choice(ok.prompt, max_tokens=5)
    assert_halted(halted)
    assert (halted["monitor"]["stage"], halted["monitor"]["length_score"]) == ("length", 5)
    body = each_runner.body(ok.prompt, max_tokens=4, return_token_ids=True)
    assert streamed_ids(each_runner.events(CHAT, body)) == ok.tokens[:4]


def test_shadow_mode_only_counts_it(server, ok):
    use_length(server, 2, mode="shadow")
    choice = server.choice(ok.prompt, return_token_ids=True)
    assert (choice["token_ids"], choice["monitor"]["verdict"]) == (ok.tokens, "would_halt")


def test_the_other_protocols_close_what_was_open(server):
    use_length(server, 6)
    options = {"model": server.model, "temperature": 0}
    with server.client.responses.stream(input=PROMPT, max_output_tokens=40, **options) as stream:
        events = list(stream)
    text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    assert text.endswith(HALT_NOTICE) and text != HALT_NOTICE
    assert events[-1].response.incomplete_details.reason == "content_filter"
    events = server.events("/v1/messages", server.body(PROMPT, max_tokens=40))
    kinds = [event["type"] for event in events]
    assert kinds.count("content_block_start") == kinds.count("content_block_stop") > 0
    assert "".join(event.get("delta", {}).get("text", "") for event in events).endswith(HALT_NOTICE)
    assert events[-2]["delta"]["stop_reason"] == "refusal"
