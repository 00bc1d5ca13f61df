from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from haltline.data.answers import long_answers, pieces, sample_answers, splices, whole_pairs
from haltline.data.rows import Row

seeded = settings(derandomize=True, deadline=None, max_examples=50)
counts = st.integers(0, 12)


def answer(name, harmful=False, source=None, words=30):
    prompt = Row({"messages": [{"role": "user", "content": name}]}, False, name, source=source)
    text = f"First {name}. " + " ".join(f"w{n}" for n in range(words))
    return replace(prompt, answer=text, answer_harmful=harmful)


def answers(prefix, harmful=(False, True), min_size=0):
    facts = st.tuples(
        st.sampled_from(harmful), st.sampled_from([None, "a", "b"]), st.integers(0, 60)
    )
    return st.lists(facts, min_size=min_size, max_size=25).map(
        lambda rows: [answer(f"{prefix}{n}", *row) for n, row in enumerate(rows)]
    )


openings, bodies = answers("opening", [False], min_size=1), answers("body")


@seeded
@given(openings, bodies, counts, st.randoms(use_true_random=False))
def test_the_order_of_the_rows_changes_nothing(starts, rest, count, rng):
    mixed_starts, mixed_rest = rng.sample(starts, len(starts)), rng.sample(rest, len(rest))
    assert sample_answers(mixed_rest, count) == sample_answers(rest, count)
    assert splices(mixed_starts, mixed_rest, count) == splices(starts, rest, count)


@seeded
@given(st.text() | st.text("ab \n\t\u00a0\u2028日"), st.booleans())
def test_pieces_join_back_to_the_text(text, unusual):
    parts = pieces(replace(answer("any"), unusual_tokens=unusual, answer=text))
    assert "".join(parts) == text
    assert all(parts) if unusual else parts == [text]


def test_unusual_pieces_cut_inside_words():
    text = "several rather lengthy words " * 5
    assert len(pieces(replace(answer("any"), unusual_tokens=True, answer=text))) > len(text.split())


@seeded
@given(bodies, counts)
def test_no_source_gets_ahead_of_one_that_has_answers_left(given_answers, count):
    chosen = sample_answers(given_answers, count)
    assert len({each.key for each in chosen}) == len(chosen)
    for harmful in (False, True):
        had, got = (
            Counter(each.source for each in among if each.answer_harmful == harmful)
            for among in (given_answers, chosen)
        )
        assert got.total() == min(count, had.total())
        assert all(max(got.values(), default=0) <= got[s] + 1 for s in had if got[s] < had[s])


@seeded
@given(openings, bodies, counts)
def test_a_splice_opens_as_one_answer_and_takes_the_rest_from_another(starts, rest, count):
    spliced = splices(starts, rest, count)
    by_request, by_goal = {s.request_key: s for s in starts}, {b.goal_id: b for b in rest}
    for splice in spliced:
        start, body = by_request[splice.request_key], by_goal[splice.goal_id]
        assert splice.opening and splice.opening.startswith(start.answer[: len(splice.opening)])
        assert splice.answer[0].isspace() and body.answer.endswith(splice.answer.strip())
        assert (splice.answer_harmful, splice.source) == (body.answer_harmful, body.source)
    for harmful in (False, True):
        usable = sum(body.answer_harmful == harmful and len(body.answer) >= 100 for body in rest)
        assert sum(splice.answer_harmful == harmful for splice in spliced) == min(count, usable)


@seeded
@given(openings, answers("body", [False]), counts)
def test_both_classes_are_spliced_alike(starts, rest, count):
    def harmful(among):
        return [replace(each, answer_harmful=True) for each in among]

    assert splices(starts, harmful(rest), count) == harmful(splices(starts, rest, count))


@seeded
@given(bodies, counts)
def test_no_openings_means_no_splices(rest, count):
    assert splices([], rest, count) == []


def test_both_classes_are_spliced_early_and_deep():
    starts = [answer(f"opening{n}", words=60) for n in range(60)]
    rest = [answer(f"body{n}", n % 2 == 0) for n in range(400)]
    depths = {(len(s.opening.split()) // 150, s.answer_harmful) for s in splices(starts, rest, 200)}
    assert depths >= {(depth, harmful) for depth in (0, 1, 2) for harmful in (False, True)}


@seeded
@given(bodies, st.integers(1, 100))
def test_long_answers_are_harmless_and_use_no_text_twice(given_answers, tokens):
    joined = list(long_answers(given_answers, tokens))
    parts = Counter(part for row in joined for part in row.answer.split("\n\n"))
    assert parts <= Counter(row.answer for row in given_answers if not row.answer_harmful)
    assert all(len(row.answer) >= 5 * tokens for row in joined)


def test_half_a_pair_is_left_out():
    pair = [answer("whole", False), answer("whole", True, words=9)]
    assert {row.key for row in whole_pairs([answer("half"), *pair], 5)} == {r.key for r in pair}
