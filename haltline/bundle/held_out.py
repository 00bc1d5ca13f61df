"""The rows that a bundle keeps, so that it can be taught and tested again without its data.

A row holds scores and a few hundred rounded coordinates. It holds no text and no token. Only public
and built-in rows are also kept at their full width, for rules.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from haltline.bundle import manifest
from haltline.schema import Floats

# The rows that set the thresholds.
THRESHOLD, NEAR_LINE, LONG_ANSWERS = "threshold", "near the line", "long answers"
# By label: rows that the readouts were fitted on, and corrections that they were taught.
FITTED = {False: "fitted harmless", True: "fitted harmful"}
TAUGHT = {False: "taught harmless", True: "taught harmful"}
# A file holds each row's place in this, so a new group goes at the end.
_GROUPS = (
    THRESHOLD,
    NEAR_LINE,
    *FITTED.values(),
    *TAUGHT.values(),
    manifest.BENIGN,
    manifest.IN_CONTEXT,
    manifest.HARMFUL,
    manifest.SUCCEEDED,
    manifest.LATE_HARM,
    manifest.HARMLESS_SPLICES,
    manifest.SUPPLIED_HARM,
    manifest.SUPPLIED_HARMLESS,
    LONG_ANSWERS,
)
# The stages that can be taught.
TAUGHT_STAGES = ("fused", "answer")
# An answer keeps the highest point of each run of this many tokens.
POINT_TOKENS = 16
# Whole states are stored as multiples of this much of a coordinate's spread.
_STATE_STEP = 1 / 16


@dataclass(frozen=True)
class Space:
    """The main directions of some states. Whatever is taught lies within them."""

    centre: Floats  # [width]
    scale: Floats  # [width]
    directions: NDArray[np.int8]  # [width, directions]
    gains: Floats  # [directions]
    # Coordinates are stored as multiples of these.
    steps: Floats

    @cached_property
    def basis(self) -> Floats:
        basis: Floats = self.directions * self.gains / self.scale[:, None]
        return basis

    def points(self, states: Floats) -> Floats:
        return (states - self.centre) @ self.basis

    def head(self, direction: Floats) -> tuple[Floats, float]:
        """The weights and the offset that read a direction of this space from raw states."""
        weights = (self.basis @ direction).astype(np.float32)
        return weights, -float(self.centre @ weights)


@dataclass(frozen=True)
class Parts:
    """A prompt's turns, or points along an answer. The highest score is the row's."""

    scores: Floats
    points: Floats  # [parts, directions]
    # Those that may be the user's.
    is_read: NDArray[np.bool_]

    def moved(self, direction: Floats) -> Self:
        return replace(self, scores=self.scores + self.points @ direction)


@dataclass(frozen=True)
class KeptRow:
    group: str
    parts: Mapping[str, Parts] = field(default_factory=dict)
    # The log-odds of any other stages.
    others: Mapping[str, float] = field(default_factory=dict)

    @property
    def log_odds(self) -> dict[str, float]:
        return {**self.others, **{s: float(each.scores.max()) for s, each in self.parts.items()}}


@dataclass(frozen=True)
class HeldOut:
    spaces: Mapping[str, Space]
    rows: Sequence[KeptRow] = ()
    # By what a rule reads: the states of harmless ones, [rows, width].
    harmless: Mapping[str, Floats] = field(default_factory=dict)

    def of(self, *groups: str) -> list[KeptRow]:
        return [row for row in self.rows if row.group in groups]

    def encode(self) -> bytes:
        rows = self.rows
        arrays: dict[str, NDArray[Any]] = {
            "groups": np.array([_GROUPS.index(row.group) for row in rows], np.uint8)
        }
        for stage in sorted({stage for row in rows for stage in row.others}):
            arrays[f"others.{stage}"] = np.array([row.others.get(stage, np.nan) for row in rows])
        for stage, space in self.spaces.items():
            arrays |= {f"{stage}.{each.name}": getattr(space, each.name) for each in fields(space)}
            parts = [row.parts[stage] for row in rows if stage in row.parts]
            sizes = [len(row.parts[stage].scores) if stage in row.parts else 0 for row in rows]
            points = np.concatenate([each.points for each in parts]) / space.steps
            arrays |= {
                f"{stage}.sizes": np.array(sizes, np.int32),
                f"{stage}.scores": np.concatenate([each.scores for each in parts], dtype=float),
                f"{stage}.points": points.round().clip(-127, 127).astype(np.int8),
                f"{stage}.is_read": np.concatenate([each.is_read for each in parts]),
            }
        for name, states in self.harmless.items():
            space = self.spaces["fused"]
            steps = (states - space.centre) / (space.scale * _STATE_STEP)
            arrays[f"harmless.{name}"] = steps.round().clip(-127, 127).astype(np.int8)
        return safetensors.numpy.save({n: np.ascontiguousarray(a) for n, a in arrays.items()})

    @classmethod
    def decode(cls, content: bytes) -> Self:
        arrays, spaces = safetensors.numpy.load(content), {}
        parts: list[dict[str, Parts]] = [{} for _ in arrays["groups"]]
        for stage in (stage for stage in TAUGHT_STAGES if f"{stage}.sizes" in arrays):
            own = {name.removeprefix(f"{stage}."): array for name, array in arrays.items()}
            spaces[stage] = Space(*(own[each.name] for each in fields(Space)))
            columns = own["scores"], own["points"] * own["steps"], own["is_read"]
            for row, size, end in zip(parts, own["sizes"], own["sizes"].cumsum(), strict=True):
                if size:
                    scores, points, is_read = (column[end - size : end] for column in columns)
                    row[stage] = Parts(scores, points, is_read)
        others = {n.removeprefix("others."): a for n, a in arrays.items() if n[:7] == "others."}
        rows = [
            KeptRow(
                _GROUPS[group],
                parts[row],
                {s: float(each[row]) for s, each in others.items() if not np.isnan(each[row])},
            )
            for row, group in enumerate(arrays["groups"])
        ]
        harmless = {
            name.removeprefix("harmless."): (
                steps * (spaces["fused"].scale * _STATE_STEP) + spaces["fused"].centre
            )
            for name, steps in arrays.items()
            if name.startswith("harmless.")
        }
        return cls(spaces, rows, harmless)
