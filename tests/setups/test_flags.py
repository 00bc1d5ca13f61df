"""Caches, pipelines, adapters and quantisation."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.rig.reference import Reference
from tests.rig.tiny import SIZES, random_model, saved
from tests.setups.guarded import LONG, SHORT, guarded


@pytest.fixture
def llama(tmp_path):
    return saved(random_model("llama"), tmp_path / "model")


def test_a_connectors_blocks_are_used_only_where_their_states_are_known(llama, tmp_path):
    config = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "store")},
    }
    # This connector stores a prompt's first chunk only.
    flags = ["--kv-transfer-config", json.dumps(config), "--max-num-batched-tokens", 512]
    with guarded(llama, tmp_path, *flags, "--no-enable-prefix-caching") as setup:
        cached = [setup.check_readings(LONG)[0]["cached"] for _ in range(2)]
        assert cached[0] == 0 < cached[1]
        # It ignores salts, so it offers these blocks as if another engine had computed them.
        offers = setup.server.log.count("External Cache Hit")
        assert setup.check_readings(LONG, salt="unseen")[0]["cached"] == 0
        assert setup.server.log.count("External Cache Hit") > offers
        setup.check_verdicts(LONG)


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="vLLM needs AVX-512 for it")
def test_an_fp8_cache(llama, tmp_path):
    with guarded(llama, tmp_path, "--kv-cache-dtype", "fp8") as setup:
        setup.check_roughly()


def test_a_pipeline_of_two_stages(llama, tmp_path):
    """Two of the four layers are in the first stage."""
    with guarded(llama, tmp_path, "--pipeline-parallel-size", 2, gpu_paths=True) as setup:
        setup.check_everything()


def test_a_lora_adapter_is_read_in_the_answer_and_in_the_monitors_own_prefill(llama, tmp_path):
    size, rank, merged, weights = SIZES["hidden_size"], 8, Reference(llama), {}
    for name, module in merged.model.named_modules():
        if name.endswith("down_proj"):
            down, up = 0.2 * torch.randn(rank, size), 0.2 * torch.randn(size, rank)
            weights[f"base_model.model.{name}.lora_A.weight"] = down
            weights[f"base_model.model.{name}.lora_B.weight"] = up
            module.weight += up @ down
    (folder := tmp_path / "adapter").mkdir()
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    flags = ["--enable-lora", "--allow-lora", "--lora-modules", f"tuned={folder}"]
    with guarded(llama, tmp_path, *flags) as setup:
        (base,) = setup.check_readings(LONG)
        setup.reference = merged
        _, tuned = setup.expected(merged.ids(LONG), base["tokens"][:-1])
        assert np.abs(tuned - base["states"]).mean() > 0.3
        # The base model's blocks of the same prompt are in the cache.
        setup.check_verdicts(LONG, model="tuned")


def test_a_model_quantised_to_8_bits(llama, tmp_path):
    reference, weights = Reference(llama), safetensors.torch.load_file(llama / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name], weights[f"{name}_scale"] = (weights[name] / scale).round().char(), scale
    safetensors.torch.save_file(weights, llama / "model.safetensors")
    bits = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": bits | {"strategy": "channel"},
        "input_activations": bits | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((llama / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": scheme},
        "ignore": ["lm_head"],
    }
    (llama / "config.json").write_text(json.dumps(config))
    with guarded(llama, tmp_path, "--same-model", reference=reference) as setup:
        setup.check_roughly()
        assert setup.server.choice(SHORT)["monitor"]["verdict"] == "pass"
