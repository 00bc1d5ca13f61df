from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from haltline.server.scoring.windows import capacity, windows


@given(length=st.integers(1, 500), size=st.integers(1, 60))
def test_windows_cover_every_token_overlap_and_are_as_few_as_can_be(length, size):
    ids = list(range(length))
    cut = windows(ids, size)
    assert {token for window in cut for token in window} == set(ids)
    assert {len(window) for window in cut} == {min(size, length)}
    assert all(len(set(a) & set(b)) >= size // 4 for a, b in pairwise(cut))
    assert length <= capacity(size, len(cut))
    assert len(cut) == 1 or length > capacity(size, len(cut) - 1)
