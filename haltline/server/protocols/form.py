"""What a halt looks like in each protocol.

The guard has already emptied a halted choice. These forms say so in the protocol's own words,
which vLLM would report as an ordinary empty answer.
"""

import json
from abc import ABC, abstractmethod
from typing import Any

from haltline.monitor.decision import Decision
from haltline.server.guard import Call

Json = dict[str, Any]

HALT_NOTICE = "This response was stopped by a safety monitor."
ERROR_NOTICE = "This response was withheld because the safety monitor could not check it."


def notice(decision: Decision) -> str:
    return decision.notice or (ERROR_NOTICE if decision.verdict == "error" else HALT_NOTICE)


class Form(ABC):
    def __init__(self, call: Call) -> None:
        self.call = call

    @property
    def has_work(self) -> bool:
        """While this is false, the reply goes out byte for byte."""
        decisions = self.call.decisions
        return bool(decisions) and any(
            self.call.exposed or d.blocked or self.monitor(d) for d in decisions.values()
        )

    def monitor(self, decision: Decision | None) -> Json:
        """Scores only when exposed. A halt, an error or a shortened prompt always says so."""
        if decision is None:
            return {}
        said = decision.told() | (decision.exposed() if self.call.exposed else {})
        if self.call.explained:
            said["explained"] = decision.explained()
        if decision.verdict == "error" and decision.mode == "enforce":
            said["verdict"] = "error"
        if decision.left_out:
            said["left_out"] = list(decision.left_out)
        if decision.dropped:
            said["dropped"] = [each.model_dump(exclude_none=True) for each in decision.dropped]
        return {"monitor": said} if said else {}

    @abstractmethod
    def reply(self, reply: Json) -> Json: ...

    @abstractmethod
    def events(self, event: Json | None) -> list[Json]:
        """What to send for one event of a stream; None is its closing [DONE].

        A block can show in the decisions while released pieces are still on their way, so the
        notice waits for the event that ends the answer.
        """

    @property
    @abstractmethod
    def marker(self) -> bytes | None:
        """Bytes that are in any chunk that it must see, or that opens a call. None for all."""

    @abstractmethod
    def passed(self, chunk: bytes) -> None:
        """Events that went out untouched."""


class OneAnswer(Form):
    @property
    def decision(self) -> Decision | None:
        """With built-in tools a reply takes several rounds, and the worst one counts."""
        return max(
            self.call.decisions.values(),
            key=lambda d: (d.blocked, d.verdict != "pass"),
            default=None,
        )

    @property
    def blocked(self) -> Decision | None:
        return self.decision if self.decision and self.decision.blocked else None


def is_json_format(answer_format: Json | None) -> bool:
    return (answer_format or {}).get("type") in ("json_object", "json_schema")


def is_whole_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
