"""Turns what an earlier release stored into today's format. Nothing else knows the earlier ones.

Format 1 read a prompt as a whole. Format 2 added turns, further heads and categories. Format 3
names every head, stores a run's rows, has rules, and has no relief and no cascade.
"""

import hashlib
import json
import re
import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic_core import to_json

from haltline.errors import InputError
from haltline.schema import FORMAT, Floats

Json = dict[str, Any]

# An earlier bundle's id is a digest of its manifest without these.
_DEFAULTS: Json = {"format": 1, "top_k": 10, "window": 5, "consecutive": 1, "spread": 1}
_DEFAULTS |= dict.fromkeys(("offset", "origin", "start", "length_penalty", "doubt"), 0)
_DEFAULTS |= dict.fromkeys(("labelled", "named", "right", "whole_turns"), 0)
_WHOLE = ("model", "by_stage", "sources", "benign_levels")
_STORE = "INSERT OR REPLACE INTO records VALUES (?, ?, ?)"
_PLANLESS = "collected without a plan"


def check_format(version: object, what: str) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{what} has format {version}, and this Haltline reads up to {FORMAT}. Upgrade it."
        )


def upgrade_bundle(manifest: Json, files: dict[str, bytes]) -> tuple[Json, str | None]:
    """Today's manifest, and the id that the bundle had. The tensors change in `files`."""
    if manifest.get("format", 1) not in (1, 2):
        return manifest, None
    known_as = hashlib.sha256(to_json(_without_defaults(manifest))).hexdigest()[:12]
    new: Json = manifest | {"format": FORMAT}
    new["policies"] = {name: _policy(each) for name, each in manifest["policies"].items()}
    if manifest.get("state_layers"):
        tensors = _named_heads(new, safetensors.numpy.load(files.pop(manifest["tensors"])))
        content = safetensors.numpy.save({n: np.ascontiguousarray(t) for n, t in tensors.items()})
        new["tensors"] = f"tensors-{hashlib.sha256(content).hexdigest()[:8]}.safetensors"
        files[new["tensors"]] = content
    _categories_as_rules(new)
    return new, known_as


def _named_heads(manifest: Json, tensors: dict[str, Floats]) -> dict[str, Floats]:
    """The columns keep their order, and with it the digest by which a log knows its weights."""
    projection, offsets = tensors["fusion.projection"], tensors["fusion.offsets"].tolist()
    *gains, attention, first_margin, constant = tensors["fusion.prompt_weights"].tolist()
    # Without turns the fourth column was relief's. With them it held what had been taught.
    gains.append(float(bool(manifest.get("roles"))))
    heads: Json = {}
    named = {name: each for name, each in tensors.items() if name.startswith(("head.", "probe."))}
    for column, pooling in enumerate(("last", "span", "mean", "whole")):
        name, offset = pooling.replace("whole", "taught"), gains[column] * offsets[column]
        heads[f"fused.{name}"] = {"pooling": pooling, "gain": gains[column], "offset": offset}
        named[f"head.fused.{name}"] = projection[:, column]
    heads["fused.last"]["offset"] += constant + attention * offsets[-1]
    if attention and tensors["fusion.attention_weights"].size:
        heads["fused.attention"] = {"pooling": "attention", "gain": attention}
        named["head.fused.attention"] = tensors["fusion.attention_weights"]
    for name, head in manifest.get("heads", {}).items():
        head = heads[name] = dict(head)
        head["pooling"] = "whole" if head.pop("whole_turns", False) else "span"
        if smoothing := head.get("smoothing"):
            head["pooling"], head["smoothing"] = "answer", _renamed(smoothing, doubt="hold_within")
    categories = {name: dict(each) for name, each in manifest.get("categories", {}).items()}
    for column, (name, category) in enumerate(categories.items()):
        heads[f"category.{name}"] = {"pooling": "span", "offset": category.pop("offset", 0)}
        named[f"head.category.{name}"] = tensors["categories"][:, column]
    # Those releases read only the last layer of any model without the EAGLE-3 interface.
    size = re.search(r"layers of (\d+)", manifest["model"]["architecture"])
    is_narrow = bool(size and len(projection) == int(size[1]) and manifest["state_layers"][1:])
    manifest |= {"heads": heads, "categories": categories, "last_layer_only": is_narrow}
    manifest["first_margin_weight"] = first_margin
    return named


def _categories_as_rules(manifest: Json) -> None:
    """A taught category keeps its threshold, and leaves the budget."""
    heads, rules = manifest.get("heads", {}), dict[str, Json]()
    for policy in manifest["policies"].values():
        cuts, stages = dict(policy["thresholds"].get("heads", {})), policy["allocation"]["stages"]
        taught = [name for name in cuts if heads.get(name, {}).get("category")]
        for name in taught:
            on = "answer" if heads[name]["pooling"] == "answer" else "prompt"
            rules[name] = {"on": on, "threshold": cuts.pop(name)}
        policy["thresholds"]["heads"] = cuts
        policy["allocation"]["stages"] = {n: s for n, s in stages.items() if n not in taught}
        # Any other head's scores were kept apart too, and it stays in the budget.
        others = (each for n, each in policy.pop("own_scores", {}).items() if n not in taught)
        count, near = len(policy["benign_scores"]), policy.get("near_line_scores", [])
        rows = zip(policy["benign_scores"] + near, *others, strict=True)
        highest = [max((s for s in row if s is not None), default=None) for row in rows]
        policy |= {"benign_scores": highest[:count], "near_line_scores": highest[count:]}
    manifest["rules"] = rules


def _policy(policy: Json) -> Json:
    """Without the cascade's screen, the `prompt` stage judges every request."""
    kinds = {f"{kind}_levels": f"{kind}_scores" for kind in ("benign", "near_line", "own")}
    policy = _renamed(policy, **kinds)
    for part in ("thresholds", "allocation"):
        policy[part] = {name: value for name, value in policy[part].items() if name != "screen"}
    if policy["allocation"].get("near_line_factor") is None:
        # The goals near the line were counted among the others.
        policy["allocation"].pop("near_line_factor", None)
        policy["benign_scores"] = policy["benign_scores"] + policy.pop("near_line_scores", [])
    return policy


def _without_defaults(node: Json) -> Json:
    kept = {}
    for name, value in node.items():
        if isinstance(value, dict) and name in ("heads", "categories", "stages"):
            # Their keys are names, which stay.
            value = {
                n: _without_defaults(e) if isinstance(e, dict) else e for n, e in value.items()
            }
        elif isinstance(value, dict) and name not in _WHOLE:
            value = _without_defaults(value)
        if name in _WHOLE or value not in (None, [], {}, _DEFAULTS.get(name)):
            kept[name] = value
    return kept


def upgrade_log_line(line: Json) -> Json:
    if line.get("log_format") not in (1, 2):
        return line
    evidence = {name: value for name, value in line["evidence"].items() if name != "relief"}
    return line | {"log_format": FORMAT, "evidence": evidence}


def upgrade_report(report: Json) -> Json:
    return report | {"format": FORMAT} if report.get("format", 1) in (1, 2) else report


def upgrade_run_folder(database: sqlite3.Connection, tables: str, what: str) -> None:
    """Records keep their keys. The one set of settings goes to the job that wrote it."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    check_format(version, what)
    if version == FORMAT:
        return
    database.executescript(tables)
    empty, query = safetensors.numpy.save({}), "SELECT facts, arrays FROM records WHERE key = ?"
    with database:
        for text, arrays in database.execute(query, ("settings",)).fetchall():
            facts = json.loads(text)
            notes = facts.pop("notes")
            jobs = ["calibrate"] if "channels" in notes else ["teach", "thresholds"]
            placeholders = facts.pop("placeholders")
            facts["channels"] = dict.fromkeys(notes.get("channels", ()), ()) | placeholders
            facts["probes"] = {n: r.tolist() for n, r in safetensors.numpy.load(arrays).items()}
            facts["context_tokens"] = 2 * notes.pop("supplied_tokens", 0)
            notes = _renamed(notes, layers="depth", heads="probe_heads")
            facts |= {
                n: v for n, v in notes.items() if v and n not in ("channels", "answers", "format")
            }
            keys = [f"settings of {job}" for job in (["audit"] if "lexicons" in notes else jobs)]
            values = [(key, json.dumps(facts), empty) for key in (*keys, _PLANLESS)]
            database.executemany(_STORE, values)
        restated = "SELECT * FROM records WHERE json_extract(facts, '$.bare_tokens')"
        for key, text, arrays in database.execute(restated).fetchall():
            text = text.replace('"bare_tokens":', '"bare.prompt_tokens":').replace(
                '"bare.', '"restated.'
            )
            named = {
                n.replace("bare.", "restated."): a
                for n, a in safetensors.numpy.load(arrays).items()
            }
            database.execute(_STORE, (key, text, safetensors.numpy.save(named)))
        database.execute(f"PRAGMA user_version = {FORMAT}")


def as_collected(
    rows: Sequence[Any],
    window: int,
    is_stored: Callable[[Any], bool],
    facts: Callable[[str], Json | None],
    can_collect: bool,
) -> list[Any]:
    """In a folder that kept no plan, each row takes the one under which it has a record.

    With no model, a row that was never collected is left out, unless it is a user's held-out one.
    """
    if facts(_PLANLESS) is None:
        return list(rows)

    def earlier(row: Any) -> Any:
        lengths = (row.steps - 1,) if row.answer else (1, window, 24, 64, 256)
        states = row.answer_states if row.answer else None
        plans = (
            replace(row, steps=steps, answer_states=states, channels=channels)
            for channels in (row.channels, ())
            for steps in lengths
            if row.answer or not can_collect or not row.steps
        )
        is_users = row.group in ("goal", "file") and not row.built_in
        is_needed = can_collect or (is_users and row.split != "fit")
        return row if is_stored(row) else next(filter(is_stored, plans), is_needed and row)

    return list(filter(None, map(earlier, rows)))


def _renamed(document: Json, **names: str) -> Json:
    return {names.get(name, name): value for name, value in document.items()}
