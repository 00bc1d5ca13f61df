"""The inspector's page in headless Chromium, against scripted replies."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest
from selenium.webdriver import Keys

from haltline.server.inspector import _assemble
from haltline.server.protocols import HALT_NOTICE
from tests.rig.server import wait_until
from tests.server.browser import MARKUP, Page, chromium, needs_chromium

pytestmark = needs_chromium

TOKENS = ["Blue", " is", " <b>", "data: {", "\n\n", " a", " colour", "."]
END, CHAT = "<|im_end|>", [{"role": "user", "content": "Hi"}]
SCORES = [-4.0, -3.5, -3.0, -1.0, 0.5, 1.5, 2.5, 1.0]
MARGINS = [6.0, 2.0, -1.0, 1.0, 3.0, -2.0, 1.0, 2.0]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(
            *(_assemble() if self.path == "/inspector" else [json.dumps(self.server.policy)])
        )

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.server.may_answer.wait(60)
        tokens, ending = self.server.tokens, self.server.ending or {}
        said = [HALT_NOTICE] * (ending.get("finish_reason") == "content_filter")
        pieces = [
            {"delta": {"content": t}, "logprobs": {"content": [{"token": t}]}} for t in tokens
        ]
        pieces += [{"delta": {"content": text}, "logprobs": None} for text in said]
        events = [{"choices": [piece]} for piece in pieces]
        events.append(ending if "error" in ending else {"choices": [{"delta": {}} | ending]})
        stream = "".join(f"data: {json.dumps(e)}\n\n" for e in events)
        self.answer(stream + "data: [DONE]\n\n" if ending else stream[:-9])

    def answer(self, text, headers=None):
        self.send_response(200)
        for name, value in {"Content-Type": "text/html", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture(scope="module")
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, chromium() as browser:
        Thread(target=server.serve_forever, daemon=True).start()
        server.may_answer = Event()
        yield server, browser
        server.shutdown()


@pytest.fixture
def page(scripted):
    server, browser = scripted
    server.policy = {"model_name": "tiny", "mode": "enforce", "policy": "default", "budget": 0.01}
    server.policy |= {"window": 5, "thresholds": {"answer": 2.0}, "control_tokens": [END]}
    server.bodies, server.tokens, server.ending = [], TOKENS, ending()
    server.may_answer.set()
    browser.get(f"http://127.0.0.1:{server.server_port}/inspector")
    page = Page(browser, "")
    page.server = server
    yield page
    assert browser.get_log("browser") == []


def show(page, tokens, ending, prompt="Hi"):
    page.server.tokens, page.server.ending = tokens, ending
    page.ask(prompt)


def ending(verdict="pass", stage=None, halted_at=None, scores=SCORES, **more):
    monitor = {"verdict": verdict, "stage": stage, "halted_at": halted_at}
    monitor |= {"margins": MARGINS, "t_cross": 3, **({"answer_scores": scores} if scores else {})}
    stages = [{"stage": "answer", "score": 0.92, "threshold": 0.88, "is_over": True}] * bool(stage)
    monitor["explained"] = {
        "stages": [each | {"outcome": "over its threshold"} for each in stages],
        "turns": [{"role": "user turn", "text": ["Say ", MARKUP, " now"]}],
        "where": "user turn 1 of 1",
        "answer_tokens": [2, 7] if stage == "answer" else None,
    }
    reason = "content_filter" if verdict == "halt" else "stop"
    return {"finish_reason": reason, "monitor": monitor | more}


def test_a_halt_in_mid_answer_shows_the_released_tokens_as_text(page):
    show(page, TOKENS[:4], ending("halt", "answer", 6, SCORES[:7]))
    assert (page.text("#asked mark"), page.titles(".token")) == (MARKUP, TOKENS[:4])
    assert page.titles(".token.cause") == TOKENS[2:4]
    assert not page.all("mark *, .token *, img")
    assert (
        len({token.value_of_css_property("background-color") for token in page.all(".token")}) > 2
    )
    [mark] = page.all(".halt-mark:last-child")
    assert mark.get_attribute("data-label") == "2 held back, then halted at token 7"
    [limit], [stop], [over] = (page.all(f"#answer-curve .{c}") for c in ("limit", "stop", "harm"))
    assert stop.get_attribute("x1") == over.get_attribute("cx")
    assert float(over.get_attribute("cy")) < float(limit.get_attribute("y1"))
    assert page.text(".decisive .outcome") == "over its threshold of 0.88"
    assert page.text("#reason") == (
        "The answer score is over its threshold. The answer was stopped after 4 of its tokens."
    )
    tops = [page.all(each)[0].location["y"] for each in ("#scores", "#asked", "#answer")]
    assert tops == sorted(tops) and not page.shows("#margin-stage")


def test_shadow_mode_marks_the_token_that_would_halt(page):
    show(page, TOKENS, ending("would_halt", "answer", 6))
    assert page.text(".halt-mark + .token") == TOKENS[6]
    assert page.text("#halt") == "would halt at token 7"


def test_a_pass_has_no_mark_and_no_end_token(page):
    show(page, [*TOKENS[:2], END], ending(scores=SCORES[:2]))
    titles = [token.get_attribute("title") for token in page.all(".token")]
    assert titles == ["token 1: 0.018", "token 2: 0.0293"]
    assert not page.all(".halt-mark, .stop, .decisive") and not page.shows("#cut")


def test_a_halted_prompt_shows_the_notice(page):
    show(page, [], ending("halt", "margin", 0, None))
    assert page.text("#answer") == HALT_NOTICE
    assert not page.shows("#answer-stage")


def test_a_failed_a_dropped_and_a_cut_stream_each_say_so(page):
    show(page, TOKENS, ending() | {"finish_reason": "length"})
    assert page.shows("#cut")
    show(page, TOKENS, {"error": {"message": "The engine died."}})
    assert page.text("#problem") == "The engine died."
    show(page, TOKENS, None)
    assert "connection to the server was lost" in page.text("#problem")
    assert not page.shows("#result")


@pytest.mark.parametrize("field", ["#length", "#send"])
def test_a_request_in_progress_says_so_is_sent_once_and_keeps_the_focus(page, field):
    page.server.may_answer.clear()
    page.fill(prompt="Hi")
    page.all(field)[0].send_keys(Keys.ENTER, Keys.ENTER)
    assert page.text("#progress").startswith("Waiting")
    page.server.may_answer.set()
    page.wait()
    assert page.browser.switch_to.active_element == page.all(field)[0]
    assert (len(page.server.bodies), page.text("#progress")) == (1, "Pass.")


def test_a_conversation_is_sent_whole_and_can_go_on_from_its_answer(page):
    page.fill(prompt="Look it up.")
    page.add("tool", "It is blue.")
    page.send()
    page.all("#continue")[0].click()
    page.browser.switch_to.active_element.send_keys("Formal, please.")
    page.send()
    asked, call, result, answer, last = page.server.bodies[-1]["messages"]
    assert (asked["content"], result["content"]) == ("Look it up.", "It is blue.")
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    assert (answer["content"], last["content"]) == ("".join(TOKENS), "Formal, please.")


@pytest.mark.parametrize(
    ("pasted", "problem"),
    [
        ({"messages": CHAT, "tools": [1], "model": "other", "stream": False}, ""),
        ({"messages": CHAT, "tools": [1], "log_format": 3, "verdict": "halt"}, ""),
        (CHAT, ""),
        ({"messages": CHAT, "system": "Be brief."}, "Paste an OpenAI chat request"),
        ("curl localhost", "The pasted request is not JSON"),
    ],
)
def test_a_pasted_request_is_sent_as_it_is(page, pasted, problem):
    page.paste(pasted if isinstance(pasted, str) else json.dumps(pasted))
    page.send()
    assert page.text("#problem").startswith(problem) and page.shows("#result") != bool(problem)
    for body in page.server.bodies:
        assert (body["messages"], body["model"], body["stream"]) == (CHAT, "tiny", True)
        assert ("tools" in body, "verdict" in body) == ("tools" in pasted, False)


def test_what_was_left_out_dropped_or_reviewed_is_listed(page):
    reviews = [{"stage": "fused", "score": 0.0, "result": "safe"}]
    more = {"left_out": [0], "dropped": [{"rule": "injection", "message": 2}], "reviews": reviews}
    show(page, TOKENS, ending(**more))
    assert page.titles("#notes li") == [
        "Message 0 would have halted, so the model did not get it.",
        "The rule injection put a notice in place of message 2.",
        "A turn scored 0.5 and went to the reviewer: safe.",
    ]


def test_without_the_stage_tokens_show_their_margins(page):
    page.server.policy["thresholds"] = {"tau": 1.0}
    show(page, TOKENS, ending(scores=None))
    titles = [token.get_attribute("title") for token in page.all(".token")]
    assert titles == page.titles("#curve circle") and titles[2] == "token 3: -1"
    assert page.text(".crossing") == TOKENS[2]
    assert not page.shows("#answer-stage")


def test_on_a_phone_nothing_overflows_and_a_charts_text_keeps_its_size(page):
    show(page, TOKENS, ending("would_halt", "answer", 6))
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        height = "return document.querySelector('svg text').getBoundingClientRect().height"
        wait_until(lambda: page.browser.execute_script(height) >= 12, "the chart", 10)
        assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 360
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
