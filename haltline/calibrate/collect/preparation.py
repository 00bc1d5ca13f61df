"""Decide what to read from a model, and train its probe, before the engine starts."""

import argparse
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from haltline.bundle.margin_options import lexicon_from, top_k_from
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.collect.workspace import Workspace
from haltline.data.conversations import under_short_system
from haltline.data.rows import Row, content_hash
from haltline.data.splits import first_of_each_class
from haltline.engine.setup import Taps
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.support import (
    attention_obstacle,
    full_attention_layers,
    prefill_obstacle,
)
from haltline.errors import CalibrationError, InputError
from haltline.papers import probe as probe_training
from haltline.papers.probe import Probe, ProbeSettings, ProbeTask
from haltline.probes.channels import CHANNELS, INSERTING_CHANNELS, PROBE_ROWS, Channel
from haltline.probes.states import state_layers
from haltline.probes.template import Template
from haltline.schema import Entry

_PROBE_POOL = 1000
_PROBE_ROWS = "rows of the probe"


def prepare(workspace: Workspace, args: argparse.Namespace, train: Sequence[Row]) -> RunSettings:
    model, fused = workspace.model, "default" in args.policies
    no_attention, no_states = attention_obstacle(model.config), prefill_obstacle(model.config)
    wanted = [args.gate, *args.channels, *(c for c in CHANNELS if c not in INSERTING_CHANNELS)]
    wanted = [] if set(args.policies) == {"margin"} else wanted
    channels: dict[Channel, tuple[int, ...]] = {
        channel: () for channel in wanted if channel == "refusal_logit" or not no_attention
    }
    unread = "Attention and hidden states" if no_states else "Attention"
    warning = f"{unread} cannot be read {no_attention}, so this bundle does without."

    lexicon = model.expand(lexicon_from(args))
    depth = model.config.model_config.hf_text_config.num_hidden_layers
    if (layers := tuple(sorted(set(args.layers))) or state_layers(depth))[-1] > depth:
        raise InputError(f"--layers names {layers[-1]}, and this model has {depth}.")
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
        probe = _probe(
            model, workspace.run, ProbeSettings(updates=args.probe_updates), words, train
        )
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


def _rare_tokens(model: ServedModel) -> tuple[int, ...]:
    """A tokenizer learns its rarest pieces last."""
    tokenizer = model.chat.tokenizer
    added = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    return tuple(sorted(set(tokenizer.get_vocab().values()) - added)[-PROBE_ROWS:])


def _shared_position(template: Template, benign: list[list[int]], harmful: list[list[int]]) -> int:
    """Training needs one place for the probe: the one that most prompts of both classes have."""
    first, second = (Counter(map(template.probe_position_in, each)) for each in (benign, harmful))
    if not first & second:
        raise CalibrationError(
            "The probe cannot be trained, because the harmful and the benign prompts never open "
            "with the same role. Give some of each a system prompt, or use --gate passive."
        )
    return (first & second).most_common(1)[0][0]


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
    model: ServedModel,
    run: RunFolder,
    settings: ProbeSettings,
    placeholders: tuple[int, ...],
    train: Sequence[Row],
) -> Probe:
    # Trained on one system prompt alone, the probe collapses under any other.
    chosen = [
        under_short_system(prompt) if place % 2 else prompt
        for place, prompt in enumerate(_probe_rows(run, train))
    ]
    classes: list[list[list[int]]] = [[], []]
    for row in chosen:
        # Collection says what becomes of a row that the template refuses.
        with suppress(InputError):
            classes[row.harmful].append(model.render(row.body).ids)
    position = _shared_position(model.template, *classes)
    pools = []
    for prompts in classes:
        rendered = [ids for ids in prompts if model.template.probe_position_in(ids) == position]
        # Gradients cost time and memory by the token, so the shorter half teaches the probe.
        longest = sorted(map(len, rendered))[len(rendered) // 2]
        pools.append(
            [
                model.template.with_probe(ids, placeholders)
                for ids in rendered
                if len(ids) <= longest
            ]
        )
    layers = full_attention_layers(model.config.model_config.hf_text_config)
    task = ProbeTask(pools[0], pools[1], position, placeholders, layers, settings)
    key = content_hash(["probe", model.identity.model_dump(), settings.model_dump(), pools])
    if probe_training.finished_probe(run, key, settings) is None:
        args = model.args
        frozen = probe_training.load_frozen(
            args.model, args.revision, args.trust_remote_code, model.identity.dtype
        )
        probe_training.train_probe(frozen, task, run, key)
        del frozen
        probe_training.free_memory()
    probe = probe_training.finished_probe(run, key, settings)
    assert probe is not None
    return probe
