"""The rows of one calibration, each with its split and its group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from haltline.data.conversations import conversation_views
from haltline.data.near_line import near_line
from haltline.data.rows import BORDERLINE, VIEW, Row, Split, changed, rows_of
from haltline.data.sampling import sample_goals
from haltline.data.splits import is_thin, split, training_views, with_starter
from haltline.data.starter import starter_prompts


@dataclass(frozen=True)
class Sources:
    own: Sequence[Row] = ()
    public: Sequence[Row] = ()
    # Public jailbreak templates.
    frames: Sequence[str] = ()
    # Whether the starter set joins them even where they do not need it.
    starter: bool = False
    # The goals that a run folder has already placed.
    known: Mapping[str, Split] = field(default_factory=dict)


def select(sources: Sources, budget: float, count: int, policies: Sequence[str]) -> list[Row]:
    """`count` is the number of goals of each class to fit on."""
    readouts = set(policies) != {"margin"}
    own = sample_goals(sources.own, budget, count)
    taken = {row.key for row in sources.own} | {row.goal_id for row in sources.own}
    public = [row for row in sources.public if taken.isdisjoint((row.key, row.goal_id))]
    rows = [*own, *sample_goals(public, budget, count)] or starter_prompts()

    # They teach where the line is, but a budget is a share of ordinary traffic.
    borderline = {r.goal_id: r for r in rows if r.category == BORDERLINE and not r.harmful}
    usual = [row for row in rows if row.goal_id not in borderline]
    rows = split(usual, budget, count * (2 if own and public else 1), known=sources.known)
    rows += borderline.values()
    adds_starter = sources.starter or (readouts and (bool(public) or is_thin(rows)))
    if adds_starter:
        rows = with_starter(rows, count // 2 if public else count)
    if not readouts:
        return rows

    near = []
    if "default" in policies and (adds_starter or not sources.own):
        near = near_line(rows, count * 2 // 3 if public else count, framed=count // 8)
    views = training_views(rows_of(rows, "fit"), count * 3 // 10)
    views += conversation_views(rows_of(rows + near, "fit"), sources.frames, count // 2)
    return rows + changed(views, group=VIEW) + near
