"""Bad arguments of `qk_norm_rope`, `attention_step` and `Rope.build`, in the form of those in test_errors.py."""

import inspect
import math

import pytest
import torch
from torch import ones, zeros

import headlong
from headlong import QKNorm, Quantized, Rope
from tests.inputs import indices
from tests.ops.refusals import assert_refused
from tests.ops.test_errors import CACHES, FP8, PAGED, PAGED_ONLY, STORE, huge

WEIGHT, TABLE = ones(8), ones(9, 4)
ROTATE = {"q": PAGED["q"], "k": STORE["k"], "norm": QKNorm(WEIGHT, WEIGHT), "rope": Rope(TABLE, TABLE)}
STEP = PAGED | {"k": STORE["k"], "v": STORE["v"]}

# fmt: off
ROTATIONS = [
    ({"norm": (WEIGHT, WEIGHT)}, TypeError, "norm has type tuple; it must be a headlong.QKNorm or None"),
    ({"norm": QKNorm(WEIGHT, None)}, TypeError, "norm.k_weight has type NoneType; it must be a tensor"),
    ({"norm": QKNorm(WEIGHT, WEIGHT.half())}, TypeError, "norm.k_weight has dtype torch.float16; ...torch.float32"),
    ({"norm": QKNorm(ones(32), WEIGHT)}, ValueError, "norm.q_weight has shape [32]; it must be [head_dim], here [8]"),
    ({"norm": QKNorm(WEIGHT, ones(2, 8))}, ValueError, "norm.k_weight has shape [2, 8]"),
    ({"norm": QKNorm(WEIGHT.to("meta"), WEIGHT)}, ValueError, "norm.q_weight is on meta; it must be on cpu"),
    ({"norm": QKNorm(WEIGHT, WEIGHT, -1e-6)}, ValueError, "norm.eps is -1e-06; it must be from 0"),
    ({"norm": QKNorm(WEIGHT, WEIGHT, None)}, TypeError, "norm.eps has type NoneType; it must be a number"),
    ({"norm": QKNorm(WEIGHT, WEIGHT, 0, math.nan)}, ValueError, "norm.weight_offset is nan"),
    ({"rope": (TABLE, TABLE)}, TypeError, "rope has type tuple; it must be a headlong.Rope or None"),
    ({"rope": Rope(ones(9, 8), ones(9, 8))}, ValueError, "rope.cos has shape [9, 8]; ...rotary_dim / 2]...here 8"),
    ({"rope": Rope(ones(1, 9, 4), TABLE)}, ValueError, "rope.cos has shape [1, 9, 4]"),
    ({"rope": Rope(ones(0, 4), ones(0, 4))}, ValueError, "rope.cos has shape [0, 4]"),
    ({"rope": Rope(ones(9, 0), ones(9, 0))}, ValueError, "rope.cos has shape [9, 0]"),
    ({"rope": Rope(huge(2**29 + 1, 4), TABLE)}, ValueError, "with 1 to 536870912 positions"),
    ({"rope": Rope(TABLE, ones(8, 4))}, ValueError, "rope.sin has shape [8, 4]; it must be that of rope.cos"),
    ({"rope": Rope(TABLE, TABLE.double())}, TypeError, "rope.sin has dtype torch.float64; it must be torch.float32"),
    ({"rope": Rope(TABLE.cfloat(), TABLE)}, TypeError, "rope.cos has dtype torch.complex64"),
    ({"rope": Rope(TABLE, TABLE.to("meta"))}, ValueError, "rope.sin is on meta"),
    ({"rope": Rope(TABLE, TABLE, 1)}, TypeError, "rope.interleaved has type int; it must be True or False"),
    ({"positions": 3}, TypeError, "positions has type int; it must be a tensor"),
    ({"positions": zeros(5)}, TypeError, "positions has dtype torch.float32; it must be torch.int32 or torch.int64"),
    ({"positions": indices([0, 1])}, ValueError, "positions has shape [2]; ...to [batch, length], here [2, 5]"),
    ({"positions": indices([0], "meta")}, ValueError, "positions is on meta"),
    ({"k": None}, TypeError, "k has type NoneType; it must be a tensor"),
    ({"k": STORE["k"].half()}, TypeError, "q and k have dtypes torch.float32 and torch.float16"),
    ({"k": STORE["k"].to("meta")}, ValueError, "k is on meta"),
    ({"k": zeros(2, 4, 2, 8)}, ValueError, "k has shape [2, 4, 2, 8]; ...tokens"),
    ({"k": zeros(10, 2, 8)}, ValueError, "k has shape [10, 2, 8]"),
    ({"k": zeros(2, 5, 2, 6)}, ValueError, "k has shape [2, 5, 2, 6]; ...head dim"),
    ({"k": zeros(2, 5, 0, 8)}, ValueError, "k has shape [2, 5, 0, 8]"),
]

ROTATE_ONLY = [
    ({"q": zeros(5, 32)}, ValueError, "q has shape [5, 32]; it must be [batch, length, heads, head_dim] or"),
    ({"q": zeros(2, 5, 0, 8)}, ValueError, "q has shape [2, 5, 0, 8]; ...at least 1 head"),
    ({"q": zeros(2, 5, 4, 577)}, ValueError, "a head dim from 1 to 576"),
    ({"q": huge(2**29 + 1, 1, 8), "k": huge(2**29 + 1, 1, 8), "rope": None}, ValueError, "the limit is 536870912"),
    ({"rope": Rope(ones(4, 4), ones(4, 4))}, ValueError, "q has 5 tokens and rope has 4 positions; without"),
    ({"rope": Rope(TABLE, torch.nn.Parameter(TABLE))}, ValueError, "rope.sin needs a gradient, ...detach it"),
]

STEP_ONLY = [
    ({"v": STORE["v"].double()}, TypeError, "q and v have dtypes torch.float32 and torch.float64"),
    ({"v": zeros(2, 5, 2, 8)}, ValueError, "v has shape [2, 5, 2, 8]; ...of v_cache, here [2, 5, 2, 6]"),
    ({"k": zeros(2, 5, 4, 8)}, ValueError, "k has shape [2, 5, 4, 8]; ...of k_cache, here [2, 5, 2, 8]"),
    ({"v": torch.nn.Parameter(STORE["v"])}, ValueError, "v needs a gradient, and calls on a cache record none"),
    ({"k_cache": huge(9, 3, 2, 8)}, ValueError, "k_cache is expanded"),
    (FP8 | {"v_cache": Quantized(FP8["v_cache"], 0)}, ValueError, "v_cache.scale is 0.0; a store divides by it"),
]

BUILDS = [
    ({"rotary_dim": 7}, ValueError, "rotary_dim is 7; it must be even, and from 2 to 576"),
    ({"rotary_dim": 0}, ValueError, "rotary_dim is 0"),
    ({"rotary_dim": 32.0}, TypeError, "rotary_dim has type float; it must be an integer"),
    ({"max_positions": 0}, ValueError, "max_positions is 0; it must be from 1 to 536870912"),
    ({"base": 0}, ValueError, "base is 0; it must be from 1e-18"),
    ({"interleaved": "no"}, TypeError, "interleaved has type str"),
]
# fmt: on


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        pytest.param(function, good | changes, error, message, id=f"{function.__name__}-{'-'.join(changes)}")
        for function, good, rows in (
            (headlong.qk_norm_rope, ROTATE, ROTATIONS + ROTATE_ONLY),
            (headlong.attention_step, STEP, ROTATIONS + STEP_ONLY + CACHES + PAGED_ONLY),
            (Rope.build, {"rotary_dim": 8, "max_positions": 9}, BUILDS),
        )
        for changes, error, message in rows
    ],
)
def test_refused(monkeypatch, function, arguments, error, message):
    assert_refused(monkeypatch, function, arguments, error, message)


def test_a_step_has_paged_attention_s_keywords():
    step, paged = (inspect.signature(one).parameters for one in (headlong.attention_step, headlong.paged_attention))
    assert [one for name, one in step.items() if name in paged][1:] == list(paged.values())[1:]  # its q is no pair
    assert [name for name in step if name not in paged] == ["k", "v", "norm", "rope", "positions"]
