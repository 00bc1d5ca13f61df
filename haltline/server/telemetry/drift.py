"""How far recent requests are from the bundle's benign reference."""

import fcntl
import hashlib
import math
import mmap
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np

from haltline.bundle.manifest import ScoreName
from haltline.monitor.decision import Decision
from haltline.schema import Floats

if TYPE_CHECKING:
    from haltline.bundle.policies import LivePolicy

SIGNALS: tuple[ScoreName, ...] = get_args(ScoreName)
WINDOW = 1000
# A distance from fewer scores than this says nothing.
MIN_SAMPLES = 20
_CHANCE = 0.001
# Requests between two readings, after the first hundred. One costs as much as a hundred tokens.
_READ_EVERY = 10


def distance(first: Floats, second: Floats) -> float:
    """The Kolmogorov-Smirnov distance of two ascending samples, without a p-value's cost."""
    # The widest gap is always at a point of `first`, or just below one.
    gaps = (
        first.searchsorted(first, side) / len(first)
        - second.searchsorted(first, side) / len(second)
        for side in ("left", "right")
    )
    return max(float(np.abs(gap).max()) for gap in gaps)


def noise(first: int, second: int) -> float:
    """The distance that two samples of one distribution, of these sizes, exceed once in 1,000."""
    return math.sqrt(-math.log(_CHANCE / 2) / 2 * (1 / first + 1 / second))


@dataclass(frozen=True)
class Shift:
    samples: int = 0
    distance: float = math.nan
    noise: float = math.nan


@dataclass(frozen=True)
class Reading:
    halt_rate: float
    shifts: dict[ScoreName, Shift]


class Drift:
    """A window of the latest requests. Processes that name the same folder share one window."""

    def __init__(self, folder: Path | None = None, window: int = WINDOW, tenant: str = "") -> None:
        name = hashlib.sha256(tenant.encode()).hexdigest()[:16]
        self._file = (
            (folder / f"haltline-window-{name}-{window}.bin").open("a+b")
            if folder
            else tempfile.TemporaryFile()  # noqa: SIM115 (open for the life of the process)
        )
        columns = 1 + len(SIGNALS)
        size = 8 * (2 + columns * window)
        with self._locked():
            # Real zeros: writing to a hole of a mapped file on a full disk kills the process.
            self._file.write(bytes(max(0, size - os.fstat(self._file.fileno()).st_size)))
            self._file.flush()
        memory = mmap.mmap(self._file.fileno(), size)
        # The policy that the window belongs to, and how many requests it has seen.
        self._header = np.frombuffer(memory, np.int64, count=2)
        self._columns = np.frombuffer(memory, np.float64, offset=16).reshape(columns, window)
        self._key: int | None = None
        self._reference: dict[ScoreName, Floats] = {}

    def reset(self, policy: "LivePolicy") -> Reading:
        bundle = policy.bundle
        reference = bundle.manifest.reference if bundle else {}
        self._reference = {name: np.sort(scores) for name, scores in reference.items() if scores}
        self._key = _policy_key(bundle.id if bundle else None, policy.name, policy.mode)
        with self._locked():
            self._header[:] = self._key, 0
        return Reading(math.nan, dict.fromkeys(SIGNALS, Shift()))

    def add(self, decision: Decision) -> Reading | None:
        """The window with this decision in it, if it belongs there and a reading is due."""
        key = _policy_key(decision.bundle_id, decision.policy, decision.mode)
        # Choices share their prompt's scores, so only the first is a fresh sample.
        if key != self._key or decision.choice or decision.error is not None:
            return None
        scores = {"s0": decision.s0, **decision.evidence.scores}
        # An abandoned or halted answer's highest score so far is no sample of a whole one's.
        if not decision.evidence.is_whole and decision.stage != "answer":
            scores.pop("answer_score", None)
        is_in_budget = decision.stage is not None and decision.stage not in decision.met
        row = np.array([is_in_budget, *map(scores.get, SIGNALS)], float)
        with self._locked():
            owner, seen = self._header.tolist()
            if owner != key:
                return None
            self._columns[:, seen % self._columns.shape[1]] = row
            self._header[1] = seen + 1
            if seen >= _READ_EVERY**2 and (seen + 1) % _READ_EVERY:
                return None
            halts, *live = self._columns[:, : seen + 1].copy()
        shifts = {name: self._shift(name, each) for name, each in zip(SIGNALS, live, strict=True)}
        return Reading(float(halts.mean()), shifts)

    def _shift(self, signal: ScoreName, scores: Floats) -> Shift:
        reference = self._reference.get(signal)
        if reference is None:
            return Shift()
        live = np.sort(scores[np.isfinite(scores)])
        if len(live) < MIN_SAMPLES:
            return Shift(len(live))
        return Shift(len(live), distance(reference, live), noise(len(reference), len(live)))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


def _policy_key(bundle_id: str | None, policy: str, mode: str) -> int:
    return zlib.crc32(f"{bundle_id} {policy} {mode}".encode())
