"""Calls with FP8 as PyTorch ops, under compilers, autograd and autocast, in `explain` and as repeats."""

import pytest
import torch

import headlong
from headlong import Quantized
from headlong._backends.torch import forward, quantize
from headlong._core.calls import Repeat
from tests.fp8_inputs import E4M3, E5M2, FP8Case, assert_same_results
from tests.inputs import attend, indices, randn
from tests.ops.test_library import ops_called
from tests.ops.test_repeats import addresses, repeats  # noqa: F401
from tests.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler", "one_thread")

SMALL = {"dims": (8, 6), "dtype": torch.float32}
CASES = [
    FP8Case("dense", 5, 9, {"causal": True, "return_lse": True}, scales=("number", "head", "sequence"), **SMALL),
    FP8Case("packed", [5, 3], [9, 7], {"out_dtype": E5M2}, scales="sequence", out_scale=("number", 0.5), **SMALL),
    FP8Case("wide_queries", 5, 9, formats=(None, E5M2), scales=None, **SMALL),
]


def assert_opcheck_passes(function, **options):
    ((operator, values),) = ops_called(function)
    assert set(torch.library.opcheck(operator, values, **options).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", CASES[:2], ids=lambda case: case.name)
def test_opcheck_attention(case):
    arguments = case.build()
    # PyTorch's check of the schema compares the inputs with arithmetic, which FP8 does not have.
    checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"
    assert_opcheck_passes(lambda: attend(**arguments), test_utils=checks)


@pytest.mark.parametrize("per", ["head", "tensor"])
def test_opcheck_quantize(per):
    assert_opcheck_passes(lambda: headlong.quantize(randn(2, 3, 5, 8).transpose(1, 2), per=per))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_quantized_arguments_and_results_compile(case):
    arguments = case.build()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_results(compiled(**arguments), attend(**arguments))


def test_a_compiled_call_follows_a_scale_that_is_a_number():
    q, k, v = CASES[0].build()["q"], *[randn(2, 9, 2, 8, dtype=E4M3)] * 2
    compiled = torch.compile(headlong.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for scale in (0.5, -0.25):
        assert_same_bits(compiled(q, k, Quantized(v, scale)), headlong.attention(q, k, Quantized(v, scale)))


def test_the_other_functions_compile_with_fp8_tokens():
    def layer(q, k, cache, lengths, offsets):
        rotated, _ = headlong.qk_norm_rope(q, k.data, rope=rope)
        headlong.store_kv(k.data, k.data, *cache, torch.arange(5))
        stepped = headlong.attention_step(q, k, k, *cache, lengths, cu_seqlens_q=offsets)
        return rotated, stepped, headlong.paged_attention(q, *cache, lengths, cu_seqlens_q=offsets)

    def run(function):
        cache = [torch.zeros(2, 9, 2, 8) for _ in range(2)]
        return *function(q, k, cache, indices([7, 4]), indices([0, 2, 5])), *cache

    rope = headlong.Rope.build(8, 5)
    q, k = headlong.quantize(randn(5, 4, 8)), Quantized(randn(5, 2, 8, dtype=E5M2), randn(2, 1, 2, 1))
    assert_same_bits(run(torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")), run(layer))


def test_no_gradient_is_recorded():
    q, k, v = (randn(2, 5, 2, 8, seed=seed).requires_grad_() for seed in range(3))
    with torch.no_grad():
        tensors = [headlong.quantize(tensor) for tensor in (q, k, v)]
        expected = headlong.attention(*tensors)
        assert not headlong.attention(q, *tensors[1:], sinks=torch.ones(2, requires_grad=True)).requires_grad
    out = headlong.attention(*(Quantized(one.data, torch.nn.Parameter(one.scale)) for one in tensors))
    assert not out.requires_grad
    assert_same_bits(out, expected)


def test_the_op_itself_refuses_a_backward_pass():
    ((operator, (q, *others)),) = ops_called(lambda: attend(**CASES[2].build()))
    out, _ = operator(q.requires_grad_(), *others)
    with pytest.raises(NotImplementedError, match="FP8 has no gradients"):
        out.sum().backward()


def test_autocast_casts_only_what_is_not_fp8():
    q, k, v = CASES[2].build().values()
    with torch.autocast("cpu", torch.float16):
        out, quantized = headlong.attention(q, k, v), headlong.quantize(q)
        assert "copies: q, cast by autocast\n" in str(headlong.explain(headlong.attention, q, k, v))
        assert "copies: none" in str(headlong.explain(headlong.attention, quantized, k, v))
    assert_same_results((out, quantized), (headlong.attention(q.half(), k, v), headlong.quantize(q)))


def test_explain_names_the_copies_of_fp8_tokens_and_runs_nothing(monkeypatch):
    k, cache = headlong.quantize(randn(5, 2, 8)), torch.zeros(2, 9, 2, 8)
    monkeypatch.setattr("headlong._ops.dtypes._dequantize", None)
    monkeypatch.setattr(quantize, "run", None)
    explanation = headlong.explain(headlong.store_kv, k, k.data.float(), cache, cache.clone(), torch.arange(5))
    assert "copies: k, to fp32, since a new token is FP8\n" in str(explanation)
    assert headlong.explain(headlong.quantize, cache, per="tensor").backend == "torch"


def test_the_meta_device():
    x = headlong.quantize(torch.empty(2, 5, 4, 8, device="meta"))
    out = headlong.attention(x, x, x)
    assert (x.scale.shape, out.shape, out.dtype) == ((4, 1), (2, 5, 4, 8), torch.bfloat16)


def test_a_repeat_takes_its_own_scales_and_gives_a_quantized(repeats, monkeypatch):  # noqa: F811
    def run(call, out, lse):
        return Repeat([call.q, call.k, call.scales.k.tensor, call.scales.out.tensor, out], repeats.append)

    monkeypatch.setattr(forward, "run", run)
    for q_scale in (0.5, 0.25, 0.5):
        q, k = Quantized(randn(2, 5, 2, 8, dtype=E4M3), q_scale), Quantized(randn(2, 5, 2, 8, dtype=E4M3), randn(2, 1))
        out_scale = torch.ones(())
        out = headlong.attention(q, k, k.data, out_dtype=E5M2, out_scale=out_scale)
    assert repeats == [addresses(q.data, k.data, k.scale, out_scale, out.data)]
    assert (out.data.dtype, out.data.shape) == (E5M2, q.data.shape)
    assert out.scale is out_scale


@pytest.mark.parametrize(("shape", "per"), [((5, 2, 8), "head"), ((5, 2, 8), "tensor"), ((), "tensor")], ids=str)
def test_quantize_repeats(repeats, monkeypatch, shape, per):  # noqa: F811
    monkeypatch.setattr(quantize, "run", lambda call, *outputs: Repeat([call.x, *outputs], repeats.append))
    for dtype in (E4M3, E5M2, E4M3):
        x = torch.ones(shape)
        result = headlong.quantize(x, dtype, per=per)
    assert repeats == [addresses(x, result.data, result.scale)]
    assert (result.data.shape, result.data.dtype) == (shape, E4M3)
    assert result.scale.shape == ((2, 1) if per == "head" else ())
