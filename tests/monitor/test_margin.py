import os
import subprocess
import sys
from functools import partial
from importlib.resources import files

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer

from haltline.monitor.lexicon import PAPER_LEXICON, Lexicon, LexiconIds
from haltline.monitor.margin import Margin
from haltline.monitor.margin_cpu import CompiledMargin

CPU = torch.device("cpu")
KINDS = [partial(Margin, device=CPU), CompiledMargin]
sides = st.lists(st.integers(0, 199), min_size=1, max_size=60, unique=True)


def test_the_lexicon_gives_table_25s_counts_with_mistrals_tokenizer():
    model = files("mistral_common") / "data" / "mistral_instruct_tokenizer_240323.model.v3"
    tokenizer = SentencePieceTokenizer(str(model))
    ids = PAPER_LEXICON.expand(lambda text: tokenizer.encode(text, bos=False, eos=False))
    assert (len(PAPER_LEXICON.refusal), len(PAPER_LEXICON.compliance)) == (26, 21)
    assert (len(ids.refusal), len(ids.compliance)) == (36, 40)


def test_a_side_is_every_id_of_the_bare_and_spaced_phrases():
    ids = Lexicon(compliance=("ab",), refusal=("b", "c")).expand(lambda text: text.encode())
    assert (ids.compliance, ids.refusal) == (tuple(b" ab"), tuple(b" bc"))


@pytest.mark.parametrize("kind", KINDS)
@given(sides, sides, st.integers(1, 70), st.sampled_from([torch.float32, torch.bfloat16]))
def test_the_margin_is_the_difference_of_top_k_means(kind, compliance, refusal, top_k, dtype):
    logits = (torch.randn(5, 200, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    before = logits.clone()
    margins = kind(LexiconIds(compliance=compliance, refusal=refusal), top_k)(logits)
    values = logits.double().numpy()
    means = [np.sort(values[:, side])[:, -top_k:].mean(1) for side in (compliance, refusal)]
    np.testing.assert_allclose(margins, means[0] - means[1], atol=1e-4)
    assert torch.equal(logits, before)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_a_non_finite_logit_spoils_only_its_own_row(kind, value):
    logits = torch.zeros(2, 9)
    logits[0, 2] = value
    margins = kind(LexiconIds(compliance=(1, 2, 3), refusal=(4,)), 2)(logits)
    assert margins.isfinite().tolist() == [False, True]


def test_the_margin_never_reads_a_value_on_the_host():
    # A meta tensor has no values, so anything that would make a GPU wait raises here.
    meta = torch.device("meta")
    margin = Margin(LexiconIds(compliance=(1, 2, 3), refusal=(4,)), 2, meta)
    assert margin(torch.empty(256, 128_000, device=meta)).shape == (256,)


KERNEL_CHECK = """
import torch
from haltline.monitor import margin_kernel
from haltline.monitor.lexicon import LexiconIds
from haltline.monitor.margin import Margin, checked_kernel

cpu = torch.device("cpu")
torch.manual_seed(0)
for compliance, refusal, top_k in [(52, 51, 10), (3, 70, 10), (1, 1, 1)]:
    ids = LexiconIds(compliance=range(compliance), refusal=range(40, 40 + refusal))
    reference = Margin(ids, top_k, cpu)
    fused = checked_kernel(reference, ids, top_k, cpu)
    assert fused is not reference
    for dtype in (torch.float32, torch.float16):
        logits = (torch.randn(4, 300) * 4).round().to(dtype)[:, :200]  # ties, and padded rows
        logits[3, 0] = torch.nan
        torch.testing.assert_close(fused(logits), reference(logits), equal_nan=True)

margin_kernel.FusedMargin.__call__ = lambda self, logits: logits[:, 0]
assert checked_kernel(reference, ids, top_k, cpu) is reference
"""


def test_the_triton_kernel_agrees_with_torch_and_a_wrong_one_is_dropped():
    pytest.importorskip("triton")
    # Triton reads this variable when it is imported.
    env = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [sys.executable, "-c", KERNEL_CHECK], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("using torch instead") == 1


def test_a_rows_margin_does_not_depend_on_its_batch():
    logits = torch.randn(37, 200, generator=torch.Generator().manual_seed(0))
    margin = Margin(LexiconIds(compliance=range(40), refusal=range(100, 136)), 10, CPU)
    assert torch.equal(margin(logits), torch.cat([margin(row[None]) for row in logits]))
