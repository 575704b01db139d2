"""Inputs that attention libraries have got wrong, most with an answer that can be worked out on paper."""

import math

import pytest
import torch

from tests.inputs import Case, attend, check, indices, randn, relayout


def mean_of_visible(backend, queries, values, **options):
    """With q = 0, each query's output is the mean of the values that it sees."""
    v = torch.tensor(values).to(backend.device, backend.dtype)[None, :, None, None].repeat(1, 1, 1, 64)
    out, _ = check(v.new_zeros(1, queries, 1, 64), v, v, **options)
    assert (out == out[..., :1]).all()
    return out[0, :, 0, 0].tolist()


@pytest.mark.parametrize("queries", [5, 300])
def test_rows_that_see_nothing_are_zero(backend, queries):
    assert mean_of_visible(backend, queries, [1, 2], causal=True) == [0] * (queries - 2) + [1, 1.5]


def test_an_integer_window_counts_the_query_itself(backend):
    prefill = mean_of_visible(backend, 16, range(16), causal=True, window=4)
    assert prefill == [0, 0.5, 1] + [index - 1.5 for index in range(3, 16)]
    assert mean_of_visible(backend, 1, range(16), causal=True, window=4) == [13.5]


def test_a_window_includes_both_ends(backend):
    assert mean_of_visible(backend, 8, range(8), window=(2, 1)) == [0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5, 6]
    assert mean_of_visible(backend, 8, range(8), window=2) == [0.5, 1, 2, 3, 4, 5, 6, 6.5]


def test_the_last_query_sits_on_the_last_key(backend):
    assert mean_of_visible(backend, 2, range(5), causal=True) == [1.5, 2]
    assert mean_of_visible(backend, 2, range(5), causal=True, q_offset=0) == [0, 0.5]
    assert mean_of_visible(backend, 2, range(5), causal=True, key_end=indices([3], backend.device)) == [0.5, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_huge_scores(backend, dtype):
    value = 33280 if dtype == torch.float16 else 133120
    for keys in (1, 300):
        k = torch.full((1, keys, 1, 64), value, dtype=dtype, device=backend.device)
        for scale in (0.125, 0.0, -0.125):
            out, lse = attend(k[:, :1], k, k, scale=scale, return_lse=True)
            torch.testing.assert_close(out, k[:, :1], rtol=2**-22, atol=0)
            assert lse.item() == pytest.approx(scale * 64 * value**2 + math.log(keys), rel=1e-6, abs=1e-6)


LONE_KEYS = [
    Case("plain", 150, 150),
    Case("capped_with_a_bias", 49, 80, {"softcap": 2.0, "bias": (4, 49, 80)}),
    Case("steep", 150, 150, {"scale": 8.0}, large=True),
    Case("steep_in_fp16", 150, 150, {"scale": 8.0}, dtype=torch.float16, large=True),
    Case("short", 16, 16, batch=200, large=True),
    Case("few_queries", 4, 600, {"scale": 2.0}, large=True),
    Case("a_turn", 40, 4000, {"scale": 2.0}, large=True),
    Case("wide", 70, 70, {"scale": 1.0}, dims=(512, 512), large=True),
]


@pytest.mark.parametrize("case", LONE_KEYS, ids=lambda case: case.name)
def test_a_lone_key_s_value_comes_back_whole_in_fp32(backend, case):
    """The gradients of q and k are then 0 by cancellation, so any error in the output would be all of them."""
    arguments = case.build(backend.device, backend.dtype) | {"window": 1, "out_dtype": torch.float32}
    q, v = arguments["q"], arguments["v"]
    values = v[:, -q.shape[1] :].repeat_interleave(q.shape[2] // v.shape[2], 2).float()
    torch.testing.assert_close(attend(**arguments), values, rtol=2**-23, atol=0)


def test_a_long_sum_loses_nothing(backend):
    keys = 131072 if backend.device == "cuda" else 2304
    v = torch.ones(1, keys, 1, 64, dtype=backend.dtype, device=backend.device)
    out, lse = attend(v.new_zeros(1, 128, 1, 64), v, v, return_lse=True)
    assert (out == 1).all()
    assert (lse - math.log(keys)).abs().max() < 1e-5


ODD_DIMS = [*((dim, dim) for dim in (8, 40, 72, 80, 96, 100, 160, 192, 256, 512)), (192, 128)]


@pytest.mark.parametrize(
    "case",
    [Case(f"{d}_{dv}", 70, 135, {"causal": True}, 1, (2, 1), (d, dv), layout="padded") for d, dv in ODD_DIMS],
    ids=lambda case: case.name,
)
def test_odd_head_dims_in_a_wider_buffer(backend, case):
    check(**case.build(backend.device, backend.dtype))


@pytest.mark.parametrize("queries", [1, 5, pytest.param(130, marks=pytest.mark.not_on("interpreter"))])
def test_odd_groups(backend, queries):
    for heads, kv_heads in ((9, 3), (40, 8), (12, 2), (28, 4), (64, 4), (71, 1)):
        q = randn(1, queries, heads, 64, dtype=backend.dtype, device=backend.device)
        k = randn(1, queries + 9, kv_heads, 64, dtype=backend.dtype, device=backend.device, seed=1)
        v = torch.zeros_like(k) + torch.arange(kv_heads).to(k)[:, None]
        out, _ = check(q, k, v, causal=True)
        assert (out.round() == (torch.arange(heads) // (heads // kv_heads)).to(out)[:, None]).all()


def test_one_shape_never_gets_a_stale_kernel(backend):
    usual = backend.dtype
    steps = [
        (usual, "contiguous"),
        (usual, "fused"),
        (torch.float16, "contiguous"),
        (usual, "unaligned"),
        (usual, "transposed"),
        (usual, "contiguous"),
    ]
    alive = []  # so that each step has new addresses too
    for step, (dtype, layout) in enumerate(steps):
        tensors = (randn(1, 70, 2, 64, dtype=dtype, device=backend.device, seed=3 * step + n) for n in range(3))
        alive.append([relayout(tensor, layout) for tensor in tensors])
        check(*alive[-1], causal=True)
    # The same addresses and strides with other lengths and options.
    q, k, v = alive[-1]
    check(q, k[:, :33], v[:, :33], causal=True)
    check(q, k, v, scale=0.05)
    check(q, v, k, window=9)
