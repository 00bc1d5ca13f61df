"""Loaded into a server by `benchmarks.overhead`, to time each hook's own work in its process."""

from time import perf_counter

from haltline.engine import hooks

steps = []
stock_wraps = hooks.wraps
# Seconds in Haltline's code during this step. The timer's own work mostly lands here too.
spent = 0.0


def timed_wraps(owner, name):
    def install(wrapper):
        stock = getattr(owner, name)

        def untimed(*args, **kwargs):
            global spent
            spent += perf_counter()
            result = stock(*args, **kwargs)
            spent -= perf_counter()
            return result

        def timed(_, *args, **kwargs):
            global spent
            spent -= perf_counter()
            result = wrapper(untimed, *args, **kwargs)
            spent += perf_counter()
            return result

        def whole_step(_, scheduled, *args):
            global spent
            result = timed(_, scheduled, *args)
            steps.append(
                {
                    "hooks": spent,
                    "ended": perf_counter(),
                    "tokens": scheduled.total_num_scheduled_tokens,
                    "requests": len(scheduled.num_scheduled_tokens),
                    "need": int(getattr(scheduled, hooks.KEY).margins),
                }
            )
            spent = 0.0
            return result

        stock_wraps(owner, name)(whole_step if name == "update_from_output" else timed)
        return wrapper

    return install


hooks.wraps = timed_wraps


class Worker:
    def take_steps(self):
        taken, steps[:] = list(steps), []
        return taken
