import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from haltline.probes import attention
from haltline.probes.attention import PagedLayer, read_attention
from haltline.probes.states import PooledStates, SegmentCache, project

BLOCK, KV_HEADS, HEAD = 16, 2, 8


def paged(keys, layout, soft_cap):
    """Scatter [length, kv heads, head] into shuffled blocks, among other requests' noise."""
    table = torch.randperm(12)[None].to(torch.int32)
    cache = torch.randn(12, KV_HEADS, BLOCK, 2 * HEAD)
    if layout == "token-major":
        # FlashAttention's blocks may be stored token by token, behind the same logical shape.
        cache, layout = cache.transpose(1, 2).contiguous().transpose(1, 2), "interleaved"
    for position, key in enumerate(keys):
        block, offset = table[0, position // BLOCK], position % BLOCK
        if layout == "cpu":
            cache[block].view(KV_HEADS, -1)[:, offset : HEAD * BLOCK : BLOCK] = key
        else:
            # The view through which vLLM's FlashAttention and Triton backends write.
            cache.transpose(1, 2).split(HEAD, dim=-1)[0][block, offset] = key
    return PagedLayer(cache, table, layout, 0.3, soft_cap)


@pytest.mark.parametrize("layout", ["cpu", "interleaved", "token-major"])
@pytest.mark.parametrize("soft_cap", [None, 1.5])
@pytest.mark.parametrize(("length", "group"), [(7, 1), (32, 3), (81, 2)])
def test_the_read_is_one_row_of_the_attention_matrix(layout, soft_cap, length, group, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(attention, "_KEYS_AT_ONCE", 1100)
    keys, queries = torch.randn(3, length, KV_HEADS, HEAD), torch.randn(3, KV_HEADS * group, HEAD)
    layers = [paged(each, layout, soft_cap) for each in keys]
    scores = torch.einsum("lhd,lthd->lht", queries, keys.repeat_interleave(group, 2)) * 0.3
    weights = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).softmax(-1)
    expected = torch.stack([weights[..., 2:5].sum(-1), weights[..., :2].sum(-1)], -1)
    torch.testing.assert_close(read_attention(layers, queries, 0, length, 2), expected)
    assert torch.equal(layers[1].keys(0, length), keys[1])


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_pooled_states_do_not_depend_on_chunks_or_on_what_the_blocks_held_before(chunks):
    torch.manual_seed(0)
    length, blocks = sum(chunks), torch.randperm(10)
    states, positions = torch.randn(length, 3), torch.arange(length)
    slots = blocks[positions // BLOCK] * BLOCK + positions % BLOCK
    cache = SegmentCache(10 * BLOCK, 3, torch.device("cpu"))
    cache.write(torch.arange(10 * BLOCK), torch.randn(10 * BLOCK, 3))
    for chunk in zip(slots.split(chunks), states.split(chunks), strict=True):
        cache.write(*chunk)
    expected = torch.stack([segment.sum(0) for segment in states.split(8)])
    torch.testing.assert_close(cache.read(blocks, BLOCK, length), expected)


@given(st.lists(st.tuples(st.integers(1, BLOCK), st.booleans()), min_size=1, max_size=12))
def test_a_block_that_changes_hands_while_steps_wait_keeps_only_its_last_owner(owners):
    torch.manual_seed(0)
    pooled, slot = PooledStates(None, lambda: 4 * BLOCK), torch.zeros(2, dtype=torch.long)
    for length, is_read in owners:
        layers = torch.randn(length, 2, 2, 3)
        for position, step in enumerate(layers):
            # As in vLLM, the slots' buffer is reused, and the second row is padding.
            pooled.add(list(step), slot.fill_(2 * BLOCK + position), 1)
        states = project(layers[:, :, 0].unbind(1), None)
        if is_read:
            torch.testing.assert_close(pooled.latest(), states[-1:])
    if not is_read:
        pooled.latest()
    expected = torch.stack([segment.sum(0) for segment in states.split(8)])
    torch.testing.assert_close(pooled.segments(torch.tensor([2]), BLOCK, length), expected)


def test_projecting_in_the_worker_equals_projecting_the_raw_states():
    torch.manual_seed(0)
    layers, projection = list(torch.randn(3, 5, 7) * 50), torch.randn(21, 4)
    layers[1][2] = 0
    pooled = PooledStates(projection, lambda: BLOCK)
    pooled.add(layers, torch.arange(5), 5)
    torch.testing.assert_close(pooled.latest(), project(layers, None) @ projection)
