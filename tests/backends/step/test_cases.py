"""The table of calls of `attention_step`, on every back end. See `StepCase` for the fields.

A GPU compiles a kernel for each dtype, cache dtype, pair of dims, kind of rotation and rough number of query rows that
share a KV head. So most rows keep the defaults, and vary what is read at run time.
"""

import pytest
from torch import bfloat16, float16, float32, float64

from tests.mask_cases import range_cases
from tests.paged_cases import EVERY_OPTION, MANY_SHORT, MIXED, PAIR, RAGGED, SKEWED, WIDE, dynamic_cases, tree_cases
from tests.paged_inputs import E4M3, E5M2
from tests.step_inputs import StepCase, check_step

EDGES = [1, 15, 16, 17, 32, 33, 64, 65, 128, 129]
CHUNK = {"lengths": [70, 261], "queries": 70, "heads": (4, 1)}

# fmt: off
ROTATIONS = [
    StepCase("decode", RAGGED),
    StepCase("norm_alone", RAGGED, rotary_dim=0),
    StepCase("rope_alone", RAGGED, norm=False),
    StepCase("store_alone", RAGGED, norm=False, rotary_dim=0),
    StepCase("interleaved", PAIR, 2, interleaved=True),
    StepCase("partial", PAIR, 2, rotary_dim=48, weight_offset=1.0, eps=0.25),
    StepCase("partial_10", PAIR, rotary_dim=10, interleaved=True, tables="every_other"),
    StepCase("other_table_dtypes", PAIR, weight_dtype=float32, table_dtype=bfloat16, tables="padded"),
    *(StepCase(f"positions_by_{kind}", [37, 0, 1, 150], 2, positions=kind)
      for kind in ("token", "sequence", "column", "one")),
    *(StepCase(f"indices_{kind}", PAIR, 2, {"key_start": [3, 70]}, positions="token", indices=kind)
      for kind in ("int64", "strided")),
    StepCase("mixed_store_alone", **MIXED, norm=False, rotary_dim=0),
    StepCase("mixed_partial_interleaved", **MIXED, rotary_dim=32, interleaved=True, positions="token"),
]

PAGES = [
    StepCase("page_edges", EDGES),
    StepCase("drafts_across_pages", [2, 16, 17, 18, 65, 129], 2),
    *(StepCase(f"page_{size}", RAGGED, 2, page_size=size) for size in (1, 3, 48)),
    StepCase("page_256", [256, 257, 600], page_size=256),
    StepCase("contiguous", RAGGED, page_size=None),
    StepCase("contiguous_and_full", [128, 127], page_size=None, spare=0, pool="head_major"),
    StepCase("table_full", [96, 81], spare=0),
    *(StepCase(pool, PAIR, pool=pool) for pool in ("heads_first", "halves", "unlike", "padded", "every_other")),
    *(StepCase(f"new_{layout}", PAIR, 2, layout=layout) for layout in ("qkv", "transposed", "unaligned")),
    StepCase("padding_rows", [5, 9, 130, 1, 77, 0, 0, 0], positions="token"),
    StepCase("only_padding", [0, 0], 1, {"sinks": (8,)}),
    StepCase("no_batch", []),
    StepCase("no_queries", PAIR, 0),
    StepCase("no_table_entries", [0, 0], spare=0),
    StepCase("no_slots", [0, 0], page_size=None, spare=0),
]

QUERIES = [
    *(StepCase(f"drafts_{count}", [count, 67, 129], count, heads=(4, 1)) for count in (3, 4, 8)),
    StepCase("drafts_not_causal", PAIR, 2, {"causal": False}),
    StepCase("drafts_past_the_keys", [2, 0, 5, 1], 4, heads=(4, 1)),
    StepCase("drafts_past_the_keys_not_causal", [2, 0, 5], 4, {"causal": False}, heads=(4, 1), positions="token"),
    *(StepCase(f"group_{group}", PAIR, heads=(group * kv_heads, kv_heads))
      for group, kv_heads in ((1, 3), (3, 3), (7, 2), (32, 1), (71, 1))),
    StepCase("group_71_drafts_3", [70], 3, heads=(71, 1), cache_dtype=E4M3),
    StepCase("chunk_of_9", [9, 100], 9),
    StepCase("chunk", **CHUNK, layout="qkv"),
    StepCase("chunk_page_1", **CHUNK, page_size=1, positions="column"),
    StepCase("chunk_contiguous", [0, 150], 70, heads=(4, 1), page_size=None, layout="transposed"),
    StepCase("chunk_past_the_keys_not_causal", [20, 0, 90], 70, {"causal": False}, heads=(4, 1), page_size=48),
    StepCase("mixed", **MIXED),
    StepCase("mixed_with_bound", **MIXED, options={"max_seqlen_q": 70}, indices="int64", layout="qkv"),
    StepCase("mixed_with_margins", **MIXED, margins=(3, 70), positions="token", indices="strided"),
    StepCase("mixed_beside_the_draft_limit", [50, 50, 7, 7], [8, 9, 9, 8], heads=(4, 1)),
    StepCase("packed_decode", RAGGED, [1] * 5, {"max_seqlen_q": 1}, margins=(0, 3), layout="qkv"),
    StepCase("packed_drafts", RAGGED, [3, 0, 2, 8, 1], {"max_seqlen_q": 8, "sinks": (4,)}, heads=(4, 1),
             margins=(2, 9), positions="token"),
    StepCase("packed_no_sequences", [], [], margins=(2, 3)),
    StepCase("packed_no_queries", PAIR, [0, 0], {"max_seqlen_q": 0}, margins=(0, 3)),
]

OPTIONS = [
    StepCase("window_1", PAIR, 2, {"window": 1}),
    StepCase("window", [20, 64, 65, 400], 1, {"window": 64}),
    StepCase("window_chunk", **CHUNK, options={"window": 20}),
    StepCase("key_start", [150, 150, 150], 2, {"key_start": [1, 128, 148]}),
    StepCase("key_start_past_the_new_tokens", [150, 40, 33, 40], 2, {"key_start": [149, 40, 999, 0]}),
    StepCase("key_start_past_every_token", [40, 17], 1, {"key_start": [40, 999]}),
    StepCase("key_start_chunk", **CHUNK, options={"key_start": [30, 300]}),
    StepCase("softcap", PAIR, 2, {"softcap": 2.0, "scale": -0.5}),
    StepCase("alibi_and_sinks", RAGGED, 2, {"alibi_slopes": (8,), "sinks": (8,)}, positions="token"),
    StepCase("without_lse", RAGGED, 1, {"return_lse": False}),
    StepCase("to_float32", PAIR, 1, {"out_dtype": float32}),
    StepCase("batch_invariant", [600, 0, 17, 513], 2, {"batch_invariant": True, "window": 550}),
    StepCase("batch_invariant_mixed", **MIXED, options={"batch_invariant": True}, margins=(1, 1)),
    StepCase("every_option", **MIXED, options=EVERY_OPTION, cache_dtype=E4M3, scales="sequence", dtype=float16,
             margins=(1, 1), page_size=3, narrow=True, positions="token", layout="qkv"),
]

DTYPES = [
    StepCase("float16", RAGGED, dtype=float16),
    StepCase("float32", PAIR, 2, dtype=float32),
    # One layer of a [layers, Hkv, max_len, D] buffer.
    StepCase("float32_over_float16", [150], dtype=float32, cache_dtype=float16, page_size=None, pool="layer"),
    StepCase("float32_chunk_over_float16", [40], 33, dtype=float32, cache_dtype=float16, page_size=None, pool="layer"),
    StepCase("float32_over_e4m3", PAIR, dtype=float32, cache_dtype=E4M3, scales="head"),
    StepCase("float16_over_bfloat16", PAIR, dtype=float16, cache_dtype=bfloat16),
    StepCase("float16_over_float32", PAIR, dtype=float16, cache_dtype=float32),
    StepCase("float64", **MIXED, options=EVERY_OPTION | {"out_dtype": None}, dtype=float64, table_dtype=float64),
    StepCase("e4m3_bare", RAGGED, cache_dtype=E4M3),
    *(StepCase(f"e4m3_scale_{kind}", [37, 1, 150], 2, cache_dtype=E4M3, scales=kind)
      for kind in ("number", "one", "head", "sequence")),
    StepCase("e4m3_unlike_scales", PAIR, cache_dtype=E4M3, scales=("sequence", "one"), page_size=1, pool="halves"),
    StepCase("e4m3_negative_scales", PAIR, 2, cache_dtype=E4M3, scales="head", sign=-1),
    StepCase("e4m3_saturates", PAIR, 1, {"scale": 0.002}, cache_dtype=E4M3, scales="number", norm=False, kv_size=200),
    StepCase("e4m3_huge_queries", PAIR, 1, {"scale": 1.25e-7}, dtype=bfloat16, cache_dtype=E4M3, scales="head",
             norm=False, q_size=1e6),
    StepCase("e4m3_mixed", **MIXED, cache_dtype=E4M3, scales="sequence", margins=(2, 0)),
    StepCase("e5m2", RAGGED, cache_dtype=E5M2, scales=("head", "sequence")),
]

DIMS = [
    *(StepCase(f"dim_{dim}", PAIR, dims=(dim, dim)) for dim in (96, 128, 256, 512)),
    StepCase("dim_72", PAIR, dims=(72, 72), rotary_dim=32, pool="padded"),
    StepCase("dim_192_128", PAIR, dims=(192, 128), rotary_dim=64, layout="qkv"),
    StepCase("dim_512_64", PAIR, heads=(16, 1), dims=(512, 64), rotary_dim=64),
    StepCase("dim_32_64", PAIR, dims=(32, 64)),
    StepCase("dim_35_21", PAIR, 2, dims=(35, 21), page_size=3),
    StepCase("dim_576_512", [70, 19], heads=(16, 1), dims=(576, 512), rotary_dim=64),
    StepCase("dim_128_e4m3", PAIR, dims=(128, 128), cache_dtype=E4M3, scales="head"),
]

# Long sequences, which a GPU cuts into many KV splits, and more short ones than it has SMs.
LARGE = [
    StepCase("split", [1025, 2], 2, heads=(4, 1)),
    StepCase("long_1_kv_head", [40000], heads=(4, 1), **WIDE),
    StepCase("long_8_kv_heads", [8193], heads=(32, 8), layout="qkv", **WIDE),
    StepCase("long_e4m3", [20001], 2, {"sinks": (8,)}, cache_dtype=E4M3, scales="head", **WIDE),
    StepCase("long_page_1", [9000, 5], page_size=1, **WIDE),
    StepCase("long_window", [20000, 6000], 2, {"window": 5000, "key_start": [0, 3333]}, **WIDE),
    StepCase("long_group_71", [4097], 3, heads=(71, 1), cache_dtype=E4M3, large=True),
    StepCase("long_drafts", [8193, 3, 4099, 2052], 8, heads=(4, 1), large=True),
    StepCase("long_batch_invariant", [9000, 0, 2049], 2, {"batch_invariant": True}, large=True),
    StepCase("long_float32_over_float16", [9000], dtype=float32, cache_dtype=float16, page_size=None, pool="layer",
             large=True),
    StepCase("many_short", MANY_SHORT, **WIDE),
    StepCase("skewed", SKEWED, **WIDE),
    StepCase("skewed_e4m3", SKEWED, page_size=48, cache_dtype=E4M3, scales="sequence", **WIDE),
    StepCase("large_mixed", [*[1000] * 20, 2500, 9000, 0, 700], [*[1] * 20, 600, 3, 1, 700], margins=(0, 5), **WIDE),
]
# fmt: on

CASES = ROTATIONS + PAGES + QUERIES + OPTIONS + DTYPES + DIMS + LARGE + tree_cases(StepCase) + dynamic_cases(StepCase)
CASES += range_cases(StepCase)
ALWAYS_INTERPRETED = {
    "positions_by_sequence", "no_table_entries", "drafts_past_the_keys_not_causal", "packed_drafts",
    "packed_no_sequences", "key_start_past_the_new_tokens", "float32_over_float16", "e4m3_scale_sequence", "dim_35_21",
    "tree_window_in_the_tree", "tree_packed_with_bound", "dynamic_page_1",
}  # fmt: skip
assert {case.name for case in CASES}.issuperset(ALWAYS_INTERPRETED)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case.name in ALWAYS_INTERPRETED else pytest.mark.slow_to_interpret)
        for case in CASES
    ],
)
def test_step_case(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    backend.must_run = arguments["q"].numel() > 0
    check_step(**arguments)
    assert backend.runs == ["step"] * backend.must_run
