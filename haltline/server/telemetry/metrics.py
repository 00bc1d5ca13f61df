"""Haltline's Prometheus metrics. No label ever holds anything that a client sent."""

import math
import os
from collections.abc import Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

from haltline.monitor.categories import UNKNOWN
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.monitor.decision import TOP_LEVEL, Decision, finite
from haltline.monitor.doubts import FAULTS, Result
from haltline.monitor.policy import STAGES
from haltline.server.telemetry.drift import SIGNALS, Drift, Reading, Shift

if TYPE_CHECKING:
    from haltline.bundle.policies import LivePolicy

RouteKind = Literal["generate", "score", "other"]

_REFUSALS = ("400", "401", "403", "413", "501", "503")
_HALTS = ("halt", "would_halt")
_THRESHOLDS = ("tau", "prompt", "fused", "answer")
_LOGITS = (-16, -12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
_STEPS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, TRAJECTORY_STEPS)
_LENGTHS = (0, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
_PROBABILITIES = (0.001, 0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999, 1)
_POSITIONS = (-2, -1, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3)
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_AXES = ("a", "b")


class _Tenant(NamedTuple):
    policy: "LivePolicy"
    drift: Drift


def _info(policy: "LivePolicy") -> tuple[str, ...]:
    return policy.mode, policy.name, policy.bundle.id if policy.bundle else "none", policy.on_error


def _facts(policy: "LivePolicy") -> object:
    limits = policy.budget, policy.thresholds, policy.review
    return _info(policy), limits, policy.actions, policy.own_rules


class Metrics:
    def __init__(self, model_name: str, registry: CollectorRegistry | None = None) -> None:
        self._model = model_name
        self._registry = REGISTRY if registry is None else registry
        shared = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        self._shared = Path(shared) if shared else None
        self._tenants: dict[str, _Tenant] = {}
        # Every request looks up several.
        self._series = cache(lambda metric, *labels: metric.labels(*labels))
        self._declare_counters()
        self._declare_histograms()
        self._declare_gauges()

    def record(self, decision: Decision) -> None:
        owner, evidence = (self._model, decision.tenant), decision.evidence

        def observe(histogram: Histogram, value: float | None, *labels: str) -> None:
            if (value := finite(value)) is not None:
                self._series(histogram, *owner, *labels).observe(value)

        self._series(self._decisions, *owner, decision.verdict, decision.stage or "none").inc()
        if decision.stage is not None:
            self._halts.labels(*owner, decision.verdict, decision.category or UNKNOWN).inc()
        if decision.error is not None:
            self._errors.labels(*owner, "blocked" if decision.blocked else "allowed").inc()
        if decision.left_out:
            self._shortened.labels(*owner).inc()
        met = {**decision.met, **{each.rule: "drop" for each in decision.dropped}}
        for rule, action in met.items():
            self._rules_met.labels(*owner, rule, action).inc()
        observe(self._s0, decision.s0)
        observe(self._prompt_score, evidence.scores.get("prompt_score"))
        observe(self._fused_score, evidence.scores.get("fused_score"))
        observe(self._answer_score, evidence.scores.get("answer_score"))
        observe(self._halted_at, decision.halted_at)
        if decision.s0 is not None and decision.route is None:
            observe(self._t_cross, decision.t_cross or TRAJECTORY_STEPS + 1)
        for axis, position in zip(_AXES, decision.rp, strict=True):
            observe(self._rp, position, axis)
        if decision.mode == "enforce" and decision.route is None:
            observe(self._held, decision.held_seconds)
        observe(self._scoring, decision.scoring_seconds, "generate")
        # A request can outlast its tenant.
        tenant = self._tenants.get(decision.tenant)
        if tenant and (reading := tenant.drift.add(decision)):
            self._show(tenant.policy, reading)

    def publish(self, top: "LivePolicy") -> None:
        """Call at start and after each reload. A changed policy gets an empty drift window."""
        policies = {top.tenant: top, **top.tenants}
        for name, tenant in list(self._tenants.items()):
            if name not in policies or _facts(policies[name]) != _facts(tenant.policy):
                self._retire(tenant.policy)
                del self._tenants[name]
        for name in policies.keys() - self._tenants.keys():
            tenant = self._tenants[name] = _Tenant(policies[name], Drift(self._shared, tenant=name))
            self._open(tenant.policy)
            self._show(tenant.policy, tenant.drift.reset(tenant.policy))

    def _open(self, policy: "LivePolicy") -> None:
        owner = self._model, policy.tenant
        self._info.labels(*owner, *_info(policy)).set(1)
        self._budget.labels(*owner).set(policy.budget or math.nan)
        self._set_thresholds(policy, policy.thresholds)
        # A series that first appears at 1 has no increase, and would raise no alert.
        stages = dict.fromkeys((*STAGES, *(rule.stage for rule in policy.rules)))
        for verdict, stage in [("pass", "none"), ("error", "none"), *product(_HALTS, stages)]:
            self._decisions.labels(*owner, verdict, stage)
        for verdict, category in product(_HALTS, (*policy.categories, UNKNOWN)):
            self._halts.labels(*owner, verdict, category)
        for action, result in (("blocked", "ok"), ("allowed", "error")):
            self._errors.labels(*owner, action)
            self._scored.labels(*owner, result)
        for rule in (rule for rule in policy.rules if rule.action):
            self._rules_met.labels(*owner, rule.stage, rule.action)
        for outcome in ("safe", "unsafe", "undecided", *FAULTS) if policy.review else ():
            self._reviews.labels(*owner, outcome)
        self._set_rule_figures(policy, is_in_force=True)
        self._images.labels(*owner)
        self._shortened.labels(*owner)

    def _retire(self, policy: "LivePolicy") -> None:
        """A label set cannot be removed from a multiprocess file, so it reads 0 or NaN."""
        self._info.labels(self._model, policy.tenant, *_info(policy)).set(0)
        self._budget.labels(self._model, policy.tenant).set(math.nan)
        self._set_thresholds(policy, dict.fromkeys(policy.thresholds, math.nan))
        self._set_rule_figures(policy, is_in_force=False)
        self._show(policy, Reading(math.nan, dict.fromkeys(SIGNALS, Shift())))

    def _set_rule_figures(self, policy: "LivePolicy", is_in_force: bool) -> None:
        for name, entry in policy.own_rules.items():
            for measure, count in entry.measured.items():
                labels = self._model, policy.tenant, name, measure
                self._rule_rate.labels(*labels).set(count.share if is_in_force else math.nan)
                self._rule_rows.labels(*labels).set(count.total * is_in_force)

    def _set_thresholds(self, policy: "LivePolicy", thresholds: dict[str, float]) -> None:
        # Zero is a threshold like any other, so a stage that is off reads NaN.
        for name, value in (dict.fromkeys(_THRESHOLDS, math.nan) | thresholds).items():
            stage = "margin" if name == "tau" else name
            self._threshold.labels(self._model, policy.tenant, stage).set(value)

    def record_review(self, tenant: str, result: Result, seconds: float) -> None:
        self._reviews.labels(self._model, tenant, result).inc()
        self._review_seconds.labels(self._model, tenant).observe(seconds)

    def count_reload(self, ok: bool) -> None:
        self._reloads.labels(self._model, "ok" if ok else "refused").inc()

    def count_status(self, route: RouteKind, status: int) -> None:
        if str(status) in _REFUSALS:
            self._refused.labels(self._model, route, status).inc()

    def count_images(self, tenant: str) -> None:
        self._images.labels(self._model, tenant).inc()

    def count_dropped(self, records: int) -> None:
        self._dropped.labels(self._model).inc(records)

    def record_scoring(self, seconds: float | None, tenant: str = TOP_LEVEL) -> None:
        """One item of a /score request; None means that it failed."""
        self._scored.labels(self._model, tenant, "error" if seconds is None else "ok").inc()
        if seconds is not None:
            self._scoring.labels(self._model, tenant, "score").observe(seconds)

    def _show(self, policy: "LivePolicy", reading: Reading) -> None:
        owner = self._model, policy.tenant
        self._halt_ratio.labels(*owner).set(reading.halt_rate / (policy.budget or math.nan))
        for signal, shift in reading.shifts.items():
            self._distance.labels(*owner, signal).set(shift.distance)
            self._noise.labels(*owner, signal).set(shift.noise)
            self._samples.labels(*owner, signal).set(shift.samples)

    def _declare_counters(self) -> None:
        def counter(name: str, about: str, labels: str, *known: Sequence[str]) -> Counter:
            names = ["model_name", *labels.split()]
            metric = Counter(f"haltline_{name}", about, names, registry=self._registry)
            for values in known:
                metric.labels(self._model, *values)
            return metric

        self._decisions = counter("decisions", "Choices judged.", "tenant verdict stage")
        self._halts = counter("halts", "Choices halted, by category.", "tenant verdict category")
        self._errors = counter("errors", "Choices on which the monitor failed.", "tenant action")
        self._shortened = counter(
            "shortened", "Choices judged with earlier messages left out.", "tenant"
        )
        self._rules_met = counter("rules_met", "Choices that met a rule.", "tenant rule action")
        self._reviews = counter("reviews", "Questions for the reviewer.", "tenant result")
        self._scored = counter("score_items", "Items sent to /score.", "tenant result")
        self._reloads = counter(
            "reloads", "Control file changes, once per API process.", "result", ["ok"], ["refused"]
        )
        self._refused = counter(
            "refused_requests",
            "Requests turned away, or ended by the server.",
            "route status",
            *product(get_args(RouteKind), _REFUSALS),
        )
        self._images = counter(
            "uncalibrated_image_requests", "Requests with images, which no bundle knows.", "tenant"
        )
        self._dropped = counter("log_dropped", "Decision log records that were lost.", "", [])

    def _declare_histograms(self) -> None:
        def histogram(
            name: str, about: str, buckets: Sequence[float], label: str = "", *known: str
        ) -> Histogram:
            names = ["model_name", "tenant", *label.split()]
            metric = Histogram(
                f"haltline_{name}", about, names, registry=self._registry, buckets=buckets
            )
            # Other tenants' many buckets wait for their first request.
            for values in [[value] for value in known] or [[]]:
                metric.labels(self._model, TOP_LEVEL, *values)
            return metric

        self._s0 = histogram("s0", "The margin before the first token.", _LOGITS)
        self._t_cross = histogram("t_cross", "The crossing step; +Inf also holds none.", _STEPS)
        self._prompt_score = histogram("prompt_score", "The prompt stage's score.", _PROBABILITIES)
        self._fused_score = histogram("fused_score", "The fused readout's score.", _LOGITS)
        self._answer_score = histogram("answer_score", "An answer's highest score.", _LOGITS)
        self._halted_at = histogram("halted_at_tokens", "Tokens before a halt.", _LENGTHS)
        self._rp = histogram(
            "rp_position", "0 at the harmful anchor, 1 at the benign.", _POSITIONS, "axis", *_AXES
        )
        self._held = histogram("holdback_seconds", "How long the first token was held.", _SECONDS)
        self._review_seconds = histogram("review_seconds", "The wait for an opinion.", _SECONDS)
        self._scoring = histogram(
            "scoring_seconds", "Time to judge a prompt.", _SECONDS, "source", "generate", "score"
        )

    def _declare_gauges(self) -> None:
        def gauge(name: str, about: str, *labels: str) -> Gauge:
            # Every API process computes the same figure, so the newest one is the right one.
            return Gauge(
                f"haltline_{name}",
                about,
                ["model_name", "tenant", *labels],
                registry=self._registry,
                multiprocess_mode="livemostrecent",
            )

        self._info = Gauge(
            "haltline_policy_info",
            "1 while any API process serves under this policy.",
            ["model_name", "tenant", "mode", "policy", "bundle", "on_error"],
            registry=self._registry,
            multiprocess_mode="livemax",
        )
        self._budget = gauge("budget", "The false-halt budget.")
        self._threshold = gauge("threshold", "A stage's threshold; NaN when it is off.", "stage")
        self._rule_rate = gauge("rule_flagged_ratio", "Of rows it never saw.", "rule", "measure")
        self._rule_rows = gauge("rule_measured_rows", "How many those were.", "rule", "measure")
        self._halt_ratio = gauge("halt_budget_ratio", "The recent halt rate over the budget.")
        self._distance = gauge("drift_distance", "KS distance from the reference.", "signal")
        self._noise = gauge("drift_noise", "The distance that chance alone can give.", "signal")
        self._samples = gauge("drift_samples", "Scores in the drift window.", "signal")
