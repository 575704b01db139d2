"""Scales are read on the device, each time: in a CUDA graph, in a repeated call and under `torch.compile`."""

import pytest
import torch

import headlong
from tests.backends.forward.test_graphs import capture
from tests.fp8_inputs import E4M3, FP8Case, assert_same_results, check_fp8
from tests.fp8_oracle import assert_fp8_matches
from tests.inputs import Case, attend
from tests.oracle import bits

TO_FP8 = {"causal": True, "out_dtype": E4M3}
CASES = [
    FP8Case("dense", 300, 400, {"causal": True, "key_end": [400, 333]}, scales=("one", "head", "sequence")),
    FP8Case("packed", [130, 70, 100], None, TO_FP8, scales="sequence", out_scale=("head", 0.02)),
]


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_graph_follows_its_scales(backend, case):
    arguments = case.build(backend.device, backend.dtype) | {"return_lse": True}
    graph, result = capture(lambda: attend(**arguments))
    for factors in ((2, 1, 1, 1), (1, -0.3, 1, 0.5), (0.7, 1, -3, 4)):
        for name, factor in zip("qkv", factors, strict=False):
            arguments[name].scale.mul_(factor)
        if case.packed:
            arguments["out_scale"].mul_(factors[3])
            arguments["cu_seqlens_q"][1] -= 31
        else:
            arguments["key_end"] -= 70
        bits(result[0].data).fill_(-1 if result[0].data.dtype is not E4M3 else 255)
        graph.replay()
        assert_fp8_matches(result, backend.name, **arguments)


@pytest.mark.only_on("gpu")
def test_a_graph_quantises_and_attends(backend):
    inputs = list(Case("layer", 130).build(backend.device, backend.dtype).values())

    def layer():
        quantized = [headlong.quantize(tensor) for tensor in inputs]
        return quantized, headlong.attention(*quantized, causal=True)

    graph, (quantized, out) = capture(layer)
    for factor in (0.1, -20):
        for tensor in inputs[1:]:
            tensor.mul_(factor)
        graph.replay()
        assert_fp8_matches(out, backend.name, *quantized, causal=True)
        assert_same_results(out, layer()[1])


@pytest.mark.only_on("gpu")
@pytest.mark.slow_to_compile
def test_a_repeated_call_reads_its_own_scales(backend):
    for name in ("first", "second"):
        for signs in ((1, 1, 1), (1, -1, 2)):
            for scales in ("head", "number"):
                case = FP8Case(name, 70, 90, TO_FP8, scales=scales, signs=signs, out_scale=(scales, 0.01 * signs[2]))
                check_fp8(backend, **case.build(backend.device))


@pytest.mark.only_on("gpu")
@pytest.mark.slow_to_compile
def test_scales_that_were_one_tensor_may_part(backend):
    q, k, v = FP8Case("twins", 70, 90, heads=(2, 2)).build(backend.device).values()
    for owners in ((q, q, q), (k, k, k), (q, k, k), (q, k, v), (v, k, v)):
        check_fp8(backend, *(headlong.Quantized(x.data, y.scale) for x, y in zip((q, k, v), owners, strict=True)))


@pytest.mark.slow_to_interpret
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow_to_compile
def test_one_compiled_graph_serves_every_length(backend):
    def layer(q, k, v, out_scale):  # [B, H, S, D], as models hold them
        q, k, v = (headlong.quantize(tensor.transpose(1, 2)) for tensor in (q, k, v))
        return headlong.attention(q, k, v, causal=True, out_dtype=E4M3, out_scale=out_scale, return_lse=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, (batch, queries, keys) in enumerate([(3, 70, 90), (2, 77, 130)]):
        case = Case("layer", queries, keys, batch=batch, heads=(12, 6), layout="transposed")
        inputs = [tensor.transpose(1, 2) for tensor in case.build(backend.device, backend.dtype).values()]
        out_scale = torch.full((12, 1), 0.01 + step, device=backend.device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            result = compiled(*inputs, out_scale)
        assert backend.runs[8 * step :] == ["quantize"] * 3 + ["forward"]
        assert_same_results(result, layer(*inputs, out_scale))


@pytest.mark.slow_to_interpret
def test_autocast_leaves_fp8_alone(backend):
    arguments = FP8Case("autocast", 70, 90).build(backend.device) | {"return_lse": True}
    with torch.autocast(backend.device, torch.float16):
        result = attend(**arguments)
    assert_same_results(result, check_fp8(backend, **arguments))
