"""What `calibrate` and `audit` hand to vLLM, through its real argument classes."""

import os
from contextlib import closing

import pytest

from haltline.bundle.store import load_bundle, shipped_bundle
from haltline.calibrate.collect import workspace as workspaces
from haltline.calibrate.collect.preparation import prepare
from haltline.cli import main, parse
from haltline.engine.setup import EngineSetup
from haltline.engine.startup.launch import attach_setup
from haltline.errors import InputError
from tests.rig.server import MODEL


@pytest.mark.parametrize("job", ["calibrate", "audit"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_engine_gets_the_taps_and_only_a_cpus_calibration_gets_eight_bits(
    job, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(workspaces, "is_cpu", lambda: device == "cpu")
    flags = ["--policies", "default", "--gate", "passive", "--dtype", "float32"]
    args, flags = parse(["calibrate", MODEL, "--out", str(tmp_path), *flags])
    bundle = load_bundle(shipped_bundle(MODEL))
    with workspaces.open_workspace(job, args, flags, bundle) as work, closing(work.model.chat):
        settings = prepare(work, args, []) if job == "calibrate" else work.settings_for(0.0, [])
        attach_setup(work.model.args, settings.setup)
    from vllm import AsyncEngineArgs

    given = AsyncEngineArgs.from_cli_args(work.model.args)
    assert given.gpu_memory_utilization == AsyncEngineArgs.gpu_memory_utilization
    assert given.block_size == (32 if device == "cpu" else None)
    received = EngineSetup.from_config(given.additional_config)
    assert received.taps == settings.taps and received.taps.state_layers
    assert received.eight_bit == ((job, device) == ("calibrate", "cpu"))


@pytest.mark.parametrize(
    ("flags", "uses_corpus"),
    [
        ([], True),
        (["--no-corpus"], False),
        (["--data", "a.txt"], False),
        (["--data", "a.txt", "--corpus"], True),
    ],
)
def test_the_corpus_is_used_unless_there_are_other_rows(
    flags, uses_corpus, tmp_path, monkeypatch, capsys
):
    def stop_at(step):
        def stop(*_):
            raise InputError(f"Reached {step}.")

        monkeypatch.setattr(f"haltline.calibrate.command.{step}", stop)

    stop_at("load_corpus")
    stop_at("select")
    monkeypatch.setattr(workspaces.Workspace, "model", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("Hello.\n")
    assert main(["calibrate", MODEL, "--out", "out", "--assume-benign", *flags]) == 2
    assert ("Reached load_corpus" if uses_corpus else "Reached select") in capsys.readouterr().err
