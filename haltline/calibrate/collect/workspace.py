"""What the offline commands share: a run folder, and a model that is opened only if needed."""

import argparse
import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from haltline.bundle.identity import check_model
from haltline.bundle.store import MANIFEST, Bundle, load_bundle, short_name
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.settings import RunSettings
from haltline.data.files.prompt_files import PromptSet, read_prompts
from haltline.engine.setup import EngineSetup
from haltline.engine.startup.launch import is_cpu, parse_flags, pin_revision
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.support import check_taps
from haltline.engine.taps.shortcuts import HAS_EIGHT_BITS
from haltline.errors import InputError
from haltline.schema import Entry

logger = logging.getLogger(__name__)


@dataclass
class Workspace:
    # The command, under whose name the folder keeps its rows and settings.
    job: str
    run: RunFolder
    args: argparse.Namespace
    engine_flags: Sequence[str]
    # Its model is the default one.
    bundle: Bundle | None
    loop: asyncio.Runner
    engines: AsyncExitStack = field(default_factory=AsyncExitStack)

    @cached_property
    def model(self) -> ServedModel:
        default = self.bundle.manifest.model.name if self.bundle else None
        # Batches are large, so a compiled graph gains little, and it could skip no layer.
        args = parse_flags(self.args.model, self.engine_flags, default, enforce_eager=True)
        if self.bundle:
            pin_revision(args, self.bundle.manifest.model)
        if is_cpu():
            # Only whole blocks are shared, and a CPU's hold 128 tokens.
            args.block_size = args.block_size or 32
            if args.max_num_batched_tokens is None and args.enable_chunked_prefill is not False:
                # A larger step's activations fall out of the processor's cache.
                args.max_num_batched_tokens = max(512, args.max_num_seqs or 0)
        return ServedModel.inspect(args, self.loop)

    @property
    def multiplies_in_eight_bits(self) -> bool:
        """A folder goes on as it began, or all its work would be done again."""
        earlier = self.stored("calibrate") or self.stored()
        is_slow = self.model.identity.dtype == "float32" and is_cpu() and HAS_EIGHT_BITS
        return is_slow and not self.args.exact and (earlier is None or earlier.eight_bit)

    def stored(self, job: str | None = None) -> RunSettings | None:
        facts = self.run.facts(f"settings of {job or self.job}")
        return None if facts is None else RunSettings.model_validate(facts)

    def remembered(self) -> RunSettings:
        if (settings := self.stored()) is None:
            raise InputError(f"{self.run.folder} holds no such run yet. Run without --no-model.")
        return settings

    def remember(self, settings: RunSettings) -> RunSettings:
        self.run[f"settings of {self.job}"] = Entry(settings.model_dump(mode="json"))
        return settings

    def settings_for(
        self, temperature: float | None, ids: Sequence[int], **rest: Any
    ) -> RunSettings:
        """To collect all that the bundle reads, and the raw logits of `ids`."""
        assert self.bundle is not None
        bundle, manifest = self.bundle, self.bundle.manifest
        if self.args.no_model:
            settings = self.remembered()
        else:
            taps = EngineSetup.for_serving(bundle, states=True, gate=True).taps
            attention = taps.attention or bool(set(manifest.channels) - {"refusal_logit"})
            taps = taps.model_copy(update={"attention": attention, "logit_ids": tuple(ids)})
            check_taps(self.model.config, taps)
            settings = RunSettings.of(self.model, taps, temperature, **rest)
        for warning in check_model(manifest.model, settings.identity, self.args.same_model):
            logger.warning(warning)
        return self.remember(reading(settings, bundle))

    def check_out(self) -> None:
        """Only the bundle that this same job wrote is replaced unasked."""
        out = self.args.out
        if self.args.replace or not (out / MANIFEST).exists():
            return
        there, stored = load_bundle(out), self.stored()
        model = short_name(self.args.model or there.manifest.model.name)
        is_own = self.run.facts(f"{self.job} wrote {there.id}") is not None or (
            stored is not None and self.run.folder.resolve() == (out / "run").resolve()
        )
        if not is_own or model != short_name(there.manifest.model.name):
            raise taken(out, there)

    def save(self, bundle: Bundle) -> None:
        bundle.save(self.args.out)
        self.run[f"{self.job} wrote {load_bundle(self.args.out).id}"] = Entry()

    def stop_engine(self) -> None:
        self.loop.run(self.engines.aclose())


@contextmanager
def open_workspace(
    job: str, args: argparse.Namespace, engine_flags: Sequence[str], bundle: Bundle | None
) -> Iterator[Workspace]:
    with closing(RunFolder(args.run or args.out / "run")) as run, asyncio.Runner() as loop:
        workspace = Workspace(job, run, args, engine_flags, bundle, loop)
        try:
            yield workspace
        finally:
            workspace.stop_engine()


def reading(settings: RunSettings, bundle: Bundle) -> RunSettings:
    """With the bundle's own probes, and its way to split a prompt."""
    return settings.with_changes(
        channels={name: each.placeholders for name, each in bundle.manifest.channels.items()},
        probes={name: rows.tolist() for name, rows in bundle.probes.items()},
        by_turn=bool(bundle.manifest.roles),
    )


def taken(out: Path, there: Bundle) -> InputError:
    return InputError(
        f"{out} already holds bundle {there.id}, which this would delete. Give --out another "
        "folder, or pass --replace."
    )


def load_prompts(args: argparse.Namespace, assume_harmful: bool = False) -> PromptSet:
    read = read_prompts(args.data, assume_benign=args.assume_benign, assume_harmful=assume_harmful)
    print(
        f"Read {len(read.prompts)} prompts and {len(read.answers)} labelled answers. "
        f"Dropped {read.repeats} repeats and {read.conflicting} rows with conflicting labels."
    )
    return read
