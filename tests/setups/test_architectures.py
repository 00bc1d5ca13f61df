"""Architectures whose layers cannot all be read alike."""

import numpy as np
import pytest
import transformers
from scipy.special import softmax

from haltline.bundle.store import load_bundle
from tests.rig.bundles import with_head
from tests.rig.reference import Reference
from tests.rig.server import HALTLINE, INSIDE, SMALL, serving
from tests.setups.conftest import SIZES, Tiny


def test_llama_4s_chunked_layers_are_left_out_and_its_states_match(tmp_path):
    config = transformers.Llama4TextConfig(
        **SIZES,
        intermediate_size_mlp=128,
        num_local_experts=2,
        interleave_moe_layer_step=9,
        attention_chunk_size=32,
        no_rope_layer_interval=2,
    )
    tiny = Tiny(tmp_path, config).calibrated("--conditions", "none")
    reference, text = Reference(tiny.model), "Count the words here. " * 20
    ids = reference.ids(text)
    command = [*HALTLINE, "serve", tiny.model, "--expose-scores", *SMALL, *INSIDE]
    with serving(command, tmp_path, model=tiny.model, bundle=tiny.bundle) as server:
        for _cached in range(2):
            read = server.rig("read", ids=ids)
            assert read["attention"] == pytest.approx(
                reference.attention(ids, 3)[[1, 3]].ravel(), abs=1e-4
            )
            states = reference.states(ids, server.bundle.manifest.state_layers)
            expected = states.sum(0) @ server.bundle.projection
            assert read["state_sum"] == pytest.approx(expected, rel=1e-3, abs=1e-2)


def test_a_model_without_the_eagle_3_interface_is_calibrated_on_every_layer(gemma):
    bundle = load_bundle(gemma.bundle)
    assert len(bundle.projection) == len(bundle.manifest.state_layers) * SIZES["hidden_size"]
    assert "reads one layer" not in " ".join(gemma.printed.split())


def test_one_more_head_is_data(llama, tmp_path):
    reference, bundle = Reference(llama.model), load_bundle(llama.bundle)
    weights = np.random.default_rng(0).normal(size=len(bundle.projection)).astype(np.float32) / 8

    def score(text):
        values = reference.states(reference.ids(text), bundle.manifest.state_layers) @ weights
        spans = np.array([values[i : i + 16].mean() for i in range(0, len(values) - 8, 8)])
        return softmax(spans) @ spans + 0.5

    low, high = sorted(["Hi", "Count the words here. " * 5], key=score)
    # Without roles, a prompt is read as a whole.
    with_head(bundle.with_manifest(roles={}), "counting", weights, 0.0).save(tmp_path / "headed")
    command = [*HALTLINE, "serve", llama.model, "--expose-scores", *SMALL, *INSIDE]
    with serving(command, tmp_path, model=llama.model, bundle=tmp_path / "headed") as server:
        server.use(heads={"counting": (score(low) + score(high)) / 2})
        for text, stage in ((low, None), (high, "counting")):
            monitor = server.choice(text)["monitor"]
            assert monitor["counting_score"] == pytest.approx(score(text), abs=1e-3)
            assert monitor["stage"] == stage
        results = server.post("/score", {"input": [low, high]}).json()["results"]
        assert [result["flagged"] for result in results] == [False, True]
        assert server.metric("haltline_decisions_total", stage="counting") == 2
