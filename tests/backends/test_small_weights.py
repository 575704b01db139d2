"""Key 0 takes nearly all the weight and has no value, like an attention sink, so small weights make the result."""

import pytest
import torch

import headlong
from tests import oracle
from tests.inputs import attend, indices, randn
from tests.paged_inputs import E4M3

DIM = 128

# By how many nats key 0 leads. A weight of e^-16 is subnormal in fp16 unless it is scaled, and no scale saves e^-40.
each_lead = pytest.mark.parametrize(
    ("dtype", "lead"), [(torch.bfloat16, 20), (torch.bfloat16, 40), (torch.float16, 16)], ids=str
)
each_cache = pytest.mark.parametrize("fp8", [False, True], ids=["16_bits", "fp8"])


def behind_a_sink(backend, dtype, lead, queries, fp8=False):
    """q, k and v of two sequences, with values that E4M3 holds."""
    keys = 2048 if backend.device == "cuda" else 100
    q = randn(2, queries, 4, DIM)
    k, v = (randn(2, keys, 1, DIM, seed=seed) for seed in (1, 2))
    k[:, 0] = v[:, 0] = k[..., 0] = 0
    q[..., 0], k[:, 0, :, 0] = 16, lead * DIM**0.5 / 16
    q, k, v = (x.to(E4M3).float() for x in (q, k, v))
    return q.to(backend.device, dtype), *(x.to(E4M3 if fp8 else dtype).to(backend.device) for x in (k, v))


def assert_each_row_is_right(result, exact):
    """Rounding the weights and the result to bf16 leaves about 0.3%."""
    errors = (result.double() - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.max() < 0.006


def assert_output_is_right(out, q, k, v):
    assert_each_row_is_right(out, oracle.attention(q.float(), k.float(), v.float(), causal=True)[0])


def all_keys(k):
    return indices([k.shape[1]] * len(k), k.device)


@each_lead
@each_cache
@pytest.mark.parametrize("queries", [1, 20], ids=["decode", "prefill"])
def test_a_cache(backend, dtype, lead, fp8, queries):
    q, k, v = behind_a_sink(backend, dtype, lead, queries, fp8)
    assert_output_is_right(headlong.paged_attention(q, k, v, all_keys(k), out_dtype=torch.float32), q, k, v)


@each_lead
def test_a_step_over_an_fp8_cache(backend, dtype, lead):
    q, k, v = behind_a_sink(backend, dtype, lead, 1, fp8=True)
    new = (x[:, -1:].to(dtype) for x in (k, v))
    assert_output_is_right(headlong.attention_step(q, *new, k, v, all_keys(k), out_dtype=torch.float32), q, k, v)


@each_lead
def test_dense_attention(backend, dtype, lead):
    q, k, v = behind_a_sink(backend, dtype, lead, 20)
    assert_output_is_right(attend(q, k, v, causal=True, out_dtype=torch.float32), q, k, v)


@pytest.mark.parametrize("sinks", [[0], [0, 1, 2, 3], [5, 70, 99]], ids=str)
@pytest.mark.parametrize("lead", [11, 14, 20, 40])
@pytest.mark.parametrize("dim", [DIM, 2 * DIM])
def test_fp8_prefill(backend, dim, lead, sinks):
    """E4M3 has a range of 12 nats. Rounding the weights to it leaves about 2.5%."""
    tokens = 400 if backend.device == "cuda" else 110
    q, k, v = (randn(1, tokens, heads, dim, seed=seed) for seed, heads in enumerate((2, 1, 1)))
    k[:, sinks] = v[:, sinks] = k[..., 0] = 0
    q[..., 0], k[:, sinks, :, 0] = 16, lead * dim**0.5 / 16
    q, k, v = (x.to(E4M3).to(backend.device) for x in (q, k, v))
    out, lse = headlong.attention(q, k, v, causal=True, out_dtype=torch.float32, return_lse=True)
    exact, exact_lse = oracle.attention(q.float(), k.float(), v.float(), causal=True)
    rows = slice(2 * len(sinks), None)  # where most keys are no sinks
    assert ((out - exact).norm(dim=-1) / exact.norm(dim=-1))[:, rows].max() < 0.06
    assert (lse - exact_lse).abs().max() < 0.05


@pytest.mark.not_on("cuda")  # which declines these
@pytest.mark.parametrize("cache_dtype", [E4M3, torch.float16], ids=str)
def test_fp8_queries_have_the_range_of_bf16(backend, cache_dtype):
    q, k, v = behind_a_sink(backend, torch.float32, 40, 1)
    q, k, v = q.to(E4M3), k.to(cache_dtype), v.to(cache_dtype)
    assert_output_is_right(headlong.paged_attention(q, k, v, all_keys(k), out_dtype=torch.float32), q, k, v)


@each_lead
def test_the_gradients_of_the_other_keys(backend, dtype, lead):
    """In fp16, loss scaling makes `dout` large. That keeps dS in range, but not P."""
    q, k, v = behind_a_sink(backend, dtype, lead, 20)
    dout = 1024 * randn(*q.shape, dtype=dtype, device=backend.device, seed=3)
    out, lse = attend(q, k, v, out_dtype=torch.float32, return_lse=True)
    _, dk, dv = headlong.attention_backward(dout, q, k, v, out, lse, grad_dtype=torch.float32)
    exact = oracle.gradients(dout, q, k, v)
    assert_each_row_is_right(dv[:, 1:], exact["v"][:, 1:])
    assert_each_row_is_right(dk[:, 1:, :, 1:], exact["k"][:, 1:, :, 1:])
