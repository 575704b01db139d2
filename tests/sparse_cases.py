"""The calls of `sparse_attention` on which every back end is checked."""

from dataclasses import replace

import torch

from tests.paged_inputs import E4M3, E5M2
from tests.sparse_inputs import SparseCase as Case

V4 = {"dims": (512, 512)}
V32_CACHE, V4_CACHE = {"latent": 656, "page_size": 64}, {"latent": 584, "page_size": 64, **V4}
SMALL = {"dims": (32, 24), "pool": "token_major"}


def _sinks(heads):
    return {"options": {"sinks": (heads,)}, "heads": (heads, 1)}


# Few and small, since they run in Triton's interpreter too.
QUICK = [
    Case("gqa", 4, heads=(6, 2), **SMALL, by_head=True, lists="negatives", counts="random", options={"sinks": (6,)}),
    Case(
        "one_list_for_all_heads",
        2,
        9,
        {"scale": -0.3},
        heads=(4, 2),
        **SMALL,
        page_size=3,
        dtype=torch.float32,
        layout="pair",
    ),
]

# With 16-bit or wider rows, so with gradients too.
PLAIN = [
    Case("mla", 2, 40, heads=(3, 1), layout="pair"),
    Case("k_is_v", 2, 20, **V4, **_sinks(4), page_size=16, lists="repeats"),
    *(Case(f"heads_{heads}", heads=(heads, 1)) for heads in (1, 8, 16, 20, 32, 40, 64, 96, 128, 130)),
    *(Case(f"entries_{entries}", 2, entries, rows=1500) for entries in (1, 2, 63, 64, 65, 128, 129, 513, 1100)),
    *(Case(f"pages_of_{size}", page_size=size, rows=600, heads=(16, 1)) for size in (1, 16, 48, 64, 256)),
    *(Case(f"lists_{kind}", 5, 300, rows=500, lists=kind) for kind in ("repeats", "negatives", "padded", "same")),
    *(Case(f"q_{kind}", layout=kind, heads=(20, 1)) for kind in ("pair", "pair_of_views", "pair_heads_first")),
    *(Case(f"q_{kind}", layout=kind) for kind in ("transposed", "fused", "padded", "unaligned")),
    *(Case(f"indices_{kind}", 4, indices=kind, counts="random") for kind in ("int64", "strided")),
    Case("counts", 7, 200, rows=400, counts=[0, 1, 63, 64, 65, 199, 200], heads=(64, 1)),
    Case("counts_and_negatives", 6, 200, rows=400, counts="random", lists="negatives", heads=(128, 1)),
    Case("sinks", 4, lists="negatives", **_sinks(40)),
    Case("narrow_sinks", 4, counts="random", narrow=True, **_sinks(16)),
    Case("fp16", dtype=torch.float16, heads=(64, 1)),
    Case("fp16_v4", dtype=torch.float16, **V4, **_sinks(16)),
    Case("fp32", dtype=torch.float32),
    Case("fp64", dtype=torch.float64, **_sinks(8)),
    Case("fp32_out", options={"out_dtype": torch.float32}),
    Case("peaked", 3, 300, rows=400, q_size=6),
    Case("deepseek_scale", options={"scale": 0.1352337788608801}, heads=(32, 1)),
    Case("negative_scale", options={"scale": -0.05}),
    Case("zero_scale", options={"scale": 0.0}, lists="negatives"),
    Case("invariant", 3, 600, {"batch_invariant": True}, rows=700, counts="random"),
    Case("v4", 5, 640, rows=900, counts="random", **V4, **_sinks(64)),
    Case("v4_pair", layout="pair", **V4),
    Case("two_kv_heads", heads=(24, 2), by_head=True),
    Case("two_kv_heads_one_list", heads=(24, 2), page_size=16),
    *(
        Case(f"apart_{dim}", dims=(dim, dim), heads=(16, 2), pool="token_major", by_head=True)
        for dim in (128, 320, 512)
    ),
    Case("apart_576", pool="token_major"),
    Case("apart_384_272", dims=(384, 272), pool="head_major", page_size=16, heads=(8, 2)),
    Case("v_in_k_192_128", dims=(192, 128), heads=(4, 4), by_head=True),
    *(
        Case(f"dims_{d}_{dv}", dims=(d, dv), pool="token_major", heads=(6, 3))
        for d, dv in ((1, 1), (20, 100), (64, 64))
    ),
    *(Case(f"pool_{kind}", pool=kind, dims=(512, 512), page_size=16) for kind in ("padded", "odd_rows", "every_other")),
    Case("no_entries", 3, 0, **_sinks(8)),
    Case("no_rows", 3, 5, rows=0, **_sinks(8)),
    Case("prefill_128", 40, 2048, rows=4096, heads=(128, 1), lists="padded", large=True),
    Case("prefill_16", 600, 256, rows=1024, heads=(16, 1), counts="random", large=True),
    Case("decode_one_token", 1, 2048, rows=8192, page_size=64, heads=(128, 1), layout="pair", large=True),
    Case("one_long_list", 2, 20000, rows=30000, heads=(16, 1), large=True),
]

QUICK_FP8 = [
    Case("v32_cache", 1, 20, heads=(2, 1), latent=656, page_size=3, padding=4, any_scales=True, rows=30),
    Case("v4_cache", 2, 20, **V4, **_sinks(2), latent=584, page_size=5, padding=8, rows=30, lists="negatives"),
    Case("scales_by_head", 2, 20, heads=(4, 2), **SMALL, cache_dtype=E5M2, scales="head"),
    Case("dynamic_scales", 2, 20, heads=(4, 2), **SMALL, cache_dtype=E4M3, scales="dynamic", lists="repeats"),
]

FP8 = [
    *(
        Case(f"{name}_{heads}_heads", 4, 200, rows=400, heads=(heads, 1), counts="random", **kind)
        for name, kind in {"v32": V32_CACHE, "v4": V4_CACHE, "e4m3": {"cache_dtype": E4M3, "scales": "one"}}.items()
        for heads in (8, 16, 40, 64, 128)
    ),
    *(Case(f"v32_pages_of_{size}", latent=656, page_size=size, rows=600) for size in (1, 48, 256)),
    *(Case(f"v4_pages_of_{size}", latent=584, page_size=size, rows=600, **V4) for size in (1, 2, 48, 256)),
    Case("v32_padded_pages", **V32_CACHE, padding=656, lists="negatives", layout="pair_heads_first"),
    Case("v4_padded_pages", **V4_CACHE, padding=64, lists="repeats", **_sinks(64)),
    Case("v32_any_scales", **V32_CACHE, any_scales=True, heads=(32, 1)),
    Case("v32_fp16", **V32_CACHE, dtype=torch.float16),
    Case("v4_fp32", **V4_CACHE, dtype=torch.float32),
    Case("e4m3_number", cache_dtype=E4M3, scales="number", page_size=16, layout="pair"),
    Case("e4m3_bare", cache_dtype=E4M3, dtype=torch.float16),
    Case("e4m3_v4", cache_dtype=E4M3, scales="one", **V4, **_sinks(16)),
    Case("e4m3_by_head", cache_dtype=E4M3, scales="head", heads=(16, 2), page_size=16),
    Case("e4m3_dynamic", cache_dtype=E4M3, scales="dynamic", page_size=16, lists="negatives"),
    Case("v32_decode", 16, 2048, rows=8192, heads=(128, 1), layout="pair", **V32_CACHE, large=True),
    Case("v32_decode_16", 3, 2048, rows=8192, heads=(16, 1), lists="padded", **V32_CACHE, large=True),
    Case("v4_decode", 8, 1152, rows=8192, counts="random", **V4_CACHE, **_sinks(64), large=True),
]


def with_gradients(cases):
    return [replace(case, backward=True) for case in cases]
