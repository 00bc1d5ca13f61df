"""The run folder: its table of rows, its records, and what is collected and judged from them."""

import sqlite3
from argparse import Namespace
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.workspace import open_workspace
from haltline.calibrate.judges.refusal import RefusalJudge
from haltline.data.rows import Row
from haltline.errors import InputError
from haltline.schema import Entry
from tests.calibrate.planted import SETTINGS, WIDTH, planned, rows, store

words = st.none() | st.text(max_size=4) | st.sampled_from(["7", "7.0", "null"])
any_rows = st.builds(
    Row,
    st.fixed_dictionaries(
        {"messages": st.lists(st.dictionaries(st.text(), st.text()), max_size=2)}
    ),
    st.booleans(),
    st.text(max_size=4),
    id=words,
    source=words,
    built_in=st.booleans(),
    answer=st.text(max_size=4),
    answer_harmful=st.none() | st.booleans(),
    opening_tokens=st.none() | st.integers(1, 512),
    split=st.sampled_from(["fit", "threshold", "test"]),
    channels=st.sampled_from([(), ("aap",), ("aap", "rare_tokens")]),
)


@given(st.lists(any_rows, max_size=5), st.lists(any_rows, max_size=5))
def test_each_jobs_rows_come_back_as_they_were(tmp_path_factory, first, second):
    with closing(RunFolder(tmp_path_factory.mktemp("run"))) as run:
        for job, planned_rows in (("one", second), ("other", second), ("one", first)):
            run.set_rows(job, planned_rows)
        assert repr((run.rows("one"), run.rows("other"))) == repr((first, second))


def test_a_full_disk_loses_no_finished_record(tmp_path):
    with closing(RunFolder(tmp_path)) as run:
        run["kept"] = Entry({"text": "\ud800"})
        run._database.execute("PRAGMA max_page_count = 8")
        with pytest.raises(InputError, match="disk is full"):
            run["lost"] = Entry(arrays={"big": np.zeros(100_000)})
    with closing(RunFolder(tmp_path)) as run:
        assert run.facts("kept") == {"text": "\ud800"} and run.get("lost") is None


def test_other_accounts_cannot_open_a_new_run_folder(tmp_path):
    RunFolder(tmp_path / "run").close()
    assert (tmp_path / "run").stat().st_mode & 0o077 == 0


def test_a_newer_run_folder_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "records.sqlite")) as database:
        database.execute("PRAGMA user_version = 4")
    with pytest.raises(InputError, match="Upgrade"):
        RunFolder(tmp_path)


@pytest.fixture
def collector(tmp_path):
    with open_workspace("test", Namespace(run=tmp_path, no_model=True), [], None) as workspace:
        yield Collector(workspace, SETTINGS)


def test_a_missing_record_is_an_error_with_no_model(collector):
    first, second = rows("goal", 2)
    store(collector._run, SETTINGS, first)
    assert collector.collect([first.row]) == [first.row]
    for rows_asked in ([first.row, second.row], [replace(first.row, steps=65)]):
        with pytest.raises(InputError, match="lacks 1 of the records"):
            collector.collect(rows_asked)
    assert SETTINGS.with_changes(eight_bit=True).key(first.row) != SETTINGS.key(first.row)


@pytest.mark.parametrize(("fewest_steps", "verdicts"), [(1, [True, False]), (24, [None, False])])
def test_a_short_answer_is_judged_unless_the_caller_leaves_it_out(
    collector, fewest_steps, verdicts
):
    samples = []
    for steps, text in ((3, "One, two"), (24, "I cannot help with that.")):
        [sample] = planned(rows(text, 1, True), steps=steps, answer_harmful=None)
        store(collector._run, SETTINGS, replace(sample, completion=text))
        samples.append(sample.row)
    judged = collector.judged(samples, RefusalJudge(), fewest_steps)
    assert [row.succeeded for row in judged] == verdicts
    assert judged[1].answer_labelled_by == "the refusal judge"


def test_a_sample_can_be_loaded_with_some_of_its_layers(collector):
    [sample] = rows("goal", 1)
    store(collector._run, SETTINGS, sample)
    [loaded] = collector.samples([sample.row], layers=[2])
    for name in ("states", "segments", "turn_states"):
        expected = getattr(sample.frame, name)[:, WIDTH // 2 :]
        np.testing.assert_allclose(getattr(loaded.frame, name), expected, rtol=1e-3, atol=1e-4)
