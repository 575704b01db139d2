"""The calls with `key_ranges`, a `BlockMask` or a `score_mod`. `patterns.py` has their names."""

from torch import float8_e4m3fn, float16, float32, float64

from tests.inputs import Case

CAUSAL = {"causal": True}
ONE, WIDE = {"batch": 1, "heads": (2, 1)}, {"dims": (128, 128)}
EVERY_OPTION = {"window": (150, 60), "softcap": 8.0, "sinks": (4,), "alibi_slopes": (4,), "key_start": [0, 37]}

# fmt: off
RANGES = [
    Case("ranges_documents", 330, None, {"causal": True, "key_ranges": "documents"}),
    Case("ranges_prefix", 270, None, {"key_ranges": "prefix"}, heads=(3, 1), indices="int64", **WIDE),
    Case("ranges_shared_prompt", 520, None, {"key_ranges": "shared_prompt"}, **ONE, **WIDE),
    Case("ranges_first_and_window", 70, 900, {"key_ranges": "first_and_window"}, **ONE, indices="strided"),
    Case("ranges_decode", 2, 1300, {"key_ranges": "first_and_window"}, heads=(6, 2)),
    Case("ranges_few", 400, 530, {"key_ranges": "few", "sinks": (2,)}, **ONE),
    Case("ranges_halves", 130, 290, {"key_ranges": "halves"}, **ONE),
    Case("ranges_random", 70, 300, {"key_ranges": "random"}, heads=(2, 2)),
    Case("ranges_no_keys", 5, 0, {"key_ranges": "random"}),
    Case("ranges_every_option", 200, 310, {"key_ranges": "shared_prompt", "key_end": [300, 250], **EVERY_OPTION}),
    Case("ranges_packed", [257, 0, 31, 300, 1], None, {"causal": True, "key_ranges": "documents"}, margins=(7, 33)),
    Case("ranges_packed_cross", [140, 5, 0, 65], [130, 390, 50, 0], {"key_ranges": "random"}, margins=(1, 2)),
    Case("ranges_invariant", [70, 3], [200, 140], {"key_ranges": "shared_prompt", "batch_invariant": True}),
    Case("ranges_dim_256", 270, None, {"key_ranges": "shared_prompt"}, **ONE, dims=(256, 256), dtype=float16),
    Case("ranges_float32", 130, None, {"key_ranges": "documents"}, **ONE, dtype=float32),
]

BLOCKS = [
    *(Case(f"blocks_{name}", 400, None, {"mask": name}, **ONE)
      for name in ("causal", "shared_prompt", "block_diffusion", "neighbourhood", "video", "dilation")),
    Case("blocks_documents", 330, None, {"mask": "documents/64"}, **WIDE),
    Case("blocks_prefix", 200, 300, {"mask": "prefix/64x192"}, heads=(3, 1)),
    Case("blocks_by_head", 300, None, {"mask": "by_head"}, batch=1),
    Case("blocks_few", 400, 300, {"mask": "few/64", "sinks": (4,)}, batch=1),
    Case("blocks_listed", 270, 400, {"mask": "listed/64"}, heads=(2, 2)),
    Case("blocks_listed_with_function", 270, 530, {"mask": "listed_with_function/128x64"}, batch=1),
    # More partial tiles than the cuda back end's map has slots for.
    Case("blocks_past_the_slots", 200, 1500, {"mask": "listed_with_function/64"}, batch=1, heads=(1, 1)),
    Case("mask_past_the_slots", 200, 900, {"mask": (2, 200, 900), "window": (700, 9)}, **ONE),
    Case("blocks_decode", 3, 700, {"mask": "listed/64"}),
    Case("blocks_invariant", 70, 200, {"mask": "documents/64", "score_mod": "gain", "batch_invariant": True}),
    Case("blocks_every_option", 200, 310,
         {"mask": "listed_with_function/64", "key_ranges": "prefix", "score_mod": "relative", "bias": (200, 310),
          **EVERY_OPTION}),
]

SCORE_MODS = [
    *(Case(f"score_{name}", 130, 200, {"score_mod": name}) for name in ("relative", "buckets", "alibi", "hiding")),
    Case("score_gain", 200, None, {"causal": True, "score_mod": "gain"}, **WIDE),
    Case("score_decode", 2, 200, {"causal": True, "score_mod": "of_keys", "q_offset": 150}),
    Case("score_packed", [70, 0, 130], [90, 9, 140], {"score_mod": "gain", "key_ranges": "documents"}, margins=(2, 3)),
    Case("score_packed_indices", [70, 3], [90, 140], {"score_mod": "of_keys", "window": (50, 9)}, margins=(2, 3)),
    Case("score_float64", 70, 90, {"score_mod": "relative", "softcap": 3.0}, dtype=float64),
]

LARGE = [
    Case("large_ranges", 2100, None, {"key_ranges": "shared_prompt"}, heads=(16, 4), large=True, **WIDE),
    Case("large_ranges_packed", [1500, 37, 290, 2700], None, {"causal": True, "key_ranges": "documents"},
         heads=(12, 2), large=True),
    Case("large_ranges_in_segments", 130, 70000, {"key_ranges": "halves"}, **ONE, large=True, **WIDE),
    Case("large_ranges_of_many_queries", 40000, 200, {"key_ranges": "halves"}, **ONE, large=True, **WIDE),
    Case("large_ranges_far_apart", 200, 70000, {"key_ranges": "first_and_window"}, **ONE, large=True),
    Case("large_blocks_listed", 1500, 4400, {"mask": "listed/64"}, heads=(8, 4), large=True, **WIDE),
    Case("large_blocks_video", 3000, None, {"mask": "video"}, batch=1, heads=(16, 16), large=True),
    Case("large_mask_of_keys", 1100, 3000, {"mask": (2, 1, 1, 3000)}, heads=(12, 12), large=True),
    Case("large_score", 1100, None, {"causal": True, "score_mod": "buckets"}, heads=(16, 4), large=True),
]
# fmt: on

MASK_CASES = [*RANGES, *BLOCKS, *SCORE_MODS, *LARGE]


def range_cases(kind):
    """For `paged_attention` or `attention_step`."""
    spans = {"key_ranges": "documents", "causal": False}
    return [
        kind("ranges_decode", [700, 0, 33], 1, {"key_ranges": "first_and_window"}),
        kind("ranges_spans", [300, 150], 140, spans, page_size=1),
        kind(
            "ranges_mixed", [900, 70, 5, 260], [1, 70, 2, 130], {"key_ranges": "random", "window": 200}, margins=(1, 2)
        ),
        kind("ranges_e4m3", [400], 90, {"key_ranges": "shared_prompt"}, cache_dtype=float8_e4m3fn, scales="dynamic"),
        kind("ranges_tree", [200, 9], 7, {"key_ranges": "random"}, tree="random"),
        kind("ranges_long", [40000, 3000], 3, {"key_ranges": "shared_prompt"}, large=True, **WIDE),
    ]
