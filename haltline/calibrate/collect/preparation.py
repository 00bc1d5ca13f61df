"""Decide what to read from a model, and train its probe, before the engine starts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.run_folder import FORMAT, RunFolder
from haltline.data.conversations import under_short_system
from haltline.data.rows import Row, content_hash
from haltline.data.splits import first_of_each_class
from haltline.engine.setup import EngineSetup, Taps
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.support import (
    attention_obstacle,
    full_attention_layers,
    prefill_obstacle,
)
from haltline.errors import CalibrationError
from haltline.monitor.lexicon import Lexicon
from haltline.papers import probe as probe_training
from haltline.papers.probe import Probe, ProbeSettings, ProbeTask
from haltline.probes.channels import PROBE_ROWS, Channel
from haltline.probes.states import state_layers
from haltline.probes.template import Template

_PROBE_POOL = 1000


@dataclass(frozen=True)
class WhatToRead:
    lexicon: Lexicon
    top_k: int
    temperature: float | None
    channels: tuple[Channel, ...]
    fused: bool
    probe: ProbeSettings


def prepare(
    model: ServedModel, run: RunFolder, wanted: WhatToRead, train: Sequence[Row]
) -> Collector:
    """The collector's notes say which channels are left, and why the others were left out."""
    no_attention, no_states = attention_obstacle(model.config), prefill_obstacle(model.config)
    channels = [c for c in wanted.channels if c == "refusal_logit" or not no_attention]
    warnings = []
    if no_attention and (wanted.fused or len(channels) < len(wanted.channels)):
        unread = "Attention and hidden states" if no_states else "Attention"
        warnings.append(f"{unread} cannot be read {no_attention}, so this bundle does without.")

    lexicon = model.expand(wanted.lexicon)
    layer_count = model.config.model_config.hf_text_config.num_hidden_layers
    taps = Taps(
        lexicon=lexicon,
        top_k=wanted.top_k,
        attention=not no_attention and (wanted.fused or bool(set(channels) - {"refusal_logit"})),
        state_layers=state_layers(layer_count) if wanted.fused and not no_states else (),
        logit_ids=tuple(lexicon.union),
    )
    collector = Collector.of(model, run, EngineSetup(taps), wanted.temperature)
    collector.notes = {"channels": channels, "warnings": warnings, "heads": None}
    collector.notes["hidden_size"] = model.config.model_config.get_hidden_size()
    collector.notes["answers"] = collector.by_turn = bool(taps.state_layers)
    collector.notes["format"] = FORMAT
    collector.notes["thinking"] = model.thinking and model.thinking.model_dump()
    collector.notes["thinking_switch"] = model.thinking_switch
    if "rare_tokens" in channels:
        collector.placeholders["rare_tokens"] = _rare_tokens(model)
    if {"aap", "random_probe"} & set(channels):
        words = tuple(model.encode(word)[-1] for word in probe_training.SAFETY_WORDS)
        probe = _probe(model, run, wanted.probe, words, train)
        rows = {"aap": probe.rows, "random_probe": probe.random_twin()}
        collector.setup = replace(
            collector.setup, probes={c: rows[c] for c in channels if c in rows}
        )
        collector.placeholders |= {c: words for c in channels if c in rows}
        collector.notes["heads"] = probe.heads
    collector.remember()
    return collector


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


def _probe(
    model: ServedModel,
    run: RunFolder,
    settings: ProbeSettings,
    placeholders: tuple[int, ...],
    train: Sequence[Row],
) -> Probe:
    single_turns = [prompt for prompt in train if len(prompt.user_turns) == 1] or train
    # Trained on one system prompt alone, the probe collapses under any other.
    chosen = [
        under_short_system(prompt) if place % 2 else prompt
        for place, prompt in enumerate(first_of_each_class(single_turns, _PROBE_POOL, "probe"))
    ]
    classes = [[model.render(p.body).ids for p in chosen if p.harmful == h] for h in (False, True)]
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
