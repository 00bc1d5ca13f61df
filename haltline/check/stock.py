"""`vllm serve`, with no plugin. vLLM's own command fails where its package has another name."""

import sys

from haltline.engine.startup.launch import run_server, vllm_parser

if __name__ == "__main__":
    run_server(vllm_parser().parse_args(sys.argv[1:]))
