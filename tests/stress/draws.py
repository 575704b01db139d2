"""A drawn call of each public function.

Lengths, windows and key ranges come from the drawers of tests/backends. The rest is chosen here, through `Dice`.
"""

import bisect
import dataclasses
import math
import random
from dataclasses import replace

import torch

from headlong._backends.cuda.sm90 import short
from tests.backends.forward import test_drawn_calls
from tests.backends.paged import test_drawn_calls as test_paged_drawn_calls
from tests.backends.step.test_drawn_calls import draw_rotate, draw_rotation
from tests.fp8_inputs import E4M3, E5M2, FP8Case
from tests.inputs import Case
from tests.sparse_inputs import SparseCase
from tests.step_inputs import StepCase
from tests.stress.checks import (
    Attention,
    Backward,
    Fp8,
    Merge,
    Paged,
    Quantize,
    Rotate,
    Sparse,
    SparseBackward,
    Step,
    Store,
)
from tests.targets import FP8, SIXTEEN_BITS

ALIGNED = ["contiguous", "transposed", "length_first", "fused", "padded"]
UNALIGNED = ["odd_rows", "unaligned", "every_other"]
ALIGNED_POOLS = ["token_major", "head_major", "layer", "heads_first", "unlike", "padded"]
PAIRS = ["pair", "pair_of_views", "pair_heads_first"]
MLA_HEADS = [1, 8, 16, 16, 20, 32, 40, 64, 96, 128, 128]
FLOATS = [*SIXTEEN_BITS, torch.float32]
BLOCK_MASKS = ["listed", "listed_with_function", "neighbourhood", "by_head"]
GROUPS = [1, 1, 2, 3, 4, 4, 5, 7, 8, 16, 32, 71]

# Multiply-adds of one product, for which the oracle takes a CPU about 50 ms. Larger calls are checked on the GPU.
CPU_WORK = 6e7
GPU_WORK = 2e10


def attention(dice):
    return Attention(_attention_case(dice, packed=False), _dropout(dice))


def varlen_attention(dice):
    return Attention(_attention_case(dice, packed=True), _dropout(dice))


def backward(dice):
    return _backward(dice, _attention_case(dice, dice.form("packed", [False, True]), work=CPU_WORK / 3))


def short_sequences(dice):
    """On the cuda back end, enough of them for its short kernels."""
    return _backward(dice, _short_case(dice, dice.form("packed", [False, False, True])))


def _backward(dice, case):
    directly = dice.form("directly", [False, True])
    # The kernels sum these gradients in any order, and so decline the wish.
    learns = not directly and {"torch": set(), "triton": {"score_mod"}, "cuda": {"score_mod", "bias"}}[dice.target.name]
    deterministic = dice.signature("deterministic", [False, True]) and not (learns and learns & case.options.keys())
    return Backward(
        replace(case, options=case.options | {"deterministic": deterministic}),
        directly,
        with_dlse=dice.signature("dlse", [False, True]),
        dout_layout=_layout(dice),
        grad_dtype=_other_dtype(dice, "grad_dtype") if directly else None,
        dropout_p=0 if directly else _dropout(dice),
    )


def fp8(dice):
    case = _attention_case(dice, dice.form("packed", [False, True]), in_fp8=True, work=CPU_WORK / 2)
    q_formats = [E4M3, E4M3, E5M2, *([] if dice.target.name == "cuda" else [None])]
    kinds = [None, "number"], ["one", "head", "sequence", "signed"]
    out_dtype = dice.form("out_dtype", [None, None, torch.float16, torch.float32, E4M3, E5M2])
    out_scale = dice.choose(dice.signature("out_scale", [kinds[0], kinds[1][:3]])), dice.choose([0.002, 0.01, -0.1])
    return Fp8(
        FP8Case.of(
            case,
            options=case.options | {"out_dtype": out_dtype},
            dtype=case.dtype if case.dtype in FLOATS else torch.float32,
            formats=(dice.form("q_format", q_formats), dice.form("kv_format", [E4M3, E4M3, E5M2])),
            scales=tuple(dice.choose(dice.signature(f"{name}_scale", kinds)) for name in "qkv"),
            signs=tuple(dice.choose([1, 1, -1]) for _ in "qkv"),
            out_scale=out_scale if out_dtype in FP8 else None,
        )
    )


def paged_attention(dice):
    case = _paged_case(dice, dice.form("family", [None] * 5 + ["mla", "mla", "wide"]))
    in_fp8 = dice.target.name != "cuda" and torch.float64 not in (case.dtype, case.cache_dtype)
    q_format = dice.form("q_format", [None, None, None, E4M3, E5M2]) if in_fp8 else None
    if q_format is None and case.pool == "v_in_k" and dice.choose([False, True]):
        case = replace(case, layout=dice.choose(PAIRS))
    return Paged(case, dice.choose([None, None, "contiguous", "transposed"]), q_format)


def sparse_attention(dice):
    rows = dice.form("rows", [None, None, E4M3, 656, 584])
    return Sparse(_sparse_case(dice, rows, backward=False), dice.choose([None, None, "contiguous", "transposed"]))


def sparse_backward(dice):
    case = _sparse_case(dice, None, backward=True)
    case = replace(case, options=case.options | {"deterministic": dice.form("deterministic", [False, True])})
    return SparseBackward(case, dice.signature("dlse", [False, True]), dice.form("folded", [True, True, False]))


def attention_step(dice):
    case = _paged_case(dice)
    fields = dataclasses.asdict(case) | _rotation(dice, case.dims[0], case.packed, needed=False)
    if case.tree and fields["positions"] is None:  # a draft whose ancestors have no place would have no position
        counts = case.queries if case.packed else [case.queries] * len(case.lengths)
        fields["lengths"] = [length and max(length, count) for length, count in zip(case.lengths, counts, strict=True)]
    return Step(StepCase(**fields | {"layout": dice.choose([case.layout, "qkv"])}))


def qk_norm_rope(dice):
    case, dim = draw_rotate(dice.seed(), few_kernels=False), _dims(dice, 8, widest=512)[0]
    fields = {"dim": dim, "dtype": _dtype(dice), "indices": _indices(dice), "size": dice.choose([1, 1, 1e-3, 30])}
    fields |= _rotation(dice, dim, len(case.tokens) == 1, needed=True) | {"layout": _layout(dice)}
    return Rotate(replace(case, **fields), _layout(dice))


def store_kv(dice):
    dtype, cache_dtype = dice.form("dtype", _formats(dice)), dice.form("cache_dtype", [*_formats(dice), *FP8, *FP8])
    tokens = dice.choose([(dice.between(1, 150),), (dice.between(1, 5), dice.between(1, 40))])
    kinds = ["one", "head", *(["sequence"] if len(tokens) == 2 else [])]
    scales = dice.signature("scales", [None, "number", (dice.choose(kinds), dice.choose(kinds))])
    dynamic = cache_dtype in FP8 and _dynamic(dice)
    aligned = dynamic and dice.target.name == "cuda"  # which declines other wide rows
    latent = dice.form("latent", [None, None, None, 656, 584])
    return Store(
        dice.seed(),
        (*tokens, 1 if latent else dice.between(1, 8)),
        {656: (576, 512), 584: (512, 512)}.get(latent) or _dims(dice, 16, widest=512),
        dtype,
        cache_dtype,
        "dynamic" if dynamic else scales if cache_dtype in FP8 else None,
        page_size=dice.choose([1, 16, 16, dice.between(2, 300)]),
        layout=dice.choose(ALIGNED) if aligned else _layout(dice),
        pool=dice.choose(ALIGNED_POOLS if aligned or _aligned(dice) else UNALIGNED),
        wide_slots=_indices(dice) == "int64",
        keys_only=dice.form("keys_only", [False, False, True]),
        latent=latent,
    )


def merge_states(dice):
    count = dice.signature("count", [1, 2, 2, 3, dice.form("many", range(4, 33))])
    dtypes = dice.form("dtype", _formats(dice)), dice.form("other_dtype", _formats(dice))
    wide = torch.float64 in dtypes
    rows = dice.choose([(dice.between(1, 90),), (dice.between(1, 3), dice.between(1, 40))])
    return Merge(
        dice.seed(),
        (*rows, dice.between(1, 5), _dims(dice, 8, widest=512)[1]),
        [(dtypes[part % 2], _layout(dice)) for part in range(count)],
        lse_dtype=torch.float64 if wide else torch.float32,
        shift=dice.choose([0, 0, 1000, -1000]),
    )


def quantize(dice):
    aligned = dice.target.name == "cuda" or _aligned(dice)
    leading = [dice.between(1, most) for most in dice.choose([[300], [4, 90], [2, 3, 20]])]
    return Quantize(
        dice.seed(),
        (*leading, dice.between(1, 9), _dims(dice, 8, widest=512)[0]),
        dice.form("dtype", _formats(dice)),
        dice.choose(ALIGNED[: 1 if len(leading) == 3 else None] if aligned else UNALIGNED),
        dice.form("format", FP8),
        dice.signature("per", ["head", "tensor"]),
        size=dice.choose([1, 1, 1e-4, 300]),
    )


DRAWERS = {
    drawer.__name__: drawer
    for drawer in (
        backward, attention_step, paged_attention, fp8, attention, varlen_attention, qk_norm_rope, store_kv,
        merge_states, quantize, sparse_attention, sparse_backward, short_sequences,
    )
}  # fmt: skip


def _attention_case(dice, packed, in_fp8=False, work=CPU_WORK):
    wide = not in_fp8 and _is_wide(dice)
    dims, large = _wide_dims(dice, 8) if wide else _dims(dice, 16 if in_fp8 else 8), _large(dice)
    decoding = not packed and dice.form("decoding", [False, False, False, True])
    while True:
        case = test_drawn_calls.draw_case(dice.seed(), few_kernels=True)
        if case.packed != packed:
            continue
        group, queries = _few_rows(dice) if decoding else (dice.choose(GROUPS), None)
        case = _stretched(case, 3 if large else 1, dice.between(5, 12) if decoding else 3 if large else 1)
        kv_heads = case.heads[1] * (8 if large and group < 16 else 1)
        case = replace(case, queries=queries or case.queries, heads=(group * kv_heads, kv_heads), dims=dims)
        lengths = (
            list(zip(case.queries, case.keys, strict=True)) if packed else [(case.queries, case.keys)] * case.batch
        )
        cost = sum(max(rows, 12) * keys for rows, keys in lengths) * case.heads[0] * (sum(dims) + 100) / 2
        if cost <= (GPU_WORK if large else work) and (decoding or _suits_tiles(dice, case)):
            break

    options = case.options | _score_options(dice, case.heads[0], case.batch)
    options |= {name: None for name in ("key_start", "key_end") if dice.signature(name, [False, True])}
    options["batch_invariant"] = dice.form("batch_invariant", [None, None, None, True])
    options["return_max_score"] = dice.form("return_max_score", [None, None, None, True])
    if dice.signature("q_offsets", [False, False, True]):
        options["q_offset"] = [dice.between(-70, 150) for _ in range(case.batch)]
    # Where the cuda back end serves a bias or a score_mod: not in FP8, nor for the few queries whose keys it splits.
    modifies = dice.target.name != "cuda" or not (
        in_fp8 or sum(rows for rows, _ in lengths[: None if packed else 1]) <= 8
    )
    for name in ("mask", "bias")[: 1 + modifies]:
        if not packed and dice.form(name, [False, False, False, True]):
            options[name] = tuple(dice.choose([1, size]) for size in (case.batch, case.heads[0], *lengths[0]))
    if case.batch:
        options["key_ranges"] = _ranges(dice)
        if modifies and not in_fp8:
            options["score_mod"] = dice.form("score_mod", [None] * 12 + ["relative", "gain", "alibi", "hiding"])
            if options["score_mod"] == "gain" and _dtype(dice) == torch.float64:  # the oracle's gain is in fp32
                options["score_mod"] = "relative"
        if not packed and 0 not in lengths[0] and (blocks := dice.form("blocks", [None] * 12 + BLOCK_MASKS)):
            options["mask"] = f"{blocks}/{dice.choose([64, 128, '64x256', '192x64'])}"
    if wide and dice.target.name == "cuda":
        options |= dict.fromkeys(("mask", "bias", "key_ranges", "score_mod"))
    return replace(
        case,
        options={name: value for name, value in options.items() if value is not None},
        layout=dice.choose([_layout(dice)] * 6 + ["expanded"] * _aligned(dice)),
        scores=dice.choose(["normal", "normal", "peaked"]),
        **_shared_fields(dice, large),
    )


def _short_case(dice, packed):
    on_cuda, tile = dice.target.name == "cuda", dice.form("tile", [16, 16, 16, 32, 48, 64, 64, 80])
    group, kv_heads = (
        dice.form("group", [1, 1, 1, 2, 3]),
        dice.between(24, 40) if packed and on_cuda else dice.between(1, 8),
    )
    batch = -(-(short.MIN_PACKED_PAIRS if packed else short.MIN_PAIRS) // kv_heads) * on_cuda + dice.between(1, 3)
    if packed:
        queries, keys = ([dice.between(0, tile // 4) for _ in range(batch)] for _ in "qk")
        for longest in (40, 90, 300)[: 2 + on_cuda]:  # for the larger tiles, and the persistent kernels
            index = dice.between(0, batch - 1)
            queries[index], keys[index] = dice.between(1, longest), dice.between(1, longest)
    else:
        queries, keys = dice.between(1, min(tile, 2 * tile // group)), dice.between(tile - 15, tile)
    heads, counts = group * kv_heads, keys if packed else [keys] * batch
    options = _score_options(dice, heads, batch) | {
        "causal": dice.choose([False, True]),
        "window": dice.choose([None, None, dice.between(1, tile), (dice.between(0, tile), None)]),
        "key_start": dice.choose([None, [dice.choose([0, dice.between(0, count)]) for count in counts]]),
        "key_end": dice.choose([None, [dice.choose([count, dice.between(0, count)]) for count in counts]]),
        "q_offset": dice.choose([None, None, dice.between(-9, tile), [dice.between(-9, tile) for _ in counts]]),
    }
    for name in () if packed else ("mask", "bias"):
        if dice.form(name, [False, False, True]):
            options[name] = tuple(dice.choose([1, size, size]) for size in (batch, heads, queries, keys))
    options["key_ranges"] = None if packed else _ranges(dice)
    dims = dice.form("dims", [(32, 32), (64, 64), tuple(dice.form(name, range(8, 129, 8)) for name in ("qk", "v"))])
    return Case(
        queries=queries,
        keys=keys,
        options={name: value for name, value in options.items() if value is not None},
        batch=batch,
        heads=(heads, kv_heads),
        dims=dims,
        layout=_layout(dice),
        scores=dice.choose(["normal", "normal", "peaked"]),
        margins=(dice.between(0, 3), dice.between(0, 40)) if packed else (0, 0),
        **_shared_fields(dice, large=dice.target.id == "cuda-gpu"),
    )


def _ranges(dice):
    """Triton compiles in their number."""
    name = dice.signature("ranges", ["documents", "prefix", "shared_prompt", "first_and_window", "few", "random"])
    return name if dice.form("key_ranges", [False, False, False, True]) else None


def _stretched(case, queries, keys):
    def times(factor, value):
        return [factor * one for one in value] if isinstance(value, list) else factor * value

    ranges = {name: times(keys, case.options[name]) for name in ("key_start", "key_end")}
    return replace(
        case, queries=times(queries, case.queries), keys=times(keys, case.keys), options=case.options | ranges
    )


def _sparse_case(dice, rows, backward):
    """`rows` is None for those in q's dtype, a format of FP8, or the bytes a token of a `LatentCache`."""
    on_cuda, large, latent = dice.target.name == "cuda", _large(dice), rows if isinstance(rows, int) else None
    dims = {656: (576, 512), 584: (512, 512)}.get(latent) or dice.form("shared", [(576, 512), (576, 512), (512, 512)])
    pool, kv_heads = "v_in_k", 1 if latent else dice.choose([1, 1, 1, 2, 3])
    if not latent and not (on_cuda and backward) and dice.form("apart", [False, False, True]):
        dims = _wide_dims(dice, 16) if on_cuda else _dims(dice, 16, widest=512)
        pool = dice.choose(ALIGNED_POOLS if on_cuda or _aligned(dice) else UNALIGNED)
    group = dice.form("group", MLA_HEADS)
    while True:
        queries = dice.choose([1, 2, dice.between(1, 9), dice.between(1, 300 if large else 40)])
        entries = dice.choose([dice.between(1, 70), dice.between(1, 700), 64 * dice.between(1, 32)])
        cost = queries * entries * kv_heads * max(group, 24) * sum(dims) * (3 if backward else 1)
        if cost <= (GPU_WORK / 4 if large else 2 * CPU_WORK):
            break
    page_size = dice.choose([1, 16, 64, 64, dice.between(2, 300), *[None] * 3 * (not latent)])
    options = _score_options(dice, group * kv_heads, 1) | {"softcap": None, "alibi_slopes": None}
    options["batch_invariant"] = dice.form("batch_invariant", [None, None, None, True])
    scales = dice.signature("scales", [None, "number", "one", "head", *["dynamic"] * (not on_cuda)])
    fields = _shared_fields(dice, large) | ({"dtype": torch.bfloat16} if latent and on_cuda else {})
    return SparseCase(
        queries=queries,
        entries=entries,
        options={name: value for name, value in options.items() if value is not None},
        # The gradient of the only row would be a sum of equal terms, whose roundings line up.
        rows=dice.choose([entries + 9 if backward else 3, entries + 2, dice.between(entries, 2 * entries + 99)]),
        page_size=page_size,
        heads=(group * kv_heads, kv_heads),
        dims=dims,
        cache_dtype=rows if rows in FP8 else None,
        scales=scales if rows in FP8 else None,
        latent=latent,
        padding=-page_size * latent % 16 + 16 * dice.between(0, 2) if latent else 0,
        any_scales=latent == 656 and fields["dtype"] != torch.float16 and dice.choose([False, True]),
        pool=pool,
        layout=dice.choose(PAIRS) if dims[0] > 1 and dice.choose([False, True]) else _layout(dice),
        lists=dice.choose(["distinct", "distinct", "repeats", "negatives", "padded", "same"]),
        by_head=dice.choose([False, True]),
        counts=dice.signature("counts", [None, "random"]),
        q_size=dice.choose([1, 1, 4]),
        backward=backward,
        **fields,
    )


def _paged_case(dice, family=None):
    """The family "wide" has a head dim over 256 whatever its queries, and "mla" has values in its keys."""
    on_cuda, large = dice.target.name == "cuda", _large(dice)
    cache_dtype = dice.form("cache_dtype", [None, None, None, E4M3, E4M3, E5M2, *([] if on_cuda else FLOATS)])
    kind = dice.form("kind", ["decode", "decode", "decode", "packed_decode", "chunk", "mixed"])
    invariant = dice.form("batch_invariant", [False, False, False, True])
    ranges = None if family and on_cuda else _ranges(dice)
    widest = 512 if "decode" in kind and not invariant and not ranges else 256
    multiple = 16 if cache_dtype in FP8 else 8
    dims = (576, 512) if family == "mla" else _wide_dims(dice, multiple) if family else _dims(dice, multiple, widest)
    tree = dice.choose(["random", "deep", "deep", "chain", "flat"]) if dice.form("tree", [False, False, True]) else None
    while True:
        case = test_paged_drawn_calls.draw_case(dice.seed(), few_kernels=True)
        if case.packed != (kind in ("packed_decode", "mixed")) or (kind == "chunk" and case.queries <= 8):
            continue
        group, most = (dice.choose(GROUPS), None) if kind == "chunk" else _few_rows(dice)
        if kind == "mixed" or invariant:  # the group alone then chooses the tiles
            group = dice.form("group", GROUPS)
        queries = {"decode": most, "packed_decode": [dice.between(0, most or 0) for _ in case.lengths]}
        stretch, kv_heads = dice.choose([1, 4]) if large else 1, case.heads[1] * (4 if large and group < 16 else 1)
        if family == "mla":
            group, kv_heads = dice.form("mla_heads", MLA_HEADS[: 3 if dice.target.device == "cpu" else None]), 1
        case = replace(
            case,
            lengths=[stretch * length for length in case.lengths],
            queries=queries.get(kind, case.queries),
            heads=(group * kv_heads, kv_heads),
        )
        if tree:
            counts = [n if n <= 64 else dice.between(9, 64) for n in (case.queries if case.packed else [case.queries])]
            case = replace(case, queries=counts if case.packed else counts[0])
        longest = max(case.queries) if case.packed else case.queries
        cost = len(case.lengths) * max(case.lengths) * max(longest, 24) * case.heads[0] * (sum(dims) + 100) / 2
        suits = {"mixed": longest > 8, "chunk": _suits_tiles(dice, case)}.get(kind, True)
        if cost <= (GPU_WORK / 4 if large else CPU_WORK * (max(group / 8, 1) if family == "mla" else 1)) and suits:
            break

    options = case.options | _score_options(dice, case.heads[0], len(case.lengths)) | {"batch_invariant": invariant}
    options["key_ranges"] = ranges
    options["key_start"] = dice.signature("key_start", [None, options["key_start"]])
    if case.packed:
        options["max_seqlen_q"] = most if kind == "packed_decode" else dice.choose([None, longest, longest + 5])
        if tree:
            bound = options["max_seqlen_q"] = options["max_seqlen_q"] and min(options["max_seqlen_q"], 64)
            case = replace(case, tree_width=dice.choose([bound or longest, 64]))
    tables = dice.choose(["one", "head", "sequence"]), dice.choose(["one", "head", "sequence"])
    dynamic = _dynamic(dice) and not (family and on_cuda)
    scales = "dynamic" if dynamic else dice.signature("scales", [None, "number", tables, tables])
    pools = [*ALIGNED_POOLS, *["halves"] * (dims[0] == dims[1])] if on_cuda or _aligned(dice) else UNALIGNED
    return replace(
        case,
        options={name: value for name, value in options.items() if value is not None},
        page_size=dice.signature("page_size", [None, *[case.page_size or 32] * 4]),
        dims=dims,
        cache_dtype=cache_dtype,
        scales=scales if cache_dtype in FP8 else None,
        spread=dice.choose([2, 2, 12]),
        tree=tree,
        pool="v_in_k" if family == "mla" else dice.choose(pools),
        layout=_layout(dice),
        q_size=dice.choose([1, 1, 4]),
        **_shared_fields(dice, large),
    )


def _shared_fields(dice, large):
    narrow = dice.signature("narrow", [False, True])
    return {"name": dice.name, "dtype": _dtype(dice), "indices": _indices(dice), "narrow": narrow, "large": large}


def _score_options(dice, heads, batch):
    """None stands for an option that is left out."""
    softcap, alibi = dice.form("softcap", [False, False, False, True]), dice.form("alibi", [False, False, False, True])
    positive, others = [None, None, 0.02, 0.3], [0.0, -0.3]
    return {
        "softcap": dice.choose([2.0, 30.0]) if softcap else None,
        "alibi_slopes": dice.choose([(heads,), (batch, heads)]) if alibi else None,
        "scale": dice.choose(positive + others if softcap or alibi else dice.form("scale", [positive] * 7 + [others])),
        "sinks": dice.signature("sinks", [None, None, (heads,)]),
        "return_lse": dice.signature("return_lse", [True, True, False]),
        "out_dtype": _other_dtype(dice, "out_dtype"),
    }


def _rotation(dice, dim, packed, needed):
    fields = draw_rotation(random.Random(dice.seed()), dim, packed, few_kernels=False)
    step = 16 if dice.target.name == "cuda" else 2
    ropes = dim >= step and dice.form("ropes", [True, True, True, False])
    turned = dice.signature("rotary_dim", [dim // step] * dim + [*range(1, dim // step + 1)] * step) * step
    kinds = ["token"] if packed else ["token", "sequence", "column", "one"]
    return fields | {
        "norm": dice.form("norms", [True, True, False]) or (needed and not ropes),
        "rotary_dim": turned if ropes else 0,
        "interleaved": dice.form("interleaved", [False, True]),
        "weight_dtype": dice.form("weight_dtype", [None, None, torch.float32]),
        "table_dtype": dice.form("table_dtype", [torch.float32, *FLOATS]),
        "tables": dice.signature("tables", ["contiguous", "contiguous", "padded", "unaligned", "every_other"]),
        "positions": dice.signature("positions", [None, dice.choose(kinds)]),
    }


def _few_rows(dice):
    """A group and up to 8 queries. Their product chooses a decode's tiles."""
    pairs = [(group, queries) for group in GROUPS for queries in (1, 1, 1, 2, 3, 4, 5, 6, 7, 8)]

    def size(pair):
        return bisect.bisect_left([8, 16, 32, 64], math.prod(pair))

    wanted = size(dice.form("few_rows", pairs))
    return dice.choose([pair for pair in pairs if size(pair) == wanted])


def _suits_tiles(dice, case):
    """Triton has a kernel for up to 16 rows of a KV head, one for up to 64, and one for more."""
    queries = -(-(sum(case.queries) + sum(case.margins)) // len(case.queries)) if case.packed else case.queries
    return dice.target.name != "triton" or queries * case.heads[0] // case.heads[1] > 64


def _dims(dice, multiple, widest=256):
    usual = [(64, 64), (64, 64), (128, 128), (128, 128), (128, 128), (96, 96), (192, 128), (256, 256)]
    step = multiple if dice.target.name == "cuda" or _aligned(dice) else 1
    most = dice.form("widest", [128, 256, widest])
    any_dims = tuple(dice.form(name, range(step, most + 1, step)) for name in ("head_dim", "value_dim"))
    return dice.form("dims", [*usual, *[any_dims] * 5, *[(any_dims[0],) * 2] * 3])


def _is_wide(dice):
    return dice.form("wide", [False] * 6 + [True])


def _wide_dims(dice, multiple):
    """One is over 256, and both are over 64."""
    wide, other = (dice.form(name, range(least, 513, multiple)) for name, least in (("wide_dim", 272), ("other", 80)))
    return dice.form("wide_dims", [(512, 512), (512, 512), (384, 384), (wide, wide), (wide, other), (other, wide)])


def _dynamic(dice):
    return dice.form("dynamic", [False, True])


def _aligned(dice):
    return dice.signature("aligned", [True, True, False])


def _layout(dice):
    return dice.choose(ALIGNED if _aligned(dice) else UNALIGNED)


def _indices(dice):
    return dice.signature("indices", [dice.choose(["int32", "strided"]), "int64"])


def _dtype(dice):
    return dice.form("dtype", dice.target.dtypes)


def _formats(dice):
    """What a back end can read and write, which is more than it can multiply."""
    return FLOATS if dice.target.name == "cuda" else dice.target.dtypes


def _other_dtype(dice, name):
    return dice.form(name, [None] * 5 + [dtype for dtype in _formats(dice) if dtype in FLOATS])


def _dropout(dice):
    if dice.target.name == "cuda" and _is_wide(dice):
        return 0
    return dice.choose([0.1, 0.5]) if dice.form("dropout", [False] * 5 + [True]) else 0


def _large(dice):
    """Now and then, more tiles than a GPU has SMs."""
    return dice.between(1, 30) == 1 and dice.target.id in ("cuda-gpu", "triton-gpu")
