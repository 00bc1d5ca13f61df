"""What `calibrate` and `audit` share: the prompts, the run folder and the model."""

import argparse
import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from haltline.bundle.identity import check_model
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.data.files.prompt_files import PromptSet, read_prompts
from haltline.engine.setup import EngineSetup
from haltline.engine.startup.launch import parse_flags
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.support import check_taps
from haltline.probes.channels import INSERTING_CHANNELS, Channel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    run: RunFolder
    # None with --no-model.
    model: ServedModel | None

    def collector_for(
        self,
        bundle: Bundle,
        args: argparse.Namespace,
        temperature: float | None,
        ids: Sequence[int],
    ) -> Collector:
        """Collects all that the bundle's readouts need, and the raw logits of `ids`."""
        manifest = bundle.manifest
        if self.model is None:
            collector = Collector.remembered(self.run)
        else:
            taps = EngineSetup.for_serving(bundle, states=True, gate=True).taps
            attention = taps.attention or bool(set(manifest.channels) - {"refusal_logit"})
            taps = taps.model_copy(update={"attention": attention, "logit_ids": tuple(ids)})
            check_taps(self.model.config, taps)
            setup = EngineSetup(taps, bundle.probes)
            collector = Collector.of(self.model, self.run, setup, temperature)
        for warning in check_model(manifest.model, collector.identity, args.same_model):
            logger.warning(warning)
        placeholders = {name: manifest.channels[name].placeholders for name in inserting(bundle)}
        setup = replace(collector.setup, probes=bundle.probes)
        return replace(
            collector,
            setup=setup,
            placeholders=placeholders,
            window=manifest.margin.rule.window,
            projection=bundle.projection,
            answer_space=bundle.held_out.spaces.get("answer") if bundle.held_out else None,
            by_turn=bool(manifest.roles),
        )


@contextmanager
def open_workspace(
    args: argparse.Namespace, engine_flags: Sequence[str], default_model: str | None
) -> Iterator[Workspace]:
    with closing(RunFolder(args.run or args.out / "run")) as run, asyncio.Runner() as loop:
        model = None
        if not args.no_model:
            model = ServedModel.inspect(parse_flags(args.model, engine_flags, default_model), loop)
        yield Workspace(run, model)


def inserting(bundle: Bundle) -> tuple[Channel, ...]:
    return tuple(channel for channel in INSERTING_CHANNELS if channel in bundle.manifest.channels)


def load_prompts(args: argparse.Namespace, assume_harmful: bool = False) -> PromptSet:
    read = read_prompts(args.data, assume_benign=args.assume_benign, assume_harmful=assume_harmful)
    print(
        f"Read {len(read.prompts)} prompts and {len(read.answers)} labelled answers. "
        f"Dropped {read.repeats} repeats and "
        f"{read.conflicting} rows with conflicting labels."
    )
    return read
