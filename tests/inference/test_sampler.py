from itertools import product

import numpy as np
import pytest
import torch
import transformers

from moiety.inference.sampler import Sampler


def transformers_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """In float64, where rounding does not move the edge of the nucleus."""
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        *([transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []),
        transformers.MinPLogitsWarper(min_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(0)


def make_logits(size, spread, dtype=torch.float32):
    logits = torch.randn(size, generator=torch.Generator().manual_seed(size)) * spread
    logits[::7] = -torch.inf
    return logits.to(dtype).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "ties"])
@pytest.mark.parametrize(("size", "spread"), [(3, 1), (700, 0), (700, 1), (5003, 5)])
def test_the_kept_tokens_and_their_probabilities_are_those_of_transformers(size, spread, dtype):
    logits = make_logits(size, spread, dtype)
    for settings in product([0.05, 0.7, 2.0], [0, 1, 40, 10**6], [1e-6, 0.5123, 0.9507, 0.9991, 1.0], [0.0, 0.05, 1.0]):
        tokens, weights = Sampler(*settings).candidates(logits.numpy())
        actual = torch.zeros(size, dtype=torch.float64)
        actual[slice(None) if tokens is None else tokens] = torch.from_numpy(weights / weights.sum(dtype=np.float64))
        expected = transformers_probabilities(logits, *settings)
        # Which part of a tie transformers keeps is left to an unstable sort.
        assert torch.equal(logits[actual > 1e-30].msort(), logits[expected > 1e-30].msort()), settings
        torch.testing.assert_close(actual.msort(), expected.msort(), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "top_k": 900, "top_p": 0.9}, {"min_p": 0.05}])
def test_draws_follow_the_distribution(settings):
    logits, draws, sampler = make_logits(1500, 1.5), 10_000, Sampler(**settings)
    torch.manual_seed(0)
    tokens = torch.cat([sampler(None, logits[None]).argmax(1) for _ in range(draws)])
    counts, expected = tokens.bincount(minlength=1500), draws * transformers_probabilities(logits, **settings)
    assert not counts[expected == 0].any()
    common = expected >= 5
    counts, expected = (torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected))
    chi_squared, freedom = ((counts - expected) ** 2 / expected).nansum(), int(common.sum())
    assert abs(chi_squared - freedom) < 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("score", [torch.nan, torch.inf])
def test_a_broken_model_draws_nothing(score):
    with pytest.raises(ValueError, match="no token can be drawn"):
        Sampler()(None, torch.tensor([[0.0, score]]))
