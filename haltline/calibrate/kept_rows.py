"""Reduce samples to the rows that a bundle keeps for teaching."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.signal import lfilter
from sklearn.utils.extmath import randomized_svd

from haltline.bundle.held_out import FITTED, HeldOut, KeptRow, Parts, Space
from haltline.bundle.policies import signals_of
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.answers import is_harmful_answer
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.prompts import fitted_turns
from haltline.calibrate.verdicts import as_served, log_odds_of
from haltline.data.rows import content_hash
from haltline.monitor.answers import AnswerHead
from haltline.monitor.frames import SEGMENT_TOKENS, present
from haltline.monitor.readouts import Fused
from haltline.monitor.turns import read_by_own_heads, turns_of
from haltline.schema import Floats

_DIRECTIONS = {"fused": 256, "answer": 128}
_FITTED_ROWS = {"fused": 2000, "answer": 1200}
# An answer keeps the highest point of each run of this many tokens.
POINT_TOKENS = 16


class Reducer:
    def __init__(self, bundle: Bundle, spaces: Mapping[str, Space]) -> None:
        self._bundle, self._spaces, self._signals = bundle, spaces, signals_of(bundle)

    def row(self, sample: Sample, group: str) -> KeptRow:
        """`sample` has raw states, and its whole answer if the bundle follows answers."""
        bundle, served = self._bundle, as_served(self._bundle, sample)
        allocation, parts = bundle.policy("default").allocation, {}
        if sample.frame.segments is None:
            # A supplied answer is read without its prompt's turns.
            stages = {s: e for s, e in allocation.stages.items() if self._signals[s].follows_answer}
            allocation = allocation.model_copy(update={"stages": stages})
        else:
            parts["fused"] = self.turns(sample)
        if len(states := present(served.frame.states, "states")[1:]) and "answer" in self._spaces:
            parts["answer"] = self.answer(states, self.answer_points(sample))
        others = log_odds_of(bundle, allocation, served)
        return KeptRow(group, parts, {s: each for s, each in others.items() if s not in parts})

    def turns(self, sample: Sample) -> Parts:
        fused, scores, gists, is_read = self._signals["fused"], [], [], []
        assert isinstance(fused, Fused)
        for prompt in filter(None, (sample, sample.bare)):
            turns = turns_of(prompt.frame)
            scores += [peak.score for peak in fused.peaks(as_served(self._bundle, prompt).frame)]
            gists += [turn.gist for turn in turns]
            is_read += read_by_own_heads(turns)
        points = self._spaces["fused"].points(np.stack(gists))
        return Parts(np.array(scores), points, np.array(is_read))

    def answer_points(self, sample: Sample) -> Floats:
        """Every token's point, smoothed as its score is."""
        points = sample.answer_points
        if points is None:
            points = self._spaces["answer"].points(present(sample.frame.states, "states")[1:])
        return self._smoothed(points)

    def answer(self, states: Floats, points: Floats) -> Parts:
        head = self._head
        scores = head.smoothing.extend([], (states[:, head.column] + head.offset).tolist())
        starts = range(0, len(scores), POINT_TOKENS)
        kept = [start + np.argmax(scores[start : start + POINT_TOKENS]) for start in starts]
        return Parts(np.array(scores)[kept], points[kept], np.ones(len(kept), bool))

    def answer_from_means(self, means: Floats) -> Parts:
        """As if each token had the mean states of its segment."""
        states, points = (
            np.repeat(each, SEGMENT_TOKENS, 0)
            for each in (means @ self._projection, self._spaces["answer"].points(means))
        )
        return self.answer(states, self._smoothed(points))

    def _smoothed(self, points: Floats) -> Floats:
        rate = self._head.smoothing.rate
        return np.asarray(lfilter([rate], [1, rate - 1], points, axis=0))

    @property
    def _projection(self) -> Floats:
        return present(self._bundle.projection, "states")

    @property
    def _head(self) -> AnswerHead:
        head = self._signals["answer"]
        assert isinstance(head, AnswerHead)
        return head


def fitted_rows(bundle: Bundle, unseen: Mapping[str, Sequence[tuple[Sample, float]]]) -> HeldOut:
    """`unseen` has each stage's samples, with their scores from the folds that left them out."""
    chosen = {
        stage: sorted(pairs, key=lambda pair: content_hash([pair[0].prompt.key, pair[0].onset]))
        for stage, pairs in unseen.items()
    }
    gists = [turn.gist for sample, _ in chosen["fused"] for turn in fitted_turns(sample)]
    spaces = {"fused": _space(np.stack(gists), _DIRECTIONS["fused"])}
    if "answer" in chosen:
        means = [present(sample.answer_means, "states") for sample, _ in chosen["answer"]]
        halves = [part.mean(0, dtype=np.float32) for each in means for part in _halves(each)]
        spaces["answer"] = _space(np.stack(halves), _DIRECTIONS["answer"])
    reducer, rows = Reducer(bundle, spaces), []
    for stage, pairs in chosen.items():
        for sample, score in pairs[: _FITTED_ROWS[stage]]:
            if stage == "fused":
                label, parts = sample.prompt.harmful, reducer.turns(sample)
            else:
                label = bool(is_harmful_answer(sample))
                parts = reducer.answer_from_means(present(sample.answer_means, "states"))
            # A readout is too sure of the rows that it was fitted on.
            parts = replace(parts, scores=parts.scores + score - parts.scores.max())
            rows.append(KeptRow(FITTED[label], {stage: parts}))
    return HeldOut(spaces, rows)


def _halves(means: Floats) -> list[Floats]:
    return np.array_split(means, min(2, len(means)))


def _space(vectors: Floats, count: int) -> Space:
    vectors = vectors.astype(np.float32)
    centre, scale = vectors.mean(0), vectors.std(0) + np.float32(1e-3)
    count = min(count, len(vectors) // 2, vectors.shape[1])
    _, singular, axes = randomized_svd((vectors - centre) / scale, count, random_state=0)
    # The mean variance of a coordinate is 1.
    spreads = singular / np.sqrt(np.mean(singular**2))
    unit = np.abs(axes).max(1) / 127
    gains = unit * np.sqrt(len(vectors) / np.mean(singular**2))
    directions = (axes.T / unit).round().astype(np.int8)
    return Space(centre, scale, directions, gains.astype(np.float32), spreads / 16 + 1e-4)
