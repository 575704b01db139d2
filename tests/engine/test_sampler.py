"""Which tokens are drawn, and how often."""

import math

import pytest
import torch
import transformers

from headlong._engine import NO_TOKEN, Sampler

DRAWS = 20000
LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.0, -math.inf, 0.0, 1.5, -3.0])


def assert_drawn_from(tokens, probabilities):
    counts = tokens.bincount(minlength=len(probabilities))
    deviations = (len(tokens) * probabilities * (1 - probabilities)).sqrt()
    assert ((counts - len(tokens) * probabilities).abs() <= 4 * deviations).all(), counts


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (2.0, 0.7), (1.0, 0.9), (1.0, 1e-9)])
def test_frequencies_follow_transformers(temperature, top_p, varied):
    scores = transformers.TopPLogitsWarper(top_p)(None, LOGITS[None] / temperature)[0]
    numbers = {"seeds": torch.full((DRAWS,), 2**32 - 1), "positions": torch.full((DRAWS,), 7)}
    tokens = Sampler(temperature, top_p)(LOGITS.expand(DRAWS, -1), **numbers | {varied: torch.arange(DRAWS)})
    assert_drawn_from(tokens, scores.softmax(0))


def test_neighbouring_samples_are_independent():
    tokens = Sampler(1.0)(torch.zeros(DRAWS, 4), torch.zeros(DRAWS, dtype=torch.int64), torch.arange(DRAWS))
    assert_drawn_from(4 * tokens[::2] + tokens[1::2], torch.full((16,), 1 / 16))


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1e-320), Sampler(1e-4), Sampler(1e-4, 1 - 1e-16)], ids=str)
def test_a_cold_sampler_is_greedy(sampler):
    assert sampler(LOGITS.expand(9, -1), torch.arange(9), torch.arange(9)).tolist() == [1] * 9


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1.0), Sampler(1.0, 0.5)], ids=str)
def test_logits_that_are_not_finite(sampler):
    logits = torch.tensor([[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3, [-math.inf, -math.inf, 0]])
    assert sampler(logits, torch.arange(4), torch.arange(4)).tolist() == [NO_TOKEN] * 3 + [2]
