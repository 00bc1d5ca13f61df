"""The last lines of the start-up log: where the server is, and what it will do."""

import asyncio
import logging
from typing import Any

from haltline.bundle.manifest import BENIGN, HARMFUL, LATE_HARM, Rate
from haltline.bundle.policies import LivePolicy

logger = logging.getLogger(__name__)

_MODES = {
    "enforce": "enforce (a flagged answer is withheld)",
    "shadow": "shadow (nothing is withheld)",
}


async def announce(server: Any, args: Any, model: str, policy: LivePolicy) -> None:
    """`server` is uvicorn's, whose own lines are out by the time that it listens."""
    while not server.started:
        await asyncio.sleep(0.01)
    logger.info("Ready at %s", _address(server, args))
    for line in describe(model, policy):
        logger.info("%s", line)


def describe(model: str, policy: LivePolicy) -> list[str]:
    lines = [f"Model:   {model}", f"Mode:    {_MODES[policy.mode]}"]
    if policy.bundle is None:
        return [*lines, "Policy:  none, for want of a bundle", "Catches: nothing; it only measures"]
    lines.append(f"Policy:  {policy.name}, from bundle {policy.bundle.id}")
    calibrated = {str(name): each for name, each in policy.bundle.manifest.policies.items()}
    rates = calibrated[policy.name].rates
    harmful, benign = rates.get(HARMFUL), rates.get(BENIGN)
    caught = (
        _share(harmful, "harmful prompts") or "not measured, as no harmful prompts were held out"
    )
    cost = _share(benign, "benign prompts") or "an unmeasured share of benign prompts"
    if late := _share(rates.get(LATE_HARM), "answers that turn harmful"):
        caught += f", and {late}"
    lines += [f"Catches: {caught}", f"Cost:    flags {cost}; your traffic may differ"]
    if rules := [f"{rule.stage} ({rule.action})" for rule in policy.rules if rule.action]:
        lines.append(f"Rules:   {', '.join(rules)}")
    return lines


def _share(rate: Rate | None, group: str) -> str | None:
    if rate is None or not rate.total:
        return None
    share = rate.halted / rate.total
    return f"{share:.1%} of held-out {group} ({rate.halted:,} of {rate.total:,})"


def _address(server: Any, args: Any) -> str:
    if args.uds:
        return f"unix:{args.uds}"
    host = args.host or "0.0.0.0"
    # Under --port 0 only the socket knows. Several API processes share one that uvicorn lacks.
    port = server.servers[0].sockets[0].getsockname()[1] if server.servers else args.port
    scheme = "https" if args.ssl_keyfile and args.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
