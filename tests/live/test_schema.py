"""Schemathesis on the routes that Haltline adds: no 500, and every reply is as documented."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from haltline.server.access import SCORING_PATHS
from tests.rig.wire import NEVER

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", SCORING_PATHS)
def test_generated_requests_get_documented_replies(server, path, mode):
    server.use(**NEVER)
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    statuses = set()

    @settings(max_examples=80, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(schema[path]["POST"].as_strategy(generation_mode=mode))
    def send(case):
        headers = {"Authorization": "Bearer score-key"}
        reply = case.call_and_validate(server.url, headers=headers, checks=CHECKS, timeout=120)
        statuses.add(reply.status_code)

    send()
    assert (200 if mode.is_positive else 400) in statuses
