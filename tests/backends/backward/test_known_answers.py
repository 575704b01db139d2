"""Inputs whose gradients attention libraries have got wrong, most with an answer that can be worked out on paper."""

import math

import pytest
import torch

import headlong
from tests.backends.forward.test_known_answers import ODD_DIMS
from tests.gradients import check_autograd, check_backward, through_autograd, trainable, upstream
from tests.inputs import Case, attend, poison, randn, relayout
from tests.oracle import assert_gradients_match, assert_same_bits


def with_equal_weights(backend, queries, values, **options):
    """dq and dv for q = 0, k = v and a `dout` of ones, each as one number a row."""
    v = torch.tensor(values).to(backend.device, backend.dtype)[None, :, None, None].repeat(1, 1, 1, 64)
    q = v.new_zeros(1, queries, 1, 64)
    _, gradients = through_autograd({"q": q, "k": v, "v": v} | options, torch.ones_like(q), poisoned=True)
    assert not gradients["k"].any()
    assert all((gradient == gradient[..., :1]).all() for gradient in gradients.values())
    return gradients["q"][0, :, 0, 0].tolist(), gradients["v"][0, :, 0, 0].tolist()


@pytest.mark.parametrize("queries", [5, 300])
def test_rows_that_see_nothing_add_nothing(backend, queries):
    dq, dv = with_equal_weights(backend, queries, [1, 2], causal=True)
    assert dq == [0] * (queries - 1) + [2]  # scale × 64 × the variance of the values
    assert dv == [1.5, 0.5]


def test_each_key_gets_the_queries_whose_window_holds_it(backend):
    _, dv = with_equal_weights(backend, 13, range(16), causal=True, window=4)
    assert dv == [0.25, 0.5, 0.75] + [1] * 10 + [0.75, 0.5, 0.25]
    _, dv = with_equal_weights(backend, 2, range(5), causal=True, q_offset=0)
    assert dv == [1.5, 0.5, 0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_huge_score_gets_the_weight_one(backend, dtype):
    value = 33280 if dtype == torch.float16 else 133120
    q = torch.full((1, 1, 1, 64), value, dtype=dtype, device=backend.device)
    dout = randn(1, 1, 1, 64, dtype=dtype, device=backend.device)
    for keys, scale in ((1, 0.125), (1, 0.0), (1, -0.125), (140, 0.125), (140, -0.125)):
        k = (q * (0.5 if scale > 0 else 1.5)).repeat(1, keys, 1, 1)
        k[:, -1:] = q  # by far the highest score
        _, gradients = through_autograd({"q": q, "k": k, "v": k, "scale": scale}, dout)
        torch.testing.assert_close(gradients["v"][:, -1:], dout, rtol=2**-22, atol=0)
        assert not gradients["v"][:, :-1].any()
        # These are 0 but for the rounding of dout·out.
        bound = 2**-21 * dout.double().abs().sum() * value * abs(scale) * value
        assert gradients["q"].abs().max() <= bound
        assert gradients["k"].abs().max() <= bound


def test_a_bias_of_minus_infinity_hides_keys_and_rows(backend):
    case = Case("hidden", 40, 70, {"bias": (1, 2, 40, 70)}, batch=1, heads=(2, 1))
    arguments = case.build(backend.device, backend.dtype)
    arguments["bias"][:, :, 7] = arguments["bias"][..., 3:66] = -math.inf
    gradients = check_autograd(arguments, with_dlse=True)
    assert not gradients["bias"][arguments["bias"].isinf()].any()


@pytest.mark.not_on("interpreter")
@pytest.mark.parametrize("shape", [(), (2, 40, 1)], ids=["one_value", "of_rows"])
def test_a_bias_that_a_row_s_keys_share_matters_only_to_its_lse_and_sink(backend, shape):
    case = Case("shared", 40, 30, {"causal": True, "bias": shape, "sinks": (2,)}, heads=(2, 1))
    arguments = case.build(backend.device, backend.dtype)
    check_autograd(arguments, with_dlse=True)
    del arguments["sinks"]
    check_autograd(arguments, with_dlse=True)
    assert not check_autograd(arguments)["bias"].any()


def test_a_sink_of_minus_infinity_is_no_sink(backend):
    case = Case("no_sink", 40, 30, {"causal": True, "sinks": (2,)}, batch=1, heads=(2, 1))
    arguments = case.build(backend.device, backend.dtype)
    arguments["sinks"][0] = -math.inf
    assert check_autograd(arguments, with_dlse=True)["sinks"][0] == 0


def test_a_gradient_from_the_lse_alone(backend):
    case = Case("lse", 40, 70, {"causal": True, "sinks": (2,)}, batch=1, heads=(2, 1))
    arguments = case.build(backend.device, backend.dtype)
    leaves = trainable(arguments)
    out, lse = attend(**arguments | leaves, return_lse=True)
    lse.sum().backward()
    gradients = {name: leaf.grad for name, leaf in leaves.items()}
    assert_gradients_match(gradients, torch.zeros_like(out), **arguments, dlse=torch.ones_like(lse))
    assert not gradients["v"].any()


def test_one_tensor_as_q_k_and_v(backend):
    x = randn(1, 40, 2, 64, dtype=backend.dtype, device=backend.device) / 2
    arguments = {"q": x, "k": x, "v": x, "causal": True, "deterministic": True}
    apart = check_autograd(arguments)
    leaf = x.clone().requires_grad_()
    attend(leaf, leaf, leaf, causal=True, deterministic=True).backward(upstream(arguments)[0])
    assert_same_bits(leaf.grad, apart["q"] + apart["k"] + apart["v"])


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("packed", [False, True])
def test_odd_gradients(backend, packed):
    case = Case("odd", [30, 7] if packed else 37, None, {"causal": True}, heads=(2, 1))
    arguments = case.build(backend.device, backend.dtype) | {"deterministic": True}
    dout, dlse = upstream(arguments, with_dlse=True)
    out, lse = attend(**arguments, return_lse=True)

    def backward(dout, out, lse, dlse):
        poison(backend.device)
        return headlong.attention_backward(dout, out=out, lse=lse, dlse=dlse, **arguments)

    expected = backward(dout, out, lse, dlse)
    assert_gradients_match(expected, dout, **arguments, dlse=dlse)
    for layout in ("transposed", "fused", "unaligned", "every_other"):
        rows = (relayout(tensor[..., None], layout)[..., 0] for tensor in (lse, dlse))
        assert_same_bits(backward(relayout(dout, layout), relayout(out, layout), *rows), expected)

    leaves = trainable(arguments)
    sum(result.sum() for result in attend(**arguments | leaves, return_lse=True)).backward()  # all strides are 0
    expected = backward(torch.ones_like(out), out, lse, torch.ones_like(lse))
    assert_same_bits(tuple(leaf.grad for leaf in leaves.values()), expected)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize(
    "case",
    [Case(f"{d}_{dv}", 70, 135, {"causal": True}, 1, (2, 1), (d, dv), layout="padded") for d, dv in ODD_DIMS],
    ids=lambda case: case.name,
)
def test_odd_head_dims_in_a_wider_buffer(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    dout = relayout(upstream(arguments)[0], "padded")
    assert_gradients_match(through_autograd(arguments, dout, poisoned=True)[1], dout, **arguments)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("queries", [1, 5, pytest.param(130, marks=pytest.mark.not_on("interpreter"))])
def test_odd_groups(backend, queries):
    for heads in ((9, 3), (40, 8), (12, 2), (28, 4), (64, 4), (71, 1)):
        case = Case("groups", queries, queries + 9, {"causal": True}, batch=1, heads=heads)
        check_backward(case.build(backend.device, backend.dtype))


@pytest.mark.slow_to_interpret
def test_one_shape_never_gets_a_stale_kernel(backend):
    usual = backend.dtype
    steps = [(usual, "contiguous"), (usual, "fused"), (torch.float16, "contiguous"), (usual, "unaligned")]
    alive = []  # so that each step has new addresses too
    for step, (dtype, layout) in enumerate([*steps, (usual, "transposed"), steps[0]]):
        case = Case(f"step_{step}", 70, None, {"causal": True}, batch=1, heads=(2, 2), layout=layout)
        alive.append(case.build(backend.device, dtype))
        check_autograd(alive[-1])
    # The same addresses and strides with other options.
    check_autograd(alive[-1], with_dlse=True)
    check_autograd(alive[-1] | {"causal": False, "scale": 0.05})
    check_autograd(alive[-1] | {"k": alive[-1]["v"], "window": 9})
