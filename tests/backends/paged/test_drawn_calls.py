"""Calls on a cache drawn at random, each from its own seed, against the oracle."""

import random

import pytest
import torch

from tests.backends.forward.test_drawn_calls import BESIDE_A_TILE_EDGE
from tests.paged_inputs import E4M3, E5M2, PagedCase, check_paged


def draw_case(seed, few_kernels):
    """With `few_kernels`, whatever would need another compilation is left to the case table, and lengths grow."""
    generator = random.Random(seed)
    choose, between = generator.choice, generator.randint

    def length():
        return choose([between(1, 140), choose(BESIDE_A_TILE_EDGE), between(1, 3000 if few_kernels else 40)])

    batch, kv_heads = between(1, 6 if few_kernels else 3), between(1, 2)
    heads = kv_heads * (4 if few_kernels else choose([1, 2, 3, 5]))
    lengths = [length() for _ in range(batch)]
    queries = choose([between(1, 2), between(9, 70), [choose([0, 1, 2, 8, 9, between(1, 70)]) for _ in range(batch)]])
    packed = isinstance(queries, list)
    options = {
        "causal": choose([False, True, True]),
        "window": choose([None, between(1, 200), (choose([None, length()]), choose([None, between(0, 9)]))]),
        "key_start": [choose([0, 0, between(0, count // 2), length()]) for count in lengths],
        "sinks": (heads,),
    }
    fields = {
        "page_size": choose([None, 1, 16, 16, 64, between(2, 300)]),
        "spare": between(0, 3),
        "pool": choose(["token_major", "head_major", "heads_first", "halves", "padded"]),
        "layout": choose(["contiguous", "transposed", "fused"]),
        "margins": (between(0, 3), between(0, 9)) if packed else (0, 0),
        "cache_dtype": choose([None, E4M3]),
    }
    if not few_kernels:
        options |= {
            "scale": choose([0.0, -0.2, 0.3]),
            "softcap": choose([2.0, 30.0]),
            "alibi_slopes": choose([(heads,), (batch, heads)]),
            "max_seqlen_q": max(queries) + between(0, 2) if packed else None,
            "batch_invariant": True,
        }
        options = {name: value for name, value in options.items() if choose([False, True])}
        fields |= {
            "dims": (between(1, 72), between(1, 72)),
            "pool": choose(["token_major", "unlike", "padded", "odd_rows", "unaligned", "every_other"]),
            "indices": choose(["int32", "int64", "strided"]),
            "cache_dtype": choose([None, E4M3, E5M2, torch.float32]),
        }
    if fields["cache_dtype"] in (E4M3, E5M2):
        kinds = ["one", "head", "sequence"]
        fields |= {"scales": (choose(kinds), choose(kinds)), "sign": choose([1, -1])}
    return PagedCase(f"drawn_{seed}", lengths, queries, options, heads=(heads, kv_heads), **fields)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("part", range(8))  # so that several processes can share the compiling
def test_drawn_calls(backend, part):
    for seed in range(part, 8 if backend.id == "triton-interpreter" else 100, 8):
        case = draw_case(seed, few_kernels=backend.id in ("cuda-gpu", "triton-gpu"))
        try:
            check_paged(**case.build(backend.device, backend.dtype))
        except AssertionError as error:
            pytest.fail(f"{case}: {error}")
