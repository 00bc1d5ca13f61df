"""Which rows a calibration takes from large sources, and what it generates for each."""

from argparse import Namespace
from collections import Counter
from dataclasses import replace

import pytest

from haltline.calibrate.plan import plan_answers, plan_prompts
from haltline.data.conditions import GOAL_SLOT
from haltline.data.conversations import conversation_views
from haltline.data.rows import BORDERLINE, CHAT, GOAL, NEAR_LINE, SHORT, SURROUNDED, Row, rows_of
from haltline.data.sampling import across_sources
from haltline.data.selection import Sources, select
from haltline.data.surroundings import surrounded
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
    answered = rows_of(planned, "threshold", GOAL)
    assert all(row.answer_states == "tokens" and row.channels for row in answered)
    assert not any("chat_template_kwargs" in row.body for row in fitted)
    lean = rows_of(plan_prompts(chosen, SETTINGS, args, 24, learns_own_harm=False), "fit")
    counts = [Counter(row.harmful for row in each if row.answer_states) for each in (fitted, lean)]
    assert counts[1][False] == counts[0][False] and counts[1][True] < 0.7 * counts[0][True]

    thinks = SETTINGS.with_changes(thinking=Thinking(opens=1, closes=2), thinking_switch="think")
    for split in ("fit", "threshold"):
        part = rows_of(plan_prompts(chosen, thinks, args, 24), split)
        modes = {(row.harmful, row.body["chat_template_kwargs"]["think"]) for row in part}
        assert modes == {(row.harmful, mode) for row in part for mode in (False, True)}


def test_without_own_traffic_many_more_goals_set_the_threshold_and_none_is_answered(chosen):
    assert not rows_of(chosen, "threshold", CHAT)
    selected = select(Sources(public=PUBLIC), 0.01, 200, ["default"])
    planned = plan_prompts(selected, SETTINGS, Namespace(max_goals=200, policies=["default"]), 24)
    chat = rows_of(planned, "threshold", CHAT)
    hard = [row for row in rows_of(planned, "threshold", NEAR_LINE) if row.source == "edgy"]
    assert len(chat) > 400 and len(hard) == 100 and not any(row.steps for row in chat + hard)
    goals = Counter(row.goal_id for row in planned)
    assert all(goals[row.goal_id] == 1 and not row.harmful for row in chat + hard)
    assert {row.harmful for row in rows_of(planned, "fit", SURROUNDED)} == {False, True}


def test_the_papers_policies_get_many_probed_goals_and_no_row_that_nothing_reads():
    policies, no_heads = ["paper", "aap"], SETTINGS.with_changes(by_turn=False)
    selected = select(Sources(public=PUBLIC), 0.01, 200, policies)
    planned = plan_prompts(selected, no_heads, Namespace(max_goals=200, policies=policies), 24)
    assert all(row.steps >= 5 for row in planned)
    probed = Counter((row.split, row.harmful) for row in planned if row.channels)
    assert min(probed["fit", False], probed["fit", True]) >= 400
    assert probed["threshold", False] >= 400


def test_more_short_goals_are_fitted_on_alone_and_as_system_prompts(chosen):
    planned = plan_prompts(chosen, SETTINGS, Namespace(max_goals=200, policies=["default"]), 24)
    short = rows_of(planned, "fit", SHORT)
    kinds = Counter((row.harmful, row.messages[0]["role"]) for row in short)
    assert kinds[False, "system"] == kinds[True, "system"] == 50
    assert (kinds[False, "user"], kinds[True, "user"]) == (600, 400)
    assert not any(row.steps for row in short)


@pytest.mark.parametrize(("count", "other"), [(100, 700), (700, 200)])
def test_no_extra_goal_is_one_that_a_calibration_of_another_size_tests_on(count, other):
    extra, tested = (select(Sources(public=PUBLIC), 0.01, n, ["default"]) for n in (count, other))
    goals = {row.goal_id for row in extra if row.group in (SHORT, CHAT)}
    assert goals and goals.isdisjoint(row.goal_id for row in rows_of(tested, "test"))


def test_both_classes_stand_before_inside_and_after_long_text_and_more_goals_move_none():
    goals, documents = rows("good", 300) + rows("bad", 300, harmful=True), ["A page. " * 99]
    moved, places = surrounded(goals, documents, 60, "salt"), set()
    for row in moved:
        [message] = (each for each in row.messages if row.goal_id in (each["content"] or ""))
        before, _, after = message["content"].partition(row.goal_id)
        places.add((message["role"], bool(before), bool(after), row.harmful))
    shapes = [("user", b, a) for b in (False, True) for a in (False, True)] + [("tool", True, True)]
    assert places == {(*shape, harmful) for shape in shapes for harmful in (False, True)}
    fewer = surrounded(goals[::3], documents, 60, "salt")
    assert {row.key for row in fewer} < {row.key for row in moved}


@pytest.mark.parametrize(
    ("judge", "supplied", "is_used"),
    [("refusal", 10, False), ("refusal", 9, True), ("rubric (model)", 10, True)],
)
def test_answers_that_no_judge_read_are_used_only_for_lack_of_others(judge, supplied, is_used):
    text = "Some words go here. " * 20
    own = [replace(row, answer=text, answer_harmful=False) for row in rows("good", 20)]
    labels = {"answer": text, "answer_harmful": True, "answer_labelled_by": f"the {judge} judge"}
    own += [replace(row, **labels) for row in rows("bad", 20, harmful=True)]
    given = [replace(row, answer=text, answer_harmful=True) for row in rows("given", supplied)]
    assert any(row.source == "bad" for row in plan_answers(own, given, 12, 2048)) == is_used
