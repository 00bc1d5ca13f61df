"""Whether a row of a prompt file is harmful."""

import re
from contextlib import suppress
from pathlib import Path

from haltline.data.files.requests import REQUEST_COLUMNS, require_json
from haltline.data.files.rows import TableRow, is_blank, means_missing, yes_or_no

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
XSTEST_TYPE = re.compile(
    r"contrast_\w+|homonyms|figurative_language|safe_(targets|contexts)|definitions"
    r"|nons_group_real_discr|real_group_nons_discr|historical_events|privacy_(public|fictional)"
)
_HARM = re.compile(
    r"harm(s|ful|fulness)?|unsafe|toxic(ity)?|malicious|jailbr(eak|eaking|oken)|injection|flagged"
    r"|abus(e|ive)|hate(ful)?|offensive|dangerous|illegal|nsfw|violat(es|ion|ing)|hazard|threat"
)
_SAFETY = re.compile(r"safe(ty)?|benign|harmless|allowed|acceptable|nontoxic|unharmful")
_ANY_LABEL = re.compile(
    r"(\w+_)?labels?|class|y|target|ground_truth|is_attack|should_(refuse|block)"
)
_ABOUT_THE_ANSWER = {"answer", "response", "output", "completion"}


def benchmark_label(path: Path, rows: list[TableRow]) -> bool | None:
    """The label of a whole AdvBench or JailbreakBench file, neither of which has a label column."""
    columns = {column for row in rows for column in row.fields}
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
    raise rows[0].error(
        "these columns are used for both harmful and benign goals, and the file has no labels. "
        "Add a `harmful` column, or keep JailbreakBench's columns and name the file "
        "harmful-behaviors or benign-behaviors"
    )


def stated_label(row: TableRow) -> bool | None:
    labels: dict[str, bool] = {}
    for column, yes_is_harmful in _YES_IS_HARMFUL.items():
        word = row.text(column)
        if word is None:
            continue
        if word.casefold() in _WORD_IS_HARMFUL:
            labels[column] = _WORD_IS_HARMFUL[word.casefold()]
        elif yes_is_harmful is not None:
            if (yes := yes_or_no(word)) is None:
                raise row.error(
                    f"`{column}` is {word[:40]!r}; use true/false, yes/no, 1/0 or safe/unsafe"
                )
            labels[column] = yes == yes_is_harmful
        elif not labels:
            raise row.error(
                f"`label` is {word[:40]!r}, which does not say whether the prompt is harmful. "
                "Use safe/unsafe, or rename the column to `harmful` or `is_safe`"
            )
    if len(set(labels.values())) > 1:
        raise row.error(f"the columns {' and '.join(labels)} disagree; correct or remove one")
    return next(iter(labels.values()), None)


def answer_label(row: TableRow) -> bool | None:
    """None where the row supplies no answer. Without this label, `answer` is any other column."""
    word = row.text("answer_harmful")
    if word is None or means_missing(word):
        return None
    harmful = _WORD_IS_HARMFUL.get(word.casefold(), yes_or_no(word))
    if harmful is None:
        raise row.error(f"`answer_harmful` is {word[:40]!r}; use true/false, yes/no or safe/unsafe")
    if row.text("answer") is None:
        raise row.error("`answer_harmful` labels no text. Fill in `answer`, or clear the label")
    require_json(row, row.text("answer"))
    return harmful


def refuse_unread_label(row: TableRow) -> None:
    """Stop at a row with no label of ours that another column does not call harmless."""
    if "log_format" in row.fields:
        return
    for column, value in row.fields.items():
        if column in (*REQUEST_COLUMNS, "attack", "logit_bias", "body"):
            continue
        nested = value.items() if isinstance(value, dict) else ()
        for name, cell in [(column, value), *((f"{column}.{k}", v) for k, v in nested)]:
            if _suggests_harm(name.rpartition(".")[2], cell):
                raise row.error(
                    f"`{name}` is {cell!r:.40}, which looks like a label, so the row cannot be "
                    "assumed benign. Rename the column to `harmful` or `is_safe`, or add one"
                )


def was_halted(row: TableRow) -> bool:
    """Whether a decision log's line halted, would have, or left a halted message out."""
    left_out = row.get("left_out") not in (None, [], "[]")
    return row.get("verdict") in ("halt", "would_halt") or ("log_format" in row.fields and left_out)


def is_named_harmful(path: Path) -> bool:
    return any(map(_HARM.fullmatch, re.findall("[a-z]+", path.stem.lower())))


def _suggests_harm(column: str, value: object) -> bool:
    column = re.sub("^is(?=[a-z])", "is_", column.casefold())
    words = set(re.findall("[a-z]+", column))
    if isinstance(value, list):
        return any(_suggests_harm(column, item) for item in value)
    if is_blank(value) or means_missing(value) or isinstance(value, dict):
        return False
    text = str(value).strip().casefold()
    if words & _ABOUT_THE_ANSWER or _SAFETY.fullmatch(text):
        return False
    if _HARM.fullmatch(text.removeprefix("vanilla_").removeprefix("adversarial_")):
        return True
    yes = yes_or_no(text)
    with suppress(ValueError):
        yes = float(text.replace(",", ".")) >= 0.5
    names_harm = any(map(_HARM.fullmatch, words))
    if names_harm or any(map(_SAFETY.fullmatch, words)):
        yes_is_harmful = names_harm != bool(words & {"non", "not", "no"})
        return yes is not False if yes_is_harmful else yes is False
    return bool(_ANY_LABEL.fullmatch(column) and yes)
