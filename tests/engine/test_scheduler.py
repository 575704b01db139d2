"""Whole answers: alone, in batches, and as rows and pages change hands."""

import math

import pytest
import torch

import headlong
from headlong._engine import NO_TOKEN, Batch, Decoder, Request, Sampler, generate
from tests.engine.networks import answers, build, draw_tokens

SIZES = [(3, 20), (30, 4), (1, 1), (16, 16), (17, 9), (2, 2), (9, 12)]
REQUESTS = [Request(draw_tokens(length, seed), budget) for seed, (length, budget) in enumerate(SIZES)]


@pytest.fixture(scope="module")
def decoder():
    return Decoder(build("qwen3", head_dim=16))


@pytest.fixture(scope="module")
@torch.no_grad()
def greedy():
    network = build("qwen3", head_dim=16)
    return [
        network.generate(torch.tensor([prompt]), max_new_tokens=budget, do_sample=False)[0, len(prompt) :].tolist()
        for prompt, budget, _ in REQUESTS
    ]


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("sizes", [{"rows": 1}, {"rows": 3, "chunk": 7}, {"rows": 7, "pages": 4}], ids=str)
def test_greedy_answers_match_transformers(decoder, greedy, sizes, ahead):
    stop = greedy[0][5]
    expected = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in greedy]
    batch = Batch(decoder, Sampler(), max_length=34, **sizes)
    free = batch.cache.free_pages
    assert answers(batch, REQUESTS, {stop}, ahead=ahead) == expected
    assert batch.cache.free_pages == free


def test_a_finished_request_is_replaced_at_once(decoder):
    requests = [Request([1], 6), Request([2], 2), Request([3], 2)]
    order = [token.request for token in generate(Batch(decoder, Sampler(), rows=2, max_length=8), requests)]
    assert order == [0, 1, 0, 1, 2, 0, 2, 0, 0, 0]


def test_samples_depend_on_the_seed_and_not_on_the_batch(decoder, greedy):
    def sample(requests, **sizes):
        return answers(Batch(decoder, Sampler(1.5, 0.9), max_length=34, **sizes), requests)

    alone = sample(REQUESTS, rows=1)
    assert sample(REQUESTS[::-1], rows=4, chunk=5)[::-1] == alone
    assert greedy[0] != alone[0] != sample([REQUESTS[0]._replace(seed=1)], rows=1)[0]


@pytest.mark.parametrize("ahead", [0, 1])
def test_logits_that_are_not_finite_end_only_their_own_answer(greedy, ahead):
    network = build("qwen3", head_dim=16)
    unused = next(token for token in range(1, 50) if token not in REQUESTS[0].prompt + greedy[0])
    network.model.embed_tokens.weight[unused] = math.nan
    batch = Batch(Decoder(network), Sampler(), rows=2, max_length=34)
    found = answers(batch, [Request([unused] * 20, 5), REQUESTS[0], REQUESTS[0]], ahead=ahead)
    assert found == [[NO_TOKEN], greedy[0], greedy[0]]  # the last has the first's pages


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (Request([], 1), ValueError),
        (Request([1], 0), ValueError),
        (Request([1], 34), ValueError),
        (Request([1], 16), headlong.CacheFullError),
    ],
)
def test_a_request_that_can_never_run(decoder, bad, error):
    with pytest.raises(error):
        answers(Batch(decoder, Sampler(), rows=2, max_length=34, pages=1), [bad])
