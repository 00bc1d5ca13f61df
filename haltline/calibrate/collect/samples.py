"""What was measured for a row, and how that is kept in the run folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from haltline.data.rows import Row
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.frames import SEGMENT_TOKENS, Evidence, Frame, Passage, Turn
from haltline.monitor.thinking import Thinking
from haltline.probes.channels import Channel, features
from haltline.schema import Entry, Floats

# Hidden states are large. Unless a row asks for more, only those of this many steps are kept.
KEPT_STATES = 8
_STATES = ("states", "segments", "turn_states")
_ARRAYS = ("margins", "lexicon_logits", "attention", *_STATES)
# The prompts that the server judges beside a request's own, by their names in `Evidence`.
_OTHERS = ("restated", "attachments")


@dataclass(frozen=True, eq=False)
class Sample:
    row: Row
    frame: Frame
    probed: dict[Channel, Frame] = field(default_factory=dict)
    others: dict[str, "Sample"] = field(default_factory=dict)
    completion: str = ""
    # The number of tokens in its harmless opening, and the means of the states after them.
    onset: int = 0
    answer_means: Floats | None = None
    constrained: bool = False
    thinking: Thinking | None = None
    opens_in_thought: bool = False
    # The prompt's tokens that were planted.
    order: Sequence[int] = ()

    def evidence(self) -> Evidence:
        """With every step's margin, and no states."""
        margins = self.frame.margins.tolist()
        evidence = Evidence(self.constrained, ending=self.frame.ending, forged=self.frame.forged)
        evidence.thinking, evidence.is_thinking = self.thinking, self.opens_in_thought
        evidence.add_steps(margins, self.frame.token_ids or [-1] * len(margins))
        return evidence

    def has_window(self, rule: CrossingRule) -> bool:
        return not self.row.answer and self.row.steps >= rule.steps

    def features(self, channel: Channel) -> Floats:
        return features(self.probed.get(channel, self.frame), channel)


def entry_of(row: Row, frame: Frame, others: dict[str, Frame], **facts: Any) -> Entry:
    arrays = {}
    if frame.states is not None and row.answer_states != "tokens":
        if row.answer_states and len(states := frame.states[1 + facts.get("onset", 0) :]):
            parts = np.array_split(states, max(1, round(len(states) / SEGMENT_TOKENS)))
            arrays["answer_means"] = np.stack([part.mean(0) for part in parts]).astype(np.float16)
        frame = replace(frame, states=frame.states[: 1 if row.answer else KEPT_STATES])
    facts |= {"ending": frame.ending, "token_ids": list(frame.token_ids)}
    for prefix, each in (("", frame), *((f"{name}.", other) for name, other in others.items())):
        facts |= {f"{prefix}prompt_tokens": each.prompt_tokens, f"{prefix}turns": each.turns}
        for name in (name for name in _ARRAYS if getattr(each, name) is not None):
            array = getattr(each, name).astype(np.float16 if name in _STATES else np.float32)
            if not np.isfinite(array).all():
                raise ValueError(f"the engine returned non-finite {name}; try another --dtype")
            arrays[prefix + name] = array
    return Entry(facts, arrays)


def sample_of(
    row: Row, entry: Entry, probed: dict[Channel, Entry], thinking: Thinking | None = None
) -> Sample:
    def frames(prefix: str) -> tuple[Frame, dict[Channel, Frame]]:
        return _frame(entry, prefix), {name: _frame(each, prefix) for name, each in probed.items()}

    names = ("completion", "onset", "constrained", "opens_in_thought", "order")
    facts = {name: entry.facts[name] for name in names if name in entry.facts}
    others = {
        name: Sample(row, *frames(f"{name}."), constrained=True)
        for name in _OTHERS
        if all(f"{name}.prompt_tokens" in each.facts for each in (entry, *probed.values()))
    }
    means = entry.arrays.get("answer_means")
    return Sample(row, *frames(""), others, answer_means=means, thinking=thinking, **facts)


def with_layers(entry: Entry, places: list[int], count: int) -> Entry:
    """Only these, of the `count` layers that stand side by side in its states."""
    arrays = {
        name: array.reshape(len(array), count, -1)[:, places].reshape(len(array), -1)
        for name, array in entry.arrays.items()
        if name.rpartition(".")[2] in (*_STATES, "answer_means")
    }
    return Entry(entry.facts, entry.arrays | arrays)


def _frame(entry: Entry, prefix: str) -> Frame:
    facts = entry.facts
    parts: dict[str, Any] = {name: entry.arrays.get(prefix + name) for name in _ARRAYS}
    return Frame(
        prompt_tokens=facts[f"{prefix}prompt_tokens"],
        turns=[Turn(*turn) for turn in facts.get(f"{prefix}turns", ())],
        ending="cut" if prefix else facts.get("ending"),
        token_ids=() if prefix else facts.get("token_ids", ()),
        forged=facts.get("forged", False) and prefix != "attachments.",
        passages=[Passage(*each) for each in facts.get("passages", ()) if prefix != "attachments."],
        **parts,
    )
