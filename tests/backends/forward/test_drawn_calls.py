"""Calls drawn at random, each from its own seed, against the oracle."""

import random

import pytest

from tests.inputs import Case, check

BESIDE_A_TILE_EDGE = [0, 1, 2, 16, 17, 63, 64, 65, 127, 128, 129, 191, 193, 257]


def draw_case(seed, few_kernels):
    """With `few_kernels`, whatever would need another compilation is left to the case table."""
    generator = random.Random(seed)
    choose, between = generator.choice, generator.randint

    def length():
        return choose([between(1, 140), choose(BESIDE_A_TILE_EDGE)])

    packed, batch, kv_heads = choose([False, True]), between(1, 3), between(1, 2)
    heads = kv_heads * choose([1, 2, 3, 5])
    queries, keys = ([length() for _ in range(batch)] if packed else length() for _ in range(2))
    key_counts = keys if packed else [keys] * batch
    options = {
        "causal": choose([False, True]),
        "window": choose([None, between(1, 200), (choose([None, length()]), choose([None, length()]))]),
        "key_start": [choose([0, between(0, count // 2), length()]) for count in key_counts],
        "key_end": [choose([count, between(count // 2, count)]) for count in key_counts],
        "q_offset": choose([None, None, between(-70, 150)]),
        "sinks": (heads,),
    }
    fields = {
        "layout": choose(["contiguous", "transposed", "fused", "padded"]),
        "margins": (between(0, 3), between(0, 70)) if packed else (0, 0),
    }
    if not few_kernels:
        options |= {
            "scale": choose([0.0, -0.2, 0.3]),
            "softcap": choose([2.0, 30.0]),
            "alibi_slopes": choose([(heads,), (batch, heads)]),
            "q_offset": choose([options["q_offset"], [between(-70, 150) for _ in range(batch)]]),
        }
        for name in () if packed else ("mask", "bias"):
            options[name] = tuple(choose([1, size]) for size in (batch, heads, queries, keys))
        options = {name: value for name, value in options.items() if choose([False, True])}
        fields |= {
            "dims": (between(1, 72), between(1, 72)),
            "layout": choose([fields["layout"], "odd_rows", "unaligned", "every_other", "expanded"]),
            "indices": choose(["int32", "int64", "strided"]),
        }
    return Case(f"drawn_{seed}", queries, keys, options, batch, (heads, kv_heads), **fields)


def test_drawn_calls(backend):
    for seed in range(8 if backend.id == "triton-interpreter" else 200):
        case = draw_case(seed, few_kernels=backend.id in ("cuda-gpu", "triton-gpu"))
        try:
            check(**case.build(backend.device, backend.dtype))
        except AssertionError as error:
            pytest.fail(f"{case}: {error}")
