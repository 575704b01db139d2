"""Whole answers: alone, in batches, and as rows and pages change hands."""

import math

import pytest
import torch

import headlong
from headlong._engine import CLIPPED, NO_TOKEN, Batch, Decoder, Request, Sampler, generate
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


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_a_clipped_key_or_value_ends_only_its_own_answer(dtype, projection):
    def run(*requests):
        batch = Batch(Decoder(network), Sampler(), rows=2, max_length=34, chunk=4, kv_dtype=dtype)
        return answers(batch, requests, ahead=1)

    # Only one token has the first feature, which this projection makes huge.
    network = build("llama", tie_word_embeddings=False)
    network.model.embed_tokens.weight[:, 0] = 0
    getattr(network.model.layers[0].self_attn, projection).weight[3, 0] = -1e6
    valid, own = run(Request([1, 2, 3], 4), Request([9, 8], 8))
    step, huge = next((step, token) for step, token in enumerate(own) if token not in [1, 2, 3, 9, 8, *valid])
    network.model.embed_tokens.weight[huge, 0] = 1
    found = run(Request([huge] + [1] * 9, 5), Request([9, 8], 9), Request([1, 2, 3], 4))
    assert found == [[CLIPPED], [*own[: step + 1], CLIPPED], valid]  # the last has the first's row and pages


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
