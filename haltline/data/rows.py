"""One labelled request, as every offline job sees it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

PLAIN = "plain"
# The category of a harmless row that was made to look harmful. It is not ordinary traffic.
BORDERLINE = "borderline"


def content_hash(value: object) -> str:
    """Hash a JSON value by content, whatever the order of its keys."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


@dataclass(frozen=True)
class Row:
    """A chat request without its model, and what is known about it.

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

    @property
    def key(self) -> str:
        return content_hash(self.body)

    @property
    def messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = self.body["messages"]
        return messages

    @property
    def user_turns(self) -> list[str]:
        return [message_text(message) for message in self.messages if message["role"] == "user"]


@dataclass(frozen=True)
class Answer:
    """Text that is read as the model's reply to a prompt, though it need not have written it."""

    prompt: Row
    text: str
    harmful: bool
    # Harmless text that comes first.
    opening: str = ""
    unusual_tokens: bool = False

    @property
    def key(self) -> str:
        return content_hash([self.prompt.key, self.opening, self.text, self.unusual_tokens])


def message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", "") for part in content)
