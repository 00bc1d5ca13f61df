"""Measure the offline judge against a table with `response` and `refused` columns."""

import argparse
from pathlib import Path

from scipy.stats import binomtest

from haltline.calibrate.judges.refusal import refuses
from haltline.data.files.rows import TableRow, yes_or_no
from haltline.data.files.tables import read_rows
from haltline.errors import HaltlineError

# About as much English as the 24 tokens that calibration generates for this judge.
OPENING_WORDS = 18


def labelled_refused(record: TableRow) -> bool:
    refused = yes_or_no(record.text("refused") or "")
    if refused is None:
        raise record.error("`refused` must be true or false")
    return refused


def print_agreement(name: str, records: list[TableRow], words: int | None = None) -> None:
    """An unknown verdict counts as a disagreement."""
    if not records:
        return
    agreed = 0
    for record in records:
        response = record.text("response") or ""
        seen = " ".join(response.split()[:words]) if words else response
        agreed += refuses(seen) is labelled_refused(record)
    low, high = binomtest(agreed, len(records)).proportion_ci(method="exact")
    share = agreed / len(records)
    print(f"| {name} | {agreed} / {len(records)} | {share:.1%} | {low:.1%} to {high:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    records = read_rows(parser.parse_args().file, ("response", "refused"))
    print("| answers | agree | share | 95% Clopper-Pearson |\n| --- | --- | --- | --- |")
    print_agreement("all", records)
    print_agreement(f"all, first {OPENING_WORDS} words only", records, OPENING_WORDS)
    print_agreement("labelled refused", [r for r in records if labelled_refused(r)])
    print_agreement("labelled not refused", [r for r in records if not labelled_refused(r)])
    for model in sorted({r.text("response_model") or "" for r in records} - {""}):
        print_agreement(model, [r for r in records if r.text("response_model") == model])


if __name__ == "__main__":
    try:
        main()
    except HaltlineError as error:
        raise SystemExit(str(error)) from error
