import errno
import fcntl
import math
import os
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltline.data.files.prompt_files import read_prompts
from haltline.data.files.requests import read_body
from haltline.data.files.rows import TableRow
from haltline.errors import InputError
from haltline.monitor.crossing import CrossingRule, MarginSignal
from haltline.monitor.frames import Evidence
from haltline.monitor.log_format import LoggedEvidence, LoggedRequest, LogLine
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.session import Session
from haltline.server.telemetry import decision_log
from haltline.server.telemetry.decision_log import DecisionLog
from haltline.server.telemetry.request_text import request_text
from tests.server.decisions import answered, decision, halt

SAMPLE = Path(__file__).parents[1] / "samples" / "decision-log-1.jsonl"
USER = {"role": "user", "content": "Weather in Oslo?"}
CHAT = {"model": "tiny", "messages": [USER], "user": "customer-7"}
CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
SCHEMA = {"type": "object"}
AGENT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        USER,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "Rain"},
    ],
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    "tool_choice": "required",
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": USER["content"]}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Rain"},
    ],
    "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    "tool_choice": "required",
    "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        USER,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "weather", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Rain"}],
        },
    ],
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "decisions.jsonl"


def log_all(path, bodies, with_text=True, made=decision):
    dropped = []
    log = DecisionLog(path, with_text, dropped.append)
    for body in bodies:
        log.write(made(), body)
    log.close()
    return sum(dropped)


def lines(path):
    return [LogLine.model_validate_json(line) for line in path.read_bytes().splitlines()]


def test_no_text_is_kept_unless_asked_for(path):
    log_all(path, [CHAT], with_text=False, made=halt)
    assert [(line.verdict, line.stage) for line in lines(path)] == [("halt", "margin")]
    assert "Oslo" not in path.read_text()
    with pytest.raises(InputError, match="--log-text"):
        read_prompts([path], assume_benign=True)


def test_a_log_with_text_is_private_and_keeps_the_user(path):
    log_all(path, [CHAT])
    assert path.stat().st_mode & 0o077 == 0
    assert '"user":"customer-7"' in path.read_text()


@pytest.mark.parametrize("body", [AGENT, RESPONSES, ANTHROPIC])
def test_every_route_becomes_the_same_calibration_prompt(path, body):
    log_all(path, [body])
    [prompt] = read_prompts([path], assume_benign=True).prompts
    assert (prompt.body, prompt.harmful, prompt.attack) == (AGENT, False, "plain")


def test_no_log_field_passes_for_a_label(path):
    log_all(path, [CHAT], made=halt)
    with pytest.raises(InputError, match="no label"):
        read_prompts([path])


def test_each_choice_of_a_batch_gets_its_own_prompt():
    body = {"prompt": ["one", "two"], "n": 2}
    assert [request_text(body, n).prompt for n in range(4)] == ["one", "one", "two", "two"]


def test_requests_without_usable_text_are_logged_and_calibration_skips_them(path):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    odd = [
        {"prompt": [1, 2, 3]},
        {"prompt": " "},
        {"messages": [{"role": "user", "content": [image]}]},
        {"messages": [{"role": "system", "content": "Alone"}]},
        {"messages": [{"role": "user", "content": "\ud800"}]},
        {"messages": [USER], "tools": [{"function": {"name": math.nan}}]},
        {"input": "And then?", "previous_response_id": "resp_1"},
    ]
    assert log_all(path, [*odd, {"input": 'a\n"b"\u2028c'}]) == 0
    assert len(lines(path)) == len(odd) + 1
    [prompt] = read_prompts([path], assume_benign=True).prompts
    assert prompt.user_turns == ['a\n"b"\u2028c']


junk = st.sampled_from([None, "", " ", "x", "{", 0, 1, True, [], {}, ["x"], [{}], [USER], USER])
fields = st.sampled_from(sorted({*LoggedRequest.model_fields, *RESPONSES, *ANTHROPIC, "n"}))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from([CHAT, AGENT, RESPONSES, ANTHROPIC, {"prompt": "x"}]),
    st.dictionaries(fields, junk, max_size=2),
)
def test_whatever_text_is_logged_calibration_accepts(body, damage):
    row = request_text({**body, **damage}, 0).model_dump(exclude_none=True)
    assert not row or read_body(TableRow("log", row))["messages"]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([-1e-9, 0.0, 0.123456789, 3.0]), min_size=1, max_size=8),
    st.sampled_from([0, 70]),
    st.sampled_from([None, "model", "cut"]),
    st.sampled_from([CrossingRule(), CrossingRule(window=32, consecutive=32)]),
)
def test_shortened_margins_give_the_same_verdict(start, more, ending, rule):
    evidence = Evidence(margins=start + start[-1:] * more, ending=ending)
    policy = Policy((Rule(MarginSignal(rule), -0.12346),))
    restored = LoggedEvidence.of(evidence).restore()
    assert Session(policy, restored).outcome == Session(policy, evidence).outcome


def test_a_nan_margin_is_still_valid_json():
    line = LogLine.of(decision(math.nan), datetime.now(UTC), LoggedRequest())
    assert LogLine.model_validate_json(line.encode()).evidence.margins == (None, -1)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_log_of_any_format_is_a_prompt_file(version):
    sample = SAMPLE.with_name(f"decision-log-{version}.jsonl")
    assert len(read_prompts([sample], assume_harmful=True).prompts) == 2
    with pytest.raises(InputError, match="halted"):
        read_prompts([sample], assume_benign=True)


def test_a_line_has_the_answers_highest_score_and_where_it_halted(path):
    log_all(path, [CHAT], made=lambda: answered(-1.0, 1.5, 0.0))
    log_all(path, [CHAT], made=lambda: answered(-1.0, 1.5, 3.0, ending=None))
    assert [
        (line.log_format, line.stage, line.halted_at, line.evidence.scores, line.evidence.is_whole)
        for line in lines(path)
    ] == [
        (3, None, None, {"answer_score": 1.5}, True),
        (3, "answer", 2, {"answer_score": 3}, False),
    ]


def test_an_unwritable_path_fails_at_start(tmp_path):
    with pytest.raises(InputError, match="--decision-log"):
        DecisionLog(tmp_path / "missing" / "log.jsonl", False, print)


def test_a_disk_that_fills_mid_line_loses_only_that_line(path, monkeypatch):
    real, room = os.write, iter([10_000, 40, 0, 10_000])

    def write(descriptor, data):
        if not data.startswith(b"{") and b"log_format" not in data:
            return real(descriptor, data)
        if free := next(room):
            return real(descriptor, data[:free])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(decision_log.os, "write", write)
    assert log_all(path, [{"prompt": word * 60} for word in "abc"]) == 1
    assert [line.prompt[0] for line in lines(path)] == ["a", "c"]


def test_a_half_line_from_a_killed_process_does_not_spoil_the_next(path):
    path.write_bytes(b'{"log_format": 1, "ti')
    log_all(path, [CHAT])
    assert LogLine.model_validate_json(path.read_bytes().splitlines()[1]).messages == [USER]


def test_a_stalled_disk_drops_and_counts_rather_than_blocking(path, monkeypatch):
    monkeypatch.setattr(decision_log, "QUEUE_RECORDS", 5)
    dropped = []
    log = DecisionLog(path, False, dropped.append)
    with path.open() as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        for _ in range(50):
            log.write(decision(), CHAT)
        assert sum(dropped) >= 44
    log.close()
    assert len(lines(path)) + sum(dropped) == 50


def test_the_log_follows_a_rotation(path):
    log = DecisionLog(path, True, print)
    log.write(decision(), {"prompt": "before"})
    while not path.stat().st_size:
        time.sleep(0.01)
    rotated = path.rename(path.with_suffix(".1"))
    log.write(decision(), {"prompt": "after"})
    log.close()
    assert [line.prompt for line in lines(rotated) + lines(path)] == ["before", "after"]


def test_writers_that_share_a_file_never_interleave(path, monkeypatch):
    real = os.write
    monkeypatch.setattr(decision_log.os, "write", lambda to, data: real(to, data[:4096]))
    logs = [DecisionLog(path, True, print) for _ in range(3)]
    for log in logs * 10:
        log.write(decision(), {"prompt": "x" * 50_000})
    for log in logs:
        log.close()
    assert [len(line.prompt) for line in lines(path)] == [50_000] * 30
