"""Calls on a cache whose answers need no oracle."""

import pytest
import torch

import headlong
from tests.inputs import indices
from tests.paged_inputs import E4M3


@pytest.mark.parametrize(
    ("length", "queries", "options", "means"),
    [
        (16, 1, {"window": 4}, [13.5]),
        (16, 2, {"window": 4}, [12.5, 13.5]),
        (5, 2, {}, [1.5, 2]),
        (5, 2, {"causal": False}, [2, 2]),
        (16, 16, {"window": 4}, [0, 0.5, 1, *(i - 1.5 for i in range(3, 16))]),
    ],
)
def test_a_ramp_gives_the_mean_index_of_the_visible_keys(backend, length, queries, options, means):
    v = torch.arange(16, dtype=torch.float16, device=backend.device)[None, :, None, None].repeat(1, 1, 2, 64)
    q = v.new_zeros(1, queries, 8, 64)
    out = headlong.paged_attention(q, v, v, indices([length], backend.device), **options)
    torch.testing.assert_close(out, out.new_tensor(means)[None, :, None, None].expand_as(out), rtol=2**-10, atol=0)


@pytest.mark.not_on("interpreter")
@pytest.mark.parametrize("scale", [None, 0.0, -0.125])
def test_huge_scores(backend, scale):
    x = torch.full((1, 1, 1, 64), 133120, dtype=torch.bfloat16, device=backend.device)
    assert headlong.paged_attention(x, x, x, indices([1], backend.device), scale=scale).equal(x)


@pytest.mark.not_on("interpreter")
@pytest.mark.parametrize("queries", [1, 128])
def test_the_mean_of_131072_ones_in_fp8(backend, queries):
    page = torch.ones(1, 16, 1, 64, device=backend.device).to(E4M3)
    q = torch.zeros(1, queries, 1, 64, dtype=backend.dtype, device=backend.device)
    table = torch.zeros(1, 8192, dtype=torch.int32, device=backend.device)
    assert (headlong.paged_attention(q, page, page, indices([131072], backend.device), table) == 1).all()


def test_fp8_scales_undo_each_other_from_store_to_attention(backend):
    """The two keys' scores differ by 1 only if K's scale is applied once each way."""
    k, q = (torch.zeros(*shape, 64, dtype=backend.dtype, device=backend.device) for shape in ((2, 1), (1, 1, 1)))
    v = torch.zeros_like(k)
    q[..., 0], k[1, 0, 0], v[1] = 4, 2, 3
    caches = [headlong.Quantized(torch.zeros(1, 16, 1, 64, device=backend.device).to(E4M3), s) for s in (0.25, 0.5)]
    headlong.store_kv(k, v, *caches, indices([0, 1], backend.device))
    assert [cache.data.float()[0, 1, 0, 0].item() for cache in caches] == [8, 6]
    assert [cache.dequantize()[0, 1, 0, 0].item() for cache in caches] == [2, 3]
    out, lse = headlong.paged_attention(q, *caches, indices([2], backend.device), return_lse=True)
    torch.testing.assert_close(out, torch.full_like(out, 2.193176), rtol=2**-7, atol=0)  # 3e / (1 + e)
    assert lse.item() == pytest.approx(1.313262, abs=1e-3)  # log(1 + e)
