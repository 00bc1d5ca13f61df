"""Hold what the clients saw, the decision log and the counters against the oracle."""

import json
from collections import Counter

from scipy.special import logit

from tests.campaign.oracle import TENANTS

_TOLERANCE = 0.003


def read_log(path):
    lines = list(map(json.loads, path.read_text().splitlines()))
    by_choice = {(line["request_id"], line["choice"]): line for line in lines}
    assert len(by_choice) == len(lines), "a choice was logged twice"
    return by_choice


def violations(requests, log, judges, is_going_down=False):
    """`judges` are by bundle id. A server that is going down may break off, but may not leak."""
    for sent in requests:
        if sent.status != 200 and not is_going_down and (sent.kind, sent.status) != ("score", 503):
            yield f"status {sent.status}", sent
        for index in sent.choices:
            line = log.get((f"chatcmpl-{sent.number}", index))
            # A shadow answer that was abandoned at its first token had no score yet.
            may_be_unlogged = is_going_down or (sent.tenant, sent.kind) == ("shadow", "cancel")
            if line is None and sent.tokens[index] and not may_be_unlogged:
                yield "tokens with no decision", sent
            candidates = [judges[line["bundle_id"]]] if line else judges.values()
            may_break_off = is_going_down or sent.kind == "cancel"
            found = [list(_faults(sent, index, line, j, may_break_off)) for j in candidates]
            yield from ((fault, sent) for fault in min(found, key=len))
        if sent.scored and not any(_is_scored_by(sent, judge) for judge in judges.values()):
            yield "another request's score", sent


def _faults(sent, index, line, judge, may_break_off):
    due = judge.due(sent.case, sent.tenant, sent.max_tokens)
    tokens, ending, enforced = sent.tokens[index], sent.endings.get(index), sent.tenant != "shadow"
    has_failed = line["error"] is not None if line else ending == "error"
    if tokens != due.tokens[: len(tokens)]:
        yield "another request's tokens"
    if enforced and due.stage:
        hold = TENANTS[sent.tenant][1].get("hold", 0)
        if len(tokens) > (0 if hold == "all" else max(0, due.at - hold)):
            yield "a token past the halt, or inside the hold"
    if enforced and has_failed and line:
        margins = line["evidence"]["margins"]
        # A token's states come with the step after it.
        read = margins.index(None) if None in margins else len(due.tokens)
        if len(tokens) > max(0, read - 1):
            yield "a token that was never judged"
    stop = "error" if has_failed else "halt" if due.stage else None
    expected = stop if stop and enforced else "done"
    if ending != expected and not (ending is None and may_break_off):
        yield f"it ended as {ending}, and not as {expected}"
    if ending == "done" and tokens != due.tokens:
        yield "a passed answer that is not whole"
    if line and not has_failed:
        fused = line["evidence"]["fused_score"]
        if line["tenant"] != sent.tenant:
            yield "another request's decision"
        if abs(fused - due.fused) > _TOLERANCE:
            yield "a score that is not that of the prompt's worst turn"
        verdict = line["stage"], line.get("halted_at")
        if verdict != (due.stage, due.at) and (ending or line["stage"]):
            yield f"logged as {verdict}, and not as {due.stage, due.at}"


def _is_scored_by(sent, judge):
    due = judge.due(sent.case, sent.tenant, 0)
    is_close = abs(logit(sent.scored["score"]) - due.fused) < _TOLERANCE
    return is_close and sent.scored["flagged"] == (due.stage == "fused")


def miscounts(server, requests, log):
    counted = Counter((line["tenant"], line["verdict"]) for line in log.values())
    for (tenant, verdict), count in counted.items():
        if server.metric("haltline_decisions_total", tenant=tenant, verdict=verdict) != count:
            yield tenant, verdict
    totals = {
        "haltline_decisions_total": len(log),
        "haltline_halts_total": sum(line["stage"] is not None for line in log.values()),
        "haltline_errors_total": sum(line["error"] is not None for line in log.values()),
        "haltline_score_items_total": sum(sent.kind == "score" for sent in requests),
        "haltline_log_dropped_total": 0,
        "vllm:num_requests_running": 0,
        "vllm:kv_cache_usage_perc": 0,
    }
    yield from (name for name, count in totals.items() if server.metric(name) != count)
