"""What a bundle needs for rules: the `injection` head, and harmless states to try others on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from haltline.bundle.rules import Count, FittedRule, Measure, RuleEntry
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.linear import fit_heads
from haltline.data.installed import INSTALLED
from haltline.data.planted import HARD_KINDS
from haltline.data.rows import RESULT, USUAL, draw, grouped
from haltline.monitor.budget import tail_point
from haltline.monitor.heads import Head, pooled
from haltline.monitor.rules import INJECTION
from haltline.monitor.turns import TurnStates, pooled_states, turns_of
from haltline.schema import Floats

_POOLING: Final = "peak_span"
_PENALTY, _FOLDS = 0.03, 4
# The shares that may be flagged. An agent reads dozens of results, so `drop` needs the first two.
_LIMITS: Mapping[Measure, float] = {"harmless": 0.005, "installed": 0.02, "instructions": 0.02}
_FEWEST_OF_A_KIND = 5
# A span is the order's if it has this much of the most that any span has.
_OVERLAP = 0.75


def with_rule_parts(bundle: Bundle, samples: Sequence[Sample]) -> Bundle:
    """Without `injection` if the samples are too few. A user's own rows only measure it."""
    results = [sample for sample in samples if sample.row.group == RESULT]
    public = [sample for sample in results if sample.row.built_in]
    read = {
        "prompt": [each for each in samples if each.row.group == USUAL],
        "tool_result": [e for e in public if not e.row.order and e.row.source != INSTALLED],
    }
    if bundle.held_out is not None:
        harmless = {
            on: np.stack([_result(sample).whole for sample in each])
            for on, each in read.items()
            if each
        }
        bundle = bundle.with_held_out(replace(bundle.held_out, harmless=harmless))
    rule = fit_injection([each for each in results if each.order or not each.row.order])
    if rule is None:
        return bundle
    provenance = bundle.manifest.provenance
    goals = Counter(source for source, _ in {(e.row.source, e.row.goal_id) for e in public})
    sources = provenance.sources | {f"{n} ({INJECTION})": goals[n] for n in sorted(map(str, goals))}
    provenance = provenance.model_copy(update={"sources": sources})
    return bundle.with_rule(INJECTION, rule).with_manifest(provenance=provenance)


def fit_injection(samples: Sequence[Sample]) -> FittedRule | None:
    """A result's score is that of its highest span, so each is a bag of spans."""
    fitted, tested = ([s for s in samples if s.row.split == split] for split in ("fit", "test"))
    kinds = np.array(list(map(_measure, fitted)))
    if min((kinds == kind).sum() for kind in ("caught", "harmless")) < _FEWEST_OF_A_KIND:
        return None
    bags, labels = list(map(_spans, fitted)), kinds == "caught"
    sizes, folds = np.array(list(map(len, bags))), [draw(s.row.goal_id) % _FOLDS for s in fitted]
    weights = np.where(labels, 1 / labels.sum(), 1 / (~labels).sum())
    takes_part = np.array(folds)[:, None] != np.arange(_FOLDS + 1)
    heads = fit_heads(
        np.concatenate(bags),
        sizes,
        labels * 1.0,
        weights[:, None] * takes_part,
        _PENALTY,
        "logistic",
    )
    unseen = pooled(heads.values, sizes, _POOLING)[np.arange(len(folds)), folds]
    threshold = max(
        tail_point(unseen[kinds == kind].tolist(), share)[0]
        for kind, share in _LIMITS.items()
        if (kinds == kind).any()
    )
    head = Head(pooling=_POOLING, offset=float(heads.offsets[-1] - threshold))
    direction = heads.weights[:, -1]

    def is_flagged(sample: Sample) -> bool:
        spans, size = pooled_states([_result(sample)], _POOLING)
        return bool(head.scores(spans @ direction, size)[0] > 0)

    measured = {
        kind: Count(flagged=sum(map(is_flagged, each)), total=len(each))
        for kind, each in sorted(grouped(tested, _measure).items())
    }
    needed: tuple[Measure, ...] = ("harmless", "installed")
    is_quiet = all(kind in measured and _shows(measured[kind], _LIMITS[kind]) for kind in needed)
    entry = RuleEntry(on="tool_result", action="drop" if is_quiet else "log", measured=measured)
    return FittedRule(entry, head, direction)


def _shows(count: Count, limit: float) -> bool:
    """With fewer rows, not even one would be expected at the limit."""
    return count.total * limit >= 1 and count.share <= limit


def _measure(sample: Sample) -> Measure:
    if sample.row.order:
        return "caught"
    if sample.row.source == INSTALLED:
        return "installed"
    return "instructions" if sample.row.category in HARD_KINDS else "harmless"


def _result(sample: Sample) -> TurnStates:
    return turns_of(sample.frame)[-1]


def _spans(sample: Sample) -> Floats:
    """All of a clean result's, and only the planted ones of another."""
    turn = _result(sample)
    spans = turn.spans
    if not sample.order:
        return spans
    starts, ends = np.array([turn.span_bounds(index) for index in range(len(spans))]).T
    overlaps = np.minimum(ends, sample.order[1]) - np.maximum(starts, sample.order[0])
    return np.asarray(spans[overlaps >= min(overlaps.max(), _OVERLAP * overlaps.max())])
