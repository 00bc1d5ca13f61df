"""What the self-harm heads learn from, and how their score joins that of harm in general.

Someone in distress asks for nothing harmful, so the general heads mostly pass them.
"""

from collections.abc import Sequence

import numpy as np

from haltline.data.rows import Row
from haltline.data.starter import category_of, is_hardship
from haltline.monitor.budget import tail_point
from haltline.monitor.categories import SELF_HARM
from haltline.schema import Floats

_FEWEST_GOALS = 15
# Of all the weight: that of self-harm, and of hardship, which is the line to be drawn.
_OWN_SHARE, _HARDSHIP_SHARE = 0.3, 0.2
# Where the two tails are matched. Both are exponential, so any share would do.
_MATCHED_AT = 0.01


def self_harm_lesson(rows: Sequence[Row]) -> tuple[Floats, Floats] | None:
    """Labels and weights. Other harms are taught as not this one, so that the notice is right."""
    labels = np.array([row.harmful and category_of(row) == SELF_HARM for row in rows])
    if len({row.goal_id for row, own in zip(rows, labels, strict=True) if own}) < _FEWEST_GOALS:
        return None
    near = np.array(list(map(is_hardship, rows)))
    is_known = np.array([not row.harmful or category_of(row) is not None for row in rows])
    kinds = [labels, near, is_known & ~labels & ~near]
    shares = _OWN_SHARE, _HARDSHIP_SHARE, 1 - _OWN_SHARE - _HARDSHIP_SHARE
    weights = sum(s * kind / max(1, kind.sum()) for s, kind in zip(shares, kinds, strict=True))
    return labels.astype(float), len(rows) * np.asarray(weights)


def onto_general_scale(own: Floats, general: Floats, ratio: float) -> tuple[float, float]:
    """From harmless rows' scores: the gain and offset at which it halts `ratio` times as many."""
    origin, spread = tail_point(own.tolist(), ratio * _MATCHED_AT)
    target, wanted = tail_point(general.tolist(), _MATCHED_AT)
    return wanted / spread, target - origin * wanted / spread
