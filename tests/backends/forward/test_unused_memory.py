"""What lies outside a sequence never matters, and every output is written."""

import math

import pytest
import torch

from tests.inputs import Case, attend, check, indices, poison, randn
from tests.oracle import assert_same_bits

# `Case` puts NaN in every key that cannot matter.
# fmt: off
CASES = [
    Case("after_the_end", 1, 128, {"causal": True, "key_end": [1, 17, 48, 127]}, batch=4, heads=(4, 1)),
    Case("before_the_start", 70, 140, {"causal": True, "key_start": [1, 129]}, heads=(2, 1)),
    Case("before_the_window", 3, 300, {"causal": True, "window": 70}, batch=1, heads=(4, 1)),
    Case("inside_one_tile", 66, 140, {"key_start": [3, 130], "key_end": [5, 139]}, heads=(2, 1)),
    Case("packed", [65, 30], [100, 170],
         {"window": (40, 3), "key_start": [9, 130], "key_end": [99, 160], "q_offset": [60, 125]},
         heads=(2, 1), margins=(3, 5)),
    Case("large", 300, 700, {"causal": True, "window": 200, "key_start": [0, 333, 5, 129, 640, 1],
                             "key_end": [699, 600, 257, 385, 641, 513]},
         batch=6, heads=(24, 8), dims=(128, 128), large=True),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_unused_keys_give_the_same_bits_whatever_they_hold(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    assert arguments["k"].isnan().any()
    expected = check(**arguments)
    for filler in (0, math.inf, -torch.finfo(backend.dtype).max):
        filled = {name: arguments[name].masked_fill(arguments[name].isnan(), filler) for name in "qkv"}
        assert_same_bits(attend(**arguments | filled, return_lse=True), expected)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_empty_sequences(backend, dim):
    q = randn(75, 4, dim, dtype=backend.dtype, device=backend.device)
    k, v = (randn(140, 1, dim, dtype=backend.dtype, device=backend.device, seed=seed) for seed in (1, 2))
    offsets = indices([0, 0, 70, 75, 75], backend.device), indices([0, 33, 100, 100, 140], backend.device)
    out, lse = check(q, k, v, *offsets)
    assert (out[70:] == 0).all()
    assert (lse[:, 70:] == -math.inf).all()


def test_padding_rows_of_a_decode_batch(backend):
    case = Case("padding", 1, 130, {"causal": True, "key_end": [5, 9, 130, 1, 77, 0, 0, 0]}, batch=8, heads=(4, 1))
    out, _ = check(**case.build(backend.device, backend.dtype))
    assert (out[5:] == 0).all()


@pytest.mark.parametrize("causal", [False, True])
def test_packed_tails_and_neighbours(backend, causal):
    q, k, v = (randn(128, 2, 64, dtype=backend.dtype, device=backend.device, seed=seed) for seed in range(3))
    offsets = indices([0, 50, 120], backend.device)
    clean_out, clean_lse = check(q, k, v, offsets, causal=causal)
    assert (clean_out[120:] == 0).all()

    for poisoned, filler in ((slice(50, 128), math.nan), (slice(0, 50), math.inf)):
        tensors = [tensor.clone() for tensor in (q, k, v)]
        for tensor in tensors:
            tensor[poisoned] = filler
        poison(backend.device)
        out, lse = attend(*tensors, offsets, causal=causal, return_lse=True)
        for rows in (slice(0, 50), slice(50, 120), slice(120, 128)):
            if rows.start != poisoned.start:
                assert_same_bits((out[rows], lse[:, rows]), (clean_out[rows], clean_lse[:, rows]))


def test_dense_neighbours(backend):
    """A tile that runs past one sequence's or head's end reaches into the next one's memory."""
    arguments = Case("neighbours", 37, 41, batch=3, heads=(2, 2)).build(backend.device, backend.dtype)
    clean_out, clean_lse = check(**arguments)
    for tensor in arguments.values():
        tensor[0] = tensor[2] = tensor[1, :, 1] = math.nan
    out, lse = attend(**arguments, return_lse=True)
    assert_same_bits((out[1, :, 0], lse[1, 0]), (clean_out[1, :, 0], clean_lse[1, 0]))


def test_nan_in_a_visible_key_or_value_shows(backend):
    arguments = Case("visible", 70, 70, {"causal": True}, heads=(2, 1)).build(backend.device, backend.dtype)
    arguments["k"][0, 33, 0, 5] = arguments["v"][1, 33, 0, 5] = math.nan
    out, _ = attend(**arguments, return_lse=True)
    assert out[:, 33:, :, 5].isnan().all()
