"""Architectures whose layers cannot all be read alike."""

import pytest
import transformers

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
            expected = states.sum(0) @ server.bundle.fusion.projection
            assert read["state_sum"] == pytest.approx(expected, rel=1e-3, abs=1e-2)


def test_a_model_that_gives_one_layer_says_so(gemma, llama):
    said = ["reads one layer" in " ".join(tiny.printed.split()) for tiny in (gemma, llama)]
    assert said == [True, False]
