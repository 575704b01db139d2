"""Calls on a cache under `torch.compile` and autocast, on every back end."""

import pytest
import torch

import headlong
from tests.inputs import indices, randn
from tests.oracle import assert_paged_matches, assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def step(qkv, pool, lengths, table, slots):
    """One layer's work. `qkv` is [B, 12 heads, S, D], and `pool` holds K and V as its halves."""
    q, k, v = qkv.transpose(1, 2).split([8, 2, 2], 2)
    headlong.store_kv(k, v, pool[:, 0], pool[:, 1], slots)
    return headlong.paged_attention(q, pool[:, 0], pool[:, 1], lengths, table, return_lse=True)


def assert_steps_match_eager(backend, compiled, pool, sizes, before=lambda number: None):
    """Each step has a batch size and a table width."""
    expected_pool = pool.clone()
    for number, (batch, width) in enumerate(sizes):
        qkv = randn(batch, 12, 1, 64, dtype=backend.dtype, device=backend.device, seed=number)
        table = torch.arange(batch * width, dtype=torch.int32, device=backend.device).view(batch, width).flip(1)
        lengths = indices([17 + number + row for row in range(batch)], backend.device)
        slots = (table[:, 1] * 16 + (lengths - 1) % 16)[:, None]
        expected = step(qkv, expected_pool, lengths, table, slots)
        assert_paged_matches(expected, qkv.transpose(1, 2)[:, :, :8], *expected_pool.unbind(1), lengths, table)
        before(number)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same_bits(compiled(qkv, pool, lengths, table, slots), expected)
        assert_same_bits(pool, expected_pool)


@pytest.mark.slow_to_interpret
def test_one_graph_serves_every_batch_and_table(backend):
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    pool = randn(35, 2, 16, 2, 64, dtype=backend.dtype, device=backend.device)
    assert_steps_match_eager(backend, compiled, pool, [(3, 5), (4, 7)])
    assert backend.runs == ["store", "paged"] * 4


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
def test_reduce_overhead_replays_it(backend):
    # What mode="reduce-overhead" sets, without a pool of compiling processes.
    compiled = torch.compile(step, fullgraph=True, options={"triton.cudagraphs": True, "compile_threads": 1})
    pool = randn(35, 2, 16, 2, 64, dtype=backend.dtype, device=backend.device)
    torch._dynamo.mark_static_address(pool)
    assert_steps_match_eager(
        backend, compiled, pool, [(3, 5)] * 5, before=lambda number: torch.compiler.cudagraph_mark_step_begin()
    )
    assert backend.runs.count("paged") < 10


def test_autocast_casts_the_new_tokens_and_never_a_cache(backend):
    q, k, v = (randn(1, 2, heads, 64, device=backend.device, seed=seed) for seed, heads in enumerate((8, 2, 2)))
    pools = [torch.zeros(1, 16, 2, 64, device=backend.device).to(torch.float8_e4m3fn) for _ in range(2)]
    lengths = indices([2], backend.device)
    with torch.autocast(backend.device, backend.dtype):
        headlong.store_kv(k, v.to(backend.dtype), *pools, indices([[0, 1]], backend.device))
        result = headlong.paged_attention(q, *pools, lengths, return_lse=True)
    q, k, v = (tensor.to(backend.dtype) for tensor in (q, k, v))
    assert_paged_matches(result, q, k.to(pools[0].dtype), v.to(pools[0].dtype), lengths)
