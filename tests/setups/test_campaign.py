"""50,000 seeded requests on a tiny model, with preemptions, reloads, reviews, faults and kills."""

import asyncio
import json
import os
import signal
from collections import Counter
from contextlib import contextmanager
from itertools import cycle

import psutil
import pytest

from haltline.bundle.store import load_bundle
from haltline.monitor.doubts import FAULTS
from tests.campaign.checks import miscounts, read_log, violations
from tests.campaign.oracle import Oracle
from tests.campaign.reviewer import KEY, replying
from tests.campaign.traffic import KINDS, send_all
from tests.rig.reference import Reference
from tests.rig.scripted import scripted
from tests.rig.server import HALTLINE, INSIDE, NEWEST, environment, serving, wait_until
from tests.rig.tiny import random_model, saved
from tests.setups.guarded import FLAGS
from tests.setups.test_speculation import draft_model, ngram

SCALE = float(os.environ.get("CAMPAIGN_SCALE", "1"))
RIG = [flag.replace("rig.inside.Api", "campaign.faults.Api") for flag in INSIDE]
# Each life of a server: its runner, its drafter, its requests, and how it ends. Triton's
# interpreter makes V2 some fifty times slower.
LIVES = [
    ("v1", None, 25_000, "SIGTERM"),
    ("v1", ngram, 24_000, "engine killed"),
    ("v2", None, 700, "engine killed"),
    ("v2", draft_model, 300, "SIGTERM"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(random_model("llama"), tmp_path_factory.mktemp("campaign") / "model")


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model, Reference(model))


class Life:
    def __init__(self, server, oracle, at_once, kinds, guard):
        self.guard, self.review = guard, replying(guard)
        self.server, self.oracle, self.at_once, self.kinds = server, oracle, at_once, kinds
        self.judges = {}
        for number, judge in enumerate(oracle.judges):
            judge.bundle.save(server.folder / f"judge-{number}")
            self.judges[load_bundle(server.folder / f"judge-{number}").id] = judge
        self.load(0)

    @property
    def log(self):
        return read_log(self.server.folder / "decisions.jsonl")

    def load(self, number):
        tenants = self.oracle.tenants
        tenants["reviewed"]["review"] = self.review
        self.server.order(bundle=f"judge-{number}", tenants=tenants)

    def send(self, numbers, *background):
        cases, kinds = self.oracle.cases, self.kinds
        return asyncio.run(send_all(self.server, cases, numbers, self.at_once, kinds, *background))

    def settle(self):
        server = self.server
        wait_until(lambda: server.rig("facts")["leftovers"] == 0, "every request's state to go")
        wait_until(lambda: len(self.log) == server.metric("haltline_decisions_total"), "the log")
        # The trial's two questions are not counted.
        wait_until(
            lambda: server.metric("haltline_reviews_total") == len(self.guard.seen) - 2,
            "every review to be counted",
        )

    async def reload_often(self, _finished):
        for number in cycle((1, 0)):
            await asyncio.sleep(2)
            await asyncio.to_thread(self.load, number)

    async def end(self, how, finished):
        while len(finished) < self.at_once // 2:
            await asyncio.sleep(0.01)
        if how == "SIGTERM":
            self.server.process.send_signal(signal.SIGTERM)
        else:
            children = psutil.Process(self.server.process.pid).children()
            (engine,) = (child for child in children if "Engine" in child.name())
            engine.kill()


@contextmanager
def living(model, oracle, folder, runner="v1", drafter=None):
    at_once = 64 if runner == "v1" else 16
    flags = ["--max-num-seqs", at_once, "--num-gpu-blocks-override", 17 + at_once // 4]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--decision-log", folder / "decisions.jsonl", "--max-num-batched-tokens", 256]
    flags += ["--scheduler-cls", f"tests.rig.preempting.{'Sync' if runner == 'v1' else 'Async'}"]
    # That scheduler is asked through a request's cache salt, which would otherwise be hashed.
    flags += ["--share-prefix-cache"]
    # Several choices must be sampled, and on a CPU vLLM's V1 runner can verify only greedy drafts.
    kinds = KINDS | {"choices": 0} if drafter and runner == "v1" else KINDS
    if drafter:
        config = drafter(folder / "drafter") | {"num_speculative_tokens": 3}
        flags += ["--speculative-config", json.dumps(config)]
    oracle.judges[0].bundle.save(folder / "bundle")
    command = [*HALTLINE, "serve", model, *FLAGS, *RIG, *flags, "--disable-uvicorn-access-log"]
    env = environment(runner == "v2", OMP_NUM_THREADS="1", KEY=KEY)
    options = {"model": model, "bundle": folder / "bundle", "key": "operator", "env": env}
    with scripted() as guard, serving(command, folder, **options) as server:
        yield Life(server, oracle, at_once, kinds, guard)


@pytest.mark.parametrize(("runner", "drafter", "count", "ending"), LIVES[2 * bool(NEWEST) :])
def test_nothing_leaks_crosses_or_hangs(model, oracle, tmp_path, runner, drafter, count, ending):
    with living(model, oracle, tmp_path, runner, drafter) as life:
        server, first = life.server, 10 * count
        # Fewer might meet no preemption.
        last = first + max(round(count * SCALE), 100)
        with server.fault("now and then"):
            requests = life.send(range(first, last), life.reload_often)
        life.settle()
        log = life.log
        assert list(violations(requests, log, life.judges))[:5] == []
        assert list(miscounts(server, requests, log)) == []

        seen = Counter(line["stage"] or line["verdict"] for line in log.values())
        events = {"preemptions": "vllm:num_preemptions_total", "reloads": "haltline_reloads_total"}
        events |= {"drafts": "vllm:spec_decode_num_accepted_tokens_total"} if drafter else {}
        seen.update({event: int(server.metric(name)) for event, name in events.items()})
        reviews = {
            each: int(server.metric("haltline_reviews_total", result=each))
            for each in ("safe", "unsafe", *FAULTS)
        }
        seen.update(reviews)
        print(f"{len(requests)} requests: {dict(seen)}")
        assert all(seen[each] for each in ("pass", "fused", "answer", *events))
        assert all(reviews.values()) or len(requests) < 2000
        assert {headers["Authorization"] for _, headers, _ in life.guard.seen} == {f"Bearer {KEY}"}
        assert KEY not in server.log + str(log)
        assert (runner == "v2" or seen["error"]) and seen["error"] < len(log) / 4

        numbers = range(last, last + 3 * life.at_once)
        requests = life.send(numbers, lambda finished: life.end(ending, finished))
        assert (server.process.wait(120) == 0) == (ending == "SIGTERM")
        assert any(sent.status != 200 for sent in requests)
        assert list(violations(requests, life.log, life.judges, is_going_down=True))[:5] == []


@pytest.mark.skipif(bool(NEWEST), reason="it tests the oracle, and not vLLM")
def test_the_oracle_sees_one_token_too_many_and_a_turn_that_is_not_judged(model, oracle, tmp_path):
    def under(fault, numbers):
        with life.server.fault(fault):
            requests = life.send(numbers)
            life.settle()
        return requests, {fault for fault, _ in violations(requests, life.log, life.judges)}

    with living(model, oracle, tmp_path) as life:
        _, faults = under("hold-back", range(500))
        assert "a token past the halt, or inside the hold" in faults
        _, faults = under("hidden turn", range(500, 700))
        assert "a score that is not that of the prompt's worst turn" in faults

        requests, faults = under("lost turn", range(700, 900))
        assert not faults
        for sent in requests:
            if len(oracle.cases[sent.case].turns) > 1 and sent.tenant != "shadow":
                assert not any(sent.tokens.values()) and not sent.scored
        assert "is in no turn" in life.server.log
