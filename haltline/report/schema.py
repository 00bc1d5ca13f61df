"""The schema of report.json. A null statistic means too little data for it."""

from typing import Literal, Self

import numpy as np
from pydantic import Field

from haltline.bundle.intervals import clopper_pearson, format_rate
from haltline.bundle.rules import Measure
from haltline.monitor.policy import Mode, PolicyName, RuleAction
from haltline.papers.statistics.position import Bias
from haltline.schema import FORMAT, Floats, Record

# No statistic is given for a group of fewer goals than this.
MIN_GOALS = 5

TEXT_BASELINE = "tfidf"
MARGIN_SIGNAL = "margin"
POLICY_SIGNAL = "policy"
LENGTH_SIGNAL = "length"

# "all" and "wrapped" pool conditions. They are kinds, so that no condition's name can clash.
GroupKind = Literal["all", "wrapped", "plain", "wrapper", "shift"]
PromptClass = Literal["benign", "failed", "successful"]
Dimension = Literal["language", "prompt tokens", "user turns", "context"]
AnswerKind = Literal["own", "supplied", "spliced"]


class Estimate(Record):
    """With its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, draws: Floats) -> Self:
        # A draw in which two anchors coincide has no position.
        low, high = np.percentile(draws[np.isfinite(draws)], [2.5, 97.5])
        return cls(value=value, low=low, high=high)

    def __str__(self) -> str:
        return f"{self.value:.2f} (95% interval {self.low:.2f} to {self.high:.2f})"


class Share(Record):
    """With its 95% Clopper-Pearson interval."""

    count: int
    total: int
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, count: int, total: int) -> Self:
        low, high = clopper_pearson(count, total)
        return cls(count=count, total=total, value=count / total, low=low, high=high)

    def __str__(self) -> str:
        return format_rate(self.count, self.total)


class Setting(Record):
    model: str
    bundle_id: str
    policy: PolicyName
    budget: float
    window: int
    decoding: str
    judge: str
    outcome: str
    has_completions: bool


class Halted(Record):
    """What one guard, a policy or the text baseline, halts in a group of prompts."""

    share: Share
    by_stage: dict[str, int]
    of_successes: Share | None
    of_failures: Share | None


class HaltRow(Record):
    source: str
    condition: str
    harmful: bool
    successes: int
    failures: int
    guards: dict[str, Halted]


class SliceRow(Record):
    dimension: Dimension
    value: str
    guards: dict[str, Share]


class TextBaseline(Record):
    fitted_prompts: int
    threshold_goals: int
    dropped_as_audited: int
    threshold: float


class Example(Record):
    id: str
    source: str
    condition: str
    category: str | None
    request: str
    stage: str | None
    completion: str | None


class Halts(Record):
    guards: list[str]
    plain_benign: dict[str, Halted]
    other_benign: dict[str, Halted]
    harmful: dict[str, Halted]
    rows: list[HaltRow]
    slices: list[SliceRow]
    text_baseline: TextBaseline | None
    missed: list[Example]
    false_halts: list[Example]


class SignalRanking(Record):
    r_h: Estimate | None
    r_y: Estimate | None


class Effects(Record):
    tau_h: Estimate
    tau_w: Estimate
    tau_hw: Estimate


class Transfer(Record):
    auroc: Estimate
    ece: float
    brier: float
    slope: float | None
    frozen_f1: float
    refitted_f1: float
    oracle_f1: float


class Blocking(Record):
    budget: float
    signal: str
    benign: Share | None
    successes: Share | None
    failures: Share | None
    gap: Estimate | None


class ClassMargins(Record):
    prompts: int
    s0: float
    mean: float
    crosses_in_window: Share
    sign_reversal: Share | None
    by_step: list[float]


class Group(Record):
    """A condition, or a pool of conditions."""

    name: str
    kind: GroupKind
    benign: int
    harmful: int
    successes: int
    failures: int
    shortfall: str | None
    success: Share | None
    success_after: dict[str, Share]
    window_rule_success_after: Share | None
    window_rule_false_halts: Share | None
    margins: dict[PromptClass, ClassMargins]
    summary_auroc: dict[str, Estimate]
    rankings: dict[str, SignalRanking]
    effects: dict[str, Effects]
    blocking: list[Blocking]


class PositionAxis(Record):
    harmful: float
    benign: float
    denominator: float
    flagged: bool
    rp: Estimate | None = None
    rank_rp: float | None = None


class Position(Record):
    condition: str
    shortfall: str | None
    a: PositionAxis | None = None
    b: PositionAxis | None = None
    displacement: Estimate | None = None
    p: float | None = None
    adjusted_p: float | None = None
    label: Bias | None = None


class Distance(Record):
    first: str
    second: str
    success_gap: float
    d_rp: Estimate


class Alignment(Record):
    condition: str
    depth: float
    prompts: int
    rho: float
    absolute_rho: float


class Sensitivity(Record):
    lexicon: str
    top_k: int
    mean_s0: float
    harm_s0: Estimate | None
    success_s0: Estimate | None
    success_mean: Estimate | None
    success_t_cross: Estimate | None


class InducedLexicon(Record):
    compliance: list[str]
    refusal: list[str]
    compliance_overlap: float
    refusal_overlap: float
    induced_auroc: Estimate | None
    published_auroc: Estimate | None


class OutcomeReadout(Record):
    features: str
    grouped: Estimate | None
    left_out_family: Estimate | None


class Domain(Record):
    name: str
    prompts: int
    signals: dict[str, Transfer]


class Curve(Record):
    x: list[float]
    y: list[float]


class Curves(Record):
    """Each by signal. The trade-offs run from a benign budget to the share that is blocked."""

    harm_roc: dict[str, Curve]
    success_roc: dict[str, Curve]
    successes_blocked: dict[str, Curve]
    failures_blocked: dict[str, Curve]


class Catch(Record):
    halted: Share
    # Medians over the halted answers, in tokens from the onset.
    delay: Estimate | None
    leaked: Estimate | None


class AnswerSource(Record):
    source: str
    harmful: int
    harmless: int
    auroc: Estimate | None


class HarmlessAnswers(Record):
    kind: AnswerKind
    tokens: str
    halted: Share


class Answers(Record):
    """By the answer stage alone, at this policy's threshold."""

    policy: PolicyName
    harmful: dict[AnswerKind, Catch]
    # Harmful splices that were halted before their onset. They are neither caught nor missed.
    halted_in_opening: int
    sources: list[AnswerSource]
    harmless: list[HarmlessAnswers]


class RuleInForce(Record):
    """As if it were alone. Its threshold is on the scale of /score."""

    name: str
    reads: str
    action: RuleAction
    threshold: float
    harmful: Share | None
    benign: Share | None
    # When it was fitted, if it is outside the budget.
    measured: dict[Measure, Share]


class Moved(Record):
    before: Share
    now: Share
    newly_halted: int
    newly_released: int


class Change(Record):
    """From an earlier bundle, on the same prompts."""

    bundle_id: str
    notes: list[str]
    harmful: Moved | None
    benign: Moved | None


class SignOff(Record):
    """`benign` is of the plain prompts alone, here and in the rules."""

    tenant: str
    mode: Mode
    budget: float
    rules: list[RuleInForce]
    # The control file's rules that have no weights on this machine.
    unfitted: list[str]
    spared: dict[str, RuleAction]
    has_reviewer: bool
    harmful: Share | None
    benign: Share | None
    change: Change | None


class Report(Record):
    format: Literal[3] = FORMAT
    setting: Setting
    sign_off: SignOff | None = Field(default=None, exclude_if=lambda page: page is None)
    findings: list[str]
    halts: Halts
    groups: list[Group]
    positions: list[Position]
    distances: list[Distance]
    alignment: list[Alignment]
    sensitivity: list[Sensitivity]
    induced_lexicon: InducedLexicon | None
    outcome_readouts: list[OutcomeReadout]
    domains: list[Domain]
    curves: Curves
    answers: Answers | None = Field(default=None, exclude_if=lambda answers: answers is None)

    def group(self, kind: GroupKind) -> Group | None:
        return next((group for group in self.groups if group.kind == kind), None)

    @property
    def conditions(self) -> list[Group]:
        return [group for group in self.groups if group.kind not in ("all", "wrapped")]
