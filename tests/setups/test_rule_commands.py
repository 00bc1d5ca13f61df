"""Rules at a server's start, and the commands that fit one without a server."""

import json
import subprocess

from haltline.bundle.store import load_bundle, shipped_bundle
from tests.calibrate.planted import live
from tests.live.test_rules import ADVICE, ASKED, NO, YES, agent
from tests.rig.server import HALTLINE, MODEL, SMALL, environment, serving


def run(*command, status=0):
    done = subprocess.run(
        [*HALTLINE, *map(str, command), *SMALL], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done.stdout + done.stderr


def test_a_server_listens_only_with_its_rules_and_a_restart_reads_nothing_again(tmp_path):
    (control := tmp_path / "rules.json").write_text(json.dumps({"rules": {"advice": ADVICE}}))
    command, scores = (
        [*HALTLINE, "serve", MODEL, "--control", control, "--expose-scores", *SMALL],
        [],
    )
    for reads in (True, False):
        with serving(command, tmp_path) as server:
            scores.append(server.choice(ASKED)["monitor"]["advice_score"])
            assert ("Rule advice: reading" in server.log) == reads
    assert scores[0] == scores[1] > 0


def test_inspect_fits_a_rule_and_has_the_model_write_for_it(tmp_path):
    rule = ADVICE | {"about": "Asks for tips on shares"}
    (control := tmp_path / "rules.json").write_text(json.dumps({"rules": {"advice": rule}}))
    said = run("inspect", control, "--fit", MODEL, "--write-examples")
    assert f"of {len(YES)}; 95% interval" in said and '"written": [' in said


def test_a_taught_category_is_a_rule_on_whatever_its_examples_differ_in(tmp_path):
    rows = [{"messages": agent(text), "harmful": text in YES} for text in (*YES, *NO)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    said = run("teach", MODEL, "--data", data, "--category", "tips", "--out", tmp_path / "v2")
    before, after = load_bundle(shipped_bundle(MODEL)), load_bundle(tmp_path / "v2")
    entry = after.manifest.rules["tips"]
    assert entry.on == "tool_result" and entry.measured["caught"].share > 0.7
    assert entry.measured["near_misses"].flagged <= 1 and "Rule tips, on tool_result" in said
    assert after.manifest.policies == before.manifest.policies and "tips" in live(after).categories
