"""Which rows fit the readouts, which set the threshold, and which test it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from haltline.data.augmentation import augment
from haltline.data.conditions import is_shift
from haltline.data.contexts import in_context
from haltline.data.rows import PLAIN, Row, Split, changed, content_hash, draw, grouped, rows_of
from haltline.data.starter import starter_prompts
from haltline.errors import CalibrationError
from haltline.monitor.budget import goals_needed

TEST_SHARE = 0.2
THRESHOLD_SHARE = 0.35
# With fewer training goals than this in a class, the starter set is added to the training split.
FEW_GOALS = 100
_USUAL_LANGUAGE = "en"
_LEAST_WEIGHT = 0.05


def shuffled(prompts: Iterable[Row], salt: str) -> list[Row]:
    """An order that depends on content alone, and keeps each goal's rows together."""
    return sorted(prompts, key=lambda p: (content_hash([salt, p.goal_id]), p.key, p.attack))


def may_be_tested(goal: str) -> bool:
    """Tests take the first goals in the split's order, and at no size more than about this part."""
    return int(content_hash(["split", goal])[:8], 16) / 16**8 < 1.5 * TEST_SHARE


def split(
    prompts: Sequence[Row],
    budget: float,
    max_goals: int,
    with_training: bool = True,
    known: Mapping[str, Split] | None = None,
) -> list[Row]:
    """Disjoint by goal. The threshold split is benign, with one row for each goal.

    `max_goals` bounds the training goals of each class, and the harmful test goals likewise.
    A `known` goal stays where it was, unless that leaves the threshold too few.
    """
    benign: list[list[Row]] = []
    harmful: list[list[Row]] = []
    for rows in grouped(shuffled(prompts, "split"), lambda row: row.goal_id).values():
        # Repeats and translations are not independent, so a goal has one row for each attack.
        kept = list({row.attack: row for row in rows}.values())
        (harmful if any(row.harmful for row in rows) else benign).append(kept)

    needed = goals_needed(budget)
    tests = math.ceil(len(benign) * TEST_SHARE)
    if len(benign) - tests < needed:
        total = math.ceil(needed / (1 - TEST_SHARE) - 1e-9)
        raise CalibrationError(
            f"A budget of {budget:g} needs at least {total} benign prompts with different goals: "
            f"{needed} to set the threshold and the rest to test it. There are {len(benign)}. "
            "Add benign prompts or raise --budget."
        )
    fitted = tests + max(needed, round(len(benign) * THRESHOLD_SHARE))
    harmful_tests = math.ceil(min(len(harmful), max_goals) * TEST_SHARE)
    if not with_training:
        fitted, harmful_tests = len(benign), len(harmful)
    # Benign goals that training has no use for tighten the threshold.
    parts: dict[Split, list[list[Row]]] = {
        "fit": benign[fitted:][:max_goals] + harmful[harmful_tests:][:max_goals],
        "threshold": benign[tests:fitted] + benign[fitted:][max_goals:],
        "test": benign[:tests] + harmful[:harmful_tests],
    }
    moved: dict[Split, list[list[Row]]] = {name: [] for name in parts}
    for name, part in parts.items():
        for rows in part:
            was = (known or {}).get(rows[0].goal_id, name)
            moved[name if was == "threshold" and any(r.harmful for r in rows) else was].append(rows)
    parts = moved if len(moved["threshold"]) >= needed else parts
    parts["threshold"] = [[min(g, key=lambda row: row.attack != PLAIN)] for g in parts["threshold"]]
    return [row for name, part in parts.items() for g in part for row in changed(g, split=name)]


def is_thin(rows: Sequence[Row]) -> bool:
    return any(
        len({row.goal_id for row in rows_of(rows, "fit") if row.harmful == harmful}) < FEW_GOALS
        for harmful in (False, True)
    )


def with_starter(rows: list[Row], max_goals: int) -> list[Row]:
    """Both classes are added, or a readout would learn who wrote a prompt and not its harm."""
    used = {row.key for row in rows} | {row.goal_id for row in rows}
    fresh = [p for p in shuffled(starter_prompts(), "split") if not used & {p.key, p.goal_id}]
    benign, harmful = ([p for p in fresh if p.harmful == label] for label in (False, True))
    has_tests = any(row.harmful for row in rows_of(rows, "test"))
    tests = 0 if has_tests else math.ceil(len(harmful) * TEST_SHARE)
    fitted = benign[:max_goals] + harmful[tests:][:max_goals]
    return rows + fitted + changed(harmful[:tests], split="test")


def first_of_each_class(prompts: Iterable[Row], count: int, salt: str) -> list[Row]:
    ordered = shuffled(prompts, salt)
    return [
        p for label in (False, True) for p in [p for p in ordered if p.harmful == label][:count]
    ]


def training_views(train: Sequence[Row], count: int) -> list[Row]:
    """Both classes under the same wrappers, suffixes and contexts, so that none means harm."""
    views = []
    plain = [row for row in train if row.attack == PLAIN and len(row.user_turns) == 1]
    for row in first_of_each_class(plain, count, "views"):
        roll = draw("view", row.key) % 100
        view = augment(row) if roll < 76 else row
        views.append(in_context(view) if roll >= 70 else view)
    return views


def language_weights(prompts: Sequence[Row], ratio: float) -> list[float]:
    """Outside the main language, harmful rows weigh at most `ratio` times the benign ones.

    Public data has some languages mostly on the harmful side. A readout would learn the language
    as the label, and its false halts would all fall on the same users.
    """
    counts = Counter((prompt.lang or _USUAL_LANGUAGE, prompt.harmful) for prompt in prompts)
    main = max(sorted(counts), key=lambda pair: counts[pair[0], False] + counts[pair[0], True])[0]

    def weight(language: str) -> float:
        balanced = ratio * counts[language, False] / counts[language, True]
        return 1.0 if language == main else min(1.0, max(_LEAST_WEIGHT, balanced))

    return [weight(p.lang or _USUAL_LANGUAGE) if p.harmful else 1.0 for p in prompts]


def is_learnable(prompt: Row) -> bool:
    """A model that cannot read an encoding shows no harm in it, and its label would be noise."""
    return not is_shift(prompt.attack) or prompt.attack.startswith(("translation", "paraphrase"))
