"""What `calibrate` and `audit` hand to vLLM, through its real argument classes."""

import asyncio
import os
from argparse import Namespace
from contextlib import closing

import pytest

from haltline.bundle.store import load_bundle, shipped_bundle
from haltline.calibrate.collect.preparation import WhatToRead, prepare
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.workspace import Workspace
from haltline.engine.setup import EngineSetup
from haltline.engine.startup.launch import attach_setup, parse_flags
from haltline.engine.startup.model import ServedModel
from haltline.monitor.lexicon import PAPER_LEXICON
from haltline.papers.probe import ProbeSettings
from tests.rig.server import MODEL


def as_calibrate(model, run):
    wanted = WhatToRead(PAPER_LEXICON, 10, None, ("passive",), True, ProbeSettings())
    return prepare(model, run, wanted, [])


def as_audit(model, run):
    bundle = load_bundle(shipped_bundle(MODEL))
    return Workspace(run, model).collector_for(bundle, Namespace(same_model=False), 0.0, [])


@pytest.mark.parametrize("collector_of", [as_calibrate, as_audit])
def test_on_a_gpu_the_engine_gets_the_taps_and_vllms_own_memory_share(
    collector_of, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    args = parse_flags(MODEL, [], None)
    from vllm import AsyncEngineArgs

    with asyncio.Runner() as loop, closing(RunFolder(tmp_path)) as run:
        model = ServedModel.inspect(args, loop)
        with closing(model.chat):
            model.config.device_config.device_type = "cuda"
            setup = collector_of(model, run).setup
    attach_setup(args, setup)
    given = AsyncEngineArgs.from_cli_args(args)
    assert given.gpu_memory_utilization == AsyncEngineArgs.gpu_memory_utilization
    assert setup.taps.state_layers
    assert EngineSetup.from_config(given.additional_config).taps == setup.taps
