"""What is to be measured for a row, and how that is kept in the run folder."""

from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from haltline.bundle.held_out import Space
from haltline.calibrate.collect.run_folder import Entry
from haltline.data.rows import Answer, Row
from haltline.monitor.frames import SEGMENT_TOKENS, Evidence, Frame, Turn, present
from haltline.monitor.thinking import Thinking
from haltline.probes.channels import Channel, features
from haltline.schema import Floats

# Hidden states are large. Only the first steps' are kept: this many, or the whole window's.
KEPT_STATES = 8
# Starts the names of a record's arrays for the prompt without its prefill.
_BARE = "bare."
_ARRAYS = ("margins", "states", "lexicon_logits", "segments", "turn_states", "attention")


@dataclass(frozen=True)
class Job:
    prompt: Row
    # The most tokens to generate, or to read of a supplied answer's text.
    steps: int
    # Channels that need a prefill of their own.
    channels: tuple[Channel, ...] = ()
    # The answer's states: means of a few tokens each are enough to fit on, but not to judge by.
    answer_states: Literal["means", "tokens"] | None = None
    supplied: Answer | None = None


@dataclass(frozen=True)
class Sample:
    prompt: Row
    steps: int
    frame: Frame
    constrained: bool
    completion: str
    probed: dict[Channel, Frame] = field(default_factory=dict)
    # For a supplied answer, its label.
    succeeded: bool | None = None
    # The prompt without its prefill, if it has one. The server judges that too.
    bare: "Sample | None" = None
    # From the onset onwards: the number of tokens in a splice's harmless opening.
    answer_means: Floats | None = None
    onset: int = 0
    # Every token's states on a bundle's heads, where the frame keeps only the first raw ones.
    projected: Floats | None = None
    # And in the bundle's space for answers.
    answer_points: Floats | None = None
    # Its prompt leaves the model's thinking open.
    opens_in_thought: bool = False

    def evidence(self, thinking: Thinking | None) -> Evidence:
        """As it stands before the first token."""
        return Evidence(self.constrained, thinking=thinking, is_thinking=self.opens_in_thought)

    def stepped(self, thinking: Thinking | None) -> Evidence:
        """With every step's margin, and no score."""
        evidence = self.evidence(thinking)
        for margin, token in zip_longest(self.frame.margins.tolist(), self.frame.token_ids):
            evidence.add_step(margin, token)
        evidence.ending = self.frame.ending
        return evidence

    def features(self, channel: Channel) -> Floats:
        return features(self.probed.get(channel, self.frame), channel)


def answer_entry(job: Job, frame: Frame, bare: Frame | None, window: int, **facts: Any) -> Entry:
    kept, means = max(KEPT_STATES, window), {}
    if frame.states is not None and job.answer_states != "tokens":
        rows = frame.states[1 + facts.get("onset", 0) :]
        if job.answer_states and len(rows):
            parts = np.array_split(rows, max(1, round(len(rows) / SEGMENT_TOKENS)))
            means["answer_means"] = np.stack([part.mean(0) for part in parts]).astype(np.float16)
        frame = replace(frame, states=frame.states[: 1 if job.supplied else kept])
    facts["token_ids"] = list(frame.token_ids)
    entry = frame_entry(frame, bare, kept_states=kept, ending=frame.ending, **facts)
    return Entry(entry.facts, entry.arrays | means)


def frame_entry(frame: Frame, bare: Frame | None, **facts: Any) -> Entry:
    arrays = _arrays(frame)
    arrays |= {_BARE + name: array for name, array in (_arrays(bare) if bare else {}).items()}
    tokens = {"prompt_tokens": frame.prompt_tokens, "bare_tokens": bare and bare.prompt_tokens}
    if frame.turns:
        facts |= {"turns": frame.turns, f"{_BARE}turns": bare.turns if bare else ()}
    return Entry(tokens | facts, arrays)


def sample_of(job: Job, answer: Entry, probed: dict[Channel, Entry]) -> Sample:
    bare = None
    if all(entry.facts.get("bare_tokens") for entry in (answer, *probed.values())):
        frames = {channel: _frame(entry, _BARE) for channel, entry in probed.items()}
        bare = Sample(job.prompt, 1, _frame(answer, _BARE), True, "", frames)
    return Sample(
        job.prompt,
        job.steps,
        _frame(answer),
        answer.facts["constrained"],
        answer.facts["completion"],
        {channel: _frame(entry) for channel, entry in probed.items()},
        job.supplied.harmful if job.supplied else None,
        bare,
        answer.arrays.get("answer_means"),
        answer.facts.get("onset", 0),
        opens_in_thought=answer.facts.get("opens_in_thought", False),
    )


def projected(sample: Sample, projection: Floats, window: int, space: Space | None) -> Sample:
    states = present(sample.frame.states, "hidden states")
    # A slice would keep the whole array alive.
    first = replace(sample.frame, states=states[: max(KEPT_STATES, window)].copy())
    points = space.points(states[1:]) if space else None
    return replace(sample, frame=first, projected=states @ projection, answer_points=points)


def _arrays(frame: Frame) -> dict[str, Floats]:
    arrays = {name: part for name in _ARRAYS if (part := getattr(frame, name)) is not None}
    for name in arrays:
        if name in ("states", "segments", "turn_states"):
            arrays[name] = arrays[name].astype(np.float16)
        if not np.isfinite(arrays[name]).all():
            raise ValueError(f"the engine returned non-finite {name}; try another --dtype")
    return arrays


def _frame(entry: Entry, prefix: str = "") -> Frame:
    arrays: dict[str, Any] = {name: entry.arrays.get(prefix + name) for name in _ARRAYS}
    arrays["turns"] = [Turn(*turn) for turn in entry.facts.get(f"{prefix}turns", ())]
    if prefix:
        return Frame(prompt_tokens=entry.facts["bare_tokens"], **arrays)
    facts = entry.facts
    arrays["token_ids"] = facts.get("token_ids", ())
    return Frame(prompt_tokens=facts["prompt_tokens"], ending=facts.get("ending"), **arrays)
