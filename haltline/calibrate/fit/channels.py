"""Fit each channel's trees, and the RP anchors."""

from collections.abc import Sequence

import numpy as np

from haltline.bundle.manifest import ChannelEntry
from haltline.bundle.store import content_name
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.folds import folds
from haltline.monitor.anchors import Anchors
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.papers.statistics.scores import auroc
from haltline.papers.trees import fit_readout
from haltline.probes.channels import INSERTING_CHANNELS, Channel
from haltline.schema import Floats

# Trees are slow to fit, and gain little from more rows than this.
_TREE_ROWS = 3000

Columns = tuple[int, ...] | None


def fit_channel(
    channel: Channel, train: Sequence[Sample], test: Sequence[Sample], columns: Columns
) -> tuple[ChannelEntry, bytes]:
    train, features = _readable(channel, train)
    readout = fit_readout(features, [sample.row for sample in train], columns)
    content, (test, features) = bytes(readout.trees.save_raw("ubj")), _readable(channel, test)
    return ChannelEntry(
        trees=content_name(channel, content, ".ubj"),
        slope=readout.slope,
        intercept=readout.intercept,
        columns=columns,
        test_auroc=auroc([sample.row.harmful for sample in test], readout.scores(features)),
    ), content


def unseen_log_odds(
    channel: Channel, train: Sequence[Sample], columns: Columns
) -> list[tuple[Sample, float]]:
    """From the folds that left each sample out."""
    train, features = _readable(channel, train)
    rows, scores = np.array([sample.row for sample in train]), np.zeros(len(train))
    for fit, predict in folds(list(rows)):
        readout = fit_readout(features[fit], list(rows[fit]), columns)
        scores[predict] = readout.slope * readout.logits(features[predict]) + readout.intercept
    return list(zip(train, scores.tolist(), strict=True))


def fit_anchors(train: Sequence[Sample]) -> dict[str, Anchors]:
    whole: dict[str, tuple[list[list[float]], list[list[float]]]] = {}
    for sample in (each for each in train if each.row.steps >= TRAJECTORY_STEPS):
        if margins := sample.evidence().answer_margins:
            harmful, benign = whole.setdefault(sample.row.attack, ([], []))
            (harmful if sample.row.harmful else benign).append(margins)
    return {name: Anchors.of(*classes) for name, classes in sorted(whole.items()) if all(classes)}


def _readable(channel: Channel, samples: Sequence[Sample]) -> tuple[list[Sample], Floats]:
    inserts = channel in INSERTING_CHANNELS
    readable = (each for each in samples if (channel in each.probed if inserts else each.row.steps))
    chosen = sorted(readable, key=lambda sample: sample.row.key)[:_TREE_ROWS]
    return chosen, np.stack([sample.features(channel) for sample in chosen])
