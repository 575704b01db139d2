"""What the FP8 suites measure, and that nothing wrong gets a time."""

import sys
import types

import pytest
import torch

import headlong
from headlong._bench import bandwidth, candidates, fp8, fp8_error, problems, reference
from headlong._bench.candidates import Bound
from headlong._bench.fp8 import E4M3, E5M2, FP8_CANDIDATES, quantize
from headlong._bench.problems import Problem
from headlong._bench.reference import WholeError
from tests.bench.test_checks import CPU, PROBLEMS, exact
from tests.bench.test_step import ON_CPU, statuses

ON_GPU = ON_CPU._replace(device=torch.device("cuda"), dtype=torch.bfloat16)
each_problem = pytest.mark.parametrize("problem", PROBLEMS[:3], ids=lambda problem: problem.name)

pytestmark = pytest.mark.usefixtures("one_thread")


def uneven(problem):
    """Heads of unlike sizes, so that a scale in the wrong place shows."""
    inputs = problem.draw(CPU, torch.float32)
    for x in inputs[:3]:
        x *= torch.linspace(0.3, 1.5, x.shape[-2])[:, None]
    return inputs


def test_the_rows_on_a_gpu():
    long, others, _ = fp8.tables(ON_GPU)
    shapes = ["4x4k-32/8-128", "1x16k-32/8-128", "1x16k-16/8-256"]
    assert list(long.rows) == [f"fp8-{shape}-{pattern}" for pattern in ("causal", "full") for shape in shapes]
    assert list(others.rows) == [
        f"fp8-{shape}-causal" for shape in ("4x4k-32/8-64", "16x1k-32/8-128", "packed-32/8-128")
    ]
    rows = {row for table in fp8_error.tables(ON_GPU) for row in table.rows}
    for kind in ("ones", "random", "shifted"):
        assert {f"{kind}-1x128k-2/1-128-full-e4m3", f"{kind}-1x128k-2/1-128-full-e5m2"} <= rows


@each_problem
def test_a_back_end_runs_with_and_without_quantize_and_beside_its_base(problem):
    results = fp8._measure(problem, ON_CPU, 1, ["torch", "sdpa"])
    assert statuses(results) == {"torch": "ok", "torch-quantize": "ok", "torch-base": "ok", "sdpa": "unavailable"}
    # Only the output's rounding to bf16 is left if each has the reference for its own inputs.
    assert max(results[name].error for name in ("torch", "torch-quantize")) < 2**-7


def test_quantize_is_inside_the_timed_call(monkeypatch):
    inputs = uneven(PROBLEMS[0])
    bound = FP8_CANDIDATES["torch-quantize"](PROBLEMS[0], quantize(inputs, shared=False))
    seen = []
    monkeypatch.setattr(headlong, "quantize", lambda x, original=headlong.quantize: seen.append(x) or original(x))
    bound.call()
    assert list(map(id, seen)) == list(map(id, inputs[:3]))


def test_a_kernel_that_drops_the_scales_gets_no_time(monkeypatch):
    def faulty(problem, inputs):
        return Bound(lambda: headlong.attention(*(x.data for x in inputs.tensors), causal=True), precision=E4M3)

    monkeypatch.setitem(FP8_CANDIDATES, "fa3", faulty)
    assert statuses(fp8._measure(PROBLEMS[0], ON_CPU, 1, ["fa3"])) == {"fa3": "wrong"}


@each_problem
@pytest.mark.parametrize("per", ["head", "tensor", None])
def test_flash_attention_3_is_given_the_same_inputs(monkeypatch, problem, per):
    def function(q, k, v, causal, q_descale, k_descale, v_descale, cu_seqlens_q=None, **others):
        widened = []
        for x, descale in ((q, q_descale), (k, k_descale), (v, v_descale)):
            assert (x.dtype, descale.dtype) == (E4M3, torch.float32)
            assert descale.shape == (len(problem.lengths), problem.kv_heads)
            widened.append(x.float() * descale[-1].repeat_interleave(x.shape[-2] // problem.kv_heads)[:, None])
        return exact(problem._replace(causal=causal), inputs._make([*widened, cu_seqlens_q]))

    module = types.ModuleType("flash_attn_interface")
    module.flash_attn_func = module.flash_attn_varlen_func = function
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(candidates, "require_gpu", lambda q: None)
    inputs = uneven(problem)
    results = fp8_error._errors([(problem, inputs)], fp8_error.Method(E4M3, per, torch.float32), ["torch", "fa3"])
    assert all(result.value < 1e-3 for result in results.values()), results
    assert statuses(fp8_error._errors([(problem, inputs)], fp8_error.Method(E5M2), ["fa3"])) == {"fa3": "unavailable"}


@each_problem
@pytest.mark.parametrize("tokens", [512, 20])
def test_the_whole_error_is_relative_l2(monkeypatch, problem, tokens):
    monkeypatch.setattr(reference, "EVENLY_SAMPLED_TOKENS", tokens)
    inputs = uneven(problem)
    right, error_of = exact(problem, inputs), WholeError(problem, inputs)
    assert error_of(right) < 1e-6
    assert error_of(right * 0.97) == pytest.approx(0.03, rel=1e-4)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_a_mean_of_ones_that_stops_growing_shows(monkeypatch, dtype):
    def faulty(problem, inputs, out_dtype):
        q, _, v = inputs.tensors
        assert (v.data.dtype, v.scale, v.data.float().unique().tolist()) == (dtype, 1, [1])
        return Bound(lambda: q.dequantize() + 0.125)

    monkeypatch.setitem(FP8_CANDIDATES, "fa3", faulty)
    results = fp8_error._drawn("ones", PROBLEMS[1], dtype, ON_CPU, ["torch", "fa3"])
    assert [result.value for result in results.values()] == pytest.approx([0, 87.5], abs=1e-4)


def test_a_models_rows_give_the_median_and_the_worst_layer():
    layers = [Problem((64,), 4, 2, 32).draw(CPU, torch.float32) for _ in range(3)]
    layers[1].k[0, :, 0, 0] += 100  # an outlier channel
    tables = fp8_error.model_tables(ON_CPU._replace(activations={64: lambda: layers}))
    found = {row.removeprefix("model-1x64-"): run(["torch"]) for table in tables for row, run in table.rows.items()}
    assert found["arithmetic-worst"]["torch"].value < 0.4  # bf16's rounding
    calm, wild, _ = found["e4m3-per-head-median"]["torch"].samples
    assert 2 < calm == found["e4m3-per-head-median"]["torch"].value < wild
    assert found["e4m3-per-head-worst"]["torch"].value == wild
    assert found["e5m2-per-head-median"]["torch"].value > 1.5 * calm
    assert found["e4m3-per-tensor-worst"]["torch-base"].value < 0.01
    k = layers[1].k
    assert found["outliers-worst"]["k"].value == pytest.approx(float(k.max() / k.square().mean().sqrt()))


@pytest.mark.parametrize("per", ["head", "tensor"])
def test_quantize_is_checked_and_counts_one_read(monkeypatch, per):
    monkeypatch.setattr(problems, "MAX_COPIES", 2)
    work = bandwidth.quantization(uneven(PROBLEMS[0]), per)
    assert work.moved == 2 * 70 * 4 * 32 * (4 + 1)
    data, scale = work.bind().call()
    assert work.check((data, scale)) > 0
    for wrong in ((data, 2 * scale), (data.float().roll(1, 1), scale)):
        with pytest.raises(reference.WrongOutput):
            work.check(wrong)
