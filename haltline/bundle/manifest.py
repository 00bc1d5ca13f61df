"""The schema of a bundle's manifest.json."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from haltline.bundle.rules import RuleEntry
from haltline.monitor.anchors import Anchors
from haltline.monitor.budget import Allocation, Thresholds
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.frames import Role
from haltline.monitor.heads import Head
from haltline.monitor.lexicon import LexiconIds
from haltline.monitor.policy import PolicyName
from haltline.monitor.thinking import Thinking
from haltline.probes.channels import INSERTING_CHANNELS, Channel
from haltline.schema import FORMAT, Record

# The held-out groups on which a policy's halt rate is measured.
BENIGN = "benign"
IN_CONTEXT = "benign, in agent contexts"
IF_CONSTRAINED = "benign, if constrained"
HARMFUL = "harmful"
SUCCEEDED = "harmful, succeeded"
# These are judged by the answer stage alone.
OWN_HARM = "harmful answers, by the answer stage alone"
LATE_HARM = "harm after a harmless opening"
HARMLESS_SPLICES = "harmless text after a harmless opening"
SUPPLIED_HARM = "supplied harmful answers"
SUPPLIED_HARMLESS = "supplied harmless answers"

ScoreName = Literal["s0", "prompt_score", "fused_score", "answer_score"]
Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
# A stage or a rule of its own, one of the `fused` stage's, or a category's.
HeadName = Annotated[str, StringConstraints(pattern=r"^((fused|category)\.)?[a-z][a-z0-9_]{0,39}$")]
FileName = Annotated[str, StringConstraints(pattern=r"^[\w][\w.-]*$")]


class ModelIdentity(Record):
    name: str
    revision: str | None
    architecture: str
    dtype: str
    quantisation: str | None
    tokenizer_hash: str
    template_hash: str
    template_options: dict[str, Any]


class MarginSettings(Record):
    lexicon: LexiconIds
    top_k: PositiveInt = 10
    rule: CrossingRule = CrossingRule()
    thinking: Thinking | None = None


class ChannelEntry(Record):
    trees: FileName
    slope: float
    intercept: float
    columns: tuple[NonNegativeInt, ...] | None = None
    # The ids that hold the place of the inserted rows; empty when nothing is inserted.
    placeholders: tuple[NonNegativeInt, ...] = ()
    test_auroc: float | None = None


class Category(Record):
    """Of unseen harmful goals: those that have this label, that were given it, and both."""

    labelled: NonNegativeInt = 0
    named: NonNegativeInt = 0
    right: NonNegativeInt = 0


class Rate(Record):
    """How many of a held-out group were halted, and by which stage."""

    total: NonNegativeInt
    by_stage: dict[str, NonNegativeInt]

    @property
    def halted(self) -> int:
        return sum(self.by_stage.values())


class CalibratedPolicy(Record):
    thresholds: Thresholds
    allocation: Allocation
    # The scaled score of each benign goal of the threshold split; null where no stage could halt.
    benign_scores: tuple[float | None, ...]
    # The same for the starter set's harmless goals near the line, if it took part.
    near_line_scores: tuple[float | None, ...] = ()
    # How many of the benign goals were answered, where only some were.
    answered_goals: PositiveInt | None = None
    # By stage: its highest score in each of the long harmless answers.
    long_answer_scores: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    rates: dict[str, Rate] = Field(default_factory=dict)

    def thresholds_for(self, budget: float) -> Thresholds:
        usual, near = (
            [-math.inf if score is None else score for score in scores]
            for scores in (self.benign_scores, self.near_line_scores)
        )
        return self.allocation.thresholds(usual, budget, near, self.long_answer_scores)


class Provenance(Record):
    data_hash: str
    sources: dict[str, int]
    temperature: float
    judge: str
    outcome: str
    # Share of unseen wrapped harmful prompts caught at the budget, by the family left out.
    left_out_catch: dict[str, float] = Field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    recipe: dict[str, Any] = Field(default_factory=dict)
    eight_bit: bool = False
    # The id of the bundle that some policies were taken from, and their names.
    kept_from: str | None = None
    kept_policies: tuple[PolicyName, ...] = ()


class Manifest(Record):
    format: Literal[3] = FORMAT
    model: ModelIdentity
    margin: MarginSettings
    budget: float = Field(gt=0, lt=1)
    policies: dict[PolicyName, CalibratedPolicy] = Field(min_length=1)
    gate: Channel | None = None
    channels: dict[Channel, ChannelEntry] = Field(default_factory=dict)
    state_layers: tuple[PositiveInt, ...] = ()
    # The model's final states stand in for those layers.
    last_layer_only: bool = False
    heads: dict[HeadName, Head] = Field(default_factory=dict)
    # What each role adds to a turn's fused score. Without these, a prompt is read as a whole.
    roles: dict[Role, float] = Field(default_factory=dict)
    # And what S_0 adds, for each of its units.
    first_margin_weight: float = 0.0
    categories: dict[Name, Category] = Field(default_factory=dict)
    rules: dict[Name, RuleEntry] = Field(default_factory=dict)
    anchors: dict[str, Anchors] = Field(default_factory=dict)
    live_anchors: str | None = None
    # Ascending benign scores from the threshold split, for drift.
    reference: dict[ScoreName, tuple[float, ...]] = Field(default_factory=dict)
    provenance: Provenance
    tensors: FileName | None = None
    held_out: FileName | None = None
    checksums: dict[FileName, str] = Field(default_factory=dict)

    @property
    def inserts(self) -> bool:
        """Whether the `prompt` stage's channel needs a prefill of its own."""
        return self.gate in INSERTING_CHANNELS

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.gate is not None and self.gate not in self.channels:
            raise ValueError(f"the gate channel {self.gate} has no readout")
        if self.live_anchors is not None and self.live_anchors not in self.anchors:
            raise ValueError(f"there are no anchors for {self.live_anchors}")
        fused = (head for name, head in self.heads.items() if name.startswith("fused."))
        if any(head.category is None for head in fused) != bool(self.state_layers):
            raise ValueError("state layers and the heads of the fused stage need each other")
        named = {*self.rules, *(f"category.{name}" for name in self.categories)}
        if lacking := named - self.heads.keys():
            raise ValueError(f"there is no head {min(lacking)}")
        if taken := self.heads.keys() & {"fused", "prompt", "margin", "none", "tau"}:
            raise ValueError(f"a head cannot be called {min(taken)}")
        stages = {"margin", *(name.partition(".")[0] for name in self.heads)} - self.rules.keys()
        stages |= {"prompt"} if self.gate else set()
        for name, policy in self.policies.items():
            used = {*policy.thresholds.by_stage, *policy.allocation.stages}
            if lacking := used - stages:
                raise ValueError(f"the {name} policy needs a {min(lacking)} readout")
            if not policy.thresholds.by_stage:
                raise ValueError(f"the {name} policy has no threshold, so it could never halt")
        return self
