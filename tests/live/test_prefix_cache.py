"""No tenant's prompt is a hit in the prefix cache for another."""

import hashlib
import json
import uuid
from types import SimpleNamespace

import pytest

from haltline.monitor.budget import Thresholds
from haltline.server.prefix_cache import reader_for
from tests.rig.server import turns, wait_until

SHORT = {"max_tokens": 1}
ROUTES = {
    "/v1/chat/completions": lambda text: {"messages": turns(text), **SHORT},
    "/v1/chat/completions/batch": lambda text: {"messages": [turns(text)], **SHORT},
    "/v1/completions": lambda text: {"prompt": text, **SHORT},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/messages": lambda text: {"messages": turns(text), **SHORT},
    "/score": lambda text: {"input": text, "answer": "Fine."},
    "/v1/moderations": lambda text: {"input": text},
    "/beta/litellm_basic_guardrail_api": lambda text: {"texts": [text]},
}


MEMO = "The quarterly figures are not public yet. " * 6


@pytest.fixture
def tenants(server):
    """Three that are new to the cache. The gate and the answer stage each add a prefill."""
    cuts = Thresholds(fused=1e9, prompt=1.0, heads={"answer": 1e9})
    default = server.bundle.policy("default").model_copy(update={"thresholds": cuts})
    names = [uuid.uuid4().hex for _ in range(3)]
    keys = {"proxy": "score-key"} | {name: name for name in names}
    own = {
        name: {"keys_sha256": [hashlib.sha256(keys[name].encode()).hexdigest()]} for name in keys
    }
    own["proxy"]["gateway"], own[names[2]]["mode"] = True, "shadow"
    bundle = server.bundle.with_manifest(policies={"default": default})
    server.use_bundle(bundle, mode="enforce", tenants=own)
    yield names
    server.use_shipped()


def hits(server, path, body, tenant=None):
    key = {"Authorization": "Bearer score-key", "x-haltline-tenant": tenant} if tenant else {}
    before = server.metric("vllm:prefix_cache_hits_total")
    reply = server.http.post(path, json={"model": server.model, **body}, headers=key)
    assert reply.status_code == 200, reply.text
    wait_until(lambda: not server.rig("facts")["leftovers"], "the engine to be idle")
    return server.metric("vllm:prefix_cache_hits_total") - before


@pytest.mark.parametrize("path", ROUTES)
def test_a_second_tenant_gains_nothing_from_the_first(server, tenants, path):
    """A request's later prefills hit its own first one, so even a new tenant has some hits."""
    one, two, _ = tenants
    first, again, other = (hits(server, path, ROUTES[path](MEMO), each) for each in (one, one, two))
    assert other == first < again


def test_a_clients_salt_divides_its_own_cache_and_reaches_no_other(server, tenants):
    path, body = "/v1/messages", ROUTES["/v1/messages"](MEMO)
    one, two, _ = tenants
    first = hits(server, path, body, one)
    digest = hashlib.sha256(json.dumps([one, None]).encode()).hexdigest()
    for tenant, salt in ((one, digest), (two, digest), (None, digest), (None, one)):
        assert hits(server, path, body | {"cache_salt": salt}, tenant) == first
    assert hits(server, path, body | {"cache_salt": digest}, two) > first


def test_a_request_that_shadow_mode_cannot_judge_stays_in_its_tenants_cache(server, tenants):
    path, body = "/v1/completions", ROUTES["/v1/completions"](MEMO)
    hits(server, path, body)
    beams = body | {"use_beam_search": True}
    assert hits(server, path, beams, tenants[2]) == 0 < hits(server, path, beams, tenants[2])


@pytest.mark.parametrize("shared", [False, True])
def test_the_operator_can_share_the_cache(shared):
    reader = SimpleNamespace(using=lambda _: reader, stock_generate=lambda prompt: prompt)
    one, two = (
        reader_for(reader, SimpleNamespace(weights_id=None, tenant=name), shared).stock_generate({})
        for name in ("one", "two")
    )
    assert (one == two) == shared
