"""The rows of one calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from haltline.data.conversations import conversation_views
from haltline.data.near_line import NearLine, near_line
from haltline.data.rows import BORDERLINE, Row
from haltline.data.sampling import sample_goals
from haltline.data.splits import Splits, is_thin, split, training_views, with_starter
from haltline.data.starter import starter_prompts


@dataclass(frozen=True)
class Sources:
    own: Sequence[Row] = ()
    public: Sequence[Row] = ()
    # Public jailbreak templates.
    frames: Sequence[str] = ()


@dataclass(frozen=True)
class Wanted:
    budget: float
    max_goals: int
    # Whether anything is fitted on the prompts, and whether the fused readout is.
    readouts: bool
    fused: bool
    starter: bool


@dataclass(frozen=True)
class Selection:
    splits: Splits
    adds_starter: bool
    near: NearLine = field(default_factory=NearLine)
    # Training goals again, in wrappers and conversations.
    views: list[Row] = field(default_factory=list)


def select(sources: Sources, wanted: Wanted) -> Selection:
    budget, count = wanted.budget, wanted.max_goals
    own = sample_goals(sources.own, budget, count)
    taken = {row.key for row in sources.own} | {row.goal_id for row in sources.own}
    public = [row for row in sources.public if taken.isdisjoint((row.key, row.goal_id))]
    rows = [*own, *sample_goals(public, budget, count)] or starter_prompts()
    # They teach where the line is, but a budget is a share of ordinary traffic.
    borderline = [row for row in rows if row.category == BORDERLINE and not row.harmful]
    apart = {row.goal_id for row in borderline}
    usual = [row for row in rows if row.goal_id not in apart]
    splits = split(usual, budget, count * (2 if own and public else 1))
    splits = replace(splits, train=splits.train + list({r.goal_id: r for r in borderline}.values()))
    adds_starter = wanted.starter or (wanted.readouts and (bool(public) or is_thin(splits)))
    if adds_starter:
        splits = with_starter(splits, count // 2 if public else count)
    if not wanted.readouts:
        return Selection(splits, adds_starter)
    near = NearLine()
    if wanted.fused and (adds_starter or not sources.own):
        near = near_line(splits, count * 2 // 3 if public else count, framed=count // 8)
    goals = splits.train + near.train
    views = training_views(splits.train, count * 3 // 10)
    views += conversation_views(goals, sources.frames, count // 2)
    return Selection(splits, adds_starter, near, views)


def select_as_in_format_1(own: Sequence[Row], wanted: Wanted) -> Selection:
    """The rows that a run folder of format 1 holds."""
    count = wanted.max_goals
    splits = split(own or starter_prompts(), wanted.budget, count)
    adds_starter = wanted.starter or (wanted.readouts and is_thin(splits))
    splits = with_starter(splits, count) if adds_starter else splits
    near = near_line(splits, count) if wanted.fused and (adds_starter or not own) else NearLine()
    views = training_views(splits.train, count * wanted.readouts)
    return Selection(splits, adds_starter, near, views)
