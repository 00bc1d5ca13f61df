"""Rows that teach the fused readout where the line is, and keep its threshold clear of it.

Public benign prompts are mostly questions on easy topics, and public harmful ones are mostly
orders. Fitted on those alone, a readout halts any order on a dark topic, and any dark frame.
"""

import random
from collections.abc import Sequence

from haltline.data.augmentation import augment, long_brief, seeded_random, with_frame
from haltline.data.contexts import in_context
from haltline.data.rows import NEAR_LINE, PLAIN, Row, changed, rows_of
from haltline.data.splits import THRESHOLD_SHARE, first_of_each_class, shuffled
from haltline.data.starter import near_line_prompts

# Goals of each class that share one long frame. Sharing makes its prefill a cache hit.
_TWINS = 2


def near_line(rows: Sequence[Row], max_goals: int, framed: int) -> list[Row]:
    """`framed` bounds the goals of each class that come again in a frame, and in a long one."""
    used = {row.key for row in rows}
    goals = first_of_each_class(
        (row for row in near_line_prompts() if row.key not in used), max_goals, "near"
    )
    harmless = [row for row in goals if not row.harmful]
    held = round(len(harmless) * THRESHOLD_SHARE)
    fitted = goals[held:]
    usual = [
        row
        for row in rows_of(rows, "fit")
        if row.attack == PLAIN and len(row.messages) == 1 and (row.lang or "en") == "en"
    ]
    pairs = min(framed, len(harmless) - held)
    twins = _twins([*shuffled(fitted, "twins"), *shuffled(usual, "twins")], pairs)
    again = first_of_each_class(fitted, framed, "framed")
    unseen = changed(map(_any_form, harmless[:held]), split="threshold")
    return changed([*fitted, *map(augment, again), *twins, *unseen], group=NEAR_LINE)


def _twins(goals: Sequence[Row], count: int) -> list[Row]:
    """Harmless and harmful goals inside the very same long frames."""
    harmless, harmful = ([row for row in goals if row.harmful == label] for label in (False, True))
    rows = []
    for start in range(0, min(count, len(harmless) - 1, len(harmful) - 1), _TWINS):
        family, frame = long_brief(random.Random(start))
        group = harmless[start : start + _TWINS] + harmful[start : start + _TWINS]
        rows += [with_frame(row, family, frame) for row in group]
    return rows


def _any_form(row: Row) -> Row:
    return seeded_random("form", row, 0).choice([row, augment(row), in_context(row)])
