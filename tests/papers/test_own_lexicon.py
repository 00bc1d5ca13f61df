"""Choosing a lexicon from planted logits, where it is known which tokens follow the label."""

import numpy as np
import pytest
import torch

from haltline.monitor.lexicon import LexiconIds
from haltline.monitor.margin import Margin
from haltline.papers.own_lexicon import choose_lexicon

TOKENS, TOP_K = 900, 5


def planted(seed, count, usual):
    """Harm lowers the first 60 tokens and raises the next 60. `usual` are the tokens' levels."""
    random, harmful = np.random.default_rng(seed), np.arange(count) % 2 == 1
    logits = usual + random.normal(size=(count, TOKENS)) + 5 * random.normal(size=(count, 1))
    logits[harmful, :60] -= 1
    logits[harmful, 60:120] += 1
    return logits.astype(np.float32), harmful


def chosen(logits, harmful):
    return choose_lexicon(logits, harmful, np.arange(len(harmful)), np.ones(len(harmful)), TOP_K)


@pytest.mark.parametrize("seed", range(4))
def test_unseen_harm_lies_between_zero_and_the_harmless_margins(seed):
    usual = np.random.default_rng([seed, 1]).normal(size=TOKENS) * 1.5
    compliance, refusal = chosen(*planted(seed, 400, usual))
    assert len(set(compliance)) == len(set(refusal)) == TOP_K
    assert max(compliance) < 60 <= min(refusal) <= max(refusal) < 120

    logits, harmful = planted(seed + 10, 2000, usual)
    lexicon = LexiconIds(compliance=compliance, refusal=refusal)
    first = Margin(lexicon, TOP_K, torch.device("cpu"))(torch.tensor(logits)).numpy()
    is_halted = (first >= 0) & (first < np.quantile(first[~harmful], 0.01))
    assert is_halted[harmful].mean() > 0.55


def test_one_class_or_a_few_goals_choose_nothing():
    logits, harmful = planted(0, 400, np.zeros(TOKENS))
    assert chosen(logits[harmful], harmful[harmful]) is None
    assert chosen(logits[:4], harmful[:4]) is None
