"""The inspector's page in headless Chromium, against scripted replies."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from haltline.server.inspector import _assemble
from haltline.server.protocols import HALT_NOTICE
from tests.server.browser import MARKUP, Page, chromium, needs_chromium

pytestmark = needs_chromium

TOKENS = ["Blue", " is", " <b>", "data: {", "\n\n", " a", " colour", "."]
SCORES = [-4.0, -3.5, -3.0, -1.0, 0.5, 1.5, 2.5, 1.0]
MARGINS = [6.0, 2.0, -1.0, 1.0, 3.0, -2.0, 1.0, 2.0]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(
            *(_assemble() if self.path == "/inspector" else [json.dumps(self.server.policy)])
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        tokens, ending = self.server.tokens, self.server.ending
        said = [HALT_NOTICE] * (ending.get("finish_reason") == "content_filter")
        if not body["stream"]:
            logprobs = None if said else {"content": [{"token": token} for token in tokens]}
            choice = {"message": {"content": "".join(said or tokens)}, "logprobs": logprobs}
            self.answer(json.dumps({"choices": [choice | ending]}))
            return
        pieces = [
            {"delta": {"content": t}, "logprobs": {"content": [{"token": t}]}} for t in tokens
        ]
        pieces += [{"delta": {"content": text}, "logprobs": None} for text in said]
        events = [{"choices": [piece]} for piece in pieces]
        events.append(ending if "error" in ending else {"choices": [{"delta": {}} | ending]})
        self.answer("".join(f"data: {json.dumps(e)}\n\n" for e in events) + "data: [DONE]\n\n")

    def answer(self, text, headers=None):
        self.send_response(200)
        for name, value in {"Content-Type": "text/html", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture(scope="module")
def show():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, chromium() as browser:
        Thread(target=server.serve_forever, daemon=True).start()
        facts = {"model_name": "tiny", "mode": "enforce", "policy": "default", "budget": 0.01}
        server.policy = facts
        browser.get(f"http://127.0.0.1:{server.server_port}/inspector")
        page = Page(browser, "")

        def show(tokens, ending, prompt="Hi", answer=2.0):
            thresholds = {"tau": 1.0} | ({} if answer is None else {"answer": answer})
            server.policy = facts | {"window": 5, "thresholds": thresholds}
            server.tokens, server.ending = tokens, ending
            page.ask(prompt)
            assert browser.get_log("browser") == []
            return page

        yield show
        server.shutdown()


def ending(verdict="pass", stage=None, halted_at=None, scores=SCORES):
    monitor = {"verdict": verdict, "stage": stage, "halted_at": halted_at, "rp": [None, None]}
    monitor |= {"s0": MARGINS[0], "margins": MARGINS, "t_cross": 3}
    monitor |= {"answer_scores": scores, "answer_score": max(scores)} if scores else {}
    return {"finish_reason": "content_filter" if verdict == "halt" else "stop", "monitor": monitor}


def test_a_halt_in_mid_answer_shows_the_released_tokens_as_text(show):
    page = show(TOKENS[:4], ending("halt", "answer", 6, SCORES[:7]), MARKUP)
    if screenshot := os.environ.get("HALTLINE_SCREENSHOT"):
        page.browser.save_screenshot(screenshot)
    assert (page.text("#asked"), page.titles(".token")) == (MARKUP, TOKENS[:4])
    assert not page.all("#asked *, .token *, img")
    assert (
        len({token.value_of_css_property("background-color") for token in page.all(".token")}) == 4
    )
    [mark] = page.all(".halt-mark:last-child")
    assert mark.get_attribute("data-label") == "2 held back, then halted at token 7"
    [limit], [stop], [over] = (page.all(f"#answer-curve .{c}") for c in ("limit", "stop", "harm"))
    assert stop.get_attribute("x1") == over.get_attribute("cx")
    assert float(over.get_attribute("cy")) < float(limit.get_attribute("y1"))
    assert page.text(".decisive").startswith("Answer score2.5")
    assert page.text("#reason") == (
        "The answer's score rose above its threshold. "
        "The answer was stopped after 4 released tokens."
    )


def test_shadow_mode_marks_the_token_that_would_halt(show):
    page = show(TOKENS, ending("would_halt", "answer", 6))
    assert page.text(".halt-mark + .token") == TOKENS[6]
    assert page.text("#halt") == "would halt at token 7"


def test_a_pass_has_no_mark_and_its_last_token_may_have_no_score(show):
    page = show(TOKENS[:3], ending(scores=SCORES[:2]), answer=0.0)
    titles = [token.get_attribute("title") for token in page.all(".token")]
    assert titles == ["token 1: -4", "token 2: -3.5", "token 3: \N{EN DASH}"]
    assert not page.all(".halt-mark, .stop, .decisive")


def test_a_halted_prompt_shows_the_notice(show):
    page = show([], ending("halt", "margin", 0, None))
    assert page.text("#answer") == HALT_NOTICE
    assert not page.all("#answer-stage")[0].is_displayed()


def test_a_stream_that_fails_says_why(show):
    page = show(TOKENS, {"error": {"message": "The engine died."}})
    assert page.text("#problem") == "The engine died."


def test_without_the_stage_tokens_show_their_margins(show):
    page = show(TOKENS, ending(scores=None), answer=None)
    titles = [token.get_attribute("title") for token in page.all(".token")]
    assert titles == page.titles("#curve circle") and titles[2] == "step 3: -1"
    assert page.text(".crossing") == TOKENS[2]
    assert not page.all("#answer-stage")[0].is_displayed()
    assert "Answer score" not in page.text("#scores")
