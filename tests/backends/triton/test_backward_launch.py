"""How the backward pass shares out its work, how few kernels it compiles, and what it copies."""

import itertools
import math
import random

import pytest
import torch

pytest.importorskip("triton")

import headlong
from headlong._backends.triton import backward, launch
from headlong._backends.triton.arguments import View
from headlong._core.spec import KV
from tests.backends.triton.compile_ahead import DEVICES, backward_launches, describe, describe_backward
from tests.gradients import check_autograd, check_backward, through_autograd, upstream
from tests.inputs import Case
from tests.oracle import assert_same_bits

HOPPER = DEVICES["sm_90"]


def without_memory(queries, keys, heads, batch=1, bias=None):
    """Return the launches and sums of a causal call with head dim 128, on tensors that have only shapes."""
    q, k = (
        torch.empty(batch, length, count, 128, dtype=torch.bfloat16, device="meta")
        for length, count in zip((queries, keys), heads, strict=True)
    )
    bias = bias and q.new_empty(bias)
    small = describe(Case("small", 1, None, {"causal": True}))
    call = describe_backward(small._replace(q=q, kv=KV(k, k), score=small.score._replace(bias=bias)))
    return list(backward.prepare(call, call.new_outputs(), HOPPER))


@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 4096, "keys": 4096, "heads": (32, 1)},
        {"queries": 2**17, "keys": 77, "heads": (8, 8)},
        {"queries": 64, "keys": 2**18, "heads": (8, 1)},
        {"queries": 4096, "keys": 4096, "heads": (32, 8), "batch": 4, "bias": (4096,)},
        {"queries": 2**17, "keys": 2**17, "heads": (32, 1), "bias": (1, 2**17)},
    ],
    ids=["one_kv_head", "few_keys", "few_queries", "bias_of_keys", "long_bias"],
)
def test_every_launch_fills_the_gpu_with_a_bounded_workspace(sizes):
    for step, sums in without_memory(**sizes):
        assert step.programs >= HOPPER.sms
        assert sum(one.parts.nbytes for one in sums if one.parts is not one.gradient) <= 2**27


SPLIT = [
    Case("dense", 70, 100, {"causal": True, "bias": (2, 1, 100)}, batch=1, heads=(2, 1), dims=(16, 16)),
    Case("packed", [40, 0, 9], [70, 5, 3], {"window": (50, 2)}, heads=(2, 1), dims=(16, 16), margins=(1, 2)),
]


@pytest.mark.only_on("triton")
@pytest.mark.parametrize("case", SPLIT, ids=lambda case: case.name)
def test_split_sums_are_right_and_repeat(backend, case, launches, monkeypatch):
    monkeypatch.setattr(backward, "count_splits", lambda programs, steps, device: 3)
    arguments = case.build(backend.device, backend.dtype)
    gradients = check_autograd(arguments, with_dlse=True)
    assert {one.arguments[-1] for one in launches[1:]} == {3}
    for _ in range(10 if backend.device == "cuda" else 0):
        assert_same_bits(through_autograd(arguments, *upstream(arguments, with_dlse=True))[1], gradients)


@pytest.mark.only_on("triton")
@pytest.mark.parametrize(
    "kept",
    [  # the four that are always interpreted hold every pair of choices
        pytest.param(kept, marks=[pytest.mark.slow_to_interpret] * (sum(kept) % 2), id=str(kept))
        for kept in itertools.product((False, True), repeat=3)
    ],
)
def test_a_bias_broadcast_along_any_axes(backend, kept, launches):
    # The interpreter is slow, so there only one axis has a second tile.
    queries, keys = (70, 70) if backend.device == "cuda" else (5, 70) if kept[2] else (70, 5)
    shape = (*(size if keep else 1 for size, keep in zip((2, 2, queries), kept, strict=True)), keys)
    options = {"bias": shape, "window": (66, 60), "q_offset": 3}
    case = Case("broadcast", queries, keys, options, heads=(2, 1), dims=(16, 16))
    check_autograd(case.build(backend.device, backend.dtype), with_dlse=True)
    (written,) = (view for view in launches[-1].arguments if isinstance(view, View))
    assert written.pointer.numel() == math.prod(shape) * launches[-1].arguments[-1]


@pytest.mark.only_on("triton")
def test_a_swizzle_group_may_be_cut_short_and_a_grid_split(backend, launches, monkeypatch):
    monkeypatch.setattr(backward.backward_tiles, "choose_swizzle", lambda pairs, programs, device: 2)
    monkeypatch.setattr(launch, "MAX_PROGRAMS", 2)
    check_backward(Case("swizzle", 9, 70, batch=3, heads=(1, 1), dims=(16, 16)).build(backend.device, backend.dtype))
    assert [one.programs for one in launches[1:]] == [3, 6]


def test_sizes_strides_and_windows_choose_among_four_kernels():
    choose, variants = random.Random(0).choice, set()
    for _ in range(100):
        case = Case(
            "any",
            queries=choose([1, 2, 16, 17, 999]),
            keys=choose([1, 16, 33, 2500]),
            options={"window": choose([None, 1, 17]), "q_offset": choose([None, 0, 1]), "scale": choose([1, 0.5])},
            batch=choose([1, 2]),
            heads=choose([(1, 1), (3, 1), (4, 2)]),
            dims=choose([(8, 16), (16, 16)]),
            layout=choose(["contiguous", "transposed", "fused", "odd_rows", "unaligned", "every_other"]),
        )
        variants.update(map(launch.variant, backward_launches(case, HOPPER)))
    assert len(variants) == 4  # two kernels, whose sums are whole or split


@pytest.mark.only_on("triton")
def test_explain_names_the_tiles_that_run_and_the_copies(backend, launches):
    arguments = Case("explained", 9, 20, batch=1).build(backend.device, backend.dtype)
    out, lse = headlong.attention(**arguments, return_lse=True)
    for dout, copies in ((out, "copies: none"), (out.new_ones(()).expand_as(out), "copies: dout")):
        text = str(headlong.explain(headlong.attention_backward, dout, **arguments, out=out, lse=lse))
        headlong.attention_backward(dout, **arguments, out=out, lse=lse)
        assert "{} rows × {} keys".format(*launches[-2].constants) in text
        assert "{1} keys × {0} rows".format(*launches[-1].constants) in text
        assert copies in text
        assert (launches[-1].arguments[0].dout.pointer.data_ptr() == dout.data_ptr()) == (dout is out)
