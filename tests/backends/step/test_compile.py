"""Norm, RoPE and steps under `torch.compile`, on every back end."""

import pytest
import torch

import headlong
from tests.inputs import indices, randn
from tests.oracle import assert_same_bits
from tests.rotary_oracle import assert_step_matches
from tests.step_inputs import RotateCase, check_rotate_gradients

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def layers(qkv, pools, lengths, table, norm, rope):
    """Three steps; the last two share a pool. `qkv` is [B, 12 heads, S, D], and K and V are a pool's halves."""
    q, k, v = qkv.transpose(1, 2).split([8, 2, 2], 2)
    outs = []
    for pool, length in ((pools[0], lengths), (pools[1], lengths), (pools[1], lengths + 1)):
        q = headlong.attention_step(q, k, v, pool[:, 0], pool[:, 1], length, table, norm=norm, rope=rope)
        outs.append(q)
    return outs


def assert_steps_match_eager(backend, compiled, pools, sizes, before=lambda: None):
    """Each step has a batch size and a table width."""
    expected_pools = [pool.clone() for pool in pools]
    rotation = RotateCase("compiled", positions="one").build(backend.device, backend.dtype)
    rotation = {name: rotation[name] for name in ("norm", "rope")}
    for number, (batch, width) in enumerate(sizes):
        qkv = randn(batch, 12, 1, 64, dtype=backend.dtype, device=backend.device, seed=number)
        table = torch.arange(batch * width, dtype=torch.int32, device=backend.device).view(batch, width).flip(1)
        lengths = indices([15 + number + row for row in range(batch)], backend.device)
        expected = layers(qkv, expected_pools, lengths, table, **rotation)
        tokens = qkv.transpose(1, 2).split([8, 2, 2], 2)
        cache = expected_pools[0].unbind(1)
        assert_step_matches(expected[0], *tokens, *cache, **rotation, seq_lens=lengths, block_table=table)
        before()
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same_bits(compiled(qkv, pools, lengths, table, **rotation), expected)
        assert_same_bits(pools, expected_pools)


def new_pools(backend):
    return [randn(35, 2, 16, 2, 64, dtype=backend.dtype, device=backend.device, seed=seed) for seed in (8, 9)]


@pytest.mark.slow_to_interpret
def test_one_graph_serves_every_batch_and_table(backend):
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_steps_match_eager(backend, compiled, new_pools(backend), [(3, 5), (4, 7)])
    assert backend.runs == ["step"] * 12


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
def test_reduce_overhead_replays_it(backend):
    # What mode="reduce-overhead" sets, without a pool of compiling processes.
    compiled = torch.compile(layers, fullgraph=True, options={"triton.cudagraphs": True, "compile_threads": 1})
    pools = new_pools(backend)
    for pool in pools:
        torch._dynamo.mark_static_address(pool)
    assert_steps_match_eager(backend, compiled, pools, [(3, 5)] * 5, before=torch.compiler.cudagraph_mark_step_begin)
    assert backend.runs.count("step") < 30


@pytest.mark.slow_to_interpret
def test_a_rotation_trains_with_dynamic_shapes(backend):
    compiled = torch.compile(headlong.qk_norm_rope, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, tokens in enumerate([(3, 5), (6, 7)]):
        case = RotateCase("compiled", tokens, layout="transposed", positions="column")
        arguments = case.build(backend.device, backend.dtype)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same_bits(check_rotate_gradients(arguments, function=compiled), check_rotate_gradients(arguments))
