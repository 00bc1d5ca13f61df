"""Rules under one budget."""

import operator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal, get_args

from haltline.monitor.doubts import Band
from haltline.monitor.signals import Needs, Signal

PolicyName = Literal["default", "paper", "margin", "aap"]
Mode = Literal["enforce", "shadow"]
# For a category: stop the answer, only count it, or ignore it.
Action = Literal["halt", "log", "off"]
# A rule on tool results can also take one out of the conversation.
RuleAction = Literal[Action, "drop"]
OnError = Literal["block", "allow"]
# How many judged tokens stay back until the answer has passed. "auto": the suspicious ones.
Hold = Literal["auto", "all"] | int

POLICIES: tuple[PolicyName, ...] = get_args(PolicyName)
# Those that have the `prompt` stage.
PROBED = {"paper", "aap"}
# Those that calibration fits, in the order in which they are asked. A bundle may add heads.
STAGES = ("fused", "prompt", "margin", "answer")


@dataclass(frozen=True)
class Rule:
    """It halts when its signal's score is above its threshold."""

    signal: Signal
    threshold: float
    # Categories that it does not halt for, and those of them that it still reports.
    spared: frozenset[str] = frozenset()
    logged: frozenset[str] = frozenset()
    # Only a team's rule, or `injection`, has one. It is outside the budget.
    action: RuleAction | None = None
    # The scores that go to a reviewer. The threshold lies within it.
    band: Band | None = None

    @property
    def stage(self) -> str:
        return self.signal.stage


@dataclass(frozen=True)
class Policy:
    # Of two that halt at the same token, the earlier is named.
    rules: tuple[Rule, ...] = ()
    on_error: OnError = "block"
    hold: Hold = "auto"

    @cached_property
    def needs(self) -> Needs:
        return reduce(operator.or_, (rule.signal.needs for rule in self.rules), Needs())

    @property
    def thresholds(self) -> dict[str, float]:
        stated = (rule.signal.stated(rule.threshold) for rule in self.rules)
        return reduce(operator.or_, stated, {})
