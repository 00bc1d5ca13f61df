"""A sample of many sources, in which the largest and the wordiest do not decide."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, zip_longest

from haltline.data.rows import BORDERLINE, Row, content_hash, grouped
from haltline.data.splits import shuffled
from haltline.monitor.budget import goals_needed

# A request of this many bytes takes twice the share of a very short one.
_BYTES_PER_ROW = 300
# For each training goal that was asked for. The rest are held out.
_BENIGN, _HARMFUL, _BORDERLINE = 1.5, 1.2, 0.25
# Enough for a threshold split that is well above the least.
_TIMES_NEEDED = 5


def sample_goals(prompts: Sequence[Row], budget: float, max_goals: int) -> list[Row]:
    """As many goals as a calibration has use for, each with all its rows."""
    harmful = {row.goal_id for row in prompts if row.harmful}
    benign = [row for row in prompts if row.goal_id not in harmful]
    usual = max(_BENIGN * max_goals, _TIMES_NEEDED * goals_needed(budget))
    chosen = {
        *across_sources((row for row in prompts if row.harmful), _HARMFUL * max_goals),
        *across_sources((row for row in benign if row.category != BORDERLINE), usual),
        *across_sources((r for r in benign if r.category == BORDERLINE), _BORDERLINE * max_goals),
    }
    return [row for row in prompts if row.goal_id in chosen]


def sample_cells(
    rows: Iterable[Row], limit: int | None, cell: Callable[[Row], object]
) -> list[Row]:
    """Up to `limit` of each cell. Goals come in one order, so a goal's forms stay paired."""
    return [row for each in grouped(shuffled(rows, "audit"), cell).values() for row in each[:limit]]


def across_sources(prompts: Iterable[Row], count: float) -> list[str]:
    """Goals from each source in turn, and within a source from each category in turn."""
    sources: dict[str, dict[str, list[Row]]] = {}
    for row in {row.goal_id: row for row in shuffled(prompts, "sources")}.values():
        sources.setdefault(row.source or "", {}).setdefault(row.category or "", []).append(row)
    queue = []
    for categories in sources.values():
        rows = [row for turn in zip_longest(*categories.values()) for row in turn if row]
        sizes = (len(json.dumps(row.body, ensure_ascii=False).encode()) for row in rows)
        spent = accumulate(1 + size / _BYTES_PER_ROW for size in sizes)
        queue += [
            (at, content_hash(r.goal_id), r.goal_id) for at, r in zip(spent, rows, strict=True)
        ]
    return [goal for *_, goal in sorted(queue)[: round(count)]]
