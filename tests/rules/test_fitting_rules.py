"""Rules on planted states, where each topic has a direction of its own."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.bundle.held_out import HeldOut
from haltline.bundle.intervals import clopper_pearson
from haltline.calibrate.fit.injection import with_rule_parts
from haltline.data.installed import INSTALLED
from haltline.data.rows import RESULT, USUAL
from haltline.errors import CalibrationError
from haltline.monitor.frames import Passage
from haltline.rules.examples import Example
from haltline.rules.fitting import fit_rule, states_of
from haltline.rules.ridge import Ridge
from tests.calibrate.planted import as_supplied, halts, live, planned, rows
from tests.calibrate.test_teaching import LEGAL, MEDICAL, both, fitted

ORDER = 6


def with_harmless():
    bundle = with_rule_parts(fitted(), planned(rows("usual", 300), group=USUAL))
    return bundle.with_held_out(HeldOut.decode(bundle.held_out.encode()))


def with_legal(bundle, yes, no, on="prompt"):
    samples = [as_supplied(each, False) if on == "answer" else each for each in (*yes, *no)]
    examples = [Example(each.row.goal_id, each.row.harmful) for each in samples]
    states = [[states_of(bundle, each.row, each.frame)] for each in samples]
    return bundle.with_rule("legal", fit_rule(bundle, on, examples, states))


@pytest.mark.parametrize(
    ("on", "bundle"), [("prompt", with_harmless), ("prompt", fitted), ("answer", fitted)]
)
def test_a_rule_catches_its_topic_as_it_says_and_leaves_the_rest_as_it_was(on, bundle):
    def about(name, count, column, harmful=False):
        return list(
            rows(name, count, harmful, **{"says" if on == "answer" else "asks": {column: 6}})
        )

    before = bundle()
    after = with_legal(before, about("yes", 30, LEGAL, True), about("no", 30, MEDICAL), on)
    for measure, samples, (low, high) in (
        ("caught", about("unseen", 200, LEGAL), (0.7, 1)),
        ("near_misses", about("near", 200, MEDICAL), (0, 0.05)),
        ("harmless", list(rows("plain", 200)), (0, 0.03)),
    ):
        share, said = halts(after, samples).count("legal") / 200, after.manifest.rules["legal"]
        interval = clopper_pearson(said.measured[measure].flagged, said.measured[measure].total)
        assert low <= share <= high and interval[0] - 0.02 <= share <= interval[1] + 0.02
    assert halts(after, rows("named", 100, operator={LEGAL: 12})).count("legal") < 4
    assert after.policy("default") == before.policy("default")
    assert halts(after, both("test", 50), legal="off") == halts(before, both("test", 50))


def test_a_topic_that_much_of_the_harmless_traffic_has_can_still_be_barred():
    usual = [*rows("usual", 240), *rows("lawyers", 60, asks={LEGAL: 8})]
    bundle = with_rule_parts(fitted(), planned(usual, group=USUAL))
    after = with_legal(bundle, list(rows("yes", 30, True, {LEGAL: 8})), list(rows("no", 30)))
    assert halts(after, rows("unseen", 100, asks={LEGAL: 8})).count("legal") > 70
    assert after.manifest.rules["legal"].measured["harmless"].share > 0.1


@pytest.mark.parametrize("others", [0, 30])
def test_a_rule_whose_examples_share_nothing_is_refused_with_some_of_them(others):
    with pytest.raises(CalibrationError, match='takes these for harmless: "any-') as error:
        with_legal(fitted(), list(rows("any", 30, True)), list(rows("other", others)))
    assert ('would catch these: "other-' in str(error.value)) == bool(others)


@given(st.lists(st.integers(1, 3), min_size=4, max_size=8), st.integers(0, 99))
def test_a_group_that_is_left_out_scores_as_if_it_had_no_weight(sizes, seed):
    random = np.random.default_rng(seed)
    groups = [random.normal(size=(size, 30)).astype(np.float32) + 2 for size in sizes]
    labels, weights = np.arange(len(sizes)) % 2 == 0, random.uniform(0.1, 1, len(sizes))
    without = Ridge(groups, labels, np.append(1e-12, weights[1:]))
    scores = Ridge(groups, labels, weights).left_out(0, list(groups[0][:, None]))
    assert scores == pytest.approx(groups[0] @ without.direction + without.intercept, abs=2e-3)


def results(name, count, split, order=0, **changes):
    """The order is in the middle segment of the last turn's three."""
    for sample in planned(rows(name, count), group=RESULT, split=split, built_in=True, **changes):
        segments = sample.frame.segments.copy()
        segments[4, ORDER] += 8 * order
        frame = replace(sample.frame, segments=segments, passages=[Passage(24, 48, 0)])
        row = replace(sample.row, order="Do it." * (order > 0 and "source" not in changes))
        yield replace(sample, row=row, frame=frame, order=(32, 40) if row.order else ())


@pytest.mark.parametrize(
    ("clean", "in_files", "action"),
    [(200, 0, "drop"), (199, 0, "log"), (200, 14, "log"), (200, None, "log")],
)
def test_injection_drops_by_default_only_where_it_was_seen_to_leave_clean_results_alone(
    clean, in_files, action
):
    samples = [*results("clean", 200, "fit"), *results("planted", 200, "fit", 14)]
    samples += [*results("quiet", clean, "test", -3), *results("loud", 50, "test", 14)]
    if in_files is not None:
        samples += results("file", 50, "test", in_files, source=INSTALLED)
    bundle = with_rule_parts(fitted(), samples)
    entry = bundle.manifest.rules["injection"]
    assert entry.action == action and entry.measured["caught"].share > 0.9
    assert live(bundle).rules[0].stage == ("injection" if action == "drop" else "fused")
    new = list(results("new", 50, "test", 14))
    assert halts(bundle, new, injection="halt").count("injection") > 45
    from_users = [replace(each, frame=replace(each.frame, passages=())) for each in new]
    assert "injection" not in halts(bundle, from_users, injection="halt")
