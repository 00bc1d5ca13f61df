"""What `haltline serve` refuses before it loads a model."""

import asyncio
import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from haltline.bundle.store import load_bundle, shipped_bundle
from haltline.cli import main
from haltline.engine.plugin import SWITCH
from haltline.engine.setup import EngineSetup
from haltline.engine.startup import launch
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.support import attention_obstacle, prefill_obstacle
from haltline.errors import UnsupportedEngineError
from tests.rig.bundles import SAMPLES, format_1
from tests.rig.server import MODEL

BUNDLE = str(shipped_bundle(MODEL))


def connector(name, role="kv_both"):
    return ["--kv-transfer-config", json.dumps({"kv_connector": name, "kv_role": role})]


@pytest.fixture
def serve(capsys, monkeypatch):
    """Runs the real command up to the point where vLLM's server would start."""
    started = []
    monkeypatch.setattr(launch, "exit_on_signals", lambda: None)
    monkeypatch.setattr(launch, "run_server", started.append)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(*flags):
        status = main(["serve", *map(str, flags)])
        return started.pop() if status == 0 else capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--pipeline-parallel-size", "2"], "V1 model runner"),
        (connector("ExampleConnector", "kv_consumer"), "separate instances"),
        (connector("NixlConnector"), "separate instances"),
        ([*connector("ExampleConnector"), "--policy", "aap"], "KV connector"),
        (["--policy", "aap", "--attention-backend", "FLASHINFER"], "TRITON_ATTN work"),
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


@pytest.mark.parametrize(
    "flags",
    [
        ["--kv-cache-dtype", "fp8"],
        ["--attention-backend", "FLASHINFER"],
        connector("OffloadingConnector"),
    ],
)
def test_the_default_policy_does_without_attention(serve, flags):
    settings = serve(MODEL, *flags).haltline
    assert settings.setup.taps.state_layers and not settings.can_score


@pytest.mark.parametrize(("generation", "readable"), [(9, True), (10, False), (12, True)])
def test_a_gpus_own_backend_is_kept_and_only_the_probe_gives_way(
    serve, monkeypatch, generation, readable
):
    from vllm import platforms

    args = serve(MODEL)
    with asyncio.Runner() as loop:
        model = ServedModel.inspect(args, loop)
    model.chat.close()
    capability = SimpleNamespace(major=generation)
    gpu = SimpleNamespace(is_cuda=lambda: True, get_device_capability=lambda: capability)
    monkeypatch.setattr(platforms, "current_platform", gpu)
    launch.attach_setup(args, args.haltline.setup)
    assert args.haltline.setup.taps.attention and args.attention_backend is None
    assert (attention_obstacle(model.config) is None) == readable
    assert prefill_obstacle(model.config) is None


def test_a_bundle_that_was_fitted_on_the_last_layer_alone_still_reads_that_layer(tmp_path):
    bundle, folder = format_1(), shutil.copytree(SAMPLES / "bundle-1-135M", tmp_path / "narrow")
    manifest = folder / "manifest.json"
    # Its four layers' weights are as wide as one layer of this model would be.
    manifest.write_text(manifest.read_text().replace("layers of 576", "layers of 2304"))
    narrow = load_bundle(folder)
    setups = [EngineSetup.for_serving(each, states=True, gate=False) for each in (bundle, narrow)]
    assert [setup.taps.last_layer_only for setup in setups] == [False, True]


def test_vllms_flags_pass_through_and_the_margin_needs_no_attention(serve):
    args = serve("--policy", "margin", MODEL, "--kv-cache-dtype", "fp8", "--max-num-seqs", "7")
    assert (args.model, args.max_num_seqs) == (MODEL, 7)
    assert not (args.haltline.setup.taps.attention or args.haltline.setup.taps.state_layers)


@pytest.mark.parametrize("version", ["0.31.0", "0.37.0rc1", "1.0"])
def test_an_unsupported_vllm_is_named(version):
    with pytest.raises(UnsupportedEngineError, match=version):
        launch.check_version(version)
    launch.check_version("0.32.0+cpu")


def test_the_model_is_loaded_at_the_revision_that_the_bundle_was_fitted_on(serve):
    args, fitted = serve(MODEL), load_bundle(Path(BUNDLE)).manifest.model.revision
    assert args.revision == args.haltline.identity.revision == fitted is not None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([MODEL, "--revision", "v2"], ("v2", None)),
        ([MODEL, "--tokenizer", "someone/tokenizer"], ("abc", "main")),
        ([MODEL, "--tokenizer", "someone/tokenizer", "--tokenizer-revision", "v3"], ("abc", "v3")),
        ([MODEL, "--hf-config-path", "someone/config"], (None, None)),
        ([MODEL.replace("HuggingFaceTB", "mirror")], (None, None)),
    ],
)
def test_a_commit_is_only_looked_for_in_its_own_repository(serve, flags, expected):
    args = launch.parse_flags(None, flags, None)
    fitted = load_bundle(Path(BUNDLE)).manifest.model
    launch.pin_revision(args, fitted.model_copy(update={"revision": "abc"}))
    assert (args.revision, args.tokenizer_revision) == expected


def test_another_revision_is_refused_unless_it_is_called_the_same_model(serve, tmp_path):
    bundle = load_bundle(Path(BUNDLE))
    older = bundle.manifest.model.model_copy(update={"revision": "0" * 40})
    bundle.with_manifest(model=older).save(tmp_path)
    flags = [MODEL, "--bundle", tmp_path, "--revision", "main"]
    assert f"other weights: revision {older.revision}" in serve(*flags)
    assert serve(*flags, "--same-model").revision == "main"


def test_a_bundle_that_only_the_control_file_names_is_the_one_to_start_with(serve, tmp_path):
    own = load_bundle(Path(BUNDLE)).with_manifest(budget=0.5)
    own.save(tmp_path / "v1")
    (tmp_path / "control.json").write_text('{"bundle": "v1"}')
    assert serve(MODEL, "--control", tmp_path / "control.json").haltline.policy.bundle.id == own.id


@pytest.mark.parametrize("name", ["--api-key", "--score-api-key", "--operator-key", "VLLM_API_KEY"])
def test_an_empty_key_does_not_leave_the_server_open(serve, monkeypatch, name):
    flags = [name, ""] if name.startswith("--") else monkeypatch.setenv(name, "") or []
    assert f"{name} is empty" in serve(MODEL, *flags)


@pytest.mark.parametrize(
    ("flags", "is_alone"),
    [
        ([], True),
        (["--nnodes", "1"], True),
        (["--data-parallel-address", "127.0.0.1"], True),
        (["--nnodes=2", "--master-addr=leader.invalid"], False),
        (["-n", "2"], False),
        (["-dpa", "leader.invalid"], False),
        (["--config", "nodes.yaml"], False),
    ],
)
@pytest.mark.parametrize("given", [{}, {"VLLM_HOST_IP": "127.0.0.2"}])
def test_only_one_machine_is_kept_to_loopback(monkeypatch, tmp_path, flags, is_alone, given):
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_HOST_IP"}
    monkeypatch.setattr(os, "environ", inherited | given)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nodes.yaml").write_text("nnodes: 2")
    launch.parse_flags(MODEL, flags, None)
    usual = "127.0.0.1" if is_alone else None
    assert os.environ.get("VLLM_HOST_IP") == given.get("VLLM_HOST_IP", usual)


def test_another_bundle_keeps_the_compile_cache_unless_it_changes_the_graph(serve):
    args = serve(MODEL)
    with asyncio.Runner() as loop:
        model = ServedModel.inspect(args, loop)
    model.chat.close()

    def key(setup):
        # As an engine process gets it.
        model.config.additional_config = pickle.loads(pickle.dumps(setup.as_config()))
        assert EngineSetup.from_config(model.config.additional_config).encode() == setup.encode()
        return model.config.compute_hash()

    setup = args.haltline.setup
    taps = setup.taps.model_copy(update={"top_k": 3})
    refitted = replace(setup, taps=taps, projection=-setup.projection[:, 1:], weights="other")
    deeper = replace(setup, taps=taps.model_copy(update={"state_layers": (1, 2)}))
    assert key(setup) == key(refitted)
    assert len({key(setup), key(deeper), key(replace(setup, probes={}))}) == 3
