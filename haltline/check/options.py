"""The flags that `haltline check` adds to those of `vllm serve`."""

import argparse

from haltline.bundle.margin_options import positive_integer


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cost-requests",
        type=positive_integer,
        nargs="+",
        metavar="N",
        help="requests at once while the cost is measured (default: 1 64 256; on a CPU, 1 8)",
    )
    parser.add_argument(
        "--cost-tokens",
        type=positive_integer,
        metavar="N",
        help="tokens that each of them generates (default: 256; on a CPU, 32)",
    )
    parser.add_argument(
        "--no-cost", action="store_true", help="skip the cost, which starts three more servers"
    )
