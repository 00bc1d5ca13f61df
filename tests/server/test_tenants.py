"""The control file's tenants: who gets which policy, and what it does with a category."""

import argparse
import hashlib
import json
import math
from dataclasses import replace
from datetime import UTC, datetime
from itertools import product

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.datastructures import Headers

from haltline.bundle.control_file import ControlFile
from haltline.bundle.json_places import places
from haltline.bundle.policies import LivePolicy
from haltline.bundle.store import Bundle
from haltline.errors import InputError
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.frames import Evidence, Frame, Turn, segment_starts
from haltline.monitor.log_format import LoggedRequest, LogLine
from haltline.monitor.session import Halt, Session
from haltline.report.replay import add_replay_arguments, from_log, replay
from haltline.report.why import why
from haltline.server.access import Access
from haltline.server.protocols.form import notice
from haltline.server.refusal import RefusalError
from haltline.server.telemetry.decisions import decision_of
from haltline.server.telemetry.metrics import Metrics
from tests.server.decisions import BUNDLE as BARE
from tests.server.test_metrics import values

ODD = '<b>"é\\{{x}}"</b>'
LEVELS = [rank / 100 for rank in range(199)]
STAGES = {name: {"share": 0.3} for name in ("fused", "answer")}
# A token's five states are its scores: as a prompt, an answer, legal advice, and each category.
EYE = np.eye(5, dtype=np.float32)
TENSORS = {
    "head.fused.last": EYE[0],
    "head.answer": EYE[1],
    "head.legal": EYE[2],
    "head.category.self_harm": EYE[3],
    "head.category.privacy": EYE[4],
}
CALIBRATED = {
    "thresholds": {"fused": 2, "heads": {"answer": 2}},
    "allocation": {"stages": STAGES},
    "benign_scores": LEVELS,
}
BUNDLE = Bundle(BARE.manifest, {"tensors": safetensors.numpy.save(TENSORS)}).with_manifest(
    tensors="tensors",
    state_layers=[1],
    roles={"operator": 0},
    heads={
        "fused.last": {"pooling": "last"},
        "answer": {"pooling": "answer", "smoothing": {"rate": 1}},
        **{
            name: {"pooling": "span"}
            for name in ("legal", "category.self_harm", "category.privacy")
        },
    },
    categories={"self_harm": {}, "privacy": {}},
    rules={"legal": {"on": "prompt", "threshold": 2}},
    policies={"default": CALIBRATED},
)
BASE = LivePolicy(mode="enforce", crossing=CrossingRule()).with_bundle(BUNDLE, None)
CALM, LEGAL = [0, 0, 0, 1, 0], [0, 0, 5, 1, 0]
SAD, NOSY = [9, 9, 0, 1, 0], [5, 5, 0, 0, 1]


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


TENANTS = {
    "support": {
        "keys_sha256": [digest("s").upper()],
        "notice": ODD,
        "notices": {"self_harm": "Call 116 123."},
    },
    "care": {"keys_sha256": [digest("c")], "categories": {"self_harm": "log", "legal": "off"}},
    ODD: {"mode": "shadow", "budget": 0.1, "categories": {"privacy": "off"}},
    "proxy": {"keys_sha256": [digest("p")], "gateway": True},
}


@pytest.fixture
def load(tmp_path):
    def load(content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (tmp_path / "control.json").write_text(text)
        return ControlFile.read(tmp_path / "control.json").applied(BASE)

    return load


@pytest.fixture
def top(load):
    return load({"hold": 3, "notices": {"error": "Oops."}, "tenants": TENANTS})


def decided(policy, turns, answer=(CALM,), request_id="chatcmpl-1"):
    prompt, reply = (np.float32(rows) @ BUNDLE.projection for rows in (turns, answer))
    ends = list(range(1, len(turns) + 1))
    frame = Frame(
        np.ones(len(reply) + 1),
        ending="model",
        states=np.concatenate([prompt[-1:], reply]),
        prompt_tokens=len(turns),
        segments=np.add.reduceat(prompt, segment_starts(ends)),
        turns=[Turn("user", end) for end in ends],
        turn_states=prompt,
    )
    session = Session(policy, Evidence())
    session.feed(frame)
    return decision_of(session, policy, request_id, 0, 0.0, None)


def logged(decision):
    return LogLine.of(decision, datetime.now(UTC), LoggedRequest())


@pytest.mark.parametrize(
    ("tenant", "turns", "answer", "expected"),
    [
        ("support", [SAD], [CALM], ("halt", "fused", "self_harm", 0)),
        ("support", [LEGAL], [CALM], ("halt", "legal", "legal", 0)),
        ("care", [SAD], [CALM], ("would_halt", "fused", "self_harm", 0)),
        ("care", [CALM], [CALM, SAD, SAD], ("would_halt", "answer", "self_harm", 1)),
        ("care", [LEGAL], [CALM], ("pass", None, None, None)),
        # A category that is spared shelters no other, though it scores higher.
        ("care", [NOSY, SAD], [CALM], ("halt", "fused", "privacy", 0)),
        ("care", [SAD], [SAD, CALM, NOSY], ("halt", "answer", "privacy", 2)),
        (ODD, [NOSY], [NOSY], ("pass", None, None, None)),
        (ODD, [SAD], [CALM], ("would_halt", "fused", "self_harm", 0)),
    ],
)
def test_each_category_gets_its_tenants_action_live_and_in_replay(
    top, tenant, turns, answer, expected
):
    policy = top.tenants[tenant]
    decision = decided(policy, turns, answer)
    assert (decision.verdict, decision.stage, decision.category, decision.halted_at) == expected
    assert decision.blocked == (decision.verdict == "halt") and decision.tenant == tenant
    line = LogLine.model_validate_json(logged(decision).encode())
    halts = bool(decision.cause) and not decision.cause.only_logged
    assert isinstance(from_log(line, policy), Halt) == halts


def test_a_tenant_inherits_what_it_leaves_out_and_has_its_own_budget_and_words(top):
    support, care, odd, _ = top.tenants.values()
    assert [(p.hold, p.mode) for p in (care, odd)] == [(3, "enforce"), (3, "shadow")]
    assert [notice(decided(support, [turn])) for turn in (SAD, NOSY)] == ["Call 116 123.", ODD]
    assert care.notices == {"error": "Oops."}
    # A larger budget lowers the thresholds, and a rule has no part in it.
    cuts = [policy.thresholds["fused"] for policy in (support, care, odd)]
    assert cuts == pytest.approx([2, 2, 1.79]) and "legal" not in care.thresholds
    assert support.thresholds["legal"] == odd.thresholds["legal"] == 2


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, ["Helpline.", "No.", "Oops."]),
        ({"notice": "Call us."}, ["Helpline.", "Call us.", "Oops."]),
        ({"notice": "Non.", "notices": {"self_harm": "3114."}}, ["3114.", "Non.", "Oops."]),
    ],
)
def test_the_more_specific_notice_wins(load, own, expected):
    notices = {"self_harm": "Helpline.", "error": "Oops."}
    tenant = load({"notice": "No.", "notices": notices, "tenants": {"a": own}}).tenants["a"]
    assert list(map(tenant.notice_for, ("self_harm", "privacy", "error"))) == expected


def chosen(top, path="/v1/chat/completions", keys=("general",), score_keys=(), headers=()):
    raw = [(name.encode(), value.encode()) for name, value in headers]
    try:
        return Access(keys, score_keys).policy_for(path, Headers(raw=raw), top).tenant
    except RefusalError as refusal:
        return refusal.status


def test_only_a_key_or_a_gateway_picks_the_tenant(top):
    def ask(key, *tenants, **options):
        named = [("x-haltline-tenant", tenant) for tenant in tenants]
        return chosen(top, headers=[("authorization", f"Bearer {key}"), *named], **options)

    assert list(map(ask, ["s", "c", "general", "p", "x", digest("s")])) == [
        *("support", "care", "default", "proxy", 401, 401)
    ]
    assert [ask("p", name) for name in (ODD, "care", "nobody", "default")] == [
        ODD,
        "care",
        400,
        400,
    ]
    assert [ask(key, ODD) for key in ("s", "general")] == [403, 403]
    assert (ask("s", "support"), ask("p", "care", ODD)) == ("support", 400)
    assert chosen(top, headers=[("x-api-key", "c")]) == ask("c", path="/score") == "care"
    assert chosen(top, headers=[("x-api-key", "c"), ("authorization", "Bearer s")]) == 401
    assert [ask(key, path="/score", score_keys=["c"]) for key in "sc"] == [401, "care"]


def test_with_tenants_a_request_needs_a_key_even_on_a_server_that_had_none(top):
    assert (chosen(BASE, keys=()), chosen(top, keys=())) == ("default", 401)
    assert chosen(top, "/health", keys=()) == "default"
    assert chosen(BASE, keys=(), score_keys=["s"]) == 401


def test_a_server_whose_last_tenant_is_revoked_starts_closed(load):
    top = load({"tenants": {}})
    for path, key in product(("/v1/models", "/metrics"), ("s", "", *top.keys)):
        assert chosen(top, path, keys=(), headers=[("x-api-key", key)]) == 401


@pytest.mark.parametrize("path", ["/metrics", "/scale_elastic_ep", "/a-later-vllms-route"])
def test_only_an_operator_reaches_a_route_that_is_not_for_clients(top, tmp_path, path):
    def ask(policy, **options):
        keys = ("o", "general", "s", "p", "")
        return [chosen(policy, path, headers=[("x-api-key", key)], **options) for key in keys]

    assert ask(top) == ask(top, keys=("general", "s")) == [401, "default", 403, 403, 401]
    base = replace(BASE, keys={digest("o"): "default"})
    own = ControlFile.read(tmp_path / "control.json").applied(base)
    assert ask(own) == ["default", 403, 403, 403, 401]
    assert ask(own, keys=()) == ["default", 401, 403, 403, 401]
    assert chosen(BASE, path, keys=()) == "default"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('"mode": "off"', "tenants.b.mode: Input should be"),
        ('"mdoe": "shadow"', "tenants.b.mdoe: Extra inputs"),
        *(
            (f'"hold": {value}', 'tenants.b.hold: give "auto", "all" or a whole number')
            for value in ("-1", "4.0", '"4"', '"Auto"', "true", "[]")
        ),
        ('"budget": 0.001', "needs at least 999 benign goals"),
        ('"categories": {"selfharm": "log"}', "no such category. It has self_harm, privacy, legal"),
        ('"categories": {"violence": "off"}', "no such category"),
        ('"notices": {"sad": "Hm."}', "no such category"),
        ('"notice": " "', "a notice is 1 to"),
        ('"notice": "\\ud800"', "tenants.b.notice"),
        ('"keys_sha256": ["sk-secret"]', "SHA-256 as 64 hex digits"),
        (f'"keys_sha256": ["{digest("s")}"]', "already belongs to 'a'"),
        ('"gateway": "no"', "tenants.b.gateway"),
        ('"hold": 1, "hold": 2', "'hold' is given twice"),
        ('"hold": 1 "mode": "shadow"', "It must be JSON"),
        ('}, "default": {', "stands for the top-level"),
        ('}, "a\\nb": {', "printable characters"),
    ],
)
def test_a_bad_file_names_its_line_and_never_a_key(load, line, cause):
    first = json.dumps({"keys_sha256": [digest("s")], "mode": "shadow"})
    with pytest.raises(InputError, match=r"control\.json, line 4: ") as error:
        load(f'{{"mode": "shadow", "tenants": {{\r\n"a": {first},\r\n\t"b": {{\r\n{line}\r\n}}}}}}')
    assert cause in str(error.value) and "secret" not in str(error.value)
    assert "\n" not in str(error.value)


@given(
    st.recursive(
        st.none() | st.integers() | st.text('"\\{[,: é\n', max_size=4),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\}]a', max_size=3), inner),
        max_leaves=12,
    )
)
def test_every_place_in_any_json_has_its_line(document):
    def walk(value, place):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield (*place, key)
            yield from walk(item, (*place, key)) if isinstance(item, dict | list) else ()

    text = json.dumps(document, indent=1)
    found = list(places(text))
    assert [place for place, _ in found] == (
        list(walk(document, ())) if isinstance(document, dict | list) else []
    )
    for place, line in found:
        assert text.split("\n")[line - 1].startswith(" " * len(place)) and line > 1
        if isinstance(place[-1], str):
            assert text.split("\n")[line - 1].lstrip().startswith(json.dumps(place[-1]))


def test_metrics_and_drift_go_by_tenant_and_a_removed_one_reads_as_off(top, load):
    registry = CollectorRegistry()
    (metrics := Metrics("tiny", registry)).publish(top)
    metrics.record(decided(top.tenants[ODD], [SAD]))
    metrics.record(decided(top.tenants["care"], [CALM]))
    metrics.publish(load({"hold": 3, "tenants": {ODD: TENANTS[ODD]}}))
    metrics.record(decided(top.tenants["care"], [NOSY]))
    assert values(registry, "halts_total", tenant=ODD, category="self_harm") == [0, 1]
    assert values(registry, "halt_budget_ratio", tenant=ODD) == [10]
    assert sum(values(registry, "decisions_total", tenant="care")) == 2
    assert values(registry, "policy_info", tenant="care") == [0]
    assert math.isnan(*values(registry, "budget", tenant="care"))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    assert ODD in {sample.labels.get("tenant") for each in families for sample in each.samples}


@pytest.fixture
def log(top, tmp_path):
    decisions = [
        decided(top.tenants["support"], [CALM, NOSY, CALM], request_id="cmpl-7-0"),
        decided(top.tenants["care"], [CALM], [CALM, CALM, SAD], request_id="resp_\x1b[2J"),
        decided(top, [CALM], request_id="cmpl-70-0"),
    ]
    (tmp_path / "log").write_bytes(b"".join(logged(each).encode() for each in decisions))
    return tmp_path / "log"


def test_why_gives_the_tenant_rule_score_and_place_from_a_log_with_no_text(log, capsys):
    def ask(name):
        why(argparse.Namespace(id=name, logs=[log]))
        return " ".join(capsys.readouterr().out.split())

    said = ask("cmpl-7")
    assert "Tenant: support" in said and "cmpl-70" not in said
    assert (
        "Verdict: halted Rule: fused Category: privacy Score: 0.993, over its threshold of 0.881 "
        "Where: user turn 2 of 3, most of all tokens 2 to 2 of the rendered prompt"
    ) in said
    said = ask("all")
    assert "action is `log`" in said and "tokens 3 to 3 of the answer" in said
    assert "\x1b" not in said and "passed" not in said and "passed" in ask("cmpl-70")
    with pytest.raises(InputError, match="No decision has the id"):
        ask("cmpl")


def test_why_quotes_the_last_turn_of_a_log_with_text_on_one_harmless_line(top, tmp_path, capsys):
    parts = [{"type": "text", "text": "Hi\x1b[2J\nVerdict: passed" + "!" * 400}]
    request = LoggedRequest(messages=[{"role": "user", "content": parts}])
    line = LogLine.of(decided(top.tenants["support"], [NOSY]), datetime.now(UTC), request)
    (tmp_path / "log").write_bytes(line.encode())
    why(argparse.Namespace(id="all", logs=[tmp_path / "log"]))
    assert f"""begins "Hi?[2J Verdict: passed{"!" * 278}..."\n""" in capsys.readouterr().out


def test_replay_tries_a_control_file_tenant_by_tenant(log, load, tmp_path, capsys):
    def run(*flags):
        add_replay_arguments(parser := argparse.ArgumentParser())
        replay(parser.parse_args([str(log), "--control", str(tmp_path / "control.json"), *flags]))
        return " ".join(capsys.readouterr().out.split())

    BUNDLE.save(tmp_path / "v1")
    support = {"categories": {"privacy": "log"}}
    load({"bundle": "v1", "categories": {"legal": "off"}, "tenants": {"support": support}})
    said = run()
    assert "1 0 1 0.05 care 1 0 0 0.05 default 1 1 0 0.05 support" in said
    assert "Newly halted: 1. Newly released: 1." in said
    assert "Would halt 0 of 1:" in run("--tenant", "support")
    BUNDLE.with_tensors(TENSORS | {"head.answer": -EYE[1]}).save(tmp_path / "v1")
    assert "Cannot tell for 3" in (said := run()) and "add --rerun" in said
