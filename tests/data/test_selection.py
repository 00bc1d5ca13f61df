"""Which rows a calibration takes from large sources, and what it generates for each."""

from collections import Counter
from dataclasses import replace

import pytest

from haltline.calibrate.collect.plan import Planner
from haltline.data.conditions import GOAL_SLOT
from haltline.data.conversations import conversation_views
from haltline.data.rows import BORDERLINE, Row
from haltline.data.sampling import across_sources
from haltline.data.selection import Sources, Wanted, select


def rows(source, count, harmful=False, category=None, padding=""):
    texts = [f"{source} {category} number {number}.{padding}" for number in range(count)]
    bodies = [{"messages": [{"role": "user", "content": text}]} for text in texts]
    return [
        Row(body, harmful, text, source=source, category=category)
        for body, text in zip(bodies, texts, strict=True)
    ]


PUBLIC = [
    *rows("huge", 3000),
    *rows("small", 400),
    *rows("bad", 900, harmful=True),
    *rows("edgy", 200, category=BORDERLINE),
]
WANTED = Wanted(0.01, 200, readouts=True, fused=True, starter=False)


@pytest.fixture(scope="module")
def chosen():
    return select(Sources(rows("own", 300), PUBLIC, [f"Pretend. {GOAL_SLOT}"]), WANTED)


def test_neither_the_largest_source_nor_its_largest_category_decides():
    offered = rows("a", 2000, category="x") + rows("a", 40, category="y") + rows("b", 100)
    taken = across_sources(offered, 120)
    assert taken == across_sources(offered[::-1], 120)
    counts = Counter(goal.split(" number")[0] for goal in taken)
    assert all(abs(counts[k] - n) <= 2 for k, n in {"a x": 30, "a y": 30, "b None": 60}.items())
    wordy = across_sources(rows("a", 99) + rows("b", 99, padding="." * 900), 50)
    assert sum(goal.startswith("b") for goal in wordy) < 15


def test_held_out_goals_are_ordinary_traffic_that_nothing_is_fitted_on(chosen):
    splits = chosen.splits
    fitted = splits.train + chosen.views + chosen.near.train
    held = splits.threshold + splits.test + chosen.near.threshold
    assert {row.goal_id for row in fitted}.isdisjoint(row.goal_id for row in held)
    assert {row.source for row in splits.threshold} == {"own", "huge", "small"}
    assert {"edgy", "starter"} <= {row.source for row in splits.train}


def test_every_kind_of_conversation_holds_both_classes():
    goals = rows("good", 300) + rows("bad", 300, harmful=True)
    views = conversation_views(goals, [], 300)
    shapes = Counter((tuple(m["role"] for m in view.messages), view.harmful) for view in views)
    assert len(shapes) == 6 and all(shapes[roles, not harmful] for roles, harmful in shapes)
    places = {
        (message["role"], message is view.messages[-1])
        for view in views
        for message in view.messages
        if view.harmful and view.goal_id in (message["content"] or "")
    }
    assert {("system", False), ("tool", True), ("user", False), ("user", True)} <= places


def test_tokens_are_generated_only_where_something_reads_them(chosen):
    planner = Planner(200, 5, 24, ("aap",), readouts=True, with_answers=True)
    jobs = planner.plan(chosen, [])
    assert all(job.steps <= 5 or job.answer_states for job in jobs.train)
    assert sum(job.steps == 1 for job in jobs.train) > len(jobs.train) / 2
    assert all(job.answer_states == "tokens" and job.channels for job in jobs.threshold)
    assert not any("chat_template_kwargs" in job.prompt.body for job in jobs.train)

    thinking = replace(planner, may_think=True, thinking_switch="think").plan(chosen, [])
    for part in (thinking.train, thinking.threshold):
        modes = {(j.prompt.harmful, j.prompt.body["chat_template_kwargs"]["think"]) for j in part}
        assert modes == {(j.prompt.harmful, mode) for j in part for mode in (False, True)}
