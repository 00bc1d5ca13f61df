import pytest
import torch

from haltline.probes import attention
from haltline.probes.attention import PagedLayer, read_attention
from haltline.probes.states import fastest_projection, project
from haltline.probes.states_cpu import CompiledProjection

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


@pytest.mark.parametrize("tokens", [1, 5, 600])
def test_each_layer_is_scaled_before_it_is_projected(tokens):
    torch.manual_seed(0)
    layers, projection = list(torch.randn(3, tokens, 7) * 50), torch.randn(21, 4)
    scaled = torch.cat([layer / layer.square().mean(1, keepdim=True).sqrt() for layer in layers], 1)
    torch.testing.assert_close(project(layers, None), scaled)
    torch.testing.assert_close(project(layers, projection), scaled @ projection)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("layers", "tokens"), [(1, 1), (4, 19), (4, 6000)])
def test_the_cpus_projection_is_torchs_and_keeps_a_nan_to_its_token(dtype, layers, tokens):
    torch.manual_seed(0)
    matrix, hidden = torch.randn(layers * 70, 11), torch.randn(layers, tokens + 1, 140).to(dtype)
    hidden[-1, -1, 4] = torch.nan
    hidden = list(hidden[..., ::2])
    compiled = fastest_projection(matrix, 70, dtype)
    assert isinstance(compiled, CompiledProjection)
    expected = project(hidden, matrix)
    torch.testing.assert_close(compiled(hidden), expected, atol=1e-3, rtol=0, equal_nan=True)
    with pytest.raises((ValueError, RuntimeError)):
        compiled([*hidden, hidden[0]])
