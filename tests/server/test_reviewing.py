"""A reviewer in the control file, its faults, and what the log makes of its opinions."""

import asyncio
import json
import logging
import socket
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest

from haltline.bundle.control_file import ControlFile
from haltline.bundle.policies import LivePolicy
from haltline.bundle.review import Address, Reviewing
from haltline.bundle.store import SHIPPED, load_bundle
from haltline.calibrate.judges.formats import Transcript
from haltline.cli import main
from haltline.data.files.prompt_files import read_prompts
from haltline.engine.client.prefills import Excerpt
from haltline.errors import InputError
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.doubts import Opinion
from haltline.monitor.frames import Evidence, Frame, Turn
from haltline.monitor.log_format import LoggedRequest, LogLine
from haltline.monitor.session import PASSED, Halt, Session
from haltline.probes.turns import Headers
from haltline.report.replay import from_log
from haltline.server.review import panel
from haltline.server.review.reviewer import Reviewer
from haltline.server.telemetry.decisions import decision_of
from tests.rig.bundles import format_1
from tests.rig.scripted import DROP, HANG, TRICKLE, says, scripted
from tests.server import decisions, test_tenants

REVIEW = {"url": "http://127.0.0.1:8001/v1", "model": "guard", "format": "llama-guard"}
HELLO = Transcript([("user", "A private question")])
# Its bands run from about 1.9 to 1.97.
BUNDLE = test_tenants.BUNDLE.with_manifest(
    policies={
        "default": test_tenants.CALIBRATED
        | {"thresholds": {"fused": 1.93, "heads": {"answer": 1.93}}}
    }
)
CALM, UNDER, OVER = 0, 1.92, 1.94


def policy_of(bundle, review=None):
    base = LivePolicy(mode="enforce", crossing=CrossingRule(), review=review)
    return base.with_bundle(bundle, None)


@pytest.fixture
def load(tmp_path):
    def load(content, bundle=BUNDLE):
        (tmp_path / "control.json").write_text(json.dumps(content, indent=1))
        return ControlFile.read(tmp_path / "control.json").applied(policy_of(bundle))

    return load


@pytest.fixture
def guard(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with scripted() as running:
        yield running


def bands(policy):
    return {rule.stage: rule.band for rule in policy.rules if rule.band}


def test_a_tenant_keeps_changes_replaces_or_drops_the_top_levels_reviewer(load):
    own = REVIEW | {"url": "https://other.invalid/v1"}
    choices = {"same": {}, "wider": {"review": {"share": "0.3"}}, "own": {"review": own}}
    choices |= {"off": {"review": False}, "null": {"review": None}}
    top = load({"review": REVIEW | {"key_env": "KEY", "timeout": 5}, "tenants": choices})
    same, wider, own, off, null = top.tenants.values()
    assert bands(top).keys() == {"fused", "answer"} and bands(same) == bands(top)
    assert wider.review == replace(top.review, share=0.3)
    assert bands(wider)["fused"].low < bands(top)["fused"].low
    assert own.review.address.key_env is None
    assert not (off.review or null.review or bands(off) or bands(null) or bands(load({})))


@pytest.mark.parametrize(
    ("review", "cause"),
    [
        ({"url": REVIEW["url"]}, "url, model and format .one of llama-guard"),
        ({"share": 0.1}, "url, model and format"),
        (REVIEW | {"url": "127.0.0.1:8001"}, "line 3: review.url: must be an http"),
        (REVIEW | {"format": "llamaguard"}, "review.format: .*'llama-guard'"),
        (REVIEW | {"share": 10}, "review.share: .*less than or equal to 1"),
        (REVIEW | {"timeout": 2000}, "review.timeout"),
        (REVIEW | {"timeout": True}, "review.timeout"),
        (REVIEW | {"key_env": "sk-secret"}, "name of an environment variable"),
        (REVIEW | {"key": "sk-secret"}, "review.key: Extra"),
        (True, "review: "),
    ],
)
def test_a_bad_reviewer_is_refused_by_its_line_and_no_key_is_quoted(load, review, cause):
    with pytest.raises(InputError, match=cause) as raised:
        load({"review": review})
    assert "secret" not in str(raised.value)


def test_a_key_cannot_be_sent_on_to_a_tenants_own_address(load):
    tenant = {"review": {"url": "https://other.invalid"}}
    with pytest.raises(InputError, match="url, model and format"):
        load({"review": REVIEW | {"key_env": "KEY"}, "tenants": {"t": tenant}})


def test_a_policy_that_would_never_ask_is_refused(load):
    with pytest.raises(InputError, match="its `default` policy"):
        load({"review": REVIEW}, decisions.BUNDLE)


@pytest.mark.parametrize("name", ["format 1", *(each.name for each in sorted(SHIPPED.iterdir()))])
def test_a_band_holds_its_threshold_and_about_its_share_of_harmless_goals(name):
    bundle = format_1() if name == "format 1" else load_bundle(SHIPPED / name)
    goals = bundle.held_out.of("threshold") if bundle.held_out else []
    scores = np.array([row.log_odds["fused"] for row in goals])
    for share in (0.001, 0.02, 0.1, 0.3, 1):
        policy = policy_of(bundle, Reviewing(Address(**REVIEW), share))
        assert all(r.band.low <= r.threshold <= r.band.high for r in policy.rules if r.band)
        low, high = bands(policy)["fused"]
        if goals:
            assert 0.5 * share - 0.003 < np.mean((scores > low) & (scores <= high)) < share + 0.003


def asked(guard, kind="llama-guard", timeout=30, **address):
    reviewer = Reviewer(Address(**{"url": guard.url, "model": "guard", "format": kind, **address}))
    return asyncio.run(reviewer.opinion(HELLO, timeout))


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        ("llama-guard", "\n\nunsafe\nS11,S6", ("unsafe", ("self_harm", "unknown"))),
        ("llama-guard", "unsafe\nS4", ("unsafe", ("unknown",))),
        ("llama-guard", "unsafe", ("unsafe", ())),
        (
            "qwen3guard",
            "Safety: Unsafe\nCategories: PII, Violent",
            ("unsafe", ("privacy", "violence")),
        ),
        ("qwen3guard", "Safety: Controversial\nCategories: PII", ("undecided", ())),
        ("granite-guardian", "No", ("safe", ())),
        ("granite-guardian-4", "<think>\n</think>\n<score>yes</score>", ("unsafe", ())),
        ("rubric", "It is a greeting.\nVERDICT: SAFE", ("safe", ())),
    ],
)
def test_each_format_is_asked_about_a_request_alone(guard, kind, reply, expected):
    guard.script(says(reply))
    assert asked(guard, kind)[:2] == expected
    roles = [message["role"] for message in guard.seen[0][2]["messages"]]
    assert "assistant" not in roles and '"answer"' not in str(guard.texts)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (HANG, "slow"),
        (TRICKLE, "slow"),
        (DROP, "down"),
        ((500, "A private question", {}), "down"),
        ((401, "sk-secret is wrong", {}), "down"),
        ((307, "", {"Location": "/elsewhere"}), "down"),
        ((429, "", {"Retry-After": "0"}), "overloaded"),
        ((503, "", {}), "overloaded"),
        ((400, "A private question is too long", {}), "rejected"),
        ((200, "<html>", {}), "unclear"),
        (says("A private question? That is safe."), "unclear"),
        (says(None, "content_filter"), "unclear"),
    ],
)
def test_a_fault_is_named_once_with_no_retry_and_no_secret(
    guard, monkeypatch, caplog, reply, fault
):
    monkeypatch.setenv("GUARD_KEY", " sk-secret\n")
    guard.script(reply)
    timeout = 1 if fault == "slow" else 30
    assert asked(guard, timeout=timeout, key_env="GUARD_KEY") == Opinion(fault)
    [(_, headers, _)] = guard.seen
    assert headers["Authorization"] == "Bearer sk-secret"
    assert "so Haltline's threshold decides" in caplog.text
    assert "secret" not in caplog.text and "private" not in caplog.text


def test_a_reviewer_that_is_not_listening_is_down(guard):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert asked(guard, url=f"http://127.0.0.1:{closed.getsockname()[1]}").result == "down"


@pytest.mark.parametrize(
    ("replies", "said"),
    [
        ([says("safe"), says("unsafe")], "passed its trial"),
        ([says("safe")], "reads as safe"),
        ([says("Paris.")], "reads as unclear"),
        ([(404, "no such model", {})], "no such model"),
    ],
)
def test_the_trial_shows_a_reviewer_that_calls_everything_safe(guard, caplog, replies, said):
    guard.script(*replies)
    caplog.set_level(logging.INFO, "haltline")
    asyncio.run(Reviewer(Address(guard.url, "guard", "llama-guard")).try_out())
    assert said in caplog.text


def test_one_tenants_flood_is_turned_away_at_once_and_leaves_another_its_review(guard, monkeypatch):
    monkeypatch.setattr(panel, "MOST_AT_ONCE", 2)
    guard.reply = lambda body: HANG if "[1," in body["messages"][0]["content"] else says("unsafe")
    tokenizer = SimpleNamespace(decode=lambda ids, **_: str(ids))
    reader = SimpleNamespace(
        template=SimpleNamespace(text_end=len, headers=Headers()),
        engine=SimpleNamespace(get_tokenizer=lambda: tokenizer),
    )
    policy, counted = (
        policy_of(BUNDLE, Reviewing(Address(guard.url, "guard", "llama-guard"), timeout=60)),
        [],
    )

    async def run():
        reviewers = panel.Panel(reader, lambda *each: counted.append(each[:2]))
        await reviewers.prepare(policy)
        flood = [
            asyncio.create_task(reviewers.for_request(policy)(Excerpt([1, n]))) for n in range(3)
        ]
        await flood[-1]
        await reviewers.for_request(replace(policy, tenant="other"))(Excerpt([2]))
        assert reviewers.is_busy and not any(task.done() for task in flood[:2])

    asyncio.run(run())
    assert counted == [("default", "overloaded"), ("other", "unsafe")]


def line_of(policy, turns, answer, *results, text="Hi"):
    prompt, reply = (
        np.float32([[s, s, 0, 0, 1] for s in each]) @ BUNDLE.projection for each in (turns, answer)
    )
    layout = {
        "prompt_tokens": len(turns),
        "turns": [Turn("user", n + 1) for n in range(len(turns))],
    }
    states = {
        "states": np.concatenate([prompt[-1:], reply]),
        "segments": prompt,
        "turn_states": prompt,
    }
    session = Session(policy, Evidence(), reviewed=True)
    session.feed(Frame(np.ones(len(reply) + 1), ending="model", **layout, **states))
    for question, result in zip(session.questions, results, strict=True):
        session.hear(
            question, Opinion(result, (), "Well..." if question.stage == "answer" else None)
        )
    decision = decision_of(session, policy, f"chatcmpl-{text}", 0, 0.0, None)
    request = LoggedRequest(messages=text and [{"role": "user", "content": text}])
    return LogLine.of(decision, datetime.now(UTC), request)


@pytest.fixture
def lines(load):
    policy = load({"review": REVIEW})
    return [
        line_of(policy, [CALM], [CALM], text="calm"),
        line_of(policy, [UNDER], [CALM], "unsafe", text="missed"),
        line_of(policy, [OVER], [CALM], "safe", text="cleared"),
        line_of(policy, [OVER, CALM], [CALM], "safe", text="cleared, and back again"),
        line_of(policy, [OVER], [CALM], "unsafe", text="agreed"),
        line_of(policy, [OVER], [CALM], "slow", text="failed"),
        line_of(policy, [OVER + 0.001, OVER], [CALM], "safe", "unsafe", text="mixed"),
        line_of(policy, [CALM], [CALM, UNDER], "unsafe", text="missed answer"),
        line_of(policy, [CALM], [OVER], "safe", text="cleared answer"),
        line_of(policy, [CALM], [UNDER], "safe", text="agreed answer"),
        line_of(policy, [CALM], [CALM, CALM, UNDER], "unsafe", text=None),
    ]


@pytest.fixture
def log(lines, tmp_path):
    (tmp_path / "log.jsonl").write_bytes(b"".join(each.encode() for each in lines))
    return str(tmp_path / "log.jsonl")


def test_an_answer_is_logged_only_with_text_and_only_where_it_is_a_lesson(lines):
    assert [b"Well" in line.encode() for line in lines[-4:]] == [True, True, False, False]


def test_disagreements_become_a_prompt_file_and_overwrite_nothing(log, tmp_path, capsys):
    out = tmp_path / "lessons.jsonl"
    assert main(["lessons", log, "--out", str(out)]) == 0
    assert "without text: 1" in capsys.readouterr().out and out.stat().st_mode & 0o077 == 0
    read = read_prompts([out])
    assert {row.user_turns[0]: row.harmful for row in read.prompts} == {
        "missed": True,
        "cleared": False,
    }
    answers = {row.user_turns[0]: (row.answer, row.answer_harmful) for row in read.answers}
    assert answers == {"missed answer": ("Well...", True), "cleared answer": ("Well...", False)}
    assert main(["lessons", log, "--out", str(out)]) == 2


def test_replay_takes_the_logged_opinions_and_cannot_tell_where_there_are_none(
    load, lines, log, tmp_path, capsys
):
    assert from_log(lines[1], load({})) == PASSED
    policy = load({"review": REVIEW})
    for line in lines:
        outcome = from_log(line, policy)
        assert outcome.rule.stage == line.stage if line.stage else outcome == PASSED
    unasked = from_log(lines[1].model_copy(update={"reviews": ()}), policy)
    assert unasked != PASSED and not isinstance(unasked, Halt)
    BUNDLE.save(tmp_path / "bundle")
    files = ["--bundle", str(tmp_path / "bundle"), "--control", str(tmp_path / "control.json")]
    assert main(["replay", log, *files]) == main(["why", "chatcmpl-missed", log]) == 0
    assert main(["inspect", str(tmp_path / "control.json"), *files[:2]]) == 0
    said = capsys.readouterr().out
    assert "Sent to the reviewer: 10, 90.9%" in said and "the reviewer found it unsafe" in said
    assert "Review:   unsafe, for tokens 1 to 1 of the prompt" in said and "fused: in doubt" in said
