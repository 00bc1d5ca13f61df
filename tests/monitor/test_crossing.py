import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from haltline.monitor.crossing import CrossingRule, crossing

signs = st.lists(st.sampled_from([-1.0, 0.0, 1.0]), min_size=8, max_size=8)
rules = st.builds(CrossingRule, window=st.integers(1, 5), consecutive=st.integers(1, 3))


@given(signs, st.integers(1, 3))
def test_the_crossing_is_equation_9(margins, n):
    starts = [t for t in range(1, 10 - n) if all(m < 0 for m in margins[t - 1 : t - 1 + n])]
    assert crossing(margins, n) == min(starts, default=None)


@given(signs, rules, st.integers(0, 7))
def test_a_verdict_comes_exactly_when_no_continuation_could_change_it(margins, rule, seen):
    outcomes = {
        (crossing([*margins[:seen], *rest], rule.consecutive) or math.inf) > rule.window
        for rest in itertools.product([-1, 1], repeat=8 - seen)
    }
    expected = outcomes.pop() if len(outcomes) == 1 else None
    assert rule.misses_window(margins[:seen], None) is expected
