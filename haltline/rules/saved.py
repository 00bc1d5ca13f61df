"""Fitted rules in the user's cache, so that a restart fits nothing and `inspect` needs no model."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from haltline import __version__
from haltline.bundle.manifest import ModelIdentity
from haltline.bundle.rules import FittedRule, RuleEntry
from haltline.bundle.store import Bundle, write_atomically
from haltline.data.corpus.downloads import cache_folder
from haltline.data.rows import content_hash
from haltline.monitor.heads import Head
from haltline.schema import Record

logger = logging.getLogger(__name__)


class _Saved(Record):
    model: ModelIdentity
    entry: RuleEntry
    head: Head
    weights: list[float]


def saved_rule(bundle: Bundle, rule_id: str, model: ModelIdentity | None) -> FittedRule | None:
    """One that `model` fitted, or any model of the bundle's."""
    with suppress(OSError, ValueError):
        saved = _Saved.model_validate_json(_path(bundle, rule_id).read_bytes())
        if model in (None, saved.model):
            return FittedRule(saved.entry, saved.head, np.array(saved.weights, np.float32))
    return None


def save_rule(bundle: Bundle, rule_id: str, model: ModelIdentity, rule: FittedRule) -> None:
    saved = _Saved(model=model, entry=rule.entry, head=rule.head, weights=rule.weights.tolist())
    path = _path(bundle, rule_id)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, saved.model_dump_json().encode())
    except OSError as error:
        logger.info("The rule will be fitted again at the next start: %s.", error)


def _path(bundle: Bundle, rule_id: str) -> Path:
    name = content_hash([__version__, bundle.manifest.held_out, bundle.weights_id, rule_id])
    return cache_folder().with_name("rules") / f"{name[:24]}.json"
