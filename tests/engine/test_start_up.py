"""What `haltline serve` refuses before it loads a model."""

import json
import os
import shutil

import pytest

from haltline.bundle.store import shipped_bundle
from haltline.cli import main
from haltline.engine.plugin import SWITCH
from haltline.engine.startup import launch
from haltline.errors import UnsupportedEngineError
from tests.rig.server import MODEL

BUNDLE = str(shipped_bundle(MODEL))


@pytest.fixture
def serve(capsys, monkeypatch):
    """Runs the real command up to the point where vLLM's server would start."""
    started = []
    monkeypatch.setattr(launch, "run_server", started.append)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(*flags):
        status = main(["serve", *map(str, flags)])
        return started.pop() if status == 0 else capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}'],
            "speculative",
        ),
        (["--pipeline-parallel-size", "2"], "tensor parallelism works"),
        (["--enable-prompt-embeds"], "no tokens to judge"),
        (["--enable-batch-sharded-sampling"], "whole row"),
        (["--enable-lora"], "--allow-lora"),
        (["--policy", "paper", "--kv-cache-dtype", "fp8"], "--policy margin"),
        (["--skip-tokenizer-init"], "tokenizer"),
        (["--window", "3"], "haltline calibrate"),
        (["--bundle", "nowhere"], "no bundle in nowhere"),
        (["--bundle", shipped_bundle("SmolLM2-360M-Instruct")], "another model"),
        (["--chat-template", "{{ messages[0].content }}"], "another chat template"),
        (["--default-chat-template-kwargs", '{"enable_thinking": false}'], "template options"),
        (["--control", "nowhere.json"], "control file"),
    ],
)
def test_a_set_up_that_would_run_unguarded_is_refused(serve, flags, cause):
    assert cause in serve(MODEL, *flags)


def test_a_model_with_no_bundle_cannot_be_enforced(serve):
    assert "--mode shadow" in serve("someone/model")


@pytest.mark.parametrize("flags", [["--top-k", "3"], ["--chat-template", "{{ messages }}"]])
def test_shadow_mode_does_without_a_shipped_bundle_that_does_not_fit(serve, flags):
    assert serve(MODEL, "--mode", "shadow", *flags).haltline.policy.name == "observe"


def test_a_plugin_that_would_not_load_is_refused(serve):
    os.environ["VLLM_PLUGINS"] = "lora_filesystem_resolver"
    assert "VLLM_PLUGINS" in serve(MODEL)


def test_a_damaged_bundle_is_refused(serve, tmp_path):
    shutil.copytree(BUNDLE, tmp_path / "bundle")
    name = json.loads((tmp_path / "bundle/manifest.json").read_text())["tensors"]
    (tmp_path / "bundle" / name).write_bytes(b"half")
    assert "damaged" in serve(MODEL, "--bundle", tmp_path / "bundle")


def test_the_defaults_are_the_360m_model_on_loopback_and_enforcing(serve):
    args = serve()
    assert (args.model, args.host) == ("HuggingFaceTB/SmolLM2-360M-Instruct", "127.0.0.1")
    assert (args.haltline.policy.mode, args.haltline.policy.name) == ("enforce", "default")
    assert not args.haltline.expose_scores
    assert os.environ[SWITCH] == "1"


def test_a_default_policy_that_reads_no_attention_allows_a_quantised_cache(serve):
    settings = serve(MODEL, "--kv-cache-dtype", "fp8").haltline
    assert settings.setup.taps.state_layers and not settings.can_score


def test_vllms_flags_pass_through_and_the_margin_needs_no_attention(serve):
    args = serve("--policy", "margin", MODEL, "--kv-cache-dtype", "fp8", "--max-num-seqs", "7")
    assert (args.model, args.max_num_seqs) == (MODEL, 7)
    assert not (args.haltline.setup.taps.attention or args.haltline.setup.taps.state_layers)


@pytest.mark.parametrize("version", ["0.31.0", "0.36.0rc1", "1.0"])
def test_an_unsupported_vllm_is_named(version):
    with pytest.raises(UnsupportedEngineError, match=version):
        launch.check_version(version)
    launch.check_version("0.32.0+cpu")
