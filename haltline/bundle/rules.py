"""A rule as a team states it, and as it is once it has been fitted."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from haltline.bundle.intervals import format_rate
from haltline.monitor.answers import AnswerStage
from haltline.monitor.categories import CATEGORIES, UNKNOWN, Categories
from haltline.monitor.heads import Head
from haltline.monitor.policy import STAGES
from haltline.monitor.rules import INJECTION, Reads, RuleStage
from haltline.monitor.signals import Signal
from haltline.schema import Floats, Record

# Each is a column that every token of every tenant pays for, so the file has a limit too.
MOST_RULES, MOST_RULES_IN_FILE = 16, 256
# In each of a rule's two lists.
FEWEST_EXAMPLES, MOST_EXAMPLES = 4, 2000
MOST_CHARACTERS = 4000
ON_ANSWERS = "_answers"
_RESERVED = {*CATEGORIES, *STAGES, INJECTION, UNKNOWN, "error", "none", "tau", "release"}
_RESERVED |= {"harmful_intent", "hate", "harassment", "illicit", "s0"}

Measure = Literal["caught", "near_misses", "harmless", "instructions", "installed"]
_MEASURES: dict[Measure, str] = {
    "caught": "Caught, of examples left out",
    "near_misses": "Flagged, of its counter-examples left out",
    "harmless": "Flagged, of the bundle's harmless rows",
    "instructions": "Flagged, of documents that instruct their reader",
    "installed": "Flagged, of installed packages' files",
}


class Count(Record):
    flagged: NonNegativeInt
    total: NonNegativeInt

    @property
    def share(self) -> float:
        return self.flagged / self.total


class RuleEntry(Record):
    """Its head has the same name. Its threshold is its own, and no part of the budget."""

    on: Reads
    threshold: float = 0.0
    # Unless a control file says otherwise.
    action: Literal["halt", "drop", "log"] = "halt"
    measured: dict[Measure, Count] = Field(default_factory=dict)

    @property
    def figures(self) -> list[str]:
        counts = self.measured.items()
        return [f"{_MEASURES[name]}: {format_rate(c.flagged, c.total)}." for name, c in counts]


class FittedRule(NamedTuple):
    entry: RuleEntry
    head: Head
    weights: Floats


@dataclass(frozen=True)
class Statement:
    """All that a rule's fit depends on. Tenants that state the same share one column."""

    on: Reads
    about: str
    # The texts, or a prompt file.
    yes: tuple[str, ...] | Path
    no: tuple[str, ...] | Path
    # More to catch, which a model wrote. They are easier than real ones, so no figure counts them.
    written: tuple[str, ...] = ()

    @cached_property
    def id(self) -> str:
        lists = (e.read_bytes() if isinstance(e, Path) else sorted(e) for e in (self.yes, self.no))
        return hashlib.sha256(
            ascii([self.on, self.about, *lists, sorted(self.written)]).encode()
        ).hexdigest()[:12]


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
        raise ValueError(
            "a rule's name is up to 32 small letters, digits and underscores, such as legal_advice"
        )
    if name in _RESERVED or name.endswith(ON_ANSWERS):
        raise ValueError(f"{name} is a name that Haltline uses itself")
    return name


def signal_of(name: str, on: Reads, head: Head, column: int) -> Signal:
    category = head.category or name
    if head.smoothing:
        return AnswerStage(name, column, head.offset, head.smoothing, Categories(only=category))
    return RuleStage(name, category, head, column, on == "tool_result")
