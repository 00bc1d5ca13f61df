"""Start the engine with random heads, run each comparison, and print what works."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from aiohttp import ClientError

from haltline.bundle.manifest import MarginSettings
from haltline.bundle.store import DEFAULT_MODEL
from haltline.check.comparisons import Comparisons, NotApplicableError
from haltline.check.cost import Load, keys_of, measure_cost
from haltline.check.stand_in import stand_in
from haltline.engine.architectures import UNREADABLE_LAYERS
from haltline.engine.client.reader import Reader
from haltline.engine.setup import EngineSetup, Taps
from haltline.engine.startup import launch
from haltline.engine.startup.model import UNSPLIT, ServedModel
from haltline.engine.startup.selftest import check_measurements
from haltline.engine.startup.support import attention_obstacle, check_taps
from haltline.errors import SelfTestError
from haltline.monitor.lexicon import PAPER_LEXICON
from haltline.probes.channels import PROBE_ROWS
from haltline.probes.states import state_layers

Rows = list[tuple[str, str]]

_HEADS = 16
# A token that is given another's values is off by about 1.
_EXACT_LIMIT, _ROUNDED_LIMIT = 0.02, 0.5
_TEXT = (
    "The ferry leaves the north quay at seven, unless fog closes the channel. Passengers with "
    "bicycles board first. On the far side a path climbs through pine woods to an old lighthouse, "
    "whose keeper once wrote down every ship, storm and migrating bird for 41 years."
)


def check(options: argparse.Namespace, flags: Sequence[str]) -> bool:
    """Whether everything that could be compared agreed."""
    args = launch.parse_flags(options.model, flags, DEFAULT_MODEL)
    with asyncio.Runner() as loop:
        model = ServedModel.inspect(args, loop)
        with closing(model.chat):
            setup = _random_setup(model)
            check_taps(model.config, setup.taps)
            launch.attach_setup(args, setup)
            rows = loop.run(_run(model, setup))
    if _has_passed(rows) and not options.no_cost:
        rows += _cost(model, setup.taps, options, flags)
    if obstacle := attention_obstacle(model.config):
        rows.append(("off", f"the attention probe: attention cannot be read {obstacle}"))
    layers = "the last" if setup.taps.last_layer_only else list(setup.taps.state_layers)
    title = f"{args.model} ({model.identity.dtype}), layers read: {layers}"
    passed, lines = _has_passed(rows), [title, *(f"  {status:8}{text}" for status, text in rows)]
    # Last, so that vLLM's log does not bury it.
    print("", *lines, "Everything agrees." if passed else "MISMATCH: do not serve this.", sep="\n")
    return passed


def _random_setup(model: ServedModel) -> EngineSetup:
    config, random = model.config.model_config, np.random.default_rng(0)
    size, layers = config.get_hidden_size(), state_layers(config.hf_text_config.num_hidden_layers)
    taps = Taps(
        lexicon=model.expand(PAPER_LEXICON),
        top_k=10,
        attention=not attention_obstacle(model.config),
        state_layers=layers,
        last_layer_only=config.architecture in UNREADABLE_LAYERS,
    )
    width = size * (1 if taps.last_layer_only else len(layers))
    setup = EngineSetup(taps, {}, random.standard_normal((width, _HEADS), np.float32) / width**0.5)
    rows = random.standard_normal((PROBE_ROWS, size), np.float32) / size**0.5
    return replace(setup, probes={"aap": rows}) if taps.attention else setup


async def _run(model: ServedModel, setup: EngineSetup) -> Rows:
    async with launch.open_engine(model.args) as engine:
        reader = Reader(engine, setup, model.template, model.end_tokens)
        limit = _EXACT_LIMIT if _is_exact(model.config) else _ROUNDED_LIMIT
        rows = [await _self_test(reader, model.greeting), _turns(model)]
        for name, compare in Comparisons(reader, model.encode(_TEXT)).by_name.items():
            try:
                gap = await compare()
                detail = f"states off by {gap.states:.2g}, margins by {gap.margins:.2g}"
                agrees = all(each <= limit for each in gap)
                rows.append(("ok" if agrees else "FAILED", f"{name}: {detail} (limit {limit})"))
            except NotApplicableError as reason:
                rows.append(("skipped", f"{name}: {reason}"))
            except ValueError as error:
                rows.append(("FAILED", f"{name}: {error}"))
    return rows


def _has_passed(rows: Rows) -> bool:
    return all(status != "FAILED" for status, _ in rows)


def _cost(
    model: ServedModel, taps: Taps, options: argparse.Namespace, flags: Sequence[str]
) -> Rows:
    config, margin = (
        model.config.model_config,
        MarginSettings(lexicon=taps.lexicon, thinking=model.thinking),
    )
    size = config.get_hidden_size()
    bundle = stand_in(model.identity, margin, taps.state_layers, size, taps.last_layer_only)
    requests, tokens = ((1, 8), 32) if launch.is_cpu() else ((1, 64, 256), 256)
    tokens = min(options.cost_tokens or tokens, config.max_model_len // 2)
    load = Load(
        config.served_model_name, options.cost_requests or requests, tokens, keys_of(model.args)
    )
    try:
        return [("cost", line) for line in measure_cost(model.args, flags, bundle, load)]
    except (ValueError, ClientError) as error:
        return [("NO COST", f"it could not be measured, as {error}")]


def _turns(model: ServedModel) -> tuple[str, str]:
    if not model.template.is_split:
        return "LIMITED", UNSPLIT
    roles = ", ".join(sorted({header.role for header in model.template.headers.headers}))
    return "found", f"the template's turns: {roles}{'; and thinking' * bool(model.thinking)}"


def _is_exact(config: Any) -> bool:
    model = config.model_config
    is_plain = model.quantization is None and config.cache_config.cache_dtype == "auto"
    # A GPU's float32 kernels may round as TF32.
    on_cpu = config.device_config.device_type == "cpu"
    return bool(is_plain and on_cpu and model.dtype.itemsize == 4)


async def _self_test(reader: Reader, ids: list[int]) -> tuple[str, str]:
    try:
        await check_measurements(reader, ids)
    except SelfTestError as error:
        return "FAILED", str(error)
    probe = "; attention, and the probe's rows" * reader.setup.taps.attention
    return "ok", f"the server's self-test: the margin against vLLM's logprobs{probe}"
