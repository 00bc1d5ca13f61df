"""Loaded into a server by `benchmarks.overhead`, to time each hook's own work in its process."""

import time
from collections import Counter

from haltline.engine import hooks
from haltline.engine.worker import WorkerTap

spent = Counter()
steps = []
stock_wraps = hooks.wraps


def timed_wraps(owner, name):
    def install(wrapper):
        def timed(original, *args, **kwargs):
            def untimed(*args, **kwargs):
                entered = time.perf_counter()
                try:
                    return original(*args, **kwargs)
                finally:
                    spent["hooks"] -= time.perf_counter() - entered

            entered = time.perf_counter()
            if name == "_update_after_schedule":
                spent.clear()
                spent["began"], spent["tokens"] = entered, args[0].total_num_scheduled_tokens
                spent["requests"] = len(args[0].num_scheduled_tokens)
            result = wrapper(untimed, *args, **kwargs)
            spent["hooks"] += time.perf_counter() - entered
            if name == "update_from_output":
                steps.append({**spent, "step": time.perf_counter() - spent["began"]})
            return result

        return stock_wraps(owner, name)(timed)

    return install


def timed_attention(self, *args, stock=WorkerTap._attention):
    entered = time.perf_counter()
    result = stock(self, *args)
    spent["attention"] += time.perf_counter() - entered
    return result


hooks.wraps, WorkerTap._attention = timed_wraps, timed_attention


class Worker:
    def take_steps(self):
        taken, steps[:] = list(steps), []
        return taken
