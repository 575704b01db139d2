"""What lies outside a sequence never reaches a gradient, and every gradient is written."""

import math

import pytest
import torch

from tests.backends.forward.test_unused_memory import CASES
from tests.gradients import check_backward, directly, upstream
from tests.inputs import Case, indices, randn
from tests.oracle import assert_same_bits


@pytest.mark.slow_to_interpret  # the case tables also have NaN in every unused key
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_unused_keys_give_the_same_bits_whatever_they_hold(backend, case):
    arguments = case.build(backend.device, backend.dtype) | {"deterministic": True}
    expected = check_backward(arguments)
    dout, _ = upstream(arguments)
    for filler in (0, math.inf, -torch.finfo(backend.dtype).max):
        filled = {name: arguments[name].nan_to_num(filler) for name in "qkv"}
        assert_same_bits(directly(arguments | filled, dout.nan_to_num(filler)), expected)


@pytest.mark.parametrize("dim", [64, *(pytest.param(dim, marks=pytest.mark.slow_to_interpret) for dim in (128, 256))])
def test_empty_sequences(backend, dim):
    case = Case("empty", [0, 70, 5, 0], [33, 67, 0, 40], heads=(4, 1), dims=(dim, dim))
    gradients = check_backward(case.build(backend.device, backend.dtype))
    assert not gradients["q"][70:].any()
    for name in "kv":
        assert not gradients[name][:33].any()
        assert not gradients[name][100:].any()


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("causal", [False, True])
def test_packed_tails_and_neighbours(backend, causal):
    tensors = {
        name: randn(128, 2, 64, dtype=backend.dtype, device=backend.device, seed=seed)
        for seed, name in enumerate("qkv")
    }
    options = {"cu_seqlens_q": indices([0, 50, 120], backend.device), "causal": causal, "deterministic": True}
    clean = check_backward(tensors | options)
    assert not any(gradient[120:].any() for gradient in clean.values())

    for poisoned, filler in ((slice(50, 128), math.nan), (slice(0, 50), math.inf)):
        dout, _ = upstream(tensors | options)
        changed = {name: tensor.clone() for name, tensor in tensors.items()}
        for tensor in (dout, *changed.values()):
            tensor[poisoned] = filler
        gradients = directly(changed | options, dout, poisoned=True)
        for rows in (slice(0, 50), slice(50, 120), slice(120, 128)):
            if rows.start != poisoned.start:
                assert_same_bits(*([result[name][rows] for name in "qkv"] for result in (gradients, clean)))


def test_dense_neighbours(backend):
    """A tile that runs past one sequence's or head's end reaches into the next one's memory."""
    arguments = Case("neighbours", 37, 41, batch=3, heads=(2, 2)).build(backend.device, backend.dtype)
    clean = check_backward(arguments, deterministic=True)
    dout, _ = upstream(arguments)
    for tensor in (dout, *arguments.values()):
        tensor[0] = tensor[2] = tensor[1, :, 1] = math.nan
    gradients = directly(arguments, dout, deterministic=True)
    assert_same_bits(*([result[name][1, :, 0] for name in "qkv"] for result in (gradients, clean)))


def test_an_overflow_in_dout_shows_in_every_gradient(backend):
    """Loss scaling depends on it."""
    arguments = Case("overflow", 40, None, {"causal": True}, heads=(2, 1)).build(backend.device, backend.dtype)
    dout, _ = upstream(arguments)
    dout[0, 33, 1, 5] = math.inf
    gradients = directly(arguments, dout)
    assert not gradients["q"][0, 33, 1].isfinite().any()
    for name in "kv":
        assert not gradients[name][0, :34, 0, 5].isfinite().any()
    assert all(gradient[1].isfinite().all() for gradient in gradients.values())
