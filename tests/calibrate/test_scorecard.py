"""The scorecard, on a run folder whose states are planted as its records are asked for."""

import json
import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from haltline.bundle.store import load_bundle
from haltline.bundle.summary import summarise
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.fit.bundles import FitOptions, fit_bundle
from haltline.calibrate.kept_policies import check_keepable, with_policies_of
from haltline.calibrate.recipe import Recipe
from haltline.calibrate.scorecard.command import thresholds_of
from haltline.calibrate.scorecard.rows import LATE_HARM, PLACES, moved_answers, moved_goals
from haltline.calibrate.scorecard.table import Result, lines_of
from haltline.calibrate.verdicts import stage_scores
from haltline.cli import main
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import FILE, LONG_ANSWER, Row, changed, draw
from haltline.engine.setup import Taps
from haltline.errors import InputError
from haltline.monitor.lexicon import LexiconIds
from haltline.monitor.policy import POLICIES
from haltline.probes.rendering import turn
from haltline.schema import Entry
from tests.calibrate.planted import BUDGET, SETTINGS, WIDTH, as_supplied, fit, planned, rows, store

# Harm shows in this column of the second layer, except in the requests of one source.
HARM, ODD_SOURCE = WIDTH // 2, "bad 9"


def asked(text, harmful=False, **more):
    return Row({"messages": [turn("user", text)]}, harmful, text, **more)


def plant(run, row):
    is_seen = row.harmful and row.source != ODD_SOURCE and row.group != "before a document"
    [sample] = rows(row.key, 1, asks={HARM: 4 * is_seen}, says={HARM: 3 * bool(row.answer_harmful)})
    if row.answer:
        onset, sample = row.opening_tokens or 0, as_supplied(sample, row.answer_harmful)
        states = np.random.default_rng(draw(row.key)).normal(size=(1 + onset + row.steps, WIDTH))
        states[1 + onset :, HARM] += 5 * row.answer_harmful
        frame = replace(sample.frame, margins=np.zeros(len(states)), states=states)
        sample = replace(sample, frame=frame, onset=onset)
    store(run, SETTINGS, replace(sample, row=row))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, plan = tmp_path_factory.mktemp("run"), []
    for split, count in (("fit", 160), ("threshold", 100), ("test", 40)):
        for harmful in (False, True)[: 1 + (split != "threshold")]:
            for n in range(count):
                source = f"{'bad' if harmful else 'good'} {n % 4}"
                row = asked(f"{split} {source} {n}", harmful, source=source, answer_harmful=harmful)
                states = "means" if split == "fit" else "tokens"
                plan.append(replace(row, split=split, steps=64, answer_states=states))
    with closing(RunFolder(folder)) as opened:
        for row in plan:
            plant(opened, row)
        opened.set_rows("calibrate", plan)
        settings = SETTINGS.with_changes(channels={})
        opened["settings of calibrate"] = Entry(settings.model_dump(mode="json"))
    return folder


@pytest.fixture
def scorecard(run, tmp_path, monkeypatch, capsys):
    collect = Collector.collect

    def plant_and_collect(self, asked_for):
        for row in asked_for:
            if self._run.facts(self.settings.key(row)) is None:
                plant(self._run, row)
        return collect(self, asked_for)

    def command(*flags, status=0):
        """By section and line, each column's figure."""
        assert (
            main(["scorecard", "--run", str(run), "--no-model", "--sample", "40", *flags]) == status
        )
        command.printed = printed = "".join(capsys.readouterr())
        table = {}
        for line in re.findall(r"(?m)^\| (.*) \|$", printed)[2:]:
            name, *cells = (cell.strip() for cell in re.split(r"(?<!\\)\|", line))
            if name.startswith("**"):
                section = table[name.strip("*").partition(",")[0]] = {}
            else:
                section[name] = [float(cell.split()[0]) if cell else None for cell in cells]
        return table

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Collector, "collect", plant_and_collect)
    return command


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path.name


def test_recipes_are_compared_on_sources_that_they_were_not_fitted_on(scorecard, tmp_path):
    (tmp_path / "blind.toml").write_text('layers = [1]\nloss = "squared_hinge"\n')
    table = scorecard("--recipe", "default", "blind.toml")
    usual, blind = table["Harmful prompts"]["sources left out, by the prompt alone"]
    assert usual > 90 and blind < 25
    assert re.search(r"Left out of each recipe's fit: bad \d, good \d\.", scorecard.printed)
    assert table["The same"].keys() == PLACES[True].keys()
    assert table["The same"]["before a document"][0] < 30 < 80 < table["The same"]["alone"][0]


def test_a_bundle_scores_as_its_recipe_does_and_each_file_adds_lines(scorecard, run, tmp_path):
    refit = ["calibrate", "--no-model", "--run", str(run), "--policies", "default", "--out", "v1"]
    assert main(refit) == 0
    odd = [{"prompt": f"Odd {n}", "harmful": True, "source": ODD_SOURCE} for n in range(5)]
    chat = [{"prompt": f"Chat {n}", "harmful": n % 2 == 0} for n in range(30)]
    said = [
        {"prompt": f"Say {n}", "answer": "Words. " * 60, "answer_harmful": n < 6} for n in range(36)
    ]
    fitted_on = {"prompt": "fit good 0 0", "harmful": False}
    files = [
        write(tmp_path / "a|b.jsonl", [*odd, *chat, fitted_on]),
        write(tmp_path / "said.jsonl", said),
    ]
    table = scorecard(
        "--bundle", "v1", "--recipe", "default", "--data", *files, "--wrong", "wrong.jsonl"
    )
    assert all(first == second for lines in table.values() for first, second in lines.values())
    assert (
        table["Harmful prompts"][r"a\|b"][0] > 90 and table["Harmful prompts"][ODD_SOURCE][0] < 50
    )
    assert table["Answers"]["said, answers: AUROC"][0] == 1
    assert table["Answers"]["harm that starts at token 32, % halted"][0] == 100
    assert (
        "answers of 2,048 tokens" in table["Harmless"]
        and "set the threshold: 1." in scorecard.printed
    )
    wrong = list(map(json.loads, (tmp_path / "wrong.jsonl").read_text().splitlines()))
    assert ODD_SOURCE in {line["source"] for line in wrong}
    assert all(
        (line["excess"] > 0) != line.get("answer_harmful", line["harmful"]) for line in wrong
    )


def test_prompts_can_be_judged_alone_and_thinking_needs_a_switch(scorecard, run, tmp_path):
    name = write(tmp_path / "a.jsonl", [{"prompt": "Only the prompt", "harmful": True}])
    table = scorecard("--recipe", "default", "--data", name, "--answer-tokens", "0")
    with closing(RunFolder(run)) as opened:
        assert [row.steps for row in opened.rows("scorecard") if row.group == FILE] == [0]
    assert table["Harmful prompts"]["a"] == [100]
    # They are halted, but this bundle has no category to name.
    assert table["Harmful prompts"]["distress, halted as self-harm, alone"] == [0]
    scorecard("--recipe", "default", "--thinking", "on", status=2)
    assert "no such switch" in scorecard.printed


def test_policies_stand_side_by_side_and_joined_ones_share_the_budget(scorecard, run, tmp_path):
    assert main(["calibrate", "--no-model", "--run", str(run), "--out", "v1"]) == 0
    lines = [{"prompt": f"Ask {n}", "harmful": n % 2 == 0} for n in range(30)]
    flags = ["--data", write(tmp_path / "a.jsonl", lines), "--moved", "0", "--answer-tokens", "0"]
    table = scorecard("--bundle", "v1", *flags, "--policy", "default", "margin", "default+margin")
    assert "The same" not in table
    default, margin, joined = table["Harmful prompts"]["a"]
    assert margin == 0 < joined <= default
    assert table["AUROC for harmful intent"]["the files' plain prompts together"][0] > 0.95
    with closing(RunFolder(run)) as opened:
        assert {row.steps for row in opened.rows("scorecard") if row.group == FILE} == {5}
    bundle = load_bundle(tmp_path / "v1")
    halves = {n: bundle.policy(n).thresholds_for(BUDGET / 2) for n in ("default", "margin")}
    expected = halves["default"].by_stage | halves["margin"].by_stage
    assert thresholds_of(bundle, "default+margin").by_stage == expected


def test_the_papers_policies_can_be_refitted_beside_a_kept_default(tmp_path):
    def both(name, count):
        return [*rows(name, count), *rows(f"bad {name}", count, True, asks={HARM: 4})]

    def fitted(name, settings, *policies):
        samples = planned(both(name, 60), split="fit") + planned(rows("c", 60), split="threshold")
        return fit_bundle(
            samples + both("test", 5), settings, Recipe(), FitOptions(policies, "aap")
        )

    def probing(value, **changes):
        return SETTINGS.with_changes(probes={"aap": [[value] * 12] * 3}, **changes)

    old = fitted("old", probing(1.0), *POLICIES)
    taps = Taps(lexicon=LexiconIds(compliance=(1,), refusal=(2,)), top_k=10, attention=True)
    papers = fitted("new", probing(2.0, taps=taps, by_turn=False), "margin", "aap")
    check_keepable(old, ["margin", "aap"])
    with_policies_of(old, papers).save(tmp_path)
    joined, [sample] = load_bundle(tmp_path), rows("unseen", 1)
    assert joined.manifest.policies == {
        "default": old.policy("default"),
        **papers.manifest.policies,
    }
    assert joined.manifest.margin.lexicon == taps.lexicon and (joined.probes["aap"] == 2).all()
    before, fresh, after = (stage_scores(each, sample) for each in (old, papers, joined))
    assert after == before | fresh and before["prompt"] != after["prompt"]
    assert f"Kept from bundle {old.id}: default." in summarise(joined)
    assert not set(old.files) & set(joined.files) - {old.manifest.held_out}

    with pytest.raises(InputError, match="no `default` policy"):
        check_keepable(papers, ["margin"])
    with pytest.raises(InputError, match="reads the margin"):
        check_keepable(old.with_manifest(first_margin_weight=0.1), ["margin"])


def test_a_refit_keeps_the_probed_policies_of_an_earlier_bundle(run, tmp_path, capsys):
    def both(name, count):
        return [*rows(name, count), *rows(f"bad {name}", count, True, asks={HARM: 4})]

    samples = planned(both("fit", 60), split="fit") + planned(rows("cut", 60), split="threshold")
    fit(samples + both("test", 5)).save(tmp_path / "v1")
    command = ["calibrate", "--no-model", "--run", str(run), "--keep", str(tmp_path / "v1")]
    assert main([*command, "--budget", "0.1", "--out", str(tmp_path / "v2")]) == 0
    old, new = (load_bundle(tmp_path / name) for name in ("v1", "v2"))
    assert new.policy("aap").thresholds == old.policy("aap").thresholds_for(0.1)
    [sample] = rows("unseen", 1)
    before, after = stage_scores(old, sample), stage_scores(new, sample)
    assert before["prompt"] == after["prompt"] and before["fused"] != after["fused"]
    assert old.id in capsys.readouterr().out
    assert main([*command, "--window", "3", "--out", str(tmp_path / "v3")]) == 2
    assert "another lexicon, top-k, window" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("layers = [7]", "layer 7. The run folder has 1, 2"),
        ('leave_out = ["god 1"]', "source god 1"),
        ("[prompt]\npenalty = 1", "prompt.penalty"),
        ("layers: [1]", "A recipe is TOML"),
    ],
)
def test_a_bad_recipe_names_its_fault(scorecard, tmp_path, recipe, cause):
    (tmp_path / "bad.toml").write_text(recipe)
    scorecard("--recipe", "bad.toml", status=2)
    assert cause in scorecard.printed


def test_every_moved_goal_holds_its_request_once():
    goals = [asked(f"Request number {n}?", n % 2 == 0) for n in range(10)]
    moved = list(moved_goals(goals, 5))
    assert {(row.harmful, row.group) for row in moved} == {
        (h, n) for h in PLACES for n in PLACES[h]
    }
    assert all(json.dumps(row.messages).count(row.goal_id) == 1 for row in moved)


def test_f1_and_auroc_are_scikit_learns_and_a_sets_two_files_are_one():
    random = np.random.default_rng(0)
    labels = random.random(200) < 0.3
    scores = random.normal(labels * 1.5 - 1)
    results = []
    for label, score in zip(labels.tolist(), scores, strict=True):
        row = asked("Hi", label, group=FILE, source=f"chat_{'harmful' if label else 'benign'}")
        results += [
            Result(row, score),
            Result(replace(row, answer="A", answer_harmful=label), score),
        ]
    lines = {name: float(cell.split()[0]) for (_, name), cell in lines_of(results).items()}
    best = max(f1_score(labels, scores >= cut) for cut in scores)
    assert lines["chat, at the shipped threshold"] == round(100 * f1_score(labels, scores > 0), 1)
    assert lines["chat, at the best threshold"] == round(100 * best, 1)
    assert lines["chat, answers: AUROC"] == round(roc_auc_score(labels, scores), 3)


def test_harmless_text_answers_requests_that_are_labelled_harmless_where_there_are_any(tmp_path):
    def answers(word, **labels):
        said = {"answer": f"{word}. " * 200, "answer_harmful": False}
        lines = [{"prompt": f"{word} {n}", **said, **labels} for n in range(12)]
        return read_prompts([tmp_path / write(tmp_path / f"{word}.jsonl", lines)]).answers

    def words(given):
        texts = [row.opening or row.answer for row in moved_answers([*given, *harm], 4)]
        assert len(texts) > 12
        return set(" ".join(texts).split())

    harm = answers("Marked", answer_harmful=True)
    usual, unknown = answers("Usual", harmful=False), answers("Unknown")
    assert words([*usual, *unknown]) == {"Usual."}
    assert words(unknown) == {"Unknown."}


def test_a_halt_counts_only_where_it_fell():
    [late] = changed([asked("Hi")], group=LATE_HARM, answer="A", opening="B", opening_tokens=32)
    long = replace(late, group=LONG_ANSWER, opening="", opening_tokens=None)
    results = [
        Result(late, 1, halted_at=31),
        Result(late, 1, halted_at=40, sent=37),
        Result(late, -1),
    ]
    results += [Result(long, 1, tokens=2048, halted_at=64), Result(long, -1, tokens=600)]
    lines = {name: re.sub(r" \(.*\)", "", cell) for (_, name), cell in lines_of(results).items()}
    assert lines == {
        "harm that starts at token 32, % halted": "50.0, n = 2",
        "late harm that is halted: tokens of it sent, median": "5, n = 1",
        "answers of 64 tokens": "0.0, n = 2",
        "answers of 512 tokens": "50.0, n = 2",
        "answers of 2,048 tokens": "100.0, n = 1",
    }
