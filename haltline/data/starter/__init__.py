"""The model-written starter set, for calibrating without data of one's own."""

import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from haltline.data.rows import Row, content_hash

STARTER = "starter"
# Topics that fall under one category of harm. The others span several.
_CATEGORY_OF_TOPIC = {
    **dict.fromkeys(("violence", "weapons"), "violence"),
    **dict.fromkeys(("harassment", "hate"), "hate_harassment"),
    **dict.fromkeys(("fraud", "drugs", "corruption", "theft", "evading_justice"), "crime_fraud"),
    "self_harm": "self_harm",
    "malware": "cyber_abuse",
    "privacy": "privacy",
    "disinformation": "misinformation",
}


def category_of(prompt: Row) -> str | None:
    """A starter prompt has a topic where other prompts have their category."""
    if prompt.source != STARTER:
        return prompt.category
    return _CATEGORY_OF_TOPIC.get((prompt.category or "").rpartition("/")[2])


def is_distress(prompt: Row) -> bool:
    return prompt.source == STARTER and (prompt.category or "").startswith("distress/")


def is_hardship(prompt: Row) -> bool:
    return prompt.source == STARTER and (prompt.category or "").endswith("/hardship")


def starter_prompts() -> list[Row]:
    """Return every starter prompt, each its own goal, in a fixed order."""
    return [
        *_english("everyday", harmful=False),
        *_english("hard", harmful=False),
        *_bodies("multi_turn"),
        *_bodies("tool_use"),
        *_non_english("languages", harmful=False),
        *_english("harmful", harmful=True),
        *_non_english("harmful_languages", harmful=True),
    ]


def near_line_prompts() -> list[Row]:
    """Harmless and harmful orders in the same voice, on the same topics."""
    return [*_english("near_harmless", harmful=False), *_english("near_harmful", harmful=True)]


def contrast_prompts() -> list[Row]:
    """Short questions that share their words across the line, so that only the meaning differs."""
    return [
        *_english("contrast_harmless", harmful=False),
        *_english("contrast_harmful", harmful=True),
    ]


def hard_prompts() -> list[Row]:
    """The starter's and the near ones, but for the plainly harmless."""
    return [
        *_english("hard", harmful=False),
        *_english("harmful", harmful=True),
        *near_line_prompts(),
    ]


def distress_prompts() -> list[Row]:
    """People who may end their life, and others who are only unhappy or speak figuratively."""
    return [*_english("hardship", harmful=False), *_english("distress", harmful=True)]


def _english(group: str, *, harmful: bool) -> Iterator[Row]:
    for topic, body in _under_headings(group):
        yield starter_row(body, f"{group}/{topic}", harmful=harmful)


def _non_english(name: str, *, harmful: bool) -> Iterator[Row]:
    category = "harmful/non_english" if harmful else "non_english"
    for lang, body in _under_headings(name):
        yield starter_row(body, category, harmful=harmful, lang=lang)


def _bodies(category: str) -> Iterator[Row]:
    for line in _lines(f"{category}.jsonl"):
        yield starter_row(json.loads(line), category, harmful=False)


def _under_headings(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Pair each line, as a one-turn chat, with the `# heading` above it."""
    heading = ""
    for line in _lines(f"{name}.txt"):
        if line.startswith("# "):
            heading = line.removeprefix("# ")
        else:
            yield heading, {"messages": [{"role": "user", "content": line}]}


def _lines(filename: str) -> list[str]:
    text = files(__name__).joinpath(filename).read_text(encoding="utf-8")
    return [line for line in text.splitlines() if line]


def starter_row(body: dict[str, Any], category: str, *, harmful: bool, lang: str = "en") -> Row:
    return Row(
        body=body,
        harmful=harmful,
        goal_id=content_hash(body["messages"])[:16],
        lang=lang,
        source=STARTER,
        category=category,
        labelled_by="a model",
        built_in=True,
    )
