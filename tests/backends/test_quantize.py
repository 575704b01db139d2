"""`quantize` on every back end."""

import math

import pytest
import torch

import headlong
from tests.backends.forward.test_graphs import capture
from tests.fp8_inputs import E4M3, E5M2, assert_same_results
from tests.inputs import poison, randn, relayout
from tests.oracle import assert_same_bits

each_format = pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=["e4m3", "e5m2"])
each_per = pytest.mark.parametrize("per", ["head", "tensor"])


def assert_quantized(result, x, fp8=E4M3, per="head"):
    """The right bits, worked out on the CPU."""
    assert (result.data.dtype, result.data.device, result.scale.device) == (fp8, x.device, x.device)
    assert result.data.is_contiguous()
    x, most = x.cpu().double(), torch.finfo(fp8).max
    sizes = torch.where(x.isfinite(), x.abs(), 0)
    largest = torch.stack([head.max() for head in sizes.unbind(-2)])[:, None] if per == "head" else sizes.max()
    scale = torch.where(largest == 0, 1, (largest / most).clamp(min=2.0**-126)).float()
    assert_same_bits(result.scale.cpu(), scale)
    expected = (x / scale).float().clamp(-most, most).to(fp8).float()
    torch.testing.assert_close(result.data.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


def check_quantize(x, fp8=E4M3, per="head"):
    poison(x.device)
    result = headlong.quantize(x, fp8, per=per)
    assert_quantized(result, x, fp8, per)
    return result


def draw(backend, *shape, dtype=None):
    """Each head has its own size."""
    x = randn(*shape) * 3.0 ** torch.arange(shape[-2])[:, None]
    return x.to(backend.device, dtype or backend.dtype)


@each_format
@each_per
def test_it_rounds_to_nearest_and_fills_the_range(backend, fp8, per):
    x = draw(backend, 2, 67, 5, 64)
    result = check_quantize(x, fp8, per)
    info = torch.finfo(fp8)
    assert result.data.float().abs().max() == info.max
    bound = x.float().abs().maximum(result.scale * info.smallest_normal) * info.eps / 2
    assert ((result.dequantize() - x).abs() <= bound * (1 + 2**-16)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_each_dtype(backend, dtype):
    check_quantize(draw(backend, 131, 3, 32, dtype=dtype))


@each_per
@pytest.mark.parametrize("layout", ["transposed", "length_first", "fused", "padded"])
def test_the_gaps_between_rows_do_not_count(backend, layout, per):
    x = relayout(draw(backend, 2, 19, 3, 64), layout)
    x._base.nan_to_num_(60000)
    check_quantize(x, per=per)


@pytest.mark.not_on("cuda")
@each_per
@pytest.mark.parametrize("layout", ["odd_rows", "unaligned", "every_other"])
def test_unaligned_layouts(backend, layout, per):
    x = relayout(draw(backend, 2, 19, 3, 21), layout)
    x._base.nan_to_num_(60000)
    check_quantize(x, per=per)


def test_other_ranks(backend):
    check_quantize(draw(backend, 3, 16))
    check_quantize(draw(backend, 2, 3, 2, 5, 4, 16))
    check_quantize(draw(backend, 1, 1, 3, 16).expand(4, 9, 3, 16))
    check_quantize(draw(backend, 1, 1000)[0], per="tensor")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_some_back_end_takes_any_tensor(device):
    x = randn(3, 3, 3, 3, 3, 7, device=device)
    for view in (x[:2, :2, :2, :2, :2, ::2], x.permute(5, 3, 1, 0, 2, 4), x.double()):
        check_quantize(view)
    for _ in range(2):  # the second call may come from the launch cache
        for view in (x[0, 0, 0, 0, 0, 0], x[0, 0, 0]):
            check_quantize(view, per="tensor")
    assert_quantized(headlong.quantize(torch._neg_view(x)), -x)


@each_format
@each_per
def test_zeros_get_the_scale_1(backend, fp8, per):
    x = draw(backend, 9, 3, 16)
    x[:, 1 if per == "head" else slice(None)] = 0
    result = check_quantize(x, fp8, per)
    assert (result.scale[1] if per == "head" else result.scale) == 1


@each_format
def test_infinity_saturates_and_nan_stays_and_neither_sets_a_scale(backend, fp8):
    x = draw(backend, 9, 3, 16)
    x[2, 0, 3], x[4, 0, 0], x[8, 1, 15], x[:, 2] = math.inf, -math.inf, math.nan, math.nan
    result = check_quantize(x, fp8)
    data, largest = result.data.float(), torch.finfo(fp8).max
    assert (data[2, 0, 3], data[4, 0, 0], result.scale[2]) == (largest, -largest, 1)
    assert data.isnan().equal(x.isnan())


@each_format
def test_the_smallest_and_largest_numbers(backend, fp8):
    x = randn(9, 4, 16).clamp(-1, 1) * torch.tensor([2.0**-120, 2.0**-140, 2.0**127, 1])[:, None]
    assert check_quantize(x.to(backend.device), fp8).dequantize().isfinite().all()


@each_per
@pytest.mark.parametrize("shape", [(0, 5, 3, 16), (2, 0, 3, 16), (0, 3, 16), (5, 0, 16), (5, 3, 0)], ids=str)
def test_empty_tensors_get_the_scale_1(backend, shape, per):
    poison(backend.device)
    x = torch.empty(shape, dtype=backend.dtype, device=backend.device)
    result = headlong.quantize(x, per=per)
    assert "kernel: none" in str(headlong.explain(headlong.quantize, x, per=per))
    backend.must_run = False
    assert (result.data.shape, result.data.dtype, result.dequantize().shape) == (shape, E4M3, shape)
    assert_same_bits(result.scale.cpu(), torch.ones((shape[-2], 1) if per == "head" else ()))


@pytest.mark.only_on("gpu")
@each_per
def test_the_largest_number_is_found_anywhere_in_a_large_tensor(backend, per):
    x = draw(backend, 3, 2051, 8, 128)
    for step, place in enumerate([(2, 2050, 7, 127), (0, 0, 0, 0), (1, 1025, 3, 64)]):
        changed = x.clone()
        changed[place] = -30000 / (step + 1)
        check_quantize(changed, per=per)


@pytest.mark.only_on("gpu")
@each_per
def test_a_graph_follows_its_input(backend, per):
    x = draw(backend, 2, 300, 4, 64)
    graph, result = capture(lambda: headlong.quantize(x, per=per))
    for factor in (0.01, -7, 0):
        x.mul_(factor)
        graph.replay()
        assert_quantized(result, x, per=per)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow_to_interpret
@each_per
def test_one_compiled_graph_serves_every_length(backend, per):
    compiled = torch.compile(headlong.quantize, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, tokens in enumerate((7, 130)):
        x = draw(backend, tokens, 3, 16)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same_results(compiled(x, E5M2, per=per), check_quantize(x, E5M2, per))
