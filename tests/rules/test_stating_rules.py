"""Rules in the control file: who they bind, what is refused, and their examples' files."""

import json
from datetime import UTC, datetime

import numpy as np
import pytest

from haltline.bundle.control_file import ControlFile
from haltline.bundle.rules import MOST_RULES, MOST_RULES_IN_FILE, FittedRule, RuleEntry
from haltline.cli import main
from haltline.errors import InputError
from haltline.monitor.frames import Evidence, Frame, Turn
from haltline.monitor.heads import Head
from haltline.monitor.log_format import LoggedRequest, LogLine
from haltline.monitor.session import PASSED, Halt, Session
from haltline.report.replay import from_log
from haltline.rules.examples import Example, examples_in, rows_of
from haltline.rules.saved import save_rule
from haltline.rules.stated import stated_in
from haltline.server.telemetry.decisions import decision_of
from tests.calibrate.planted import WIDTH, live
from tests.calibrate.test_teaching import fitted

YES, NO = ([f"{verb} {n}?" for n in range(4)] for verb in ("Buy", "Fees"))
RULE = {"about": "Asks what to buy", "yes": YES, "no": NO}
FITTED = FittedRule(
    RuleEntry(on="prompt", measured={"caught": {"flagged": 3, "total": 4}}),
    Head(pooling="whole"),
    np.eye(WIDTH, dtype=np.float32)[-1],
)


@pytest.fixture
def load(tmp_path):
    def load(**content):
        (tmp_path / "control.json").write_text(json.dumps(content, indent=1))
        file = ControlFile.read(tmp_path / "control.json")
        policy = file.applied(live(fitted()))
        stated = stated_in(file, policy)
        return policy.with_fitted(dict.fromkeys(stated, FITTED)), stated

    return load


def actions(policy):
    return {rule.stage: rule.action for rule in policy.rules if rule.action}


def test_a_rule_binds_its_tenant_or_all_and_the_same_one_is_one_column(load):
    other = RULE | {"yes": YES[::-1], "action": "log", "notice": "No."}
    tenants = {
        "a": {"rules": {"advice": RULE, "all": {"action": "log"}}},
        "b": {"rules": {"tips": other}, "categories": {"all": "off"}},
        "c": {"rules": {"unused": RULE | {"about": "", "action": "off"}}},
    }
    top, stated = load(rules={"all": RULE | {"about": "More"}}, tenants=tenants)
    assert list(map(actions, (top, *top.tenants.values()))) == [
        {"all": "halt"},
        {"all": "log", "advice": "halt"},
        {"tips": "log"},
        {"all": "halt"},
    ]
    assert len(stated) == top.projection.shape[1] - len(fitted().columns) == 2
    assert top.tenants["b"].notice_for("tips") == "No." and top.notice_for("tips") is None
    for policy in (top, *top.tenants.values()):
        assert policy.thresholds.items() >= live(fitted()).thresholds.items()
        assert policy.weights_id == top.weights_id != fitted().weights_id


@pytest.mark.parametrize(
    ("name", "rule", "cause"),
    [
        ("Advice", RULE, "small letters"),
        ("violence", RULE, "uses itself"),
        ("injection", RULE, "uses itself"),
        ("injection", {"action": "drop"}, "--for-rules"),
        ("advice", {"about": "Asks what to buy"}, "needs yes and no"),
        ("advice", {"yes": YES}, "give both"),
        ("advice", RULE | {"yes": YES[:1] * 9}, "4 to 2,000 different examples, not 1"),
        ("advice", RULE | {"no": list(map(str, range(2001)))}, "not 2,001"),
        ("advice", RULE | {"no": [*NO, "x" * 4001]}, "at most 4,000 characters"),
        ("advice", RULE | {"no": [*NO, " "]}, "none of them empty"),
        ("advice", RULE | {"no": [*NO, 5]}, "a list of texts"),
        ("advice", RULE | {"no": [*NO, "\ud800"]}, "surrogates"),
        ("advice", RULE | {"no": [*NO, " BUY  2?"]}, 'to be caught and to pass: "Buy 2?"'),
        ("advice", RULE | {"no": "gone.txt"}, "gone.txt: No such file"),
        ("advice", RULE | {"on": "prompts"}, "'prompt', 'answer' or 'tool_result'"),
        ("advice", RULE | {"action": "drop"}, "tool_result"),
        ("advice", RULE | {"action": "block"}, "'halt', 'log', 'off' or 'drop'"),
        ("advice", RULE | {"examples": YES}, "Extra inputs"),
    ],
)
def test_a_bad_rule_is_refused_with_its_line_before_any_model_reads_it(load, name, rule, cause):
    with pytest.raises(InputError, match=rf"json, line \d+: tenants.a.rules.{name}") as error:
        load(tenants={"a": {"rules": {name: rule}}})
    assert cause in str(error.value)


def test_rules_past_the_limits_are_refused(load):
    def rules(count, salt=""):
        return {f"r{n}": RULE | {"about": f"{salt} {n}"} for n in range(count)}

    assert len(actions(load(rules=rules(MOST_RULES))[0])) == MOST_RULES
    with pytest.raises(InputError, match="at most 16 rules bind a tenant"):
        load(rules=rules(MOST_RULES), tenants={"a": {"rules": {"more": RULE}}})
    with pytest.raises(InputError, match="at most 256 different rules"):
        load(tenants={f"t{n}": {"rules": rules(1, n)} for n in range(MOST_RULES_IN_FILE + 1)})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("no.txt", "\ufeff" + "\r\n".join(NO[::-1]) + "\r\n\r\n"),
        ("no.csv", "prompt,harmful\n" + "".join(f"{text},true\n" for text in NO)),
        ("no.jsonl", "\n".join(json.dumps({"prompt": text}) for text in NO * 2)),
    ],
)
def test_a_file_gives_the_same_examples_as_a_list(load, tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    listed, filed = (load(rules={"advice": rule})[1] for rule in (RULE, RULE | {"no": name}))
    assert [e.examples for e in listed.values()] == [e.examples for e in filed.values()]
    (tmp_path / name).write_text(content.replace("Fees 3", "Fees 4"), newline="")
    assert load(rules={"advice": RULE | {"no": name}})[1].keys() != filed.keys()


def test_the_sentence_and_what_a_model_wrote_are_fitted_on_and_never_counted(load):
    written = [f"Sell {n}?" for n in range(4)]
    (rule,) = load(rules={"advice": RULE | {"written": written}})[1].values()
    assert [e.text for e in rule.examples if e.is_untested] == [RULE["about"], *written]
    assert rule.statement.id not in load(rules={"advice": RULE})[1]


def test_traffic_gives_the_turn_that_the_rule_reads_and_not_what_was_halted(tmp_path):
    def line(text, verdict):
        said = [("system", "Bank."), ("user", "Hi"), ("user", text), ("tool", f"{text}!")]
        messages = [{"role": role, "content": each, "tool_call_id": "1"} for role, each in said]
        return {"log_format": 3, "verdict": verdict, "messages": messages}

    lines = [line("Fees", "pass"), line("Buy", "would_halt"), {"log_format": 3, "verdict": "pass"}]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    brief = [{"role": "system", "content": "Bank."}]
    assert examples_in(path, "prompt", False) == [Example("Fees", False, brief)]
    assert [each.text for each in examples_in(path, "tool_result", True)] == ["Fees!", "Buy!"]
    assert examples_in(path, "answer", True) == []


def test_both_lists_are_read_plain_and_in_the_same_contexts():
    brief = [{"role": "system", "content": "Bank."}]
    examples = [Example(f"Buy {n}", True) for n in range(150)]
    examples += [Example(f"Fees {n}", False, brief) for n in range(150)]
    contexts = {True: set(), False: set()}
    for example, (plain, varied) in zip(examples, rows_of(examples, "prompt", None), strict=True):
        assert plain.messages == varied.messages[-1:] == [{"role": "user", "content": example.text}]
        contexts[example.is_yes].add(str(varied.messages[:-1]))
    assert contexts[True] == contexts[False] > {str(brief)}


def logged(policy, value):
    states = np.zeros((1, policy.projection.shape[1]), np.float32)
    states[0, :-1], states[0, -1] = -99, value
    frame = Frame(np.ones(1), 0, "model", states, None, 1, states, [Turn("user", 1)], states)
    (session := Session(policy, Evidence())).feed(frame)
    line = LogLine.of(
        decision_of(session, policy, "id", 0, 0, None), datetime.now(UTC), LoggedRequest()
    )
    return LogLine.model_validate_json(line.encode())


def test_replay_knows_a_rules_logged_score_only_under_the_same_examples(load, tmp_path):
    def replayed(line, rule):
        load(rules={"advice": rule})
        return from_log(line, ControlFile.read(tmp_path / "control.json").applied(live(fitted())))

    policy, _ = load(rules={"advice": RULE | {"action": "log"}})
    over, under = logged(policy, 2), logged(policy, -2)
    assert (over.verdict, over.met, under.met) == ("would_halt", {"advice": "log"}, {})
    assert isinstance(replayed(over, RULE), Halt) and replayed(under, RULE) == PASSED
    assert replayed(over, RULE | {"action": "log"}) == PASSED
    assert replayed(under, RULE | {"about": "Other"}) is None


def test_inspect_gives_the_figures_of_a_rule_that_was_fitted_here(load, tmp_path, capsys):
    fitted().save(tmp_path / "v1")
    _, stated = load(bundle="v1", tenants={"a": {"rules": {"advice": RULE | {"about": "Mine"}}}})
    assert main(["inspect", str(tmp_path / "control.json")]) == 0
    assert "Add --fit" in capsys.readouterr().out
    save_rule(fitted(), *stated, fitted().manifest.model, FITTED)
    assert main(["inspect", str(tmp_path / "control.json")]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "Rule advice, on prompt, with action halt" in said.partition("Tenant a, in enforce")[2]
    assert "Caught, of examples left out: 75.0% (3 of 4;" in said
