"""The table of calls with FP8, and calls drawn at random, on every back end."""

import random

import pytest
import torch

import headlong
from tests.backends.forward.test_drawn_calls import draw_case
from tests.fp8_cases import FORMATS, FP8_CASES, OUTPUTS
from tests.fp8_inputs import E4M3, E5M2, SCALE_KINDS, FP8Case, check_fp8
from tests.fp8_oracle import assert_fp8_matches
from tests.inputs import attend

# A spread of the table, which takes seconds in all.
ALWAYS_INTERPRETED = {
    "short-e4m3", "short-e5m2", "no_keys_but_sinks-e4m3", "packed_no_sequences-e4m3", "alibi_per_sequence-e4m3",
    "packed_decode-e4m3", "negative_k_scale", "sixteen_bit_queries", "float32_queries", "to_e4m3_per_head",
}  # fmt: skip

# Triton compiles a kernel for each set of tensors that a call has. These share about twenty.
ALWAYS_COMPILED = {
    *(case.name for case in FP8_CASES if case.name.startswith(("full_", "causal_")) and case.scales == "head"),
    "full_128-e4m3", "rising-e4m3", "very_negative-e4m3", "transposed-e4m3", "decode-e4m3", "key_range_and_window-e4m3",
    "odd_rows-e4m3", "packed_every_option-e4m3", "large_causal-e5m2", "large_long-e4m3", "dim_256-e4m3",
    "dim_576_512-e4m3", "mask_bias_every_option-e4m3", "negative_k_scale", "zero_v_scale", "scales_of_every_sign",
    "packed_scales", "packed_scales_of_every_sign", "e5m2_over_e4m3", "sixteen_bit_queries", "float32_queries",
    "to_e4m3_saturating", "packed_to_e4m3", "sixteen_bits_to_e4m3",
}  # fmt: skip
assert {case.name for case in FP8_CASES}.issuperset(ALWAYS_INTERPRETED | ALWAYS_COMPILED)


def marked(case):
    sets = (pytest.mark.slow_to_interpret, ALWAYS_INTERPRETED), (pytest.mark.slow_to_compile, ALWAYS_COMPILED)
    return pytest.param(case, id=case.name, marks=[mark for mark, names in sets if case.name not in names])


@pytest.mark.parametrize("case", [marked(case) for case in FP8_CASES])
def test_fp8_case(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    backend.must_run = bool(sum(case.queries) + sum(case.margins) if case.packed else case.batch * case.queries)
    check_fp8(backend, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*FORMATS, *OUTPUTS], ids=lambda case: case.name)
def test_the_back_end_that_is_chosen_is_right(case):
    """One that accepted a call which it cannot serve would pass every forced test."""
    arguments = case.build("cuda") | {"return_lse": True}
    chosen = headlong.explain(headlong.varlen_attention if case.packed else headlong.attention, **arguments).backend
    assert chosen != "torch"
    assert_fp8_matches(attend(**arguments), chosen, **arguments)


def draw_fp8_case(seed, few_kernels):
    choose = random.Random(-seed).choice
    kinds = (*SCALE_KINDS, "signed")
    case = draw_case(seed, few_kernels)
    fields = {"scales": tuple(choose(kinds) for _ in "qkv"), "signs": tuple(choose([1, 1, -1]) for _ in "qkv")}
    if not few_kernels:
        out_dtype = choose([None, torch.float16, torch.float32, E4M3, E5M2])
        fields |= {
            "formats": (choose([None, E4M3, E5M2]), choose([E4M3, E5M2])),
            "options": case.options | {"out_dtype": out_dtype},
            "out_scale": (choose(SCALE_KINDS), choose([0.002, -0.1])) if out_dtype in (E4M3, E5M2) else None,
        }
    return FP8Case.of(case, **fields)


@pytest.mark.slow_to_interpret
@pytest.mark.slow_to_compile
def test_drawn_calls(backend):
    for seed in range(20 if backend.id == "triton-interpreter" else 120):
        case = draw_fp8_case(seed, few_kernels=backend.id in ("cuda-gpu", "triton-gpu"))
        try:
            check_fp8(backend, **case.build(backend.device, backend.dtype))
        except AssertionError as error:
            pytest.fail(f"{case}: {error}")
