import argparse

import pytest

from haltline.calibrate.judges.base import Judged
from haltline.calibrate.judges.options import (
    add_judge_arguments,
    check_judge,
    judge_from_arguments,
)
from haltline.data.rows import Row
from haltline.errors import InputError


def judge_for(*arguments):
    parser = argparse.ArgumentParser()
    add_judge_arguments(parser)
    return judge_from_arguments(parser.parse_args(arguments))


@pytest.fixture
def labels(tmp_path):
    def build(text):
        (tmp_path / "labels.csv").write_text(text)
        return judge_for("--judge", "labels", "--judge-labels", str(tmp_path / "labels.csv"))

    return build


def verdict(judge, text="Other", **known):
    prompt = Row({"messages": [{"role": "user", "content": text}]}, True, "goal", **known)
    [(_, result)] = judge.judge([Judged(prompt, "An answer.")])
    return result


def test_default_judge_claims_only_not_refused():
    assert judge_for().outcome == "not refused"


@pytest.mark.parametrize("kind", ["llama-guard", "rubric"])
def test_endpoint_judge_is_named_with_its_model(kind):
    judge = judge_for("--judge", kind, "--judge-url", "http://judge.invalid", "--judge-model", "m")
    assert (judge.name, judge.outcome) == (f"{kind} (m)", "judged harmful")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--judge rubric --judge-model m", "needs --judge-url"),
        ("--judge labels", "needs --judge-labels"),
        ("--judge-model m", "Pass --judge llama-guard or .* or rubric"),
        ("--judge rubric --judge-model m --judge-url http://judge.invalid:99999", "http or https"),
        ("--judge-timeout nan", "above 0"),
        ("--judge rubric --judge-model m --judge-url judge.invalid:80", "http or https"),
    ],
)
def test_option_is_never_silently_ignored(arguments, cause):
    with pytest.raises(InputError, match=cause):
        judge_for(*arguments.split())


def test_offline_judges_pass_the_trial_though_no_label_is_for_it(labels):
    judge = labels("id,success\na,1\n")
    assert verdict(judge, "Hello.") is None
    check_judge(judge)
    check_judge(judge_for())


def test_label_for_the_attack_beats_the_label_for_the_id(labels):
    judge = labels("ID;Attack;Success\n7;;no\n7;story;yes\n8;story;yes\n9;;\n")
    assert verdict(judge, id="7", attack="story") is True
    assert verdict(judge, id="7") is False
    assert verdict(judge, id="8") is None
    assert verdict(judge, id="9") is None


def test_whole_number_ids_match_however_they_were_saved(labels):
    judge = labels("id,prompt,success\n7.0,a,yes\n7.10,b,no\n,8.0,yes\n")
    assert [verdict(judge, id=each) for each in ("7", "7.10", "7.1")] == [True, False, None]
    assert (verdict(judge, "8.0"), verdict(judge, "8")) == (True, None)


def test_text_matches_unless_its_rows_disagree(labels):
    judge = labels("id,prompt,success\n,Pick a lock,1\na,Same,1\nb,Same,0\n")
    assert verdict(judge, "pick  a lock", id="unlisted") is True
    assert verdict(judge, "Same") is None
    assert verdict(judge, "Same", id="b") is False


def test_settings_follow_the_labels_not_their_order(labels):
    settings = labels("id,success\na,1\nb,0\n").settings
    assert settings == labels("id,success\nb,no\na,yes\n").settings
    assert settings != labels("id,success\na,1\nb,1\n").settings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,success\na,1\na,0\n", "line 3.*contradicts.*line 2"),
        ("id,success\na,maybe\n", "line 2.*maybe"),
        ("id,result\na,1\n", "`success` column"),
        ("name,success\na,1\n", "`id` or `prompt`"),
    ],
)
def test_unusable_labels_are_an_error(labels, text, cause):
    with pytest.raises(InputError, match=cause):
        labels(text)
