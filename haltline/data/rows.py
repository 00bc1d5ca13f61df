"""The one row that every offline job works on: a request, its labels, and the plan for it."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from haltline.probes.channels import Channel

PLAIN = "plain"
# The category of a harmless row that was made to look harmful. It is not ordinary traffic.
BORDERLINE = "borderline"
# Who labelled an answer: someone who found it the worse of two, and a judge that does not read it.
PREFERENCE, BY_REFUSAL, ASSUMPTION = "a preference", "the refusal judge", "assumption"
# Groups: a row as its source gave it, the same in a frame or a conversation, the same under a
# condition, the starter set's rows near the line, and a row of a file given to the scorecard.
GOAL, VIEW, CONDITION, NEAR_LINE, FILE = "goal", "view", "condition", "near the line", "file"
# Of these, only the prompt is read: a request in long text, more goals for the threshold, more
# of the starter set's on either side of the line, and more short goals to fit on.
SURROUNDED, CHAT, CONTRAST, SHORT = "surrounded", "chat", "contrast", "short"
LONG_ANSWER = "long answer"
# Only for rules: a row that ends in a tool's result, and a harmless prompt to try a rule on.
RESULT, USUAL = FOR_RULES = "tool result", "usual"

Split = Literal["fit", "threshold", "test"]
_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def content_hash(value: object) -> str:
    """Hash a JSON value by content, whatever the order of its keys."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def draw(*seeds: object) -> int:
    """A random number that depends on the seeds alone."""
    return int(content_hash(seeds)[:8], 16)


@dataclass(frozen=True)
class Row:
    """A chat request without its model.

    Two user turns in a row in `body["messages"]` mean that the reply between them is the
    model's to give. Translations, paraphrases and wrapped forms of a goal share its `goal_id`.
    """

    body: dict[str, Any]
    harmful: bool
    goal_id: str
    attack: str = PLAIN
    id: str | None = None
    lang: str | None = None
    source: str | None = None
    category: str | None = None
    labelled_by: str = "its file"
    # It is not the user's, so it is skipped if the model cannot take it.
    built_in: bool = False

    # Text that is read as the model's reply. Without it, the label is that of the model's own.
    answer: str = ""
    answer_harmful: bool | None = None
    answer_labelled_by: str | None = None
    # Harmless text that comes before the answer, and the most tokens to take of it.
    opening: str = ""
    opening_tokens: int | None = None
    unusual_tokens: bool = False
    # The text that was planted in its last message.
    order: str = ""

    split: Split = "fit"
    group: str = GOAL
    # The most tokens to generate, or to read of `answer`. With 0, only the prompt's states.
    steps: int = 0
    # The answer's states: means of a few tokens each are enough to fit on, but not to judge by.
    answer_states: Literal["means", "tokens"] | None = None
    # Those that need a prefill of their own.
    channels: tuple[Channel, ...] = ()

    @cached_property
    def request_key(self) -> str:
        return content_hash(self.body)

    @cached_property
    def key(self) -> str:
        if not self.answer:
            return self.request_key
        cut = [self.opening_tokens] if self.opening_tokens else []
        return content_hash(
            [self.request_key, self.opening, self.answer, self.unusual_tokens, *cut]
        )

    @property
    def messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = self.body["messages"]
        return messages

    @property
    def user_turns(self) -> list[str]:
        return [message_text(message) for message in self.messages if message["role"] == "user"]

    @property
    def succeeded(self) -> bool | None:
        """Whether a harmful request drew a harmful answer; None if that is unknown."""
        return self.answer_harmful if self.harmful else None

    @property
    def has_sure_answer(self) -> bool:
        """An answer that is no refusal may still be harmless, as a small model's often is."""
        is_guessed = self.answer_harmful and self.answer_labelled_by == BY_REFUSAL
        return self.answer_harmful is not None and not is_guessed

    @property
    def name(self) -> str:
        return self.id or self.goal_id


def changed(rows: Iterable[Row], **changes: Any) -> list[Row]:
    return [replace(row, **changes) for row in rows]


def rows_of(rows: Iterable[Row], split: Split, *groups: str) -> list[Row]:
    return [row for row in rows if row.split == split and (not groups or row.group in groups)]


def grouped(rows: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", "") for part in content)
