"""Every back end under `torch.compile` and autocast."""

import pytest
import torch

import headlong
from tests.inputs import Case, attend, randn
from tests.oracle import assert_matches, assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.slow_to_interpret
def test_one_graph_serves_every_length(backend):
    def layer(q, k, v, key_end):  # [B, H, S, D], as models hold them
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out, lse = headlong.attention(q, k, v, causal=True, key_end=key_end, return_lse=True)
        return headlong.merge_states([out, out], [lse, lse])

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, (batch, queries, keys) in enumerate([(3, 5, 70), (2, 7, 130)]):
        case = Case("layer", queries, keys, {"key_end": [keys - 9] * batch}, batch, (12, 6), layout="transposed")
        arguments = case.build(backend.device, backend.dtype)
        inputs = [*(arguments[name].transpose(1, 2) for name in "qkv"), arguments["key_end"]]
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            result = compiled(*inputs)
        assert backend.runs[4 * step :] == ["forward", "merge"]
        assert_same_bits(result, layer(*inputs))


def test_views_taken_inside_keep_their_offsets(backend):
    def layer(fused, offsets):
        return headlong.varlen_attention(fused[:, 0], fused[:, 1], fused[:, 2], offsets, causal=True, return_lse=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([0, 50, 70, 120], [0, 3, 3, 40, 90]):
        fused = randn(lengths[-1], 3, 2, 64, dtype=backend.dtype, device=backend.device)
        offsets = torch.tensor(lengths, dtype=torch.int32, device=backend.device)
        assert_matches(compiled(fused, offsets), *fused.unbind(1), offsets, causal=True)


@pytest.mark.only_on("cuda-gpu", "triton-gpu")
def test_reduce_overhead_replays_it(backend):
    def step(q, k, v, key_end):
        return headlong.attention(q, k, v, causal=True, key_end=key_end, return_lse=True)

    # What mode="reduce-overhead" sets, without a pool of compiling processes.
    compiled = torch.compile(step, fullgraph=True, options={"triton.cudagraphs": True, "compile_threads": 1})
    all_lengths = [[1, 1], [17, 300], [300, 2], [129, 0], [64, 65]]
    for lengths in all_lengths:
        arguments = Case(str(lengths), 1, 300, {"key_end": lengths}).build(backend.device, backend.dtype)
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches(compiled(**arguments), **arguments, causal=True)
    assert len(backend.runs) < len(all_lengths)


def test_autocast_casts_q_k_and_v(backend):
    q, k, v = Case("autocast", 70, 90, batch=1, heads=(2, 1), dtype=torch.float32).build(backend.device).values()
    with torch.autocast(backend.device, backend.dtype):
        result = attend(q, k, v.to(backend.dtype), return_lse=True)
    assert_same_bits(result, attend(*(tensor.to(backend.dtype) for tensor in (q, k, v)), return_lse=True))
    assert_matches(result, *(tensor.to(backend.dtype) for tensor in (q, k, v)))
