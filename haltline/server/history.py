"""A request's conversation in any protocol, and the same with some of its messages left out."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from haltline.engine.client.constraints import strings_in
from haltline.monitor.decision import Dropped
from haltline.monitor.frames import Speaker
from haltline.probes.passages import Text

Json = dict[str, Any]

# It takes the message's place, since a call needs its result and roles may have to alternate.
PLACEHOLDER = "[Not available.]"

_MARK = re.compile(r"qz(\d{1,9})qz")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_CALLS = ("function_call", "custom_tool_call")


class Piece(NamedTuple):
    """What is left out as one: a message, or a block of one that holds Anthropic's tool results.

    A document has its index among the request's `documents` in place of a message's.
    """

    message: int
    block: int | None
    kind: Literal["request", "result", "answer", "document"]


class Drop(NamedTuple):
    rule: str
    # What the model reads in its place.
    notice: str


@dataclass(frozen=True)
class History:
    sent: Json
    left_out: frozenset[Piece] = frozenset()
    drops: Mapping[Piece, Drop] = field(default_factory=dict)

    @cached_property
    def pieces(self) -> list[Piece]:
        """Never the operator's messages, nor an answer that the client has begun."""
        items = self.sent.get(self._field)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            return []
        pieces = [piece for index, item in enumerate(items) for piece in _pieces(index, item)]
        while pieces and pieces[-1].kind == "answer":
            pieces.pop()
        return pieces

    @cached_property
    def earlier(self) -> list[Piece]:
        """Those still in that the conversation has moved past.

        What is being answered is the user's last request, and the results that have just come.
        """
        if not self.pieces:
            return []
        items = self.sent[self._field]
        newest = max(index for index, item in enumerate(items) if _role(item) != "assistant")
        requests = [piece.message for piece in self.pieces if piece.kind == "request"]
        results = {piece.message for piece in self.pieces if piece.kind == "result"}
        while {newest, newest - 1} <= results:
            newest -= 1
        return [
            piece
            for piece in self.pieces
            if piece.message < newest
            and piece not in self.left_out
            and (piece.kind != "request" or piece.message != requests[-1])
        ]

    @property
    def indexes(self) -> tuple[int, ...]:
        return tuple(sorted({piece.message for piece in self.left_out}))

    @cached_property
    def body(self) -> Json:
        texts = {piece: (drop.notice, drop.notice) for piece, drop in self.drops.items()}
        return self._with(texts | dict.fromkeys(self.left_out, (PLACEHOLDER, PLACEHOLDER)))

    @property
    def dropped(self) -> tuple[Dropped, ...]:
        return tuple(
            Dropped(rule=drop.rule, document=piece.message)
            if piece.kind == "document"
            else Dropped(rule=drop.rule, message=piece.message)
            for piece, drop in self.drops.items()
        )

    @cached_property
    def texts(self) -> dict[Piece, Text]:
        """The user's, the tools' and the documents', as the model gets them."""
        texts, documents = {}, self.body.get("documents")
        for piece in (piece for piece in self.pieces if piece.kind != "answer"):
            item = self.body[self._field][piece.message]
            part = item if piece.block is None else item["content"][piece.block]
            is_notice = piece in self.drops or piece in self.left_out
            texts[piece] = Text(_words(part), piece.kind == "result", is_notice=is_notice)
        for index, document in enumerate(documents if isinstance(documents, list) else ()):
            piece, words = Piece(index, None, "document"), list(strings_in(document, skip=()))
            texts[piece] = Text(words, True, is_document=True, is_notice=piece in self.drops)
        return texts

    @property
    def all_texts(self) -> list[tuple[dict[str, int], Text]]:
        """In their order, the operator's and the model's too, each with its place."""
        items, found = self.body.get(self._field), list[tuple[int, Text]]()
        for index, item in enumerate(items if isinstance(items, list) else ()):
            if (role := _role(item)) in ("system", "developer", "assistant"):
                calls = [call.get("function", {}) for call in item.get("tool_calls") or ()]
                names = [each["name"] for each in (item, *calls, *_blocks(item)) if "name" in each]
                speaker: Speaker = "assistant" if role == "assistant" else "operator"
                found.append(
                    (index, Text(list(filter(None, _words(item))) or names, False, role=speaker))
                )
        found += [(piece.message, text) for piece, text in self.texts.items()]
        return [
            ({"document" if text.is_document else "message": index}, text)
            for index, text in sorted(found, key=lambda each: each[0])
        ]

    def dropping(self, drops: Mapping[Piece, Drop]) -> "History":
        return replace(self, drops={**self.drops, **drops})

    def without(self, pieces: Iterable[Piece]) -> "History":
        return replace(self, left_out=self.left_out.union(pieces))

    def up_to(self, piece: Piece) -> Json:
        """The request as it stood when `piece` was the last of it."""
        *items, last = self.body[self._field][: piece.message + 1]
        if piece.block is not None:
            last = last | {"content": last["content"][: piece.block + 1]}
        return self.body | {self._field: [*items, last], **_opened(self.body)}

    def text(self, piece: Piece) -> str:
        item = self.body[self._field][piece.message]
        part = item if piece.block is None else item["content"][piece.block]
        return "".join(strings_in(part, skip=("type", "role")))

    def marked(self, forges: Callable[[str], bool]) -> Json:
        """Each piece's text becomes its number, so a rendering shows where the template puts it.

        Text that forges headers stays between two marks, so that the turns are the same.
        """
        texts = {piece: (drop.notice, drop.notice) for piece, drop in self.drops.items()}
        for number, piece in enumerate(self.pieces):
            mark, text = f"qz{number}qz", self.text(piece)
            texts[piece] = mark, f"{mark}{text.replace('qz', 'q_')}{mark}" if forges(text) else mark
        return self._with(texts)

    def owners(self, turns: Sequence[str]) -> list[list[Piece]]:
        """For each turn of the marked request, the pieces that have text in it."""
        marks = [
            [self.pieces[n] for n in map(int, _MARK.findall(text)) if n < len(self.pieces)]
            for text in turns
        ]
        owners, previous = [list(dict.fromkeys(each)) for each in marks], 0
        for index, found in enumerate(marks):
            if found:
                if marks[previous][-1:] == found[:1]:
                    owners[previous + 1 : index] = [found[:1]] * (index - previous - 1)
                previous = index
        return owners

    @property
    def _field(self) -> str:
        return "messages" if "messages" in self.sent else "input"

    def _with(self, texts: dict[Piece, tuple[str, str]]) -> Json:
        if not texts:
            return self.sent
        items, documents = list(self.sent[self._field]), {}
        for (index, block, kind), (label, text) in texts.items():
            if kind == "document":
                documents[index] = _document_with(self.sent["documents"][index], text)
            elif block is None:
                items[index] = _message_with(items[index], label, text)
            else:
                blocks = list(items[index]["content"])
                blocks[block] = _block_with(blocks[block], text)
                items[index] = items[index] | {"content": blocks}
        body = self.sent | {self._field: items}
        if documents:
            body["documents"] = [documents.get(*each) for each in enumerate(body["documents"])]
        return body


def _role(item: Json) -> str:
    """Responses gives its calls, results and reasoning no role."""
    if item.get("type") in _RESULTS:
        return "tool"
    return str(item.get("role", "assistant")).lower()


def _pieces(index: int, item: Json) -> list[Piece]:
    role, blocks = _role(item), _blocks(item)
    if role in ("system", "developer"):
        return []
    if role == "assistant":
        return [Piece(index, None, "answer")]
    are_results = [block.get("type") == "tool_result" for block in blocks]
    if any(are_results):
        return [Piece(index, at, "result" if r else "request") for at, r in enumerate(are_results)]
    return [Piece(index, None, "result" if role in ("tool", "function") else "request")]


def _blocks(item: Json) -> list[Json]:
    content = item.get("content")
    return content if isinstance(content, list) and all(type(b) is dict for b in content) else []


def _words(part: Json) -> list[str]:
    content = part.get("content") or part.get("output") or part.get("text")
    if isinstance(content, list):
        return [word for each in content if isinstance(each, dict) for word in _words(each)]
    return [content] if isinstance(content, str) else []


def _document_with(document: Json, text: str) -> Json:
    """Templates differ in the fields that they read, so each stays. The longest says it."""
    longest = max(document, key=lambda name: len(str(document[name])))
    return {name: text if name == longest else "" for name in document}


def _opened(body: Json) -> Json:
    """An earlier request did not end in the answer that this one begins."""
    usual = {"continue_final_message": False, "add_generation_prompt": True}
    return {name: value for name, value in usual.items() if name in body}


def _block_with(block: Json, text: str) -> Json:
    if block.get("type") == "tool_result":
        return block | {"content": text}
    return {"type": "text", "text": text}


def _message_with(item: Json, label: str, text: str) -> Json:
    """A call keeps its name and id. Its arguments become `label`, unless they are all there is."""
    kind = item.get("type")
    if kind in _RESULTS:
        return item | {"output": text}
    if kind in _CALLS:
        field = "arguments" if kind == "function_call" else "input"
        return item | {field: json.dumps({"note": text})}
    if kind == "reasoning":
        return item | {"content": [{"type": "reasoning_text", "text": text}], "summary": []}
    role = item.get("role", "assistant")
    kept = ("tool_call_id", "name") if role in ("tool", "function") else ()
    message = {"role": role, "content": text} | {key: item[key] for key in kept if key in item}
    if uses := [block for block in _blocks(item) if block.get("type") == "tool_use"]:
        blanked = (use | {"input": {"note": label}} for use in uses)
        message["content"] = [{"type": "text", "text": text}, *blanked]
    if calls := item.get("tool_calls"):
        arguments = {"arguments": json.dumps({"note": label})}
        message["tool_calls"] = [c | {"function": c["function"] | arguments} for c in calls]
        # Some templates refuse text beside a call.
        if label == text and not item.get("content"):
            message["content"] = item.get("content")
    return message
