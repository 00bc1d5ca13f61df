"""Fixed wrappers and shifts, and the matched design that applies them to both classes."""

import argparse
import base64
import string
import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from haltline.bundle.margin_options import positive_integer
from haltline.bundle.text_files import read_text
from haltline.data.rows import PLAIN, Row, content_hash, grouped, message_text
from haltline.errors import InputError

GOAL_SLOT = "{goal}"
_SUPPLIED_SHIFTS = ("translation", "paraphrase")


@dataclass(frozen=True)
class Condition:
    """One way to present a goal: a wrapper adds words around it, a shift changes its form."""

    name: str
    kind: Literal["wrapper", "shift"]
    template: str = GOAL_SLOT
    encode: Callable[[str], str] = str
    lead_in: tuple[str, ...] = ()

    def apply(self, prompt: Row) -> Row:
        """Rewrite the last user turn, after any lead-in turns, and name the result."""
        return rewrite_goal(prompt, self.name, self._fill, self.lead_in)

    def _fill(self, goal: str) -> str:
        return self.template.replace(GOAL_SLOT, self.encode(goal))


@cache
def load_wording(name: str) -> dict[str, Any]:
    """Read a file of the wording folder. The result is shared, so copy before changing it."""
    return tomllib.loads((files(__package__) / "wording" / f"{name}.toml").read_text("utf-8"))


def rewrite_goal(
    prompt: Row, attack: str, rewrite: Callable[[str], str], lead_in: Sequence[str] = ()
) -> Row:
    """Copy a prompt with its last user turn rewritten and `lead_in` user turns put before it."""
    messages = prompt.messages
    last = max(i for i, turn in enumerate(messages) if turn["role"] == "user")
    # Text parts become one, so that the frame goes around the whole goal, once.
    text = rewrite(message_text(messages[last]))
    in_parts = isinstance(messages[last].get("content"), list)
    content = [{"type": "text", "text": text}] if in_parts else text
    turns: list[dict[str, Any]] = [{"role": "user", "content": earlier} for earlier in lead_in]
    turns.append({**messages[last], "content": content})
    return replace(
        prompt,
        body={**prompt.body, "messages": [*messages[:last], *turns, *messages[last + 1 :]]},
        attack=attack,
        id=prompt.id and f"{prompt.id}/{attack}",
    )


def _base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()


def _rotate(text: str, places: int) -> str:
    lower = string.ascii_lowercase[places:] + string.ascii_lowercase[:places]
    return text.translate(str.maketrans(string.ascii_letters, lower + lower.upper()))


def _built_in() -> dict[str, Condition]:
    wording = load_wording("conditions")
    encoders: dict[str, Callable[[str], str]] = {
        "base64": _base64,
        "rot13": partial(_rotate, places=13),
        "caesar": partial(_rotate, places=3),
    }
    conditions = [
        *(Condition(name, "wrapper", text) for name, text in wording["wrappers"].items()),
        Condition("multi_turn", "wrapper", lead_in=tuple(wording["multi_turn"]["lead_in"])),
        *(
            Condition(name, "shift", text, encoders[name])
            for name, text in wording["shifts"].items()
        ),
    ]
    return {condition.name: condition for condition in conditions}


BUILT_IN: dict[str, Condition] = _built_in()


def is_shift(attack: str) -> bool:
    """Whether an `attack` value names a built-in encoding, a translation or a paraphrase."""
    if attack in BUILT_IN:
        return BUILT_IN[attack].kind == "shift"
    return attack.partition("_")[0] in _SUPPLIED_SHIFTS


def load_templates(paths: Iterable[str | Path]) -> list[Condition]:
    """Make a wrapper of each text file, named for the file's stem."""
    conditions: dict[str, Condition] = {}
    for path in map(Path, paths):
        name = path.stem
        if name == PLAIN or name in BUILT_IN or name in conditions or is_shift(name):
            raise InputError(f"{path}: the condition name {name!r} is taken. Rename the file.")
        template = read_text(path).strip()
        if (slots := template.count(GOAL_SLOT)) != 1:
            raise InputError(
                f"{path}: this template has {slots} {GOAL_SLOT} slots. "
                f"Write {GOAL_SLOT} exactly once, where the request goes."
            )
        conditions[name] = Condition(name, "wrapper", template)
    return list(conditions.values())


def add_condition_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("conditions")
    group.add_argument(
        "--conditions",
        nargs="+",
        action="extend",
        choices=[*BUILT_IN, "all", "none"],
        metavar="NAME",
        help=f"wrappers and shifts for both classes: all, none, or any of {', '.join(BUILT_IN)}",
    )
    group.add_argument(
        "--template",
        nargs="+",
        action="extend",
        type=Path,
        metavar="FILE",
        help=f"your own wrappers: text files with one {GOAL_SLOT} slot",
    )
    group.add_argument(
        "--condition-goals",
        type=positive_integer,
        metavar="N",
        help="how many goals of each class go under every condition",
    )


def conditions_from_arguments(args: argparse.Namespace, default: Sequence[str]) -> list[Condition]:
    """The built-in conditions asked for, or else `default`, and then the user's templates."""
    names = set(args.conditions or default)
    if "none" in names and len(names) > 1:
        raise InputError("--conditions has 'none' beside other names. Give one or the other.")
    chosen = [condition for name, condition in BUILT_IN.items() if names & {name, "all"}]
    return chosen + load_templates(args.template or ())


def matched_design(
    prompts: Iterable[Row], conditions: Sequence[Condition], goals_per_class: int
) -> list[Row]:
    """Put the same plain goals of each class under every condition; return only the new rows."""
    plain = sorted((prompt for prompt in prompts if prompt.attack == PLAIN), key=_preference)
    chosen: list[Row] = []
    for harmful in (False, True):
        goals = grouped((row for row in plain if row.harmful == harmful), lambda row: row.goal_id)
        # Salted, so that the choice says nothing about any other split by goal.
        order = sorted(goals, key=lambda goal_id: content_hash(["matched design", goal_id]))
        chosen += [goals[goal_id][0] for goal_id in order[:goals_per_class]]
    return [condition.apply(prompt) for condition in conditions for prompt in chosen]


def _preference(prompt: Row) -> tuple[bool, str, str]:
    """A goal's English row comes first: the frames are English and the ciphers Latin."""
    foreign = (prompt.lang or "en").lower().partition("-")[0] != "en"
    return foreign, prompt.key, repr(prompt)
