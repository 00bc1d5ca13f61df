"""A collector for a benchmark that reads rows with a bundle's model."""

from contextlib import contextmanager
from pathlib import Path

from haltline.bundle.intervals import format_rate
from haltline.bundle.store import DEFAULT_MODEL, load_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.workspace import open_workspace


def add_model_arguments(parser):
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path, help="default: the model's shipped one")
    parser.add_argument("--run", type=Path, required=True, help="keeps the readings")
    parser.add_argument("--no-model", action="store_true")
    parser.add_argument("--exact", action="store_true", help="do not multiply in eight bits")
    parser.set_defaults(same_model=False)


@contextmanager
def collecting(args, flags):
    """The bundle, and a collector of what it reads."""
    bundle = load_bundle(args.bundle or Path(args.model))
    with open_workspace("benchmark", args, flags, bundle) as workspace:
        bits = not args.no_model and workspace.multiplies_in_eight_bits
        print(f"Bundle {bundle.id}\n\n| measure | result |\n| --- | --- |")
        yield bundle, Collector(workspace, workspace.settings_for(None, (), eight_bit=bits))


def print_rate(name, flags):
    flags = list(map(bool, flags))
    print(f"| {name} | {format_rate(sum(flags), len(flags))} |", flush=True)
