"""Run one job on several servers at once, with only one of them awake at a time.

A shared machine's speed drifts by more than the costs measured here. In turns of a fraction of a
second, every server meets the same drift.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

TURN_SECONDS = 0.15


def take_turns(servers, job):
    """By name: what `job(server)` returned, and the seconds for which that server was awake."""

    def send(name, what):
        os.killpg(servers[name].process.pid, what)

    awake = dict.fromkeys(servers, 0.0)
    with ThreadPoolExecutor(len(servers)) as pool:
        try:
            for name in servers:
                send(name, signal.SIGSTOP)
            jobs = {name: pool.submit(job, server) for name, server in servers.items()}
            # Lets the clients send their requests outside anyone's turn.
            time.sleep(0.3)
            while waiting := [name for name in servers if not jobs[name].done()]:
                for name in waiting:
                    began = time.perf_counter()
                    send(name, signal.SIGCONT)
                    wait([jobs[name]], TURN_SECONDS)
                    send(name, signal.SIGSTOP)
                    awake[name] += time.perf_counter() - began
        finally:
            for name in servers:
                send(name, signal.SIGCONT)
    return {name: (jobs[name].result(), awake[name]) for name in servers}
