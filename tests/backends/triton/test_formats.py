"""Narrow dtypes are read exactly, and written with the bits that the torch back end gives."""

import math

import pytest
import torch

pytest.importorskip("triton")

import headlong
from headlong._backends.triton import forward
from headlong._backends.triton.kernels import formats
from tests.inputs import indices
from tests.oracle import bits
from tests.paged_inputs import E4M3, E5M2

pytestmark = pytest.mark.only_on("triton")


def every_value(dtype):
    integers = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return integers.view(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("format", "by_hand"), [(E4M3, False), (E4M3, True), (E5M2, False)], ids=str)
def test_every_fp8_value_is_read_exactly(backend, dtype, format, by_hand, monkeypatch):
    """With one key, the output is its value. Older GPUs widen E4M3 by hand, so newer ones test that way too."""
    if by_hand:
        monkeypatch.setattr(forward, "fp8_format", lambda dtype, device: formats.E4M3.value if dtype == E4M3 else None)
    v = every_value(format).view(4, 1, 1, 64).to(backend.device)
    k = torch.zeros_like(bits(v)).view(format)
    q = torch.zeros(v.shape, dtype=dtype, device=backend.device)
    out = headlong.paged_attention(q, k, v, indices([1] * 4, backend.device))
    torch.testing.assert_close(out, v.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
def test_every_fp8_query_is_read_exactly(backend, format):
    """With one key of 1, the LSE is the query."""
    values = every_value(format)
    values = bits(values)[values.float().isfinite()].to(backend.device)
    q = torch.nn.functional.pad(values[None, :, None, None], (0, 63)).view(format)
    k = torch.ones(1, 1, 1, 64, device=backend.device).to(format)
    _, lse = headlong.attention(q, k, k, scale=1, return_lse=True)
    torch.testing.assert_close(lse.flatten(), values.view(format).float(), rtol=2**-21, atol=0)


def test_p_below_the_range_of_fp16_counts_under_fp8_queries(backend):
    """Q Kᵀ is in fp16, but the promise is that of bf16, which holds e^-40."""
    q, k, v = torch.zeros(3, 1, 2, 1, 64, device=backend.device)
    q[..., 0], k[:, 1, :, 0], v[:, 1] = 1, -40, 448
    out = headlong.attention(q.to(E4M3), k.to(E4M3), v.to(E4M3), scale=1, out_dtype=torch.float32)
    torch.testing.assert_close(out, torch.full_like(out, 448 * math.exp(-40)), rtol=2**-9, atol=0)


@pytest.mark.parametrize(
    ("format", "scale"), [(E4M3, 1.0), (E4M3, -0.3), (E5M2, 1.0), (E5M2, 7.0), (torch.bfloat16, None)], ids=str
)
def test_a_store_rounds_as_the_torch_back_end_does(backend, format, scale):
    """On and beside each tie between two neighbouring values, and at the ends of the range."""
    values = every_value(format).double()
    values = values[values.isfinite()].sort().values
    ties = ((values[1:] + values[:-1]) / 2 * (scale or 1)).float()[:: 1 if scale else 61]
    ends = torch.tensor([0.0, 1e-45, 1000, 1e5, 3.4e38, math.inf, math.nan])
    k = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ends, -ends])
    k = torch.nn.functional.pad(k, (0, -len(k) % 64)).view(-1, 1, 64).to(backend.device)

    def stored():
        pools = [k.new_zeros(1, *k.shape).to(format) for _ in range(2)]
        caches = pools if scale is None else map(headlong.Quantized, pools, (scale, k.new_tensor(scale)))
        headlong.store_kv(k, k, *caches, torch.arange(len(k), device=backend.device))
        return [bits(pool).masked_fill(pool.float().isnan(), 0x7F) for pool in pools]  # a NaN has no one pattern

    result = stored()
    with headlong.use_backend("torch"):
        torch.testing.assert_close(result, stored(), rtol=0, atol=0)
