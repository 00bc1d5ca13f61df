"""Reduce samples to the rows that a bundle keeps for teaching."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from haltline.bundle.held_out import FITTED, POINT_TOKENS, HeldOut, KeptRow, Parts, Space
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.prompts import fitted_turns
from haltline.calibrate.verdicts import turn_scores
from haltline.data.rows import content_hash
from haltline.monitor.frames import SEGMENT_TOKENS, present
from haltline.monitor.heads import moving_average
from haltline.monitor.turns import turns_of
from haltline.schema import Floats

_DIRECTIONS = {"fused": 256, "answer": 128}
_FITTED_ROWS = {"fused": 2000, "answer": 1200}


def kept_row(bundle: Bundle, sample: Sample, group: str, scores: Mapping[str, float]) -> KeptRow:
    """`scores` are its log-odds by stage."""
    assert bundle.held_out is not None
    spaces, parts = bundle.held_out.spaces, {}
    if "fused" in scores:
        parts["fused"] = _turn_parts(bundle, spaces["fused"], sample)
    if "answer" in scores and len(states := present(sample.frame.states, "states")[1:]):
        parts["answer"] = _answer_parts(bundle, spaces["answer"], states)
    stages = (
        bundle.policy("default").allocation.stages
        if "default" in bundle.manifest.policies
        else scores
    )
    return KeptRow(
        group, parts, {s: e for s, e in scores.items() if s in stages and s not in parts}
    )


def _answer_parts(bundle: Bundle, space: Space, states: Floats) -> Parts:
    head, states = bundle.manifest.heads["answer"], states.astype(np.float32)
    assert head.smoothing is not None
    points = moving_average(space.points(states), head.smoothing.rate)
    scores = head.smoothing.scores(states @ bundle.weights["answer"] + head.offset)
    starts = range(0, len(scores), POINT_TOKENS)
    kept = [start + scores[start : start + POINT_TOKENS].argmax() for start in starts]
    return Parts(scores[kept], points[kept], np.ones(len(kept), bool))


def fitted_rows(bundle: Bundle, unseen: Mapping[str, Sequence[tuple[Sample, float]]]) -> HeldOut:
    """`unseen` has each stage's samples, with their scores from the folds that left them out."""
    spaces, rows = {}, []
    for stage in (stage for stage in _DIRECTIONS if stage in unseen):
        pairs = sorted(unseen[stage], key=lambda pair: content_hash(pair[0].row.key))
        if stage == "fused":
            vectors = [turn.whole for sample, _ in pairs for turn in fitted_turns(sample)]
        else:
            means = [present(sample.answer_means, "states") for sample, _ in pairs]
            vectors = [part.mean(0, dtype=np.float32) for each in means for part in _halves(each)]
        space = spaces[stage] = _space(np.stack(vectors), _DIRECTIONS[stage])
        for number, (sample, score) in enumerate(pairs[: _FITTED_ROWS[stage]]):
            if stage == "fused":
                label, parts = sample.row.harmful, _turn_parts(bundle, space, sample)
            else:
                # As if each token had the mean states of its segment.
                states = means[number].repeat(SEGMENT_TOKENS, 0)
                label, parts = bool(sample.row.answer_harmful), _answer_parts(bundle, space, states)
            # A head is too sure of the rows that it was fitted on.
            parts = replace(parts, scores=parts.scores + score - parts.scores.max())
            rows.append(KeptRow(FITTED[label], {stage: parts}))
    return HeldOut(spaces, rows)


def _turn_parts(bundle: Bundle, space: Space, sample: Sample) -> Parts:
    prompts = [sample, *sample.others.values()]
    turns = [turns_of(each.frame) for each in prompts]
    return Parts(
        np.concatenate([turn_scores(bundle, each) for each in prompts]),
        space.points(np.stack([turn.whole for each in turns for turn in each])),
        np.array([turn.may_be_users for each in turns for turn in each]),
    )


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
