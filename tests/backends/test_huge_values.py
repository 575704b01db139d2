"""Values near the ends of the range of bf16 and fp32 give right results, where an unnormalised sum would overflow."""

import pytest
import torch

import headlong
from tests.gradients import through_autograd
from tests.inputs import check, indices, randn
from tests.oracle import assert_gradients_match, assert_merged
from tests.paged_inputs import E4M3, check_paged

DIM = 128

each_mean = pytest.mark.parametrize(
    "mean", [pytest.param(0, marks=pytest.mark.slow_to_interpret), 4], ids=["either_sign", "one_sign"]
)


def draw(backend, queries, keys, size=1.0, mean=0):
    """q, k, and `v = (randn + mean) * size`."""
    dtype = torch.bfloat16 if torch.bfloat16 in backend.dtypes else torch.float32
    dim = 16 if backend.id == "triton-interpreter" else DIM
    q, k, v = (randn(1, length, 1, dim, seed=seed) for seed, length in enumerate((queries, keys, keys)))
    return [x.to(backend.device, dtype) for x in (q, k, (v + mean) * size)]


@each_mean
def test_causal_attention(backend, mean):
    check(*draw(backend, 8 if backend.id == "triton-interpreter" else 1100, 1100, 1e36, mean), causal=True)


@pytest.mark.slow_to_interpret
def test_scores_that_rise_from_tile_to_tile(backend):
    """A running max that lags behind makes weights greater than 1."""
    q, k, v = draw(backend, 40, 1100, 1e36)
    q[..., 0], k[0, :, 0, 0] = q.shape[-1] ** 0.5, torch.arange(1100) / 32
    check(q, k, v, causal=True)


def test_tiny_values(backend):
    check(*draw(backend, 40, 70, 1e-32), causal=True)


@each_mean
def test_decoding_with_split_keys(backend, mean):
    keys = 20000 if backend.device == "cuda" else 1100
    q, k, v = draw(backend, 1, keys, 1e36, mean)
    check_paged(q=q, k_cache=k, v_cache=v, seq_lens=indices([keys], backend.device))


@each_mean
@pytest.mark.parametrize(
    "queries", [1, pytest.param(40, marks=pytest.mark.slow_to_interpret)], ids=["decode", "prefill"]
)
def test_an_fp8_cache_with_a_huge_scale(backend, mean, queries):
    q, k, v = draw(backend, queries, 1100, 32, mean)
    scale = torch.tensor(1e36 / 32, device=backend.device)
    caches = {"k_cache": headlong.Quantized(k.to(E4M3), torch.ones_like(scale))}
    caches["v_cache"] = headlong.Quantized(v.to(E4M3), scale)
    check_paged(q=q, **caches, seq_lens=indices([1100], backend.device))


@pytest.mark.slow_to_interpret
def test_fp8_attention_with_a_huge_scale(backend):
    q, k, v = (x.to(E4M3) for x in draw(backend, 40, 1100, 32, mean=4))
    one = torch.ones((), device=backend.device)
    q, k = (headlong.Quantized(x, one) for x in (q, k))
    usual, huge = (headlong.attention(q, k, headlong.Quantized(v, one * scale)) for scale in (1, 2.0**118))
    assert usual.min() > 64
    assert huge.equal(usual * 2.0**118)


def test_merging_parts_near_the_largest_number(backend):
    outs = [draw(backend, 1, 5, 1e37, mean)[2] for mean in (24, 25, 26, 27, 28)]
    lses = [randn(1, 1, 5, device=backend.device, seed=seed) / 4 for seed in range(len(outs))]
    assert_merged(headlong.merge_states(outs, lses), outs, lses)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize(("v_size", "dout_size"), [(1e36, 1), (1, 1e36)], ids=["v", "dout"])
def test_gradients(backend, v_size, dout_size):
    length = 1100 if backend.device == "cuda" else 70
    arguments = dict(zip("qkv", draw(backend, length, length, v_size), strict=True), causal=True)
    dout = draw(backend, 1, length, dout_size)[2].flip(1)
    assert_gradients_match(through_autograd(arguments, dout)[1], dout, **arguments)
