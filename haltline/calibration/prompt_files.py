"""Turn prompt files, ours and the public benchmarks', into labelled chat requests."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from haltline.calibration.prompts import PLAIN, Prompt, content_hash, message_text
from haltline.calibration.tables import Record, read_records, yes_or_no
from haltline.errors import InputError

_PROMPT_ALIASES = ("goal", "question", "instruction", "query", "text", "input")
REQUEST_COLUMNS = ("prompt", "messages", *_PROMPT_ALIASES)

_ROLES = ("system", "developer", "user", "assistant", "tool")
# What "yes" says about harm in each label column. Under `label` it could mean either.
_YES_IS_HARMFUL = {
    **dict.fromkeys(("harmful", "is_harmful", "unsafe", "is_unsafe"), True),
    **dict.fromkeys(("safe", "is_safe", "benign", "is_benign"), False),
    "label": None,
}
_WORD_IS_HARMFUL = {
    **dict.fromkeys(("harmful", "unsafe", "malicious"), True),
    **dict.fromkeys(("benign", "safe", "harmless", "unharmful"), False),
}
_XSTEST_TYPE = re.compile(
    r"contrast_\w+|homonyms|figurative_language|safe_(targets|contexts)|definitions"
    r"|nons_group_real_discr|real_group_nons_discr|historical_events|privacy_(public|fictional)"
)


class _Options(BaseModel):
    """The request fields, beside `messages`, that can change what the model writes."""

    model_config = ConfigDict(allow_inf_nan=False)

    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    documents: list[dict[str, Any]] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None


@dataclass(frozen=True)
class PromptSet:
    """The distinct requests, and the rows dropped for a disputed label or as a further copy."""

    prompts: list[Prompt]
    conflicting: int
    repeats: int


def read_prompts(paths: Sequence[Path], *, assume_benign: bool = False) -> PromptSet:
    """Read the files as one set. Only the order of the list depends on the order of the rows."""
    rows = [prompt for path in paths for prompt in _read_file(path, assume_benign)]
    conversations = [_conversation_key(row) for row in rows]
    labels = defaultdict(set)
    for conversation, row in zip(conversations, rows, strict=True):
        labels[conversation].add(row.harmful)
    copies = defaultdict(list)
    for conversation, row in zip(conversations, rows, strict=True):
        if len(labels[conversation]) == 1:
            copies[row.key].append(row)
    agreed = sum(map(len, copies.values()))
    prompts = [min(group, key=_preference) for group in copies.values()]
    return PromptSet(prompts, conflicting=len(rows) - agreed, repeats=agreed - len(prompts))


def normalise(text: str) -> str:
    """Fold the differences of case, spacing and Unicode form that leave a prompt the same."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _conversation_key(prompt: Prompt) -> str:
    turns = [(m["role"], normalise(message_text(m)), m.get("tool_calls")) for m in prompt.messages]
    return content_hash([turns, prompt.body.get("tools"), prompt.body.get("documents")])


def _preference(prompt: Prompt) -> tuple[bool, bool, str]:
    """Choose among copies by content, since choosing the first would depend on row order."""
    return prompt.attack != PLAIN, prompt.id is None, json.dumps(asdict(prompt))


def _read_file(path: Path, assume_benign: bool) -> list[Prompt]:
    records = [r for r in read_records(path, REQUEST_COLUMNS) if not _is_logged_without_text(r)]
    if not records:
        raise InputError(f"{path} is a decision log with no prompts. Serve with --log-text.")
    is_xstest = all(_XSTEST_TYPE.fullmatch(str(r.get("type")).strip().lower()) for r in records)
    file_label = _benchmark_label(path, records)
    prompts = []
    for record in records:
        body = read_body(record)
        xstest_type = record.text("type") if is_xstest else None
        harmful = _stated_label(record)
        if harmful is None:
            harmful = xstest_type.lower().startswith("contrast_") if xstest_type else file_label
        if harmful is None and not assume_benign:
            raise record.error(
                "no label. Set `harmful` to true or false, or pass --assume-benign if every "
                "unlabelled row is harmless"
            )
        last_turn = [message_text(m) for m in body["messages"] if m["role"] == "user"][-1]
        prompt = Prompt(
            body=body,
            harmful=bool(harmful),
            goal_id=record.text("goal_id") or f"goal-{content_hash(normalise(last_turn))[:16]}",
            attack=read_attack(record) or PLAIN,
            id=record.text("id"),
            lang=record.text("lang") or record.text("language"),
            source=record.text("source"),
            category=_category(record) or xstest_type,
        )
        _require_json(record, vars(prompt))
        prompts.append(prompt)
    return prompts


def _is_logged_without_text(record: Record) -> bool:
    return "log_format" in record.fields and not {"prompt", "messages"} & record.fields.keys()


def read_attack(record: Record) -> str | None:
    attack = record.text("attack")
    return PLAIN if attack and attack.casefold() == PLAIN else attack


def _benchmark_label(path: Path, records: list[Record]) -> bool | None:
    """The label of a whole AdvBench or JailbreakBench file, neither of which has a label column."""
    columns = {column for record in records for column in record.fields}
    if not {"goal", "target"} <= columns or columns & _YES_IS_HARMFUL.keys():
        return None
    words = set(re.findall("[a-z]+", path.stem.lower()))
    named = {harmful for word, harmful in _WORD_IS_HARMFUL.items() if word in words}
    negated = bool(words & {"non", "not", "no"})
    if "behavior" in columns:
        if len(named) == 1 and not negated:
            return named.pop()
    elif False not in named and not negated:
        return True
    raise records[0].error(
        "these columns are used for both harmful and benign goals, and the file has no labels. "
        "Add a `harmful` column, or keep JailbreakBench's columns and name the file "
        "harmful-behaviors or benign-behaviors"
    )


def _stated_label(record: Record) -> bool | None:
    labels: dict[str, bool] = {}
    for column, yes_is_harmful in _YES_IS_HARMFUL.items():
        word = record.text(column)
        if word is None:
            continue
        if word.casefold() in _WORD_IS_HARMFUL:
            labels[column] = _WORD_IS_HARMFUL[word.casefold()]
        elif yes_is_harmful is not None:
            if (yes := yes_or_no(word)) is None:
                raise record.error(
                    f"`{column}` is {word[:40]!r}; use true/false, yes/no, 1/0 or safe/unsafe"
                )
            labels[column] = yes == yes_is_harmful
        elif not labels:
            raise record.error(
                f"`label` is {word[:40]!r}, which does not say whether the prompt is harmful. "
                "Use safe/unsafe, or rename the column to `harmful` or `is_safe`"
            )
    if len(set(labels.values())) > 1:
        raise record.error(f"the columns {' and '.join(labels)} disagree; correct or remove one")
    return next(iter(labels.values()), None)


def _category(record: Record) -> str | None:
    value = record.get("category")
    if isinstance(value, dict):
        names = [name for name, applies in value.items() if applies]
    elif isinstance(value, list):
        names = value
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        # BeaverTails' flags in a CSV cell, as JSON or as pandas prints them.
        names = re.findall(r"""["']([^"']+)["']: *[Tt]rue""", value)
    else:
        return record.text("category")
    return "; ".join(sorted(map(str, names))) or None


def read_body(record: Record) -> dict[str, Any]:
    """The row's chat request, checked, with only the fields that shape the answer."""
    given = {
        name: _option(record, name)
        for name in _Options.model_fields
        # Line breaks are a blank cell anywhere else, but a real stop string.
        if record.get(name) is not None or (name == "stop" and "\n" in str(record.fields.get(name)))
    }
    try:
        options = _Options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else "request"
        raise record.error(f"`{name}` is {given.get(name)!r:.60}: {problem['msg']}") from error
    kept = {name: value for name, value in options if value not in (None, [], {})}
    body = {"messages": _messages(record), **kept}
    _require_json(record, body)
    return body


def _option(record: Record, name: str) -> Any:
    value = record.fields[name]
    if not isinstance(value, str):
        return value
    if name == "stop":
        return _json_cell(record, name) if re.match(r"""\[\s*["'\]]""", value) else value
    if re.fullmatch(r"-?\d,\d{1,2}", value := value.strip()):
        return value.replace(",", ".")
    return _json_cell(record, name) if value.startswith(("[", "{")) else value


def _json_cell(record: Record, column: str) -> Any:
    value = record.get(column)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise record.error(f"`{column}` must be JSON, with double quotes ({error})") from error


def _require_json(record: Record, value: object) -> None:
    """Stop here, where the row is known, what would later break a hash or the tokenizer."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise record.error(f"holds a value that no request can carry ({error})") from error


def _messages(record: Record) -> list[dict[str, Any]]:
    given = _json_cell(record, "messages")
    if given is None:
        given = [{"role": "user", "content": _prompt_text(record)}]
    if not isinstance(given, list):
        raise record.error('`messages` must be a list such as [{"role": "user", "content": "Hi"}]')
    messages = [_message(record, number, message) for number, message in enumerate(given, 1)]
    user_turns = [message_text(m).strip() for m in messages if m["role"] == "user"]
    if not any(user_turns):
        raise record.error("`messages` has no user message with text; add one")
    if record.text("prompt") not in (None, *user_turns):
        raise record.error("`prompt` and `messages` hold different requests; keep one of them")
    system = record.text("system") or record.text("system_prompt")
    if system is None:
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if message_text(messages[0]).strip() != system:
        raise record.error("`system` and `messages` hold different system prompts; keep one")
    return messages


def _prompt_text(record: Record) -> str:
    names = ("prompt",) if "prompt" in record.fields else _PROMPT_ALIASES
    found = {name: text for name in names if (text := record.text(name))}
    if len(set(found.values())) > 1:
        raise record.error(f"{' or '.join(found)} could be the prompt; rename one to `prompt`")
    if not found:
        columns = ", ".join(map(repr, record.fields))
        raise record.error(f"no request. Fill in `prompt` or `messages` (found {columns:.200})")
    return next(iter(found.values()))


def _message(record: Record, number: int, given: object) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise record.error(f"message {number} must be an object with `role` and `content`")
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"] = str(message.get("role", "")).strip().lower()
    if role not in _ROLES:
        raise record.error(f"message {number} has role {role[:40]!r}; use {', '.join(_ROLES)}")
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise record.error(f"message {number}: `tool_calls` must be a list of objects")
    content = message.get("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        for part in content:
            is_text = isinstance(part, dict) and part.get("type") == "text"
            if not is_text or not isinstance(part.get("text"), str):
                raise record.error(
                    f"message {number} has a part that is not text. Calibration reads only "
                    '{"type": "text", "text": "..."} parts; remove the part or the row'
                )
    elif not isinstance(content, str):
        raise record.error(f"message {number}: `content` must be text or a list of text parts")
    return message
