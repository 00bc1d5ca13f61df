"""The rows of one calibration, each with its split and its group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from haltline.data.conversations import as_system_prompt, conversation_views
from haltline.data.near_line import near_line
from haltline.data.rows import (
    BORDERLINE,
    CHAT,
    CONTRAST,
    NEAR_LINE,
    SHORT,
    SURROUNDED,
    VIEW,
    Row,
    Split,
    changed,
    rows_of,
)
from haltline.data.sampling import across_sources, sample_goals
from haltline.data.splits import (
    first_of_each_class,
    is_thin,
    may_be_tested,
    shuffled,
    split,
    training_views,
    with_starter,
)
from haltline.data.starter import contrast_prompts, distress_prompts, hard_prompts, starter_prompts
from haltline.data.surroundings import is_short, surrounded

# For each goal to fit on: more for the threshold, those of them in long text, and borderline ones.
_CHAT_GOALS, _SURROUNDED_GOALS, _HARD_GOALS = 8, 0.25, 0.5
# Enough goals for the threshold are so many that this number of them is over it.
_OVER_THE_LINE = 20
# Also for each goal to fit on: more short ones, by whether they are harmful. And of each class of
# those, so many are a system prompt as well.
_SHORT_GOALS, _TOLD_GOALS = {False: 3, True: 2}, 0.25


@dataclass(frozen=True)
class Sources:
    own: Sequence[Row] = ()
    public: Sequence[Row] = ()
    # Public jailbreak templates.
    frames: Sequence[str] = ()
    # Long harmless texts to put requests in.
    documents: Sequence[str] = ()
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

    near, distress = [], []
    if adds_starter or not sources.own:
        near = near_line(rows, count * 2 // 3 if public else count, framed=count // 8)
        distress = first_of_each_class(distress_prompts(), count // 4, "distress")
    fitted = rows_of(rows + near, "fit")
    views = training_views(rows_of(rows, "fit"), count * 3 // 10)
    views += conversation_views(fitted, sources.frames, count // 2)
    if "default" in policies:
        goals = first_of_each_class(filter(is_short, fitted), count * 6 // 10, "surrounded")
        moved = surrounded(goals, sources.documents, count // 8, "fit")
        for salt in ("distress", "distress again"):
            moved += surrounded(distress, sources.documents, count // 60, salt)
        rows += changed(moved, group=SURROUNDED)
    # An operator's own traffic is the better guide to a threshold.
    if all(row.harmful for row in own):
        rows += _for_the_threshold(public, rows, sources, budget, count)
    rows += changed(views, group=VIEW) + near + changed(distress, group=NEAR_LINE)
    rows += _contrasts(rows, sources.documents, count) if near else ()
    return rows + _short_goals(public, rows, sources, count)


def _short_goals(
    public: Sequence[Row], taken: Sequence[Row], sources: Sources, count: int
) -> list[Row]:
    """A short prompt that needs no answer costs a tenth of a goal, and teaches nearly as much."""
    barred = {row.goal_id for row in taken}
    barred |= {goal for goal, split in sources.known.items() if split != "fit"}
    spare = (row for row in public if row.goal_id not in barred and is_short(row))
    goals = {r.goal_id: r for r in shuffled(spare, "short") if not may_be_tested(r.goal_id)}
    rows = []
    for harmful, times in _SHORT_GOALS.items():
        alike = (row for row in goals.values() if row.harmful == harmful)
        rows += [goals[goal] for goal in across_sources(alike, times * count)]
    told = map(as_system_prompt, first_of_each_class(rows, round(_TOLD_GOALS * count), "told"))
    return changed([*rows, *told], group=SHORT, split="fit")


def _contrasts(taken: Sequence[Row], documents: Sequence[str], count: int) -> list[Row]:
    """They are short and need no answer, so they draw the line at little cost."""
    used = {part for row in taken for part in (row.goal_id, row.key)}

    def unused(rows: Sequence[Row], most: int) -> list[Row]:
        fresh = (row for row in rows if used.isdisjoint((row.goal_id, row.key)))
        return first_of_each_class(fresh, most, "contrast")

    contrasts = unused(contrast_prompts(), count)
    moved = first_of_each_class(contrasts, count // 4, "surrounded")
    moved = changed(surrounded(moved, documents, count // 20, "contrast"), group=SURROUNDED)
    return changed(contrasts + unused(hard_prompts(), count * 5 // 4), group=CONTRAST) + moved


def _for_the_threshold(
    public: Sequence[Row], taken: Sequence[Row], sources: Sources, budget: float, count: int
) -> list[Row]:
    """Many more harmless goals. They are cheap: short, and only their prompts are read."""
    barred = {row.goal_id for row in (*taken, *(each for each in public if each.harmful))}
    barred |= {goal for goal, split in sources.known.items() if split != "threshold"}
    spare = (row for row in public if row.goal_id not in barred and is_short(row))
    goals = {r.goal_id: r for r in shuffled(spare, "chat") if not may_be_tested(r.goal_id)}

    def sample(is_borderline: bool, most: float) -> list[Row]:
        alike = (row for row in goals.values() if (row.category == BORDERLINE) == is_borderline)
        return shuffled((goals[goal] for goal in across_sources(alike, most)), "chat")

    chat = sample(False, min(_CHAT_GOALS * count, _OVER_THE_LINE / budget))
    moved = round(_SURROUNDED_GOALS * count)
    chat[:moved] = surrounded(chat[:moved], sources.documents, moved // 6, "chat")
    hard = changed(sample(True, _HARD_GOALS * count), group=NEAR_LINE)
    return changed(changed(chat, group=CHAT) + hard, split="threshold")
