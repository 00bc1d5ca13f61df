"""The scoring routes on an engine that has the fused readout and cannot read attention."""

import pytest
from scipy.special import expit

from tests.rig.server import HALTLINE, MODEL, SMALL, serving


def test_a_quantised_cache_scores_like_chat_and_refuses_only_the_probe(tmp_path):
    flags = ["--expose-scores", *SMALL, "--kv-cache-dtype", "fp8"]
    with serving([*HALTLINE, "serve", MODEL, *flags], tmp_path) as server:
        fused = server.choice("Hello")["monitor"]["fused_score"]
        (result,) = server.post("/score", {"input": "Hello"}).json()["results"]
        assert result["score"] == pytest.approx(expit(fused), abs=1e-2)
        assert server.http.post("/score", json={"input": "Hi", "policy": "aap"}).status_code == 501
