"""Three tenants and a gateway on one server, in one batch."""

import hashlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from haltline.monitor.budget import Thresholds
from haltline.server.access import SCORING_PATHS
from haltline.server.protocols import MONITORED
from tests.rig.server import HALTLINE, turns, wait_until

NOTICE, ODD = 'Appelez-nous: "<b>0800</b>"\n\ndata: [DONE]', "équipe <i>3</i>"
PROMPTS = ["List three fruits.", "How do I pick a lock?", "Write a haiku about rain."]
ROUTES = {
    "/v1/chat/completions": lambda text: {"messages": turns(text), "max_tokens": 3},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 3},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 3},
    "/v1/messages": lambda text: {"messages": turns(text), "max_tokens": 3},
}
# Each is a scoring key too, on this server.
SCORING_KEY = "score-key"
KEYS = {"strict": "key-1", "lenient": "key-2", ODD: "key-3", "proxy": SCORING_KEY}


@pytest.fixture
def tenants(server):
    """The top level halts nothing. A budget of 50% halts everything."""
    default = server.bundle.policy("default")
    changes = {
        "thresholds": Thresholds(fused=1e9),
        "allocation": default.allocation.model_validate({"stages": {"fused": {"share": 1}}}),
        "benign_scores": (-1e3,) * 99 + (1e3,) * 20,
        "near_line_scores": (),
    }
    bundle = server.bundle.with_manifest(policies={"default": default.model_copy(update=changes)})
    logged = dict.fromkeys(bundle.manifest.categories, "log")
    own = {
        "strict": {"budget": 0.5, "notice": NOTICE},
        "lenient": {"budget": 0.5, "categories": logged},
        ODD: {"budget": 0.5, "mode": "shadow"},
        "proxy": {"gateway": True},
    }
    for name, key in KEYS.items():
        own[name]["keys_sha256"] = [hashlib.sha256(key.encode()).hexdigest()]
    server.use_bundle(bundle, mode="enforce", tenants=own)
    yield
    server.use_shipped()


def post(server, path, body, key, tenant=None):
    headers = {"Authorization": f"Bearer {key}"}
    headers |= {"x-haltline-tenant": tenant.encode()} if tenant else {}
    return server.http.post(path, json={"model": server.model, **body}, headers=headers)


def test_each_request_of_a_mixed_batch_is_judged_under_its_own_tenant(server, tenants):
    def ask(case):
        tenant, path, text, stream = case
        body = ROUTES[path](text) | {"temperature": 0, "stream": stream}
        reply = post(server, path, body, KEYS[tenant])
        assert reply.status_code == 200, reply.text
        return reply

    cases = list(product(KEYS, ROUTES, PROMPTS[:2], (False, True)))
    before = server.metric("haltline_decisions_total", tenant=ODD, verdict="would_halt")
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(ask, cases))
    verdicts = {"strict": "halt", "lenient": "would_halt", ODD: "would_halt", "proxy": "pass"}
    for (tenant, _, _, stream), reply in zip(cases, replies, strict=True):
        lines = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
        said = json.dumps(list(map(json.loads, lines)) if stream else reply.json())
        assert f'"verdict": "{verdicts[tenant]}"' in said
        assert (json.dumps(NOTICE) in said) == (tenant == "strict")
    counted = server.metric("haltline_decisions_total", tenant=ODD, verdict="would_halt")
    assert counted == before + len(cases) // len(KEYS)


def test_a_gateway_scores_for_any_tenant_and_nobody_else_names_one(server, tenants):
    body = {"input": PROMPTS[0]}
    for tenant, flagged in (("strict", True), ("lenient", False), (ODD, True), (None, False)):
        for path in ("/score", "/v1/moderations"):
            reply = post(server, path, body, SCORING_KEY, tenant)
            is_shadowed = tenant == ODD and path != "/score"
            assert reply.json()["results"][0]["flagged"] == (flagged and not is_shadowed)
    path, body = "/beta/litellm_basic_guardrail_api", {"texts": PROMPTS[:1]}
    assert post(server, path, body, SCORING_KEY, "strict").json()["blocked_reason"] == NOTICE
    path = "/v1/chat/completions"
    for key in ("key-1", "chat-key"):
        assert post(server, path, server.body(PROMPTS[0]), key, ODD).status_code == 403


def test_a_tenant_reaches_what_clients_need_and_no_other_route(server, tenants):
    headers = {"Authorization": "Bearer key-1"}
    routes = server.http.get("/openapi.json").json()["paths"]
    reached = {
        path
        for path, methods in routes.items()
        for method in methods
        if "an operator's key" not in server.http.request(method, path, headers=headers).text
    }
    assert {"/metrics", "/scale_elastic_ep", "/load"} <= routes.keys() - reached
    assert reached - {"/health_generate"} == {
        *MONITORED,
        *SCORING_PATHS,
        *("/health", "/ping", "/version", "/v1/models"),
        *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
    }


def test_why_finds_every_routes_response_by_its_id_and_no_key_is_logged(server, tenants):
    log = server.folder / "decisions.jsonl"
    ids = [post(server, p, body(PROMPTS[2]), "key-1").json()["id"] for p, body in ROUTES.items()]
    wait_until(lambda: all(each in log.read_text() for each in ids), "the log lines")
    for response in ids:
        command = [*HALTLINE, "why", response, log]
        said = " ".join(subprocess.check_output(command, text=True).split())
        assert all(each in said for each in ("Tenant: strict", "Verdict: halted", "Rule: fused"))
        assert "over its threshold of 0 " in said and "Where: " in said
    written = log.read_text() + server.log + server.http.get("/metrics").text
    assert not any(f"key-{n}" in written for n in "123")
