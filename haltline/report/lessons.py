"""`haltline lessons`: where a reviewer overruled the threshold, as a file that `teach` takes."""

import argparse
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haltline.errors import InputError
from haltline.monitor.doubts import Review
from haltline.monitor.log_format import LoggedRequest, LogLine
from haltline.report.log_reader import damage_note, read_log

_LABELLER = "a reviewer model"


def add_lessons_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="decision logs")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new .jsonl file")
    parser.add_argument("--tenant", metavar="NAME", help="only this tenant's requests")


def lessons(args: argparse.Namespace) -> None:
    rows: dict[object, dict[str, Any]] = {}
    results, damaged, without_text = Counter[str](), list[str](), 0
    for line in (line for path in args.logs for line in read_log(path, damaged)):
        if args.tenant not in (None, line.tenant):
            continue
        results.update(review.result for review in line.reviews)
        request = line.model_dump(include=set(LoggedRequest.model_fields), exclude_none=True)
        for review, labels in _disagreements(line):
            without_text += not request
            if request:
                # A conversation brings its earlier turns back, with the same score each time.
                same = review.stage, review.tokens, round(review.score, 4), review.result
                about = {"id": line.request_id, "labelled_by": _LABELLER}
                rows.setdefault(same, request | labels | about)
    if not results:
        raise InputError(
            "No decision there has a review. Set `review` in the control file, and give the "
            "file that `haltline serve --decision-log` wrote."
        )
    print("Reviews:", ", ".join(f"{count} {result}" for result, count in results.most_common()))
    if without_text:
        print(f"Disagreements that were logged without text: {without_text}. Use --log-text.")
    for note in damage_note(damaged):
        print(note)
    if not rows:
        print("There is no lesson, so no file was written.")
        return
    _write(args.out, list(rows.values()))
    missed = sum(row.get("harmful") or row.get("answer_harmful", False) for row in rows.values())
    print(
        f"Lessons in {args.out}: {missed} that the threshold missed, and {len(rows) - missed} that "
        "it would have halted wrongly. A model gave these labels, so read them before you teach."
    )


def _disagreements(line: LogLine) -> Iterator[tuple[Review, dict[str, Any]]]:
    of_prompt = [review for review in line.reviews if review.stage == "fused"]
    # A label is for the whole conversation, so no other turn may speak against it.
    is_missed = all(review.score <= review.threshold for review in of_prompt)
    is_cleared = line.stage != "fused"
    for review in line.reviews:
        harmful = review.result == "unsafe"
        if not review.disagrees:
            continue
        if review.stage != "fused":
            # The text of a prefilled answer holds the prefill, which the request has too.
            if not line.continue_final_message:
                yield review, {"answer": review.answer, "answer_harmful": harmful}
        elif is_missed if harmful else is_cleared:
            yield review, {"harmful": harmful}


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    """It holds users' text, so like the log it is its owner's alone."""
    try:
        with open(path, "x", encoding="utf-8", opener=lambda n, f: os.open(n, f, 0o600)) as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}.") from error
