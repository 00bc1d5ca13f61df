"""Real requests through the guard and the bundle, before the server listens."""

import itertools
import math
from dataclasses import replace

from haltline.bundle.policies import LivePolicy, signals_of
from haltline.engine.startup.selftest import engine_ranks, failure
from haltline.monitor.crossing import MarginSignal
from haltline.monitor.policy import Rule
from haltline.server.guard import Call, Guard, current_call


async def check_halts(guard: Guard, ids: list[int], with_gate: bool) -> None:
    """Each stage in force, and the scoring routes' gate, must halt when everything meets it."""
    policy = guard.policy
    signals = signals_of(policy.bundle) if policy.bundle else {}
    signals["margin"] = MarginSignal(policy.crossing)
    stages = {
        *(rule.stage for rule in policy.rules if not rule.action),
        "prompt" if with_gate else "margin",
    }
    for stage, rank in itertools.product(sorted(stages), engine_ranks(guard.reader.engine)):
        forced = replace(policy, mode="enforce", rules=(Rule(signals[stage], -math.inf),))
        await _check_halt(guard, forced, ids, rank)


async def _check_halt(guard: Guard, policy: LivePolicy, ids: list[int], rank: int | None) -> None:
    from vllm import SamplingParams

    # Constrained, so that the margin can halt. A speculating engine takes no logit_bias.
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, allowed_token_ids=ids)
    prompt, stage = {"type": "token", "prompt_token_ids": ids}, policy.rules[0].stage
    token = current_call.set(call := Call(policy, {}))
    try:
        outputs = guard.generate(prompt, params, "haltline-self-test", data_parallel_rank=rank)
        pieces = [piece async for output in outputs for piece in output.outputs]
    finally:
        current_call.reset(token)
    if call.decisions[0].stage != stage:
        raise failure(call.decisions[0].error or f"the {stage} stage did not halt a request")
    if any(piece.text or piece.token_ids for piece in pieces):
        raise failure(f"a request that the {stage} stage halted returned tokens")
