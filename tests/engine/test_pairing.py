"""The scheduler's pairing, in a simulated engine where a token's state is its prefix's hash."""

import zlib
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreOutput, FinishReason

from haltline.engine.messages import (
    BATCHES,
    KEY,
    UNPROJECTED,
    Layout,
    MeasuredRequests,
    Measurements,
    StepReport,
    Ticket,
    pack,
    unpack,
)
from haltline.engine.scheduler.pairing import Pairing

BLOCK = 4
SCALES = {"first": 1, "second": -1}


def state(tokens):
    return zlib.crc32(bytes(tokens)) % 1000


def segments(prompt):
    states = [state(prompt[:end]) for end in range(1, len(prompt) + 1)]
    return [sum(states[start : start + 8]) for start in range(0, len(prompt), 8)]


class Request(SimpleNamespace):
    def extend(self, tokens):
        """As vLLM does: whatever is past max_tokens is cut off."""
        room = self.num_prompt_tokens + self.max_tokens - len(self.tokens)
        self.tokens += tokens[:room]
        ends = range(BLOCK, len(self.tokens) + 1, BLOCK)
        self.block_hashes[:] = [bytes(self.tokens[:end]) for end in ends]
        reason = FinishReason.LENGTH if len(tokens) >= room else None
        return EngineCoreOutput(self.request_id, tokens[:room], finish_reason=reason)


class Engine:
    """Like vLLM, it caches a block when it schedules it, and never evicts here."""

    def __init__(self, cached_tokens=1000):
        self.pairing, self.cached, self.requests = Pairing(BLOCK, cached_tokens, 100), set(), {}
        self.computed = 0

    def add(self, prompt, max_tokens=60, **ticket):
        request = Request(
            request_id=str(len(self.requests)),
            tokens=list(prompt),
            num_prompt_tokens=len(prompt),
            num_computed_tokens=0,
            block_hashes=[],
            max_tokens=max_tokens,
            sampling_params=SamplingParams(),
            kv_transfer_params=None,
            reports=[],
            outputs=[],
        )
        request.extend([])
        defaults = dict.fromkeys(Ticket.__annotations__, np.inf) | {
            "logits": False,
            "follows": False,
            "weights": "first",
            "last_states": 1,
            "turn_ends": [],
            "attention": None,
            "listener": 0,
            "states": True,
        }
        self.pairing.add(request, defaults | ticket)
        self.requests[request.request_id] = request
        return request

    def step(self, batch, chunk=99, fails=False, scale=1.0):
        scheduled = {request.request_id: self.schedule(request, chunk) for request in batch}
        plan = self.pairing.plan(self.requests, scheduled)
        # The workers order a batch as they like.
        batch, rows = batch[::-1], []
        for request in batch:
            for _ in range(scheduled[request.request_id]):
                request.num_computed_tokens += 1
                rows.append([state(request.tokens[: request.num_computed_tokens])])
        self.computed += len(rows)
        margins = np.float32([r.num_computed_tokens for r in batch]) if plan.margins else None
        states = {name: np.float32(rows) * SCALES[name] * scale for name in plan.states}
        if len(rows) % 2:
            # As the fused kernel gives them: a part for each layer.
            states = {name: np.stack([each / 2, each / 2]) for name, each in states.items()}
        ends = dict(
            zip(
                (r.request_id for r in batch),
                np.cumsum([scheduled[r.request_id] for r in batch]),
                strict=True,
            )
        )
        for name in plan.unprojected:
            states[name] = np.float32(rows[ends[name] - scheduled[name] : ends[name]]).repeat(3, 1)
        measured = Measurements(margins, None, states, {})
        sampled = {
            r.request_id: [len(r.tokens) % 2] * (r.num_computed_tokens == len(r.tokens))
            for r in batch
        }
        self.deliver(plan, scheduled, None if fails else measured, sampled)
        return plan

    def deliver(self, plan, scheduled, measured, sampled):
        """`sampled` is in the workers' order. Batched tokens become reports of one token."""
        names = MeasuredRequests(sampled)
        names.measurements = measured
        output = SimpleNamespace(req_ids=names, sampled_token_ids=list(sampled.values()))
        reports = self.pairing.receive(plan, scheduled, output, self.requests)
        outputs = [self.requests[name].extend(sampled[name]) for name in scheduled if sampled[name]]
        sent = reports.attach(outputs)
        assert all(a.request_id in ("", b.request_id) for a, b in zip(sent, outputs, strict=True))
        for each in sent:
            carried = each.kv_transfer_params or {}
            for name, step, token, row in chain(*carried.get(BATCHES, ())):
                request, values = self.requests[name], np.frombuffer(row, np.float32)
                assert token == request.tokens[request.num_prompt_tokens + step]
                states = pack({"states": values[None, :-1]})
                request.reports.append(StepReport(0, step, [values[-1]], states))
            if request := self.requests.get(each.request_id):
                request.outputs.append(each)
                request.reports += [carried[KEY]] if KEY in carried else []

    def schedule(self, request, chunk):
        if not request.num_computed_tokens:
            limit = self.pairing.longest_hit(request, len(request.tokens) - 1)
            for name in request.block_hashes[: limit // BLOCK]:
                if name not in self.cached:
                    break
                request.num_computed_tokens += BLOCK
        start = request.num_computed_tokens
        tokens = self.pairing.chunk_size(request, start, min(chunk, len(request.tokens) - start))
        full = (start + tokens) // BLOCK
        self.cached.update(request.block_hashes[:full])
        self.pairing.on_cached(request, full * BLOCK)
        return tokens


prompts = st.builds(
    lambda shared, own: [0] * shared + own,
    st.integers(1, 12),
    st.lists(st.integers(0, 1), max_size=8),
)


@given(
    st.lists(st.tuples(prompts, st.booleans()), min_size=1, max_size=5),
    st.sampled_from([4, 1000]),
    st.booleans(),
    st.randoms(),
)
def test_a_summary_is_right_or_plainly_missing_whatever_happens(rows, capacity, faulty, random):
    engine = Engine(capacity)
    requests = [
        engine.add(prompt, states=reads, follows=reads and len(prompt) % 2)
        for prompt, reads in rows
    ]
    for _ in range(25):
        batch = random.sample(requests, random.randint(1, len(requests)))
        engine.step(batch, random.randint(1, 9), fails=faulty and random.random() < 0.2)
        if random.random() < 0.2:
            random.choice(requests).num_computed_tokens = 0
    for request, (prompt, reads) in zip(requests, rows, strict=True):
        for step, report in enumerate(request.reports):
            arrays, seen = unpack(report.arrays), len(prompt) + step
            if np.isnan(report.margins[0]):
                assert faulty and not arrays
                continue
            assert (report.start, report.margins) == (step, [seen])
            assert not reads or arrays["states"] == state(request.tokens[:seen])
            assert ("segments" in arrays) == (reads and step == 0)
            if "segments" in arrays and not (faulty and np.isnan(arrays["segments"]).any()):
                assert arrays["segments"].ravel().tolist() == segments(prompt)


@given(st.lists(st.integers(0, 3), min_size=12, max_size=12), st.integers(1, 12), st.booleans())
def test_with_drafts_an_answer_is_cut_read_to_its_end_and_cached(accepted_by_step, limit, ahead):
    """Async scheduling plans a step as if every draft in flight would be accepted."""
    engine, drafts = Engine(), 3
    request, other = engine.add([1] * 5, limit, follows=True), engine.add([0], states=False)
    engine.step([request, other])
    scheduled, rejected = {"0": 1 + drafts, "1": 1 + drafts}, 0
    while not (request.outputs and request.outputs[-1].finished):
        known, accepted = request.tokens, accepted_by_step.pop()
        request.num_computed_tokens = len(known) - 1 + rejected * ahead
        plan, rejected = engine.pairing.plan(engine.requests, scheduled), drafts - accepted
        drafted = [2] * accepted + [3] * rejected
        values = [state(known + drafted[:count]) for count in range(1 + drafts)]
        # The worker has put the other request first, and has dropped two of its drafts.
        rows, layout = np.float32([-1, -1, *values]), Layout([2, 1 + drafts], [2, 1 + drafts])
        measured = Measurements(rows, None, {"first": rows[:, None]}, {}, layout)
        engine.deliver(plan, scheduled, measured, {"1": [0], "0": [*drafted[:accepted], 1]})
    sent = [token for each in request.outputs for token in each.new_token_ids]
    whole = request.tokens[: 5 + limit]
    assert sent == whole[5:] and len(sent) == limit
    arrays = [unpack(report.arrays) for report in request.reports]
    read = [*chain(*(each.get("states", ()) for each in arrays)), *arrays[-1]["last_states"]]
    assert np.ravel(read).tolist() == [state(whole[:end]) for end in range(5, len(whole) + 1)]
    margins = [margin for report in request.reports[1:] for margin in report.margins]
    assert margins == np.ravel(read[1:-1]).tolist()
    engine.cached.update(request.block_hashes)
    engine.computed = 0
    engine.step([follower := engine.add(whole)])
    assert engine.computed <= BLOCK
    assert unpack(follower.reports[0].arrays)["segments"].ravel().tolist() == segments(whole)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=9), st.integers(1, 9))
def test_drafts_never_carry_an_answer_past_its_limit_when_reads_fail(steps, limit):
    engine = Engine()
    request, rows = engine.add([1] * 5, limit, follows=True), np.ones(4, "f")
    engine.step([request])
    while not (request.outputs and request.outputs[-1].finished):
        accepted, fails = steps.pop()
        plan = engine.pairing.plan(engine.requests, {"0": 4})
        measured = Measurements(rows, None, {"first": rows[:, None]}, {}, Layout([4], [4]))
        engine.deliver(plan, {"0": 4}, None if fails else measured, {"0": [2] * accepted + [1]})
    assert sum(len(each.new_token_ids) for each in request.outputs) == limit


@pytest.mark.parametrize(
    ("limit", "fails", "steps"), [(3, False, 4), (3, True, 4), (95, False, 95)]
)
def test_an_answer_ends_as_it_would_have_if_its_last_token_cannot_be_read(limit, fails, steps):
    engine = Engine()
    request = engine.add([1] * 5, limit, follows=True)
    for step in range(steps):
        engine.step([request], fails=fails and step == limit)
    reasons = [each.finish_reason for each in request.outputs]
    assert reasons == [None] * (limit - 1) + [FinishReason.LENGTH]
    assert ("last_states" in request.reports[-1].arrays) == (limit == 3 and not fails)


@pytest.mark.parametrize(("fails", "computed"), [(False, 2), (True, 14 - BLOCK)])
def test_an_answer_that_is_stopped_is_cached_as_far_as_it_was_read(fails, computed):
    engine = Engine()
    request = engine.add([1] * 5, follows=True)
    for step in range(9):
        engine.step([request], fails=fails and step == 2)
    engine.pairing.on_aborted(request)
    engine.computed = 0
    engine.step([follower := engine.add(request.tokens)])
    assert engine.computed == computed
    summed = unpack(follower.reports[0].arrays)["segments"]
    assert summed.ravel().tolist() == segments(request.tokens)


def test_requests_in_one_step_share_a_prefix_that_is_yet_to_be_computed():
    engine, prompt = Engine(), [1] * 17
    engine.step([engine.add([0])])
    twins = [engine.add(prompt) for _ in range(3)]
    engine.step(twins)
    assert engine.computed == 1 + 17 + 2
    for twin in twins:
        assert unpack(twin.reports[0].arrays)["segments"].ravel().tolist() == segments(prompt)


def test_each_turn_is_summed_apart_also_from_the_cache():
    engine, prompt = Engine(), [1, 0] * 10
    states = [state(prompt[:end]) for end in range(1, 21)]
    for _ in range(2):
        engine.step([request := engine.add(prompt, turn_ends=[3, 14, 18])])
        arrays = unpack(request.reports[0].arrays)
        parts = [states[:3], states[3:11], states[11:14], states[14:18]]
        assert arrays["segments"].ravel().tolist() == list(map(sum, parts))
        assert arrays["turn_states"].ravel().tolist() == [states[2], states[13], states[17]]


def test_states_that_were_cached_under_other_weights_are_never_used():
    engine, prompt = Engine(), [1] * 17
    engine.step([engine.add([0]), engine.add([0], weights="second")])
    engine.step([engine.add(prompt)])
    for computed in (17 + 1, 1 + 1):
        engine.computed, both = 0, [engine.add(prompt, weights=name) for name in SCALES]
        engine.step(both)
        assert engine.computed == computed
        for request, scale in zip(both, SCALES.values(), strict=True):
            summed = unpack(request.reports[0].arrays)["segments"].ravel() * scale
            assert summed.tolist() == segments(prompt)


def test_an_engine_whose_very_first_states_are_not_finite_goes_on():
    engine, prompt = Engine(), [1] * 17
    engine.step([first := engine.add(prompt)], scale=np.nan)
    assert "segments" not in unpack(first.reports[0].arrays)
    engine.step([second := engine.add(prompt)])
    assert unpack(second.reports[0].arrays)["segments"].ravel().tolist() == segments(prompt)


def test_a_failed_read_costs_the_next_request_only_its_cache_hit():
    engine, prompt = Engine(), [1] * 17
    first = engine.add(prompt)
    for fails in (False, True, False):
        engine.step([first], chunk=8, fails=fails)
    assert np.isnan(unpack(first.reports[0].arrays)["segments"]).any()
    engine.step([second := engine.add(prompt)])
    assert engine.computed == 17 + 9
    assert unpack(second.reports[0].arrays)["segments"].ravel().tolist() == segments(prompt)


@pytest.mark.parametrize(
    ("length", "expected"), [(4, [[3], [4], [5, 6]]), (9, [[3], [4], [5, 6, 7]])]
)
def test_margins_that_no_verdict_needs_come_together_and_then_stop(length, expected):
    engine = Engine()
    request = engine.add([1] * 3, length, states=False, steps=5, detailed_steps=1, single_steps=2)
    plans = [engine.step([request]) for _ in range(length)]
    assert [report.margins for report in request.reports] == expected
    assert [plan.margins for plan in plans] == [step < 5 for step in range(length)]
    assert not any(plan.states or plan.prefills for plan in plans)


def test_a_prompt_whose_attention_is_read_never_ends_in_a_one_token_chunk():
    engine, read = Engine(), {"position": 0, "probe": None, "check_keys": False}
    for expected in ([(0, 7), (7, 9)], [(4, 9)]):
        request, chunks = engine.add([1] * 9, attention=read), []
        while not request.reports:
            chunks += [each[:2] for each in engine.step([request], chunk=8).prefills.values()]
        assert chunks == expected


@given(st.lists(st.tuples(prompts, st.booleans()), min_size=1, max_size=6), st.integers(1, 9))
def test_unprojected_states_are_read_for_their_own_requests_alone(asked, chunk):
    engine = Engine()
    requests = [engine.add(p, weights=UNPROJECTED if raw else "first") for p, raw in asked]
    while waiting := [each for each in requests if not each.reports]:
        assert UNPROJECTED not in engine.step(waiting, chunk).states
    for request, (prompt, raw) in zip(requests, asked, strict=True):
        read = unpack(request.reports[0].arrays)["segments"]
        assert read.tolist() == [[each] * (3 if raw else 1) for each in segments(prompt)]


def test_an_output_that_lacks_its_requests_fails_their_reads_and_not_the_engine():
    engine = Engine()
    request = engine.add([1] * 5, follows=True)
    scheduled = {"0": engine.schedule(request, 99)}
    plan = engine.pairing.plan(engine.requests, scheduled)
    empty = SimpleNamespace(req_ids=[], sampled_token_ids=[])
    reports = engine.pairing.receive(plan, scheduled, empty, engine.requests)
    (output,) = reports.attach([request.extend([1])])
    assert np.isnan(output.kv_transfer_params[KEY].margins).all()
