"""A bundle's stored numbers as signals and rules, and the policy in force."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from haltline.bundle.store import Bundle
from haltline.monitor.anchors import Anchors
from haltline.monitor.answers import AnswerStage
from haltline.monitor.budget import Thresholds
from haltline.monitor.categories import Categories
from haltline.monitor.crossing import CrossingRule, MarginSignal
from haltline.monitor.decision import TOP_LEVEL
from haltline.monitor.frames import Frame
from haltline.monitor.heads import Head
from haltline.monitor.policy import Action, Mode, Policy, PolicyName, Rule
from haltline.monitor.readouts import ChannelStage, TurnStage
from haltline.monitor.signals import Needs, Signal
from haltline.probes.channels import Channel, features

# Among the notices, that of an answer which could not be judged.
ERROR = "error"
# What teaching adds to a prompt's score.
TAUGHT_HEAD = "fused.taught"


@dataclass(frozen=True, kw_only=True)
class LivePolicy(Policy):
    """A request keeps the one that it began with."""

    mode: Mode
    crossing: CrossingRule
    # In shadow mode with no bundle, margins are measured and nothing would halt.
    name: PolicyName | Literal["observe"] = "observe"
    bundle: Bundle | None = None
    tenant: str = TOP_LEVEL
    # In place of the bundle's.
    own_budget: float | None = None
    actions: Mapping[str, Action] = field(default_factory=dict)
    # By category, and under None for any other halt.
    notices: Mapping[str | None, str] = field(default_factory=dict)
    # It may speak for any other tenant.
    gateway: bool = False
    # Only at the top level. The keys are digests, each with its tenant's name.
    tenants: Mapping[str, "LivePolicy"] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def budget(self) -> float | None:
        return self.own_budget or (self.bundle.manifest.budget if self.bundle else None)

    @property
    def categories(self) -> tuple[str, ...]:
        """Those that it can put a halt down to."""
        if self.bundle is None or self.name == "observe":
            return ()
        manifest, stages = self.bundle.manifest, self.bundle.policy(self.name).thresholds.by_stage
        built_in = tuple(manifest.categories) if stages.keys() & {"fused", "answer"} else ()
        if "fused" in stages:
            apart = (head.category for n, head in manifest.heads.items() if n.startswith("fused."))
            built_in = (*built_in, *filter(None, apart))
        own = (category for name, category in manifest.own_heads.items() if name in stages)
        return tuple(dict.fromkeys((*built_in, *own)))

    def notice_for(self, category: str | None) -> str | None:
        return self.notices.get(category) or self.notices.get(None)

    @property
    def enforcing(self) -> bool:
        return self.mode == "enforce"

    @property
    def anchors(self) -> Anchors | None:
        manifest = self.bundle and self.bundle.manifest
        return manifest.anchors.get(manifest.live_anchors or "") if manifest else None

    def with_bundle(self, bundle: Bundle, name: PolicyName | None) -> "LivePolicy":
        name, crossing = name or bundle.default_policy, bundle.manifest.margin.rule
        return replace(self, name=name, crossing=crossing, bundle=bundle).refreshed()

    def refreshed(self) -> "LivePolicy":
        """With the rules that its bundle, budget and actions give."""
        assert self.bundle is not None and self.name != "observe"
        manifest, calibrated = self.bundle.manifest, self.bundle.policy(self.name)
        own = {name: self.actions.get(each, "halt") for name, each in manifest.own_heads.items()}
        idle = {name for name in calibrated.own_scores if own[name] != "halt"}
        thresholds = calibrated.thresholds
        if self.own_budget or idle:
            thresholds = calibrated.thresholds_for(self.own_budget or manifest.budget, idle)
        spared = frozenset(name for name, action in self.actions.items() if action != "halt")
        logged = frozenset(name for name in spared if self.actions[name] == "log")
        rules = (rule for rule in rules_of(self.bundle, thresholds) if own.get(rule.stage) != "off")
        return replace(self, rules=tuple(replace(r, spared=spared, logged=logged) for r in rules))


def rules_of(bundle: Bundle, thresholds: Thresholds) -> tuple[Rule, ...]:
    signals = signals_of(bundle)
    if bundle.manifest.margin.thinking and any(signals[n].follows_answer for n in thresholds.heads):
        signals["margin"] = MarginSignal(bundle.manifest.margin.rule, "flow")
    rules = (Rule(signals[stage], value) for stage, value in thresholds.by_stage.items())
    return tuple(sorted(rules, key=lambda rule: rule.signal.follows_answer))


def signals_of(bundle: Bundle) -> dict[str, Signal]:
    manifest, columns, by_turn = bundle.manifest, bundle.columns, bool(bundle.manifest.roles)
    margin = MarginSignal(manifest.margin.rule, "hold" if manifest.margin.thinking else None)
    signals: list[Signal] = [margin, *([_channel(bundle, manifest.gate)] if manifest.gate else [])]
    names = [f"category.{name}" for name in manifest.categories]
    offsets = np.array([manifest.heads[name].offset for name in names])
    categories = Categories(tuple(manifest.categories), [columns[n] for n in names], offsets)
    signals += [_fused(bundle, categories)] if manifest.state_layers else []
    for name, head in (each for each in manifest.heads.items() if "." not in each[0]):
        named = categories if name == "answer" else Categories(only=manifest.own_heads[name])
        signals.append(
            AnswerStage(name, columns[name], head.offset, head.smoothing, named)
            if head.smoothing
            else TurnStage(name, [(head, columns[name])], named, by_turn)
        )
    return {signal.stage: signal for signal in signals}


def _fused(bundle: Bundle, categories: Categories) -> TurnStage:
    manifest, taught = bundle.manifest, list[tuple[Head, int]]()
    sums = defaultdict[str | None, list[tuple[Head, int]]](list)
    for name, column in bundle.columns.items():
        if name.startswith("fused."):
            head = manifest.heads[name]
            (taught if name == TAUGHT_HEAD else sums[head.category]).append((head, column))
    attention = manifest.heads.get("fused.attention")
    return TurnStage(
        "fused",
        sums[None],
        categories,
        bool(manifest.roles),
        manifest.roles,
        manifest.first_margin_weight,
        attention.gain * bundle.weights["fused.attention"] if attention else None,
        {category: heads for category, heads in sums.items() if category},
        taught,
    )


def _channel(bundle: Bundle, channel: Channel) -> ChannelStage:
    def probability(frame: Frame) -> float:
        return float(bundle.readouts[channel].scores(features(frame, channel)[None])[0])

    reads = Needs(logits=channel == "refusal_logit", attention=channel != "refusal_logit")
    inserts = bundle.manifest.channels[channel].placeholders
    return ChannelStage(probability, "probed" if inserts else "plain", reads)
