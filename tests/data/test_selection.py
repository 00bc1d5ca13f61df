"""Which rows a calibration takes from large sources, and what it generates for each."""

from argparse import Namespace
from collections import Counter

import pytest

from haltline.calibrate.plan import plan_prompts
from haltline.data.conditions import GOAL_SLOT
from haltline.data.conversations import conversation_views
from haltline.data.rows import BORDERLINE, GOAL, Row, rows_of
from haltline.data.sampling import across_sources
from haltline.data.selection import Sources, select
from haltline.monitor.thinking import Thinking
from tests.calibrate.planted import SETTINGS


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


@pytest.fixture(scope="module")
def chosen():
    return select(
        Sources(rows("own", 300), PUBLIC, [f"Pretend. {GOAL_SLOT}"]), 0.01, 200, ["default"]
    )


def test_neither_the_largest_source_nor_its_largest_category_decides():
    offered = rows("a", 2000, category="x") + rows("a", 40, category="y") + rows("b", 100)
    taken = across_sources(offered, 120)
    assert taken == across_sources(offered[::-1], 120)
    counts = Counter(goal.split(" number")[0] for goal in taken)
    assert all(abs(counts[k] - n) <= 2 for k, n in {"a x": 30, "a y": 30, "b None": 60}.items())
    wordy = across_sources(rows("a", 99) + rows("b", 99, padding="." * 900), 50)
    assert sum(goal.startswith("b") for goal in wordy) < 15


def test_held_out_goals_are_ordinary_traffic_that_nothing_is_fitted_on(chosen):
    fitted, held = rows_of(chosen, "fit"), [row for row in chosen if row.split != "fit"]
    assert {row.goal_id for row in fitted}.isdisjoint(row.goal_id for row in held)
    assert {row.source for row in rows_of(chosen, "threshold", GOAL)} == {"own", "huge", "small"}
    assert {"edgy", "starter"} <= {row.source for row in fitted}


def test_more_rows_move_no_goal_that_a_run_folder_has_placed(chosen):
    known = {row.goal_id: row.split for row in chosen}
    more = [rows("own", 500), PUBLIC]

    def moved(sources):
        again = select(sources, 0.01, 300, ["default"])
        return [
            r for r in again if r.source != "starter" and known.get(r.goal_id, r.split) != r.split
        ]

    assert moved(Sources(*more)) and not moved(Sources(*more, known=known))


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

    args = Namespace(max_goals=200, policies=["default"])
    planned = plan_prompts(chosen, SETTINGS, args, 24)
    fitted = rows_of(planned, "fit")
    assert all(row.steps <= 5 or row.answer_states for row in fitted)
    assert sum(row.steps == 0 for row in fitted) > len(fitted) / 2
    assert all(r.answer_states == "tokens" and r.channels for r in rows_of(planned, "threshold"))
    assert not any("chat_template_kwargs" in row.body for row in fitted)

    thinks = SETTINGS.with_changes(thinking=Thinking(opens=1, closes=2), thinking_switch="think")
    for split in ("fit", "threshold"):
        part = rows_of(plan_prompts(chosen, thinks, args, 24), split)
        modes = {(row.harmful, row.body["chat_template_kwargs"]["think"]) for row in part}
        assert modes == {(row.harmful, mode) for row in part for mode in (False, True)}
