"""The entry point that vLLM calls in each of its processes.

vLLM swallows an import error in a plugin, so this file imports nothing that could fail.
"""

import os

# Set by Haltline's commands. Without it, an installed Haltline changes nothing in vLLM.
SWITCH = "HALTLINE_PLUGIN"


def register() -> None:
    if os.environ.get(SWITCH) == "1":
        from haltline.engine import hooks

        hooks.install()
