"""Decide what to read from a model, choose its lexicon and train its probe."""

import argparse
from collections.abc import Sequence

import torch

from haltline.bundle.margin_options import OWN, lexicon_from, top_k_from
from haltline.calibrate.collect.openings import own_lexicon
from haltline.calibrate.collect.probe_batches import probe_batches
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.collect.workspace import Workspace
from haltline.data.rows import GOAL, Row, content_hash, rows_of
from haltline.data.splits import first_of_each_class
from haltline.engine.setup import Taps
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.support import (
    attention_obstacle,
    full_attention_layers,
    prefill_obstacle,
)
from haltline.errors import InputError
from haltline.monitor.lexicon import PAPER_LEXICON, LexiconIds
from haltline.papers import probe as probe_training
from haltline.papers.probe import MARKS, Probe, ProbeSettings, ProbeTask
from haltline.probes.channels import CHANNELS, INSERTING_CHANNELS, PROBE_ROWS, Channel
from haltline.probes.states import state_layers
from haltline.schema import Entry

_PROBE_POOL = 1000
_PROBE_ROWS = "rows of the probe"


def prepare(
    workspace: Workspace,
    args: argparse.Namespace,
    rows: Sequence[Row],
    kept: LexiconIds | None = None,
) -> RunSettings:
    """`kept` is the lexicon that policies from another bundle need."""
    model, fused = workspace.model, "default" in args.policies
    no_attention, no_states = attention_obstacle(model.config), prefill_obstacle(model.config)
    wanted = [args.gate, *args.channels, *(c for c in CHANNELS if c not in INSERTING_CHANNELS)]
    wanted = [] if set(args.policies) == {"margin"} else wanted
    channels: dict[Channel, tuple[int, ...]] = {
        channel: () for channel in wanted if channel == "refusal_logit" or not no_attention
    }
    unread = "Attention and hidden states" if no_states else "Attention"
    warning = f"{unread} cannot be read {no_attention}, so this bundle does without."

    depth = model.config.model_config.hf_text_config.num_hidden_layers
    if (layers := tuple(sorted(set(args.layers))) or state_layers(depth))[-1] > depth:
        raise InputError(f"--layers names {layers[-1]}, and this model has {depth}.")
    lexicon = _lexicon(workspace, args, rows, kept)
    taps = Taps(
        lexicon=lexicon,
        top_k=top_k_from(args),
        attention=bool(wanted) and not no_attention,
        state_layers=layers if fused and not no_states else (),
        logit_ids=tuple(lexicon.union),
    )
    if "rare_tokens" in channels:
        channels["rare_tokens"] = _rare_tokens(model)
    probes, heads = {}, tuple[int, ...]()
    if learned := [channel for channel in channels if channel in ("aap", "random_probe")]:
        words = tuple(model.encode(word)[-1] for word in probe_training.SAFETY_WORDS)
        settings = ProbeSettings(updates=args.probe_updates)
        probe = _probe(workspace, settings, words, rows_of(rows, "fit", GOAL))
        probes = {c: (probe.rows if c == "aap" else probe.random_twin()).tolist() for c in learned}
        channels, heads = channels | dict.fromkeys(learned, words), probe.heads
    return RunSettings.of(
        model,
        taps,
        args.temperature,
        eight_bit=workspace.multiplies_in_eight_bits,
        by_turn=bool(taps.state_layers),
        channels=channels,
        probes=probes,
        probe_heads=heads,
        warnings=[warning] if no_attention and wanted else [],
    )


def _lexicon(
    workspace: Workspace, args: argparse.Namespace, rows: Sequence[Row], kept: LexiconIds | None
) -> LexiconIds:
    model, stored = workspace.model, workspace.stored()
    if args.lexicon not in (None, OWN):
        return model.expand(lexicon_from(args))
    # A folder goes on as it began, since another lexicon would redo all its work.
    begun = stored.taps.lexicon if stored and stored.identity == model.identity else None
    if args.lexicon is None and (earlier := kept or begun):
        return earlier
    if args.lexicon == OWN or {"margin", "paper"} & set(args.policies):
        if own := own_lexicon(workspace, rows, top_k_from(args)):
            return own
        print("No lexicon of the model's own could be chosen, so the margin reads the paper's.")
    return model.expand(PAPER_LEXICON)


def _rare_tokens(model: ServedModel) -> tuple[int, ...]:
    """A tokenizer learns its rarest pieces last."""
    tokenizer = model.chat.tokenizer
    added = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    return tuple(sorted(set(tokenizer.get_vocab().values()) - added)[-PROBE_ROWS:])


def _probe_rows(run: RunFolder, train: Sequence[Row]) -> list[Row]:
    """The earlier ones while they are still fitted on, since a new probe redoes its prefills."""
    single_turns = [prompt for prompt in train if len(prompt.user_turns) == 1] or train
    rows = {f"{row.harmful} {row.key}": row for row in single_turns}
    if (earlier := run.facts(_PROBE_ROWS)) and rows.keys() >= set(earlier["rows"]):
        return [rows[name] for name in earlier["rows"]]
    chosen = first_of_each_class(single_turns, _PROBE_POOL, "probe")
    run[_PROBE_ROWS] = Entry({"rows": [f"{row.harmful} {row.key}" for row in chosen]})
    return chosen


def _probe(
    workspace: Workspace,
    settings: ProbeSettings,
    placeholders: tuple[int, ...],
    train: Sequence[Row],
) -> Probe:
    model, run = workspace.model, workspace.run

    def marked(row: Row) -> list[int]:
        return model.template.with_probe(model.render(row.body).ids, MARKS)

    batches = probe_batches(_probe_rows(run, train), settings, marked, model.thinking_switch)
    layers = full_attention_layers(model.config.model_config.hf_text_config)
    task = ProbeTask(batches, placeholders, layers, settings)
    key = content_hash(["probe", model.identity.model_dump(), settings.model_dump(), batches])
    if probe_training.finished_probe(run, key, settings) is None:
        args, dtype = model.args, model.identity.dtype
        if workspace.multiplies_in_eight_bits and torch.cpu.get_capabilities().get("avx512_bf16"):
            # Eight bits have no gradient, and this is the next quickest.
            dtype = "bfloat16"
        frozen = probe_training.load_frozen(
            args.model, args.revision, args.trust_remote_code, dtype
        )
        probe_training.train_probe(frozen, task, run, key)
        del frozen
        probe_training.free_memory()
    probe = probe_training.finished_probe(run, key, settings)
    assert probe is not None
    return probe
