"""Both versions of `flash_attn_with_kvcache`, and FlashAttention-2's paged varlen call."""

import math
from dataclasses import dataclass, field

import pytest
import torch

from headlong.integrations import flash_attn as fa2
from headlong.integrations import flash_attn_3 as fa3
from tests.backends.forward.test_graphs import capture
from tests.integrations.flash_reference import E4M3, Draw, assert_accurate, assert_lse, attend, turn
from tests.oracle import bits, unit_in_last_place

pytestmark = pytest.mark.only_on("torch-cpu", "cuda-gpu")

CAUSAL, STEP, APART = {"causal": True}, ["step"], ["store", "paged"]
ROTATED = ["rotate", "rotate", *APART]


@dataclass
class Call:
    """Three sequences with room for 32 keys each. A list of counts is packed."""

    name: str
    runs: list[str]
    queries: int | list[int] = 3
    new: int | list[int] | None = None
    lengths: int | tuple[int, ...] | None = (5, 20, 0)
    lists: dict = field(default_factory=dict)  # arguments of [B]
    options: dict = field(default_factory=dict)
    features: str = ""
    versions: str = "23"


LEFTPAD, ROWS = {"cache_leftpad": [2, 9, 0]}, {"cache_batch_idx": [4, 0, 2]}
CHUNKS, STARTS = {"attention_chunk": 4}, {"rotary_seqlens": [30, 1, 7]}
CALLS = [
    Call("the whole cache", ["paged"], lengths=None),
    Call("an empty sequence", ["paged"], options=CAUSAL, features="paged"),
    Call("one integer length", STEP, new=3, lengths=7, lists=ROWS),
    Call("a cache with spare rows", STEP, new=3, features="spare"),
    Call("decode", STEP, 1, 1, features="rotary paged"),
    Call("causal rotary", STEP, new=3, lists=LEFTPAD | ROWS, options=CAUSAL, features="rotary"),
    Call("local rotary", STEP, new=3, options={"window_size": (2, 1), "rotary_interleaved": False}, features="rotary"),
    Call("unmasked rotary", ROTATED, new=3, lists=LEFTPAD | ROWS, features="rotary"),
    Call("more keys than queries", ROTATED, 2, 5, options=CAUSAL, features="rotary paged"),
    Call("fewer keys than queries", APART, 3, 1, options={"causal": True, "softcap": 2.0, "softmax_scale": 0.3}),
    Call("prefill", STEP, 12, 12, lists=LEFTPAD, options=CAUSAL, features="rotary paged"),
    Call("alibi", STEP, new=3, lists=LEFTPAD, features="alibi", versions="2"),
    Call("causal alibi", STEP, new=3, lists=LEFTPAD, options=CAUSAL, features="alibi", versions="2"),
    Call("rows of the table", STEP, new=3, lists=ROWS, features="paged", versions="3"),
    Call("rotary_seqlens", STEP, new=3, lists=STARTS, options=CAUSAL, features="rotary", versions="3"),
    Call("unmasked rotary_seqlens", ROTATED, new=3, lists=STARTS, features="rotary", versions="3"),
    Call("packed", STEP, [1, 0, 4], [1, 0, 4], lists=STARTS, options=CAUSAL, features="rotary paged", versions="3"),
    Call("packed apart", ROTATED, [1, 2, 4], [3, 0, 2], options=CAUSAL, features="rotary paged", versions="3"),
    Call("packed queries", ROTATED, [1, 0, 4], 2, features="rotary", versions="3"),
    Call("packed keys", APART, 3, [3, 0, 2], lists=ROWS, versions="3"),
    Call("chunks", ROTATED, 6, 6, lists=LEFTPAD, options=CHUNKS, features="rotary", versions="3"),
    Call("packed chunks", ["paged"], [7, 1, 2], options=CHUNKS | CAUSAL, features="paged", versions="3"),
    Call("qv", ROTATED, new=3, options=CAUSAL, features="qv rotary paged", versions="3"),
    Call("qv after k", ["paged"], features="qv k_first", versions="3"),
    Call("fp8", ["paged"], lists=ROWS, options=CAUSAL, features="fp8_cache fp8_tokens", versions="3"),
    Call("fp8 appended", APART, new=3, options=CAUSAL, features="fp8_cache fp8_tokens paged", versions="3"),
    Call("fp8 rotary", ROTATED, new=3, options=CAUSAL, features="fp8_cache fp8_tokens rotary", versions="3"),
    Call("fp8 tables", ROTATED, new=3, features="fp8_cache fp8_tokens rotary fp8_tables", versions="3"),
    Call("fp8 chunks", ["paged"], [7, 1, 2], options=CHUNKS, features="fp8_cache fp8_tokens", versions="3"),
    Call("fp8 cache alone", STEP, new=3, features="fp8_cache", versions="3"),
    Call("fp8 cache alone, apart", APART, [1, 2, 4], [3, 0, 2], features="fp8_cache", versions="3"),
]  # fmt: skip


def build(call, draw, version):
    """The arguments. Every slot that holds no key of a sequence is NaN."""
    features = call.features.split()
    wide = torch.bfloat16 if "fp8_cache" in features else draw.dtype
    dtype = E4M3 if "fp8_tokens" in features else wide
    rows = 5 if "cache_batch_idx" in call.lists or "spare" in features else 3

    def tokens(counts, heads):
        return draw(*([sum(counts)] if isinstance(counts, list) else [3, counts]), heads, 64, dtype=dtype)

    arguments = {"q": tokens(call.queries, 4), **call.options}
    arguments |= {name: draw.integers(values) for name, values in call.lists.items()}
    arguments["cache_seqlens"] = draw.integers(call.lengths) if isinstance(call.lengths, tuple) else call.lengths
    if isinstance(call.queries, list):
        arguments |= {"cu_seqlens_q": draw.offsets(call.queries), "max_seqlen_q": max(call.queries)}
    if call.new is not None:
        arguments |= {"k": tokens(call.new, 2), "v": tokens(call.new, 2)}
    if isinstance(call.new, list):
        arguments["cu_seqlens_k_new"] = (
            arguments["cu_seqlens_q"] if call.new == call.queries else draw.offsets(call.new)
        )
    if "rotary" in features:
        arguments["rotary_cos"], arguments["rotary_sin"] = draw.tables(dtype=E4M3 if "fp8_tables" in features else wide)
    if "alibi" in features:
        arguments["alibi_slopes"] = draw.positive(3, 4) / 4
    if "qv" in features:
        arguments["qv"] = tokens(call.queries, 4)
    if "fp8_cache" in features:
        arguments |= {f"{name}_descale": draw.positive(3, 2) for name in ("qkv" if dtype == E4M3 else "kv")}

    slots = torch.arange(rows * 32).view(rows, 32)
    if "paged" in features:
        table = torch.randperm(rows * 4, generator=draw.generator).view(rows, 4)
        slots = (8 * table[..., None] + torch.arange(8)).flatten(1)
        arguments["block_table" if version == "2" else "page_table"] = draw.integers(table.tolist())
    slots = slots[call.lists.get("cache_batch_idx", [0, 1, 2])]
    pool = torch.full((rows * 32, 2, 128), math.nan)
    for own, (start, end) in zip(slots, key_ranges(call), strict=True):
        pool[own[start:end]] = torch.randn(end - start, 2, 128, generator=draw.generator)
    pool = pool.to(E4M3 if "fp8_cache" in features else wide).to(draw.device)
    halves = pool.unflatten(0, (-1, 8 if "paged" in features else 32)).split(64, -1)
    arguments["k_cache"], arguments["v_cache"] = halves if "k_first" in features else halves[::-1]
    return arguments, slots


def key_ranges(call):
    ends = call.lengths if isinstance(call.lengths, tuple) else [32 if call.lengths is None else call.lengths] * 3
    return list(zip(call.lists.get("cache_leftpad", [0] * 3), ends, strict=True))


def sequences_of(tensor, counts):
    return tensor.cpu().double().flatten(0, -3).split(counts)


def check(call, arguments, slots, before, out, lse, empty_lse):
    """The cache holds the new tokens and is otherwise unchanged, and the output is right for what the cache holds."""
    counts = [value if isinstance(value, list) else [value or 0] * 3 for value in (call.queries, call.new)]
    after = {name: arguments[f"{name}_cache"].flatten(0, 1).cpu() for name in "kv"}
    scales = {name: arguments.get(f"{name}_descale", torch.ones(3, 2)).cpu().double()[..., None] for name in "qkv"}
    options = {name: value for name, value in call.options.items() if name != "rotary_interleaved"}
    advancing = bool({"causal", "window_size", "attention_chunk"} & options.keys())
    untouched, results = torch.ones(len(after["k"]), dtype=torch.bool), {torch.float64: [], out.dtype: []}

    def rotated(x, start, step):
        if "rotary_cos" not in arguments:
            return x
        tables, interleaved = (
            (arguments["rotary_cos"], arguments["rotary_sin"]),
            call.options.get("rotary_interleaved", True),
        )
        return turn(x, *tables, start + step * torch.arange(len(x)), interleaved)

    for index, (start, end) in enumerate(key_ranges(call)):
        position = call.lists["rotary_seqlens"][index] if "rotary_seqlens" in call.lists else end
        written = slots[index, end : end + counts[1][index]]
        untouched[written] = False
        for name in "kv" if len(written) else "":
            new, dtype = sequences_of(arguments[name], counts[1])[index], after[name].dtype
            new = new if arguments[name].dtype == E4M3 else new / scales[name][index]
            new = rotated(new, position, 1) if name == "k" else new
            exact = arguments[name].dtype == dtype and (name == "v" or "rotary_cos" not in arguments)
            tolerance = 0 if exact else unit_in_last_place(new.abs().max().item(), dtype)
            torch.testing.assert_close(after[name].double()[written], new, rtol=0, atol=tolerance)

        own = {
            name: after[name].double()[slots[index, start : end + len(written)]] * scales[name][index] for name in "kv"
        }
        q = rotated(sequences_of(arguments["q"], counts[0])[index], position, advancing)
        own["q"] = q * scales["q"][index].repeat_interleave(2, 0)
        if "qv" in arguments:
            own["qv"] = sequences_of(arguments["qv"], counts[0])[index]
        slopes = arguments["alibi_slopes"][index].cpu().double() if "alibi_slopes" in arguments else None
        for dtype, found in results.items():
            found.append(attend(**{name: x.to(dtype) for name, x in own.items()}, alibi_slopes=slopes, **options))

    for name in "kv":
        assert bits(after[name])[untouched].equal(bits(before[name].flatten(0, 1).cpu())[untouched])
    assert out.shape == arguments["q"].shape
    assert out.dtype == (torch.bfloat16 if arguments["q"].dtype == E4M3 else arguments["q"].dtype)
    exact, plain = (torch.cat([part for part, _ in results[dtype]]) for dtype in (torch.float64, out.dtype))
    assert_accurate(out.flatten(0, -3), exact, plain)
    assert lse.shape == (*out.shape[:-3], out.shape[-2], out.shape[-3])
    # Rounding the rotated queries to bf16 moves scores of a few units by up to 2^-8 of themselves.
    tolerance = 1e-10 if out.dtype == torch.float64 else 3e-2 if "rotary_cos" in arguments else 4e-3
    exact_lse = torch.cat([part for _, part in results[torch.float64]], 1)
    assert_lse(lse.movedim(-2, 0).flatten(1), exact_lse, empty_lse, tolerance)


def caches(arguments):
    return {name: arguments[f"{name}_cache"].clone() for name in "kv"}


def named(name):
    return next(call for call in CALLS if call.name == name)


@pytest.mark.parametrize(
    ("call", "version"),
    [pytest.param(call, version, id=f"{call.name}-{version}") for call in CALLS for version in call.versions],
)
def test_matches(backend, call, version):
    arguments, slots = build(call, Draw(backend), version)
    before, function = caches(arguments), {"2": fa2, "3": fa3}[version].flash_attn_with_kvcache
    out, lse, *rest = function(**arguments, num_splits=2, return_softmax_lse=True)
    assert backend.runs == call.runs
    assert [part.shape for part in rest] == ([] if version == "2" else [(0,), (0,)])
    check(call, arguments, slots, before, out, lse, math.inf if version == "2" else -math.inf)
    torch.testing.assert_close(function(**arguments), out)  # so cache_seqlens has not moved


def test_varlen_with_a_block_table(backend):
    call, draw = Call("", [], [4, 1, 2], options=CAUSAL, features="paged alibi"), Draw(backend)
    arguments, slots = build(call, draw, "2")
    positional = [arguments[name] for name in ("q", "k_cache", "v_cache", "cu_seqlens_q")]
    options = {name: arguments[name] for name in ("causal", "alibi_slopes", "block_table")}
    before = caches(arguments)
    out, lse, _ = fa2.flash_attn_varlen_func(
        *positional, draw.offsets(call.lengths), 4, 20, **options, return_attn_probs=True
    )
    check(call, arguments, slots, before, out, lse, math.inf)


@pytest.mark.parametrize(
    ("name", "tracked"), [("decode", "q"), ("decode", "k_cache"), ("packed apart", "v"), ("fp8 rotary", "k")]
)
def test_a_tensor_that_needs_a_gradient_runs_forward(backend, name, tracked):
    call = named(name)
    arguments, slots = build(call, Draw(backend), "3")
    before = caches(arguments)
    leaf = arguments[tracked].detach().requires_grad_()
    out, lse, *_ = fa3.flash_attn_with_kvcache(**arguments | {tracked: leaf}, return_softmax_lse=True)
    check(call, arguments, slots, before, out.detach(), lse.detach(), -math.inf)
    with pytest.raises(NotImplementedError, match="attention over a KV cache or a block_table has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_table_refuses_only_the_backward_pass(fresh_compiler, compiled):
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in [(3, 2, 8), (1, 5, 2, 8), (1, 5, 2, 8)])
    lengths = torch.tensor([0, 3]), torch.tensor([0, 5]), 3, 5
    function = fa2.flash_attn_varlen_func
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    out = function(q, k, v, *lengths, block_table=torch.tensor([[0]]))
    torch.testing.assert_close(out, attend(q, k[0], v[0])[0])
    with pytest.raises(NotImplementedError, match="a block_table has no gradient"):
        out.sum().backward()
    assert q.grad is k.grad is v.grad is None


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_latent_cache_as_an_engine_passes_it(backend, page_size):
    """Views of one pool with one head, and offsets of new keys beside no new keys."""
    draw = Draw(backend)
    pool, q, qv = draw(8, 1, 128), draw(1, 4, 32), draw(1, 4, 96)
    k_cache, v_cache = (part.view(-1, page_size, 1, part.shape[2]) for part in (pool[..., 96:], pool[..., :96]))
    out = fa3.flash_attn_with_kvcache(
        q, k_cache, v_cache, qv=qv, cache_seqlens=draw.integers([7]), page_table=draw.integers([range(8 // page_size)]),
        cu_seqlens_q=draw.offsets([1]), cu_seqlens_k_new=draw.offsets([7]), max_seqlen_q=1, causal=True,
    )  # fmt: skip
    inputs = {"q": q, "k": pool[:7, :, 96:], "v": pool[:7, :, :96], "qv": qv}
    exact, plain = (attend(**{name: x.cpu().to(dtype) for name, x in inputs.items()})[0] for dtype in (float, q.dtype))
    assert_accurate(out, exact, plain)


def test_scheduler_metadata_changes_nothing(backend):
    arguments, _ = build(named("decode"), Draw(backend), "3")
    metadata = fa3.get_scheduler_metadata(3, 1, 32, 4, 2, 64, arguments["cache_seqlens"], page_size=8)
    assert (metadata.dtype, metadata.device) == (torch.int32, arguments["q"].device)
    out = fa3.flash_attn_with_kvcache(**arguments, scheduler_metadata=metadata, pack_gqa=True, sm_margin=4)
    assert out.equal(fa3.flash_attn_with_kvcache(**arguments))


@pytest.mark.parametrize("name", ["causal rotary", "packed apart"])
def test_traces_whole(backend, fresh_compiler, name):
    call = named(name)
    arguments, slots = build(call, Draw(backend), "3")
    arguments |= {name: arguments[name].contiguous() for name in ("k_cache", "v_cache")}
    before = caches(arguments)
    compiled = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend="aot_eager")
    check(call, arguments, slots, before, *compiled(**arguments, return_softmax_lse=True)[:2], -math.inf)


def test_qv_runs_outside_a_compiled_graph(backend, fresh_compiler):
    call = named("qv")
    arguments, slots = build(call, Draw(backend), "3")
    before, compiled = caches(arguments), torch.compile(fa3.flash_attn_with_kvcache, backend="aot_eager")
    check(call, arguments, slots, before, *compiled(**arguments, return_softmax_lse=True)[:2], -math.inf)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("name", ["causal rotary", "packed apart", "chunks", "fp8 appended"])
def test_a_graph_follows_the_lengths(backend, name):
    call, draw = named(name), Draw(backend)
    arguments, slots = build(call, draw, "3")
    before = caches(arguments)
    arguments["cache_seqlens"].copy_(draw.integers([3, 11, 0]))
    graph, (out, lse, *_) = capture(lambda: fa3.flash_attn_with_kvcache(**arguments, return_softmax_lse=True))
    arguments["cache_seqlens"].copy_(draw.integers(call.lengths))
    for part in "kv":
        arguments[f"{part}_cache"].copy_(before[part])
    graph.replay()
    check(call, arguments, slots, before, out, lse, -math.inf)


@pytest.mark.parametrize("name", ["fewer keys than queries", "more keys than queries"])
@pytest.mark.usefixtures("unchecked")
def test_a_full_sequence_harms_no_other(backend, name):
    arguments, _ = build(named(name), Draw(backend), "3")
    before = caches(arguments)
    expected = fa3.flash_attn_with_kvcache(**arguments)
    arguments["cache_seqlens"][0] = 32
    arguments["k_cache"].copy_(before["k"])
    out = fa3.flash_attn_with_kvcache(**arguments)
    assert out[0].isnan().all()
    torch.testing.assert_close(out[1:], expected[1:])


X, LENGTHS, TABLE = torch.ones(2, 2, 2, 8), torch.tensor([1, 2]), torch.ones(8, 4)
NEW = {"k": X, "v": X, "cache_seqlens": LENGTHS}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("k", {"k": X}),
        ("k", NEW | {"k": X[:1]}),
        ("q", NEW | {"q": torch.ones(2, 1, 3, 8)}),
        ("qv", NEW | {"qv": X}),
        (r"seq_lens\[1\]", NEW | {"cache_seqlens": torch.tensor([1, 5])}),
        (r"seq_lens\[1\]", NEW | {"cache_seqlens": torch.tensor([1, 5]), "q": X[:, :1]}),
        (r"seq_lens\[\d\]", NEW | {"cache_seqlens": torch.tensor([1, 5]), "attention_chunk": 2}),
        (r"block_table\[1, 0\]", NEW | {"page_table": torch.tensor([[0], [-1]]), "q": X[:, :1]}),
        (r"key_start\[0\]", NEW | {"cache_leftpad": -LENGTHS, "q": X[:, :1]}),
        ("rotary_cos", {"rotary_cos": TABLE, "rotary_sin": TABLE}),
        ("rotary_sin", NEW | {"rotary_cos": TABLE}),
        ("rotary_seqlens", NEW | {"rotary_cos": TABLE, "rotary_sin": TABLE, "rotary_seqlens": LENGTHS[:1]}),
        ("cache_seqlens", NEW | {"cache_seqlens": None}),
        ("cache_seqlens", NEW | {"cache_seqlens": 5}),
        ("cache_seqlens", {"cache_seqlens": -1}),
        ("cache_seqlens", {"cache_seqlens": LENGTHS.float()}),
        ("cache_batch_idx", {"cache_batch_idx": LENGTHS[:1]}),
        ("cache_leftpad", {"cache_leftpad": 1}),
        ("page_table", {"page_table": LENGTHS}),
        ("k_cache", {"q": X.to(E4M3)}),
        ("k_cache", {"q": torch.ones(3, 1, 2, 8)}),
    ],
)
def test_refuses_by_name_and_stores_nothing(name, changes):
    arguments = {"q": X, "k_cache": torch.zeros(2, 6, 2, 8), "v_cache": torch.zeros(2, 6, 2, 8), **changes}
    with pytest.raises((ValueError, TypeError), match=rf"^{name} "):
        fa3.flash_attn_with_kvcache(**arguments)
    assert not arguments["k_cache"].any()
    assert not arguments["v_cache"].any()


@pytest.mark.parametrize("queries", [2, 1], ids=["step", "apart"])
def test_writes_that_collide_are_refused(queries):
    q, (k_cache, v_cache) = X[:, :queries], torch.zeros(2, 2, 6, 2, 8)
    with pytest.raises(ValueError, match="k_cache and v_cache overlap"):
        fa2.flash_attn_with_kvcache(q, k_cache, k_cache, X, 2 * X, cache_seqlens=LENGTHS)
    with pytest.raises(ValueError, match=r"slot|page"):
        fa2.flash_attn_with_kvcache(q, k_cache, v_cache, **NEW, cache_batch_idx=torch.tensor([1, 1]))
    assert not k_cache.any()
    assert not v_cache.any()
