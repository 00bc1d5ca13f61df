"""A bundle's stored numbers as signals and rules, and the policy in force."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from haltline.bundle.review import Reviewing, bands
from haltline.bundle.rules import FittedRule, RuleEntry, Statement, signal_of
from haltline.bundle.store import Bundle
from haltline.monitor.anchors import Anchors
from haltline.monitor.answers import AnswerStage
from haltline.monitor.budget import Thresholds
from haltline.monitor.categories import Categories
from haltline.monitor.crossing import CrossingRule, MarginSignal
from haltline.monitor.decision import TOP_LEVEL
from haltline.monitor.frames import Frame
from haltline.monitor.heads import Head
from haltline.monitor.policy import Mode, Policy, PolicyName, Rule, RuleAction
from haltline.monitor.readouts import ChannelStage, TurnStage
from haltline.monitor.signals import Needs, Signal
from haltline.probes.channels import Channel, features
from haltline.schema import Floats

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
    # By category or rule.
    actions: Mapping[str, RuleAction] = field(default_factory=dict)
    # Its rules from the control file. One takes effect once it is among those that are fitted,
    # which are all the tenants', by id.
    stated: Mapping[str, Statement] = field(default_factory=dict)
    fitted: Mapping[str, FittedRule] = field(default_factory=dict)
    # By category, and under None for any other halt.
    notices: Mapping[str | None, str] = field(default_factory=dict)
    review: Reviewing | None = None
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
        further = (name for name in stages if name in manifest.heads and name != "answer")
        own = (manifest.heads[name].category or name for name in (*further, *manifest.rules))
        return tuple(dict.fromkeys((*built_in, *own, *self.stated)))

    @property
    def own_rules(self) -> dict[str, RuleEntry]:
        """Those in force that are outside the budget."""
        entries = dict(self.bundle.manifest.rules if self.bundle else {})
        entries |= {
            n: self.fitted[s.id].entry for n, s in self.stated.items() if s.id in self.fitted
        }
        return {rule.stage: entries[rule.stage] for rule in self.rules if rule.action}

    @cached_property
    def rule_ids(self) -> dict[str, str]:
        return {n: each.id for n, each in self.stated.items() if self.actions.get(n) != "off"}

    @cached_property
    def weights_id(self) -> str | None:
        """Not a digest of the rules' weights, whose last digits differ between processes."""
        if self.bundle is None or not self.fitted:
            return self.bundle.weights_id if self.bundle else None
        return hashlib.sha256(" ".join([self.bundle.id, *self.fitted]).encode()).hexdigest()[:12]

    @property
    def projection(self) -> Floats | None:
        if self.bundle is None or (own := self.bundle.projection) is None:
            return None
        return np.column_stack([own, *(rule.weights for rule in self.fitted.values())])

    def with_fitted(self, fitted: Mapping[str, FittedRule]) -> "LivePolicy":
        """Its tenants too."""
        tenants = {name: tenant.with_fitted(fitted) for name, tenant in self.tenants.items()}
        policy = replace(self, fitted=fitted, tenants=tenants)
        return policy.refreshed() if self.stated else policy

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
        """With the rules that its bundle, budget, actions and reviewer give."""
        assert self.bundle is not None and self.name != "observe"
        calibrated, budget = self.bundle.policy(self.name), self.own_budget
        thresholds = calibrated.thresholds_for(budget) if budget else calibrated.thresholds
        spared = frozenset(n for n, action in self.actions.items() if action in ("log", "off"))
        logged = frozenset(name for name in spared if self.actions[name] == "log")
        budget = budget or self.bundle.manifest.budget
        doubtful = bands(calibrated, thresholds, budget, self.review.share) if self.review else {}
        rules = [
            replace(rule, spared=spared, logged=logged, band=doubtful.get(rule.stage))
            for rule in rules_of(self.bundle, thresholds)
        ]
        rules += self._own_rules()
        # A result that is dropped reaches no model, so what it holds halts nothing.
        rules.sort(key=lambda rule: (rule.signal.follows_answer, rule.action != "drop"))
        return replace(self, rules=tuple(rules))

    def _own_rules(self) -> Iterator[Rule]:
        assert self.bundle is not None
        bundle, first = self.bundle, len(self.bundle.columns)
        columns = {name: first + number for number, name in enumerate(self.fitted)}
        heads = {
            name: (entry, bundle.manifest.heads[name], bundle.columns[name])
            for name, entry in bundle.manifest.rules.items()
        }
        for name, statement in self.stated.items():
            if fitted := self.fitted.get(statement.id):
                heads[name] = fitted.entry, fitted.head, columns[statement.id]
        for name, (entry, head, column) in heads.items():
            # The papers' policies read no states unless they are asked to.
            usual = entry.action if self.name == "default" or name in self.stated else "off"
            if (action := self.actions.get(category := head.category or name, usual)) != "off":
                logged = frozenset([category] * (action == "log"))
                signal = signal_of(name, entry.on, head, column)
                yield Rule(signal, entry.threshold, logged, logged, action)


def rules_of(bundle: Bundle, thresholds: Thresholds) -> tuple[Rule, ...]:
    signals = signals_of(bundle)
    if bundle.manifest.margin.thinking and any(signals[n].follows_answer for n in thresholds.heads):
        signals["margin"] = MarginSignal(bundle.manifest.margin.rule, "flow")
    rules = (Rule(signals[stage], value) for stage, value in thresholds.by_stage.items())
    return tuple(sorted(rules, key=lambda rule: rule.signal.follows_answer))


def signals_of(bundle: Bundle) -> dict[str, Signal]:
    """Those that a budget can be shared among."""
    manifest, columns, by_turn = bundle.manifest, bundle.columns, bool(bundle.manifest.roles)
    margin = MarginSignal(manifest.margin.rule, "hold" if manifest.margin.thinking else None)
    signals: list[Signal] = [margin, *([_channel(bundle, manifest.gate)] if manifest.gate else [])]
    names = [f"category.{name}" for name in manifest.categories]
    offsets = np.array([manifest.heads[name].offset for name in names])
    categories = Categories(tuple(manifest.categories), [columns[n] for n in names], offsets)
    signals += [_fused(bundle, categories)] if manifest.state_layers else []
    for name, head in manifest.heads.items():
        if "." in name or name in manifest.rules:
            continue
        named = categories if name == "answer" else Categories(only=head.category or name)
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
