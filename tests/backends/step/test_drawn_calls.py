"""Rotations and steps drawn at random, each from its own seed, against the oracle."""

import dataclasses
import random

import pytest
import torch

from tests.backends.paged.test_drawn_calls import draw_case
from tests.step_inputs import RotateCase, StepCase, check_rotate_gradients, check_step


def draw_rotation(generator, head_dim, packed, few_kernels):
    """With `few_kernels`, whatever would need another compilation is left to the case tables."""
    choose = generator.choice
    fields = {
        "eps": choose([1e-6, 0.1]),
        "weight_offset": choose([0.0, 1.0]),
        "positions": choose([None, "token"] if few_kernels or packed else [None, "token", "sequence", "column", "one"]),
        "layout": choose(["contiguous", "transposed", "qkv"]),
    }
    if few_kernels:
        return fields
    rotary_dim = 2 * generator.randint(0, head_dim // 2)
    return fields | {
        "norm": rotary_dim == 0 or choose([False, True]),
        "rotary_dim": rotary_dim,
        "interleaved": choose([False, True]),
        "weight_dtype": choose([None, torch.float32]),
        "table_dtype": choose([torch.float16, torch.float32]),
        "tables": choose(["contiguous", "padded", "unaligned", "every_other"]),
    }


def draw_step(seed, few_kernels):
    paged = draw_case(seed, few_kernels)
    rotation = draw_rotation(random.Random(-seed - 1000), paged.dims[0], paged.packed, few_kernels)
    return StepCase(**dataclasses.asdict(paged) | rotation)


def draw_rotate(seed, few_kernels):
    generator = random.Random(seed)
    between = generator.randint
    tokens = generator.choice([(between(1, 70),), (between(1, 4), between(1, 20))])
    heads, dim = ((4, 2), 64) if few_kernels else ((between(1, 9), between(1, 9)), between(1, 130))
    rotation = draw_rotation(generator, dim, len(tokens) == 1, few_kernels)
    return RotateCase(f"drawn_{seed}", tokens, heads, dim, **rotation)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("part", range(8))  # so that several processes can share the compiling
def test_drawn_calls(backend, part):
    few_kernels = backend.id in ("cuda-gpu", "triton-gpu")
    for seed in range(part, 8 if backend.id == "triton-interpreter" else 64, 8):
        step, rotate = draw_step(seed, few_kernels), draw_rotate(seed, few_kernels)
        try:
            check_step(**step.build(backend.device, backend.dtype))
            check_rotate_gradients(rotate.build(backend.device, backend.dtype))
        except AssertionError as error:
            pytest.fail(f"{step} or {rotate}: {error}")
