"""Bad FP8 arguments are refused before anything runs."""

import math

import pytest
import torch
from torch import ones, zeros

import headlong
from headlong import Quantized
from tests.fp8_inputs import E4M3, E5M2
from tests.ops import test_errors
from tests.ops.refusals import assert_refused
from tests.ops.test_errors import FP8


def in_fp8(arguments):
    return {name: value.to(E4M3) if name in ("q", "k", "v") else value for name, value in arguments.items()}


def learned(tensor):
    return tensor.clone().requires_grad_()


DENSE, PACKED, PAGED, STORE = (in_fp8(getattr(test_errors, name)) for name in ("DENSE", "PACKED", "PAGED", "STORE"))
STEP = PAGED | {"k": STORE["k"], "v": STORE["v"]}
ROTATE = {"q": DENSE["q"], "k": STORE["k"], "rope": headlong.Rope.build(8, 5)}
TO_FP8 = {"out_dtype": E4M3}
NEEDS_GRADIENT = "needs a gradient, and calls with FP8 record none; detach it"


def scale_rows(good, name):
    """The input has 2 sequences."""
    data, heads = good[name], good[name].shape[-2]
    shapes = [(heads,), (2, heads), (1, heads), (heads, 2), (3, 1, heads, 1), (1, 1, heads, 1), (2, 5, heads, 1), (0,)]
    wanted = f"it must be one value, [heads, 1] or [batch, 1, heads, 1], here [{heads}, 1] or [2, 1, {heads}, 1]"
    return [
        *(
            ({name: Quantized(data, ones(shape))}, ValueError, f"{name}.scale has shape {list(shape)}; {wanted}")
            for shape in shapes
        ),
        ({name: Quantized(data, ones(1).half())}, TypeError, f"{name}.scale has dtype torch.float16; ...float32"),
        ({name: Quantized(data, ones(1, device="meta"))}, ValueError, f"{name}.scale is on meta"),
        ({name: Quantized(data, None)}, TypeError, f"{name}.scale has type NoneType; it must be a number, or an fp32"),
        ({name: Quantized(data, math.nan)}, ValueError, f"{name}.scale is nan"),
        ({name: Quantized(data.float(), 1)}, TypeError, f"{name}.data has dtype torch.float32; ...float8_e5m2"),
        ({name: learned(data)}, ValueError, f"{name} needs a gradient"),
        ({name: Quantized(learned(data), 2)}, ValueError, f"{name} needs a gradient"),
    ]


def attention_rows(good):
    q, k, v = (good[name].float() for name in "qkv")
    mix = "for FP8, k and v must have the same FP8 dtype, and q may have any but torch.float64"
    return [
        *scale_rows(good, "q"),
        *scale_rows(good, "v"),
        ({"k": Quantized(good["k"], ones(4, 1))}, ValueError, "k.scale has shape [4, 1]; ...here [2, 1] or"),
        ({"v": v.to(E5M2)}, TypeError, f"torch.float8_e4m3fn and torch.float8_e5m2; {mix}"),
        ({"v": v}, TypeError, mix),
        ({"k": k}, TypeError, mix),
        ({"k": k, "v": v}, TypeError, mix),
        ({"q": q.double()}, TypeError, mix),
        ({"q": learned(q)}, ValueError, f"q {NEEDS_GRADIENT}"),
        ({"sinks": learned(ones(4))}, ValueError, f"sinks {NEEDS_GRADIENT}"),
        (TO_FP8 | {"q": q, "k": learned(k), "v": v}, ValueError, f"k {NEEDS_GRADIENT}"),
        (TO_FP8 | {"q": q.double(), "k": k.double(), "v": v.double()}, TypeError, "out_dtype is ...for torch.float64"),
        ({"out_dtype": torch.float64}, TypeError, "out_dtype is torch.float64; ...torch.float8_e5m2"),
        ({"out_scale": 2.0}, ValueError, "out_scale is given; ...for torch.bfloat16 output it must be None"),
        (TO_FP8 | {"out_scale": 0}, ValueError, "out_scale is 0.0; ...must not be 0"),
        (TO_FP8 | {"out_scale": ones(2, 1)}, ValueError, "out_scale has shape [2, 1]; ...here [4, 1] or [2, 1, 4, 1]"),
    ]


# fmt: off
TABLES = [
    (headlong.attention, DENSE,
     [*attention_rows(DENSE), ({"bias": learned(ones(7))}, ValueError, f"bias {NEEDS_GRADIENT}")]),
    (headlong.varlen_attention, PACKED, attention_rows(PACKED)),
    (headlong.attention_backward, test_errors.BACKWARD, [
        (DENSE, TypeError, "q has dtype torch.float8_e4m3fn; FP8 is for inference"),
        ({"v": Quantized(DENSE["v"], 2)}, TypeError, "v has dtype torch.float8_e4m3fn; FP8 is for inference"),
        ({"grad_dtype": E4M3}, TypeError, "grad_dtype is torch.float8_e4m3fn"),
    ]),
    (headlong.paged_attention, PAGED | FP8, [
        *scale_rows(PAGED, "q"),
        ({name: pool.double() for name, pool in FP8.items()}, TypeError, "k_cache has dtype torch.float64; under"),
        (TO_FP8, TypeError, "out_dtype is torch.float8_e4m3fn; ...it must be torch.bfloat16, torch.float16 or"),
        ({"out": zeros(2, 5, 4, 6).to(E4M3)}, TypeError, "out has dtype torch.float8_e4m3fn"),
    ]),
    (headlong.attention_step, STEP, [
        *scale_rows(STEP, "k"),
        ({"v": STEP["v"].double()}, TypeError, "v has dtype torch.float64; beside FP8"),
    ]),
    (headlong.store_kv, STORE, [
        *scale_rows(STORE, "v"),
        ({"k": STORE["k"].double()}, TypeError, "k has dtype torch.float64; beside FP8"),
        ({"k": Quantized(STORE["k"][0], ones(5, 1, 2, 1)), "v": STORE["v"][0], "slots": torch.arange(5)}, ValueError,
         "k.scale has shape [5, 1, 2, 1]; ...for packed tokens"),
    ]),
    (headlong.qk_norm_rope, ROTATE, [
        *scale_rows(ROTATE, "q"),
        ({"norm": headlong.QKNorm(ones(8), learned(ones(8)))}, ValueError, f"norm.k_weight {NEEDS_GRADIENT}"),
    ]),
    (headlong.quantize, {"x": zeros(5, 2, 8)}, [
        ({"x": [1.0]}, TypeError, "x has type list; it must be a tensor"),
        ({"x": DENSE["q"]}, TypeError, "x has dtype torch.float8_e4m3fn"),
        ({"x": zeros(5, 2, 8).int()}, TypeError, "x has dtype torch.int32"),
        ({"x": zeros(8)}, ValueError, "x has shape [8]; with per='head' it must be [..., heads, head_dim]"),
        ({"x": learned(zeros(5, 2, 8))}, ValueError, f"x {NEEDS_GRADIENT}"),
        ({"dtype": torch.int8}, TypeError, "dtype is torch.int8; it must be torch.float8_e4m3fn or torch.float8_e5m2"),
        ({"dtype": "e4m3"}, TypeError, "dtype is 'e4m3'"),
        ({"per": "token"}, ValueError, "per is 'token'; it must be 'head' or 'tensor'"),
    ]),
]
# fmt: on


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        pytest.param(function, good | changes, error, message, id=f"{function.__name__}-{'-'.join(changes)}")
        for function, good, rows in TABLES
        for changes, error, message in rows
    ],
)
def test_refused(monkeypatch, function, arguments, error, message):
    assert_refused(monkeypatch, function, arguments, error, message)


def test_an_output_scale_that_holds_a_zero_is_refused():
    with pytest.raises(ValueError, match=r"out_scale\[2, 0\] is 0; it must be other than 0"):
        headlong.attention(**DENSE, **TO_FP8, out_scale=torch.tensor([[1.0], [1], [0], [1]]))
