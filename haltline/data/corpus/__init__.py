"""Public prompts and answers to calibrate on, from their publishers. No row is kept here."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from haltline.data.corpus.catalogue import Source, read_catalogue
from haltline.data.corpus.downloads import cache_folder, fill_cache, lacking, location
from haltline.data.corpus.readers import read_records
from haltline.data.corpus.rows import (
    ToolResult,
    make_candidates,
    make_frames,
    make_orders,
    make_results,
    select,
)
from haltline.data.rows import PREFERENCE, Row
from haltline.errors import InputError

logger = logging.getLogger(__name__)

_REMEDY = (
    "Run the command again with a network, to resume the download; or give --corpus DIR a copy of "
    "~/.cache/haltline/corpus from a machine that has it; or do without, with --no-corpus"
)


@dataclass(frozen=True)
class Corpus:
    """`prompts` includes those of `answers` that have a label of their own.

    `pairs` are answers that are labelled only against another to the same request.
    `frames` are jailbreak templates with no goal. Each holds `GOAL_SLOT` once.
    `results` are clean tool results, and `orders` are each source's texts to plant in them.
    `missing` gives the cause for each source that could not be had.
    """

    prompts: Sequence[Row] = ()
    answers: Sequence[Row] = ()
    pairs: Sequence[Row] = ()
    frames: Sequence[str] = ()
    missing: dict[str, str] = field(default_factory=dict)
    results: Sequence[ToolResult] = ()
    orders: dict[str, list[str]] = field(default_factory=dict)


def load_corpus(mirror: Path | None) -> Corpus:
    """Read a mirror, or else the user's cache, after downloading what the cache lacks."""
    sources = read_catalogue()
    print("The corpus's sources and their licences:", file=sys.stderr)
    for source in sources:
        origin = f"{source.credit}, github.com/{source.repository}"
        print(f"  {source.name}: {source.licence} ({origin})", file=sys.stderr)
    folder, missing = mirror or cache_folder(), {}
    for name, cause in (_check_mirror if mirror else fill_cache)(sources, folder):
        logger.warning("The corpus lacks %s: %s.", name, cause)
        missing[name] = cause
        if is_too_thin(sources, missing):
            raise InputError(f"Too much of the corpus is missing ({name}: {cause}). {_REMEDY}.")
    read = [(each, read_records(each, folder)) for each in sources if each.name not in missing]
    candidates = make_candidates(pair for pair in read if not (pair[0].slot or pair[0].gives))
    frames = make_frames(pair for pair in read if pair[0].slot)
    prompts, answers = select(list(candidates))
    labelled = [row for row in answers if row.answer_labelled_by != PREFERENCE]
    pairs = [row for row in answers if row.answer_labelled_by == PREFERENCE]
    results = [each for pair in read if pair[0].gives == "results" for each in make_results(*pair)]
    orders = {pair[0].name: make_orders(*pair) for pair in read if pair[0].gives == "orders"}
    return Corpus(prompts, labelled, pairs, frames, missing, results, orders)


def is_too_thin(sources: Sequence[Source], missing: dict[str, str]) -> bool:
    """Harmful prompts, harmless ones and harmful answers may each lose a quarter of their sources.

    The quarter is rounded, so one of two may go, but not an only one.
    """
    kinds = (
        [each.name in missing for each in sources if each.harmful],
        [each.name in missing for each in sources if each.harmful is False],
        [each.name in missing for each in sources if each.harmful_answer and not each.preferences],
    )
    return any(sum(lost) > (len(lost) + 2) // 4 for lost in kinds)


def _check_mirror(sources: Sequence[Source], mirror: Path) -> Iterator[tuple[str, str]]:
    if not mirror.is_dir():
        raise InputError(f"{mirror}: this corpus mirror is not a folder. {_REMEDY}.")
    for source in sources:
        if file := next(lacking(source, mirror), None):
            yield source.name, f"the mirror has no intact {location(source, file)}"
