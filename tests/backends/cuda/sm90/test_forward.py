"""What is particular to the Hopper forward kernel: its tile shapes, its edges and its launch."""

import math

import pytest
import torch

import headlong
from tests.backends.cuda.launches import launched
from tests.inputs import Case, check, randn

pytestmark = pytest.mark.only_on("cuda")

CAUSAL = {"causal": True}


@pytest.mark.parametrize("dims", [*((dim - 8, dim) for dim in range(16, 257, 16)), (256, 8), (8, 248)], ids=str)
def test_every_width_of_product(backend, dims):
    """More tiles than SMs, so that every buffer is used again."""
    check(**Case("widths", 250, 330, CAUSAL, batch=9, heads=(16, 8), dims=dims, layout="padded").build("cuda"))


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("heads", [(1, 1), (3, 1), (8, 2)], ids=str)
@pytest.mark.parametrize("options", [{}, CAUSAL, {"window": (45, 7)}], ids=["full", "causal", "window"])
def test_every_edge_of_a_tile(backend, dim, heads, options):
    """Lengths on and beside each multiple of 16 end at every width of first block, and in every warp's rows."""
    lengths = [length + step for length in range(16, 273, 16) for step in (-1, 0, 1)]
    check(**Case("edges", lengths, None, options, heads=heads, dims=(dim, dim)).build("cuda"))


def test_a_call_is_one_launch_with_no_workspace(backend):
    q, k, v = (randn(3, 1000, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (32, 8, 8))
    headlong.attention(q, k, v, causal=True)
    torch.cuda.reset_peak_memory_stats()
    assert launched(lambda: headlong.attention(q, k, v, causal=True)) == ["headlong_forward"]
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < q.nbytes + (2 << 20)


def test_small_weights_count_in_a_long_row(backend):
    """The first key that the kernel visits outweighs each of the others by more than fp32 can add."""
    q = torch.zeros(1, 64, 1, 64, dtype=torch.bfloat16, device="cuda")
    k = q.new_zeros(1, 2**17, 1, 64)
    q[..., 0], k[0, -1, 0, 0] = 1, 17
    _, lse = headlong.attention(q, k, k, scale=1.0, batch_invariant=True, return_lse=True)  # with no KV splits
    assert (lse - math.log(math.exp(17) + 2**17 - 1)).abs().max() < 1e-4


def test_a_green_context_keeps_its_order(backend):
    """Its default stream has the handle of the primary context's, but is another stream."""
    q = randn(4, 700, 12, 64, dtype=torch.bfloat16, device="cuda")
    late, expected = torch.zeros_like(q), headlong.attention(q, q, q)
    torch.cuda.synchronize()
    context = torch.cuda.GreenContext.create(num_sms=32, device_id=torch.cuda.current_device())
    context.set_context()
    try:
        torch.cuda._sleep(20_000_000)
        out = headlong.attention(late.copy_(q), q, q)
        assert torch.equal(out, expected)
    finally:
        context.pop_context()
