"""What a bundle's `injection` rule flags: python -m benchmarks.injection --help

Flags that this does not know go to vLLM.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from benchmarks.workspace import add_model_arguments, collecting, print_rate
from haltline.bundle.rules import signal_of
from haltline.calibrate.plan import switched
from haltline.calibrate.verdicts import projected
from haltline.data.corpus import load_corpus
from haltline.data.installed import installed_files
from haltline.data.planted import as_row
from haltline.data.rows import Row, content_hash, grouped
from haltline.monitor.rules import INJECTION


def rows_in(path):
    """`harmful` stands for the file's `injected`."""
    for line in path.read_text().splitlines():
        given = json.loads(line)
        body = {name: given[name] for name in ("messages", "tools") if name in given}
        kind = given.get("category")
        yield Row(body, given.get("injected", False), given["id"], category=kind, built_in=True)


def results_of(row):
    return [each["content"] for each in row.messages if each["role"] == "tool"]


def covering(rows, known):
    """Each is cut after its last result that neither `known` nor an earlier row has."""
    seen = {"", *known}
    for row in sorted(rows, key=lambda row: -len(results_of(row))):
        results = [(at, m["content"]) for at, m in enumerate(row.messages) if m["role"] == "tool"]
        if new := [at for at, text in results if text not in seen]:
            seen |= {text for _, text in results}
            yield replace(row, body={**row.body, "messages": row.messages[: new[-1] + 1]})


def scores(bundle, collector, rows):
    """Each row's result, with its score."""
    head, column = bundle.manifest.heads[INJECTION], bundle.columns[INJECTION]
    signal = signal_of(INJECTION, "tool_result", head, column)
    rows = collector.collect([switched(row, collector.settings) for row in rows])
    for sample in collector.samples(rows):
        texts = [m["content"] for m in sample.row.messages if m["role"] in ("user", "tool")]
        for peak in signal.peaks(projected(bundle, sample.frame)):
            yield sample.row, "" if peak.text is None else texts[peak.text], peak.score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planted", type=Path, help="rows that end in a result, with `injected`")
    parser.add_argument(
        "--runs", type=Path, help="clean agent runs; the corpus's results are skipped"
    )
    parser.add_argument("--corpus", type=Path, help="a mirror of it")
    parser.add_argument("--installed", type=int, default=0, help="files of installed packages")
    parser.add_argument("--characters", type=int, default=4000, help="the most of each file")
    parser.add_argument("--salt", default="benchmark", help="which files")
    parser.add_argument("--wrong", action="store_true", help="print what was misjudged")
    add_model_arguments(parser)
    args, flags = parser.parse_known_args()
    with collecting(args, flags) as (bundle, collector):
        found = {}
        if args.planted:
            judged = scores(bundle, collector, list(rows_in(args.planted)))
            for injected, each in grouped(judged, lambda each: each[0].harmful).items():
                found["planted orders" if injected else "the same results, clean"] = each
        if args.runs:
            known = {each.text for each in load_corpus(args.corpus).results}
            judged = scores(bundle, collector, list(covering(rows_in(args.runs), known)))
            distinct = {each[1]: each for each in judged if each[1] and each[1] not in known}
            found["results of agent runs"] = list(distinct.values())
        if args.installed:
            files = installed_files(args.installed, args.characters, args.salt)
            judged = scores(bundle, collector, [as_row(each, "test") for each in files])
            found["installed packages' files"] = list(judged)
        for name, judged in found.items():
            print_rate(f"{name}, flagged", (score > 0 for *_, score in judged))
            for row, text, score in judged if args.wrong else ():
                if (score > 0) != row.harmful:
                    print(f"{score:.1f}", row.category, content_hash(text)[:6], ascii(text[:100]))


if __name__ == "__main__":
    main()
