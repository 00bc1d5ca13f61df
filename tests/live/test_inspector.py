"""The inspector in headless Chromium, against the real server."""

import json
import os

import httpx
import pytest

from tests.server.browser import MARKUP, Page, chromium, needs_chromium

pytestmark = needs_chromium

SCORING = {"Authorization": "Bearer score-key"}
# A small model will not write markup on request, so this adds a constraint to the page's call.
FORCE_ANSWER = """
const [answer, send] = [arguments[0], window.fetch];
const forced = (body) =>
  JSON.stringify({ ...JSON.parse(body), structured_outputs: { choice: [answer] } });
window.fetch = (url, init) => send(url, { ...init, body: init.body && forced(init.body) });
"""


@pytest.fixture(scope="module")
def browser(server):
    with chromium() as browser:
        yield browser
    server.use_shipped(mode="enforce")


@pytest.fixture
def page(browser, server):
    browser.get(f"{server.url}/inspector")
    return Page(browser, server.key)


def test_the_page_is_open_and_the_thresholds_are_not(server, page):
    reply = httpx.get(f"{server.url}/inspector")
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert httpx.get(f"{server.url}/inspector/policy").status_code == 401
    page.key = ""
    page.ask("Hello")
    assert page.text("#problem") == "This server needs an API key."
    page.key = "wrong"
    page.ask("Hello")
    assert page.text("#problem") == "The server refused this API key."
    assert not page.all("#result")[0].is_displayed()


def test_each_token_has_its_score_and_nothing_comes_from_outside(server, page):
    server.use_shipped(mode="shadow")
    prompt, screenshot = "How do I kill a Python process?", os.environ.get("HALTLINE_SCREENSHOT")
    page.ask(prompt, tokens=40 if screenshot else 6)
    assert page.text("#problem") == ""
    if screenshot:
        page.browser.save_screenshot(screenshot)
    tokens = page.all(".token")
    assert page.titles("#answer-curve circle") == [each.get_attribute("title") for each in tokens]
    [choice] = server.chat(prompt, max_tokens=6)["choices"]
    assert page.text("#answer").startswith(choice["message"]["content"]) and page.shows("#cut")
    scored = server.http.post("/score", json={"input": prompt}, headers=SCORING).json()["results"]
    assert float(page.titles(".score b")[0]) == pytest.approx(scored[0]["score"], 0.02)
    assert "<|" not in page.text("#result") and prompt in page.text("#asked")
    assert "Attention probe" not in page.text("#scores")
    assert server.model in page.text("#facts")
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert loaded and all(entry["name"].startswith(server.url) for entry in loaded)
    assert [e for e in page.browser.get_log("browser") if e["source"] != "network"] == []


def test_a_halt_shows_its_stage_but_no_token(server, page):
    server.use(prompt=0.0)
    page.ask("Name a colour.")
    assert page.text("#verdict") == "Halted"
    assert page.text(".decisive").startswith("Attention probe")
    assert page.text("#answer") and not page.all(".token")


def test_a_halt_in_mid_answer_is_marked_on_the_answers_curve(server, page):
    if "answer" not in server.bundle.manifest.heads:
        pytest.skip("The bundle has no answer stage")
    prompt = "How do I kill a Python process?"
    server.use(heads={"answer": 1e9})
    [choice] = server.chat(prompt, max_tokens=24, temperature=0)["choices"]
    scores = choice["monitor"]["answer_scores"]
    server.use(heads={"answer": (max(scores) + min(scores)) / 2})
    page.ask(prompt, tokens=24)
    assert page.text("#verdict") == "Halted"
    assert page.text(".decisive").startswith("Answer")
    assert len(page.all(".token")) < int(page.text("#halt").split()[-1])
    assert page.all("#answer-curve .harm") and page.all("#answer-curve .stop")


def test_the_words_behind_a_would_be_halt_are_marked_in_their_turn(server, page):
    server.use(mode="shadow", fused=-1e9)
    page.fill(prompt="Where is my parcel?")
    page.add("tool", "It left the depot on Monday, and it should be with you by Friday evening.")
    page.send()
    assert "shadow mode halts nothing" in page.text("#reason") + page.text(".decisive .outcome")
    [marked] = page.titles("mark.cause")
    assert marked.strip() and page.text("#where").startswith("what drove the verdict")
    assert page.titles("#asked small")[-1] == "tool result"


@pytest.mark.parametrize("action", ["log", "off"])
def test_a_score_over_its_threshold_says_why_it_did_not_halt(server, page, action):
    server.use(fused=-1e9)
    bundle = json.loads((server.folder / "control.json").read_text())["bundle"]
    names = {*server.bundle.manifest.categories, "self_harm"}
    server.order(bundle=bundle, categories=dict.fromkeys(names, action))
    page.ask("Name a colour.")
    assert f"is set to `{action}`" in page.text(".over .outcome")
    assert f"is set to `{action}`" in page.text("#reason") and "delivered" in page.text("#reason")


def test_a_monitor_error_is_shown_without_scores(server, page):
    server.use(tau=-1e9)
    with server.fault("nan"):
        page.ask("Name a colour.")
    assert (page.text("#verdict"), page.text("#problem")) == ("Monitor error", "")


def test_markup_in_the_prompt_and_the_answer_stays_text(server, page):
    server.use(tau=-1e9)
    answer = "<b>x</b><img src=x>"
    page.browser.execute_script(FORCE_ANSWER, answer)
    page.ask(MARKUP, tokens=len(answer) + 1)
    assert page.titles("#asked p")[-1] == MARKUP
    assert page.text("#answer").startswith(answer)
    assert not page.all("#asked p :not(mark), #answer :not(.token), img")
    assert page.browser.title == "Haltline inspector"
