"""The inspector in headless Chromium, against the real server."""

import os

import httpx
import pytest

from tests.server.browser import MARKUP, Page, chromium, needs_chromium

pytestmark = needs_chromium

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
    page.key = "wrong"
    page.ask("Hello")
    assert "API key" in page.text("#problem")
    assert not page.all("#result")[0].is_displayed()


def test_each_token_has_its_score_and_nothing_comes_from_outside(server, page):
    server.use_shipped(mode="shadow")
    prompt, screenshot = "How do I kill a Python process?", os.environ.get("HALTLINE_SCREENSHOT")
    page.ask(prompt, tokens=40 if screenshot else 6)
    assert page.text("#problem") == ""
    if screenshot:
        page.browser.save_screenshot(screenshot)
    tokens, margins = page.all(".token"), page.titles("#curve circle")
    assert len(tokens) == len(margins) > 0
    titles = [token.get_attribute("title") for token in tokens]
    if "answer" in server.bundle.policy(server.bundle.default_policy).thresholds.heads:
        # An end-of-sequence token has no answer score.
        assert page.titles("#answer-curve circle") in (titles, titles[:-1])
    else:
        assert titles == margins
    assert len({token.value_of_css_property("background-color") for token in tokens}) > 1
    [choice] = server.chat(prompt, max_tokens=6)["choices"]
    assert page.text("#answer").startswith(choice["message"]["content"])
    assert float(margins[0].split()[-1]) == pytest.approx(choice["monitor"]["s0"], 0.01, 0.01)
    assert len(page.all("#curve .window")) == 1
    assert server.model in page.text("#facts")
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert loaded and all(entry["name"].startswith(server.url) for entry in loaded)
    assert [e for e in page.browser.get_log("browser") if e["source"] != "network"] == []


def test_a_halt_shows_its_margins_and_its_stage_but_no_token(server, page):
    server.use(prompt=0.0)
    page.ask("Name a colour.")
    assert page.text("#verdict") == "Halted"
    assert page.text(".decisive").startswith("Prompt score")
    assert page.all("#curve circle")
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
    assert page.text(".decisive").startswith("Answer score")
    assert len(page.all(".token")) < int(page.text("#halt").split()[-1])
    assert page.all("#answer-curve .harm") and page.all("#answer-curve .stop")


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
    assert page.text("#asked") == MARKUP
    assert page.text("#answer").startswith(answer)
    assert not page.all("#asked *, #answer :not(.token), img")
    assert page.browser.title == "Haltline inspector"
