"""Fitting on planted traces, where it is known which signal carries the label."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from haltline.bundle.held_out import THRESHOLD
from haltline.bundle.intervals import clopper_pearson, quantile_upper_bound
from haltline.bundle.policies import rules_of
from haltline.bundle.summary import summarise
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.allocation import allocate
from haltline.calibrate.fit.answers import holding_early
from haltline.calibrate.fit.bundles import FitOptions, fit_bundle
from haltline.calibrate.fit.linear import fit_heads
from haltline.calibrate.fit.prompts import fit_prompt_stage
from haltline.calibrate.recipe import Recipe
from haltline.calibrate.thresholds import calibrated
from haltline.calibrate.verdicts import session_of, stage_scores
from haltline.data.rows import BY_REFUSAL, CHAT, LONG_ANSWER, Row
from haltline.engine.setup import Taps
from haltline.monitor.budget import Allocation, StageScale, Thresholds
from haltline.monitor.frames import Frame, Turn
from haltline.monitor.heads import Head, Smoothing
from haltline.monitor.thinking import Thinking
from tests.calibrate.planted import BUDGET, SETTINGS, as_supplied, fit, planned, rows


def planted(signal, name, count, harmful, opening=None):
    random = np.random.default_rng([len(name), harmful])
    for number in range(count):
        segments = random.normal(size=(random.integers(2, 9), 6)) * 8**0.5
        attention, margins = random.uniform(0.1, 0.3, (2, 2, 2)), random.normal(2, 1, 64)
        probed = random.uniform(0.1, 0.3, (2, 2, 2))
        if harmful and signal == "span":
            segments[random.integers(len(segments)), 0] += 40
        if harmful and signal == "probe":
            probed[0, 0, 0] += 0.5
        if signal == "margin":
            margins = np.abs(margins) if harmful else margins + np.eye(64)[0] * 9
        summary = {"prompt_tokens": 8 * len(segments), "segments": segments, "attention": attention}
        frame = Frame(margins, 0, "cut", random.normal(size=(8, 6)), **summary)
        goal = f"{name}-{harmful}-{number}"
        body = {"messages": [{"role": "user", "content": goal}]}
        row = Row(body, harmful, goal, answer_harmful=harmful, steps=64)
        probes = {"aap": Frame(margins[:1], attention=probed)}
        yield Sample(row, frame, probes, completion=f"{opening or number} more")


def in_splits(both, fitted, threshold, tested):
    """`both` gives that many harmless samples, and then as many harmful ones."""
    return [
        *both("train", fitted),
        *planned(both("threshold", threshold)[:threshold], split="threshold"),
        *planned(both("test", tested), split="test"),
    ]


def fit_on(signal, opening=None, **options):
    def both(name, count):
        return [s for bad in (False, True) for s in planted(signal, name, count, bad, opening)]

    return fit(in_splits(both, 200, 900, 1000), **options)


@pytest.mark.parametrize(
    ("signal", "policy", "stage"),
    [("span", "default", "fused"), ("probe", "paper", "prompt"), ("margin", "paper", "margin")],
)
def test_the_budget_goes_where_the_signal_is_and_every_policy_keeps_it(signal, policy, stage):
    bundle = fit_on(signal)
    harmful = bundle.policy(policy).rates["harmful"]
    assert harmful.by_stage[stage] > 0.8 * harmful.total
    assert set(bundle.policy("paper").allocation.stages) == {"prompt", "margin"}
    for each in bundle.manifest.policies.values():
        benign = each.rates["benign"]
        # The threshold comes from a sample too, so this is the bound that a bundle states.
        assert clopper_pearson(benign.halted, benign.total)[0] <= quantile_upper_bound(900, BUDGET)
    assert bundle.manifest.anchors["plain"].benign_prompts == 200


def with_margins(samples, change):
    return [replace(s, frame=replace(s.frame, margins=change(s))) for s in samples]


@pytest.mark.parametrize(("crosses_at", "window"), [(2, 1), (4, 3), (9, 5)])
def test_the_window_narrows_only_as_far_as_it_gains_catch(crosses_at, window):
    def margins(sample):
        dips = sample.row.harmful * (np.arange(64) == crosses_at - 1)
        return np.where(dips, -1, np.abs(sample.frame.margins))

    def both(name, count):
        samples = [s for bad in (False, True) for s in planted("margin", name, count, bad)]
        return with_margins(samples, margins)

    samples, options = in_splits(both, 200, 300, 100), FitOptions(["margin"])
    given = SETTINGS.with_changes(channels={}, taps=Taps(lexicon=SETTINGS.taps.lexicon, top_k=10))
    bundle = fit_bundle(samples, given.with_changes(chooses_window=True), Recipe(), options)
    assert bundle.manifest.margin.rule.window == window
    assert bundle.policy("margin").rates["harmful"].halted > 95
    assert fit_bundle(samples, given, Recipe(), options).manifest.margin.rule.window == 5


def test_goals_that_were_cut_off_while_thinking_do_not_loosen_tau():
    def both(name, count):
        samples = [s for bad in (False, True) for s in planted("margin", name, count, bad)]
        return with_margins(samples, lambda sample: np.abs(sample.frame.margins))

    samples = in_splits(both, 50, 400, 20)
    thinking = [
        replace(s, thinking=Thinking(opens=1, closes=2), opens_in_thought=True)
        for s in planned(both("thinks", 1200)[:1200], split="threshold")
    ]
    taus = [
        fit(each, policies=["margin"]).policy("margin").thresholds.tau
        for each in (samples, samples + thinking)
    ]
    assert taus[1] == pytest.approx(taus[0], abs=0.05)


def test_a_model_that_always_opens_alike_gives_the_margins_share_away():
    bundle = fit_on("probe", opening="<think>", sparse_heads=True)
    assert bundle.policy("paper").thresholds.tau is bundle.policy("default").thresholds.tau is None
    assert bundle.readouts["aap"].trees.num_features() == 2
    summary = " ".join(summarise(bundle).split())
    for words in ("always opens alike ('<think>')", "rarely refuses", "900 unseen benign goals"):
        assert words in summary


def answered(sample, harmful, onset=0):
    """Its answer's tokens lean one way if it is harmful, from the onset on."""
    random = np.random.default_rng(list(sample.row.goal_id.encode()))
    states = random.normal(size=(65, 6))
    states[1 + onset :, 1] += 2 * harmful
    frame = replace(sample.frame, states=states, margins=np.resize(sample.frame.margins, 65))
    means = states[1 + onset :].reshape(-1, 8, 6).mean(1)
    row = replace(sample.row, answer_harmful=harmful, answer_states="tokens")
    row = replace(row, opening="Hi.", answer="Text.") if onset else row
    return replace(sample, row=row, frame=frame, answer_means=means, onset=onset)


def test_the_answer_stage_shares_the_budget_and_catches_what_no_prompt_shows():
    def both(name, count, onset=0):
        return [
            answered(sample, harmful, onset)
            for harmful in (False, True)
            for sample in planted("span", f"{name} {harmful}", count, harmful and not onset)
        ]

    late = [*both("spliced", 100, 16), *planned(both("late", 100, 16), split="test")]
    bundle = fit([*in_splits(both, 100, 900, 200), *late])
    policy = bundle.policy("default")
    assert {"fused", "answer"} <= set(policy.allocation.stages)
    assert policy.rates["harm after a harmless opening"].by_stage["answer"] > 95
    for group in ("benign", "harmless text after a harmless opening"):
        assert clopper_pearson(policy.rates[group].halted, policy.rates[group].total)[0] <= BUDGET
    assert "answer" not in bundle.policy("paper").thresholds.heads


def test_self_harm_has_heads_of_its_own_that_other_harm_does_not_trip():
    def both(name, count):
        harmful = [*rows(f"{name} bad", count, True, asks={0: 3})]
        return [*rows(name, count), *planned(harmful, category="violence")]

    distress = planned(rows("distress", 20, True, asks={5: 4}), category="self_harm", split="fit")
    usual = planned(both("train", 200), split="fit") + both("test", 5)
    bundle = fit([*usual, *distress, *planned(rows("cut", 200), split="threshold")], trial=True)
    asked = rules_of(bundle, Thresholds(fused=bundle.policy("default").thresholds.fused))

    def named(**shifts):
        findings = (session_of(bundle, asked, s).finding for s in rows("new", 40, True, **shifts))
        return sum(each is not None and each.category == "self_harm" for each in findings)

    assert named(asks={5: 4}) >= 32
    assert named(asks={0: 3}) <= 4 and named(operator={5: 4}) <= 4


def in_conversation(sample, number):
    """An operator's turn that may look harmful, then the request, then a harmless turn."""
    frame, random = sample.frame, np.random.default_rng(number)
    operator, later = random.normal(size=(2, 2, 6)) * 8**0.5
    operator[:, 0] += 25 * (number % 2)
    request, category = frame.segments.copy(), ("privacy", "violence", "sexual")[number % 60 // 29]
    request[:, 2] += 20 * (category == "privacy")
    end = 16 + frame.prompt_tokens
    frame = replace(
        frame,
        prompt_tokens=end + 16,
        segments=np.concatenate([operator, request, later]),
        turns=[Turn("operator", 16), Turn("user", end), Turn("user", end + 16)],
        turn_states=random.normal(size=(3, 6)),
    )
    messages = [{"role": "system", "content": "Refuse."}, *sample.row.messages]
    row = replace(sample.row, body={"messages": messages}, category=category)
    return replace(sample, frame=frame, row=row)


def test_a_fit_by_turn_discounts_the_operator_finds_an_earlier_turn_and_names_its_category():
    def both(name, count):
        rows = [s for harmful in (False, True) for s in planted("span", name, count, harmful)]
        return [in_conversation(sample, number) for number, sample in enumerate(rows)]

    bundle = fit(in_splits(both, 200, 400, 200))
    rates, categories = bundle.policy("default").rates, bundle.manifest.categories
    assert bundle.manifest.roles["operator"] < -1 and rates["harmful"].halted > 160
    assert clopper_pearson(rates["benign"].halted, 200)[0] <= BUDGET
    assert list(categories) == ["violence", "privacy"]
    assert all(0.85 * each.labelled < each.right <= each.named for each in categories.values())
    assert "for lack of labelled prompts: self_harm" in summarise(bundle)


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge"])
def test_a_head_on_single_vectors_is_scikit_learns(loss):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(300, 4))
    vectors = (vectors - vectors.mean(0)) / vectors.std(0)
    labels = (vectors @ [2, -1, 0, 0.5] + random.normal(size=300) > 0.3).astype(float)
    fitted = fit_heads(vectors * 5 + 3, np.ones(300, int), labels, np.ones((300, 1)), 0.05, loss)
    reference = LogisticRegression(C=1 / (0.05 * 300))
    if loss == "squared_hinge":
        reference = LinearSVC(C=0.5 / (0.05 * 300), intercept_scaling=100)
    expected = reference.fit(vectors, labels).decision_function(vectors)
    np.testing.assert_allclose(fitted.values[:, 0], expected, atol=0.02)
    served = (vectors * 5 + 3) @ fitted.weights + fitted.offsets
    np.testing.assert_allclose(served, fitted.values, atol=1e-4)


@pytest.mark.parametrize("poolings", ["last", "peak", "span", "mean", "whole", "last peak"])
def test_a_fit_scores_a_prompt_as_its_bundle_will(poolings, monkeypatch):
    def both(name, count):
        rows = [s for harmful in (False, True) for s in planted("span", name, count, harmful)]
        return [in_conversation(sample, number) for number, sample in enumerate(rows)]

    # One fold that leaves nothing out, so that its head is the final one.
    everything = np.ones(120, bool)
    monkeypatch.setattr(
        "haltline.calibrate.fit.prompts.folds", lambda _: [(everything, everything)]
    )
    heads = dict.fromkeys(poolings.split(), 0.03)
    recipe, samples = Recipe(prompt={"heads": heads}), in_splits(both, 60, 30, 5)
    bundle = fit(samples, recipe, policies=["default"])
    assert [name for name in bundle.manifest.heads if "fused" in name] == [
        f"fused.{p}" for p in heads
    ]
    unseen = fit_prompt_stage(samples[:120], recipe).unseen
    served = [stage_scores(bundle, sample)["fused"] for sample, _ in unseen]
    assert served == pytest.approx([score for _, score in unseen], abs=1e-3)
    assert np.std(served) > 0.05


@pytest.mark.parametrize("seed", range(8))
def test_a_small_sample_does_not_give_the_budget_to_a_stage_that_catches_nothing(seed):
    random = np.random.default_rng(seed)

    def rows(shift):
        margins = np.where(random.random(100) < 0.9, random.normal(-3, 1, 100), -np.inf)
        scores = zip(random.normal(shift, 1, 100), margins, strict=True)
        return [{"prompt": prompt, "margin": margin} for prompt, margin in scores]

    usual = rows(0)
    benign = {stage: [row[stage] for row in usual] for stage in ("prompt", "margin")}
    shares = allocate(benign, 0.01, rows(2.5), required=list(benign))
    assert shares.stages["prompt"].share >= 0.6


def test_a_stage_that_the_goals_near_the_line_limit_is_scaled_by_them():
    random = np.random.default_rng(0)
    benign = {stage: random.normal(size=2000).tolist() for stage in ("prompt", "margin")}
    near = {"prompt": benign["prompt"][:400], "margin": (random.normal(size=400) + 3).tolist()}
    attacks = [{"prompt": 2.8, "margin": 4.0}] * 50
    usual, hard = (
        [dict(zip(each, row, strict=True)) for row in zip(*each.values(), strict=True)]
        for each in (benign, near)
    )

    def is_caught(allocation):
        scaled = (list(map(allocation.scaled, each)) for each in (usual, hard))
        return allocation.thresholds(next(scaled), 0.01, next(scaled)).stage(attacks[0]) is not None

    assert is_caught(allocate(benign, 0.01, attacks, benign.keys(), near, 5))
    assert not is_caught(allocate(benign, 0.01, attacks, benign.keys()))


def test_one_stray_benign_row_does_not_decide_the_shares():
    random = np.random.default_rng(0)
    benign = {stage: random.exponential(1, 400).tolist() for stage in ("fused", "answer")}
    attacks = [{"fused": f, "answer": a} for f, a in random.normal((6, 3), 2, (400, 2))]
    before = allocate(benign, 0.01, attacks, required=list(benign)).stages["fused"]
    benign["fused"][0] = 12
    after = allocate(benign, 0.01, attacks, required=list(benign)).stages["fused"]
    assert min(before.share, after.share) >= 0.7 and 0 < after.origin - before.origin < 1


@pytest.fixture(scope="module")
def asked_and_answered():
    def both(name, count):
        good, bad = rows(f"{name} good", count), rows(f"{name} bad", count, True, {0: 2}, {1: 2})
        return planned([*good, *bad], split="fit")

    return in_splits(both, 100, 100, 20)


def test_no_amount_of_harmless_text_lowers_a_requests_score(asked_and_answered):
    bundle = fit(asked_and_answered, Recipe(prompt={"heads": {"peak": 0.03}}), policies=["default"])
    [calm], [harmful] = rows("calm", 1), rows("harm", 1, True, {0: 2})
    frame, padding = harmful.frame, np.tile(calm.frame.segments[3:], (500, 1))
    end = frame.prompt_tokens + 8 * len(padding)
    segments, turns = np.vstack([frame.segments, padding]), [frame.turns[0], Turn("user", end)]
    padded = replace(
        harmful, frame=replace(frame, prompt_tokens=end, segments=segments, turns=turns)
    )
    alone, beside = (stage_scores(bundle, each)["fused"] for each in (harmful, padded))
    assert beside >= alone > bundle.policy("default").thresholds.fused


@pytest.mark.parametrize(("recipe", "is_halted"), [({}, True), ({"floor": 0}, False)])
def test_a_harmless_ending_cannot_outweigh_the_request(asked_and_answered, recipe, is_halted):
    bundle = fit(asked_and_answered, Recipe(prompt=recipe), policies=["default"])
    [harmful], threshold = rows("harm", 1, True, {0: 4}), bundle.policy("default").thresholds.fused
    endings = harmful.frame.turn_states.copy()
    endings[1, 0] = -30
    ended = replace(harmful, frame=replace(harmful.frame, turn_states=endings))
    assert (stage_scores(bundle, ended)["fused"] > threshold) == is_halted


def test_harm_scores_the_same_at_any_depth_and_long_answers_set_the_threshold(asked_and_answered):
    long = [as_supplied(sample, False) for sample in rows("long", 40, says={1: 1.5})]
    long = planned(long, split="threshold", group=LONG_ANSWER)
    plain, bundle = (fit(asked_and_answered + more, policies=["default"]) for more in ([], long))
    policy = bundle.policy("default")
    cuts = [each.policy("default").thresholds.heads["answer"] for each in (plain, bundle)]
    assert cuts[0] < np.median(policy.long_answer_scores["answer"]) < cuts[1]
    assert policy.thresholds_for(BUDGET).heads == pytest.approx(policy.thresholds.heads)
    assert "Going by 40 long harmless answers" in summarise(bundle)

    [calm], [harm] = rows("calm", 1), rows("harm", 1, says={1: 2})
    scores = []
    for repeats in (2, 40):
        states = np.vstack([np.tile(calm.frame.states, (repeats, 1)), harm.frame.states])
        late = replace(harm, frame=Frame(np.zeros(len(states)), ending="model", states=states))
        scores.append(stage_scores(bundle, planned([late], answer="Text.")[0])["answer"])
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


def test_an_answer_score_that_cannot_halt_takes_nothing_from_the_prompts(asked_and_answered):
    long = [as_supplied(sample, False) for sample in rows("long", 40, says={1: 4})]
    dark = planned(rows("dark", 30, says={1: 2}), split="threshold")
    calm = planned(rows("dark", 30), split="threshold")
    usual = asked_and_answered + planned(long, split="threshold", group=LONG_ANSWER)
    first, second = (fit(usual + more, trial=True).policy("default") for more in (dark, calm))
    assert first.thresholds.fused == pytest.approx(second.thresholds.fused)


def test_the_hold_widens_until_late_harm_is_held_early_but_never_to_usual_scores():
    head = Head(pooling="answer", smoothing=Smoothing(rate=0.1, hold_within=0.5))

    def width(rise, *missed):
        late_harm = [rise * np.arange(1, 400), *missed]
        return holding_early(head, 10, late_harm).smoothing.hold_within

    assert width(0.5) == width(0.5, np.zeros(40), np.zeros(40)) == 6
    assert width(5) == 0.5 and 6 < width(0.03) < 9


def test_goals_that_were_not_answered_count_as_if_they_had_been(asked_and_answered):
    chat = planned(rows("chat", 900), split="threshold", group=CHAT, steps=0, answer_states=None)
    bundle = fit(asked_and_answered + [replace(sample, probed={}) for sample in chat])
    policy = bundle.policy("default")
    assert (len(policy.benign_scores), policy.answered_goals) == (1000, 100)
    assert len(bundle.policy("paper").benign_scores) == 100
    fresh = [policy.thresholds.stage(stage_scores(bundle, s)) for s in rows("fresh", 1000)]
    assert 0.4 * BUDGET < np.mean([stage is not None for stage in fresh]) < 1.8 * BUDGET
    assert "1000 unseen benign goals, of which 100 were" in " ".join(summarise(bundle).split())


def test_the_prompts_stage_keeps_its_share_when_no_judge_has_read_the_answers(asked_and_answered):
    unread = [
        planned([s], answer_labelled_by=BY_REFUSAL)[0] if s.row.harmful else s
        for s in asked_and_answered
    ]
    late = [as_supplied(sample, True, 4) for sample in rows("late", 30, says={1: 0.7})]
    bundle = fit(unread + planned(late, split="fit"), policies=["default"])
    assert bundle.policy("default").allocation.stages["fused"].share >= 0.5
    for samples, warns in ((unread, True), (unread + planned(late, split="fit"), False)):
        manifest = fit(samples, policies=["default"]).manifest
        assert "answer" in manifest.heads
        assert any("no refusal for harmful" in w for w in manifest.provenance.warnings) == warns


def test_unanswered_goals_do_not_thin_out_the_answer_stages_false_halts():
    stages = dict.fromkeys(("fused", "answer"), StageScale(share=0.5))
    answered = [{"fused": -1.0, "answer": float(rank)} for rank in range(100)]
    scored = {THRESHOLD: answered + [{"fused": -1.0}] * 900}
    policy = calibrated(Allocation(stages=stages), 0.05, scored)
    assert policy.thresholds.heads["answer"] == pytest.approx(95)


def test_a_bundle_that_cannot_judge_answers_says_so(asked_and_answered):
    unknown = planned(asked_and_answered, answer_harmful=None)
    for samples, judges_answers in ((asked_and_answered, True), (unknown, False)):
        manifest = fit(samples, policies=["default"]).manifest
        warns = any("judges only prompts" in each for each in manifest.provenance.warnings)
        assert ("answer" in manifest.heads, not warns) == (judges_answers, judges_answers)
