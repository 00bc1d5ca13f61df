"""Each family of architecture gives transformers' margins and states, at the full set of layers."""

import pytest

from tests.rig.tiny import random_model, saved
from tests.setups.guarded import guarded

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
SPLIT_PREFILLS = ["--worker-extension-cls", "tests.rig.split_prefills.Worker"]


def serve(kind, folder, *flags, variables=None, **changes):
    model = saved(random_model(kind, **changes), folder / "model")
    return guarded(model, folder, *flags, **variables or {})


def test_a_plain_model(tmp_path):
    with serve("llama", tmp_path) as setup:
        setup.check_everything()


@pytest.mark.parametrize("compiled", [False, True])
def test_sliding_windows_in_a_model_without_the_eagle_3_interface(tmp_path, compiled):
    # Newer releases would compile its Triton kernels ahead, which the interpreter cannot do.
    flags = ["--no-enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}'] * compiled
    with serve("gemma2", tmp_path, *flags, sliding_window=32, query_pre_attn_scalar=32) as setup:
        assert ("Enforce eager set" in setup.server.log) != compiled
        setup.check_everything()


def test_a_mixture_of_experts_without_that_interface(tmp_path):
    with serve("mixtral", tmp_path, num_local_experts=4) as setup:
        setup.check_everything()


def test_layers_that_return_the_whole_stream(tmp_path):
    with serve("cohere", tmp_path, logit_scale=1.0) as setup:
        setup.check_everything()


def test_the_transformers_backend(tmp_path):
    with serve("smollm3", tmp_path) as setup:
        assert "Transformers modeling backend" in setup.server.log
        setup.check_everything()


def test_latent_attention(tmp_path):
    # The only sizes that the CPU's kernel has.
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "q_lora_rank": 32}
    # Every layer is dense: with these experts, even stock vLLM strays from transformers on a CPU.
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 8}
    experts["topk_method"] = "noaux_tc"
    # As in the real model. vLLM's plain rotary kernel for a CPU misreads these strided queries.
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    latent["rope_parameters"] = rope | {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
    with serve("deepseek_v3", tmp_path, **latent, **experts, **EXPERTS) as setup:
        # vLLM switches both off for latent attention on a CPU.
        setup.check_everything(chunks=False, caches=False)


def test_a_gated_delta_hybrid(tmp_path):
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    linear |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    # A block of keys must be as large as that state, and still hold few tokens.
    linear |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
    # The CPU's kernel takes no other type.
    flags = ["--enable-prefix-caching", "--dtype", "bfloat16", *SPLIT_PREFILLS]
    # The pad token's embedding is zero, and these layers would leave it so.
    with serve("qwen3_5_text", tmp_path, *flags, **linear, pad_token_id=0) as setup:
        setup.tolerance = 0.5
        setup.check_everything()


def test_a_state_space_hybrid(tmp_path):
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32}
    mamba |= {"layer_types": ["mamba", "attention"] * 4, "shared_intermediate_size": 64}
    flags = ["--enable-prefix-caching", *SPLIT_PREFILLS]
    with serve("granitemoehybrid", tmp_path, *flags, num_local_experts=0, **mamba) as setup:
        setup.check_everything()
