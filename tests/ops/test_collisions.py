"""Writes that would land on each other, or on what the call reads, are refused or made safe."""

import itertools
import random

import pytest
import torch

import headlong
from headlong import Quantized
from headlong._backends.torch import paged, step, store
from headlong._core.calls import Repeat
from headlong._ops import launch_cache
from headlong._ops.overlap import overlap, overlaps_itself, views_overlap
from tests.inputs import indices, randn
from tests.ops.refusals import assert_refused
from tests.oracle import assert_same_bits
from tests.paged_inputs import E4M3

K, V, SLOTS, LENGTHS = randn(2, 2, 2, 8), randn(2, 2, 2, 8, seed=1), indices([[0, 1], [4, 5]]), indices([2, 2])
OVERLAP = "k_cache and v_cache overlap, so storing v would overwrite keys"


def pool(*shape, dtype=torch.float32):
    return torch.zeros(*shape or (2, 4, 2, 8)).to(dtype)


def by_store(k, v, k_cache, v_cache):
    return headlong.store_kv, {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": SLOTS}


def by_step(k, v, k_cache, v_cache):
    return headlong.attention_step, {
        "q": K,
        "k": k,
        "v": v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "seq_lens": LENGTHS,
    }


def run(function, arguments, **changes):
    return function(**arguments | changes)


each_write = pytest.mark.parametrize("write", [by_store, by_step])


def test_overlap_is_exact_on_drawn_layouts():
    draw, memory = random.Random(0), torch.zeros(400, dtype=torch.int32)

    def drawn():
        shape, strides = ([draw.randint(low, high) for _ in range(3)] for low, high in ((1, 3), (0, 14)))
        view = memory.view(draw.choice([torch.int32, torch.int16])).as_strided(shape, strides, draw.randint(0, 30))
        places = itertools.product(*map(range, shape))
        return view, [view[place].data_ptr() + byte for place in places for byte in range(view.itemsize)]

    answers = set()
    for _ in range(300):
        (first, first_bytes), (second, second_bytes) = drawn(), drawn()
        expected = bool(set(first_bytes) & set(second_bytes)), len(set(first_bytes)) < len(first_bytes)
        assert (overlap(first, second), overlaps_itself(first)) == expected
        answers.add(expected)
    assert len(answers) == 4


def test_the_layouts_of_large_pools_are_told_apart():
    for order in itertools.permutations(range(5)):  # of pages, K or V, tokens, heads and layers in memory
        sizes = 30011, 2, 16, 8, 61
        whole = torch.empty(*(sizes[dim] for dim in order), 128, dtype=torch.bfloat16, device="meta")
        k, v = whole.permute(*map(order.index, range(5)), 5)[..., 7, :].unbind(1)
        assert not views_overlap(k, v)
        assert views_overlap(k[1:], k)
        assert not overlaps_itself(k)


@each_write
@pytest.mark.parametrize(
    "caches",
    [
        lambda: [pool()] * 2,
        lambda: (lambda whole: (whole[:2], whole[1:]))(pool(3, 4, 2, 8)),
        lambda: (lambda whole: (whole[..., :8], whole[..., 7:]))(pool(2, 4, 2, 15)),
        lambda: (lambda whole: (whole, torch.from_numpy(whole.numpy())))(pool()),
    ],
    ids=["one_tensor", "one_page", "one_column", "two_storages"],
)
def test_caches_that_overlap_are_refused(monkeypatch, write, caches):
    assert_refused(monkeypatch, *write(K, V, *caches()), ValueError, OVERLAP)


@each_write
def test_a_cache_that_overlaps_itself_is_refused(monkeypatch, write):
    windows = pool(6, 2, 8).unfold(0, 4, 2).permute(0, 3, 1, 2)
    assert_refused(monkeypatch, *write(K, V, pool(), windows), ValueError, "v_cache overlaps itself")


@each_write
@pytest.mark.parametrize("dim", range(5))
def test_interleaved_caches_are_written(write, dim):
    caches = torch.stack([pool(), pool()], dim).unbind(dim)
    run(*write(K, V, *caches))
    assert_same_bits([cache[:, :2] for cache in caches], [K, V])


@each_write
@pytest.mark.parametrize("columns", [slice(6), slice(2, 8), slice(None)], ids=str)
@pytest.mark.parametrize("kind", ["plain", "autocast", "fp8_cache", "fp8_tokens"])
def test_a_latent_cache_is_written(write, columns, kind):
    def sliced(x):
        return Quantized(x.data[..., columns], x.scale) if isinstance(x, Quantized) else x[..., columns]

    def new_cache():
        return Quantized(pool(dtype=E4M3), torch.full((2, 1), 0.5)) if kind == "fp8_cache" else pool()

    k, cache, expected = headlong.quantize(K) if kind == "fp8_tokens" else K, new_cache(), new_cache()
    with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
        out = run(*write(k, sliced(k), cache, sliced(cache)))
        wanted = run(*write(k, sliced(k), expected, sliced(new_cache())))
    assert out is None or out.equal(wanted)
    assert cache.data.float().equal(expected.data.float())
    assert cache.data.float().any()


@each_write
def test_a_latent_cache_whose_two_writes_differ_is_refused(monkeypatch, write):
    cache, fp8 = pool(), pool(dtype=E4M3)
    for v in (V[..., :6], K[..., 1:7]):
        assert_refused(monkeypatch, *write(K, v, cache, cache[..., :6]), ValueError, OVERLAP)
    for scales in ((1.0, 2.0), (torch.ones(2, 1), torch.ones(2, 1)), (1.0, torch.ones(()))):
        caches = map(Quantized, (fp8, fp8[..., :6]), scales)
        assert_refused(monkeypatch, *write(K, K[..., :6], *caches), ValueError, "with another scale")


def test_a_step_may_rotate_only_the_columns_that_are_not_values(monkeypatch):
    cache, expected, rope = pool(), pool(), headlong.Rope.build(2, 4)
    function, arguments = by_step(K, K[..., 2:], cache, cache[..., 2:])
    assert run(function, arguments, rope=rope).equal(
        run(*by_step(K, K[..., 2:], expected, pool(2, 4, 2, 6)), rope=rope)
    )
    assert cache.equal(expected)
    for changes in ({"rope": headlong.Rope.build(4, 4)}, {"norm": headlong.QKNorm(torch.ones(8), torch.ones(8))}):
        assert_refused(monkeypatch, function, arguments | changes, ValueError, "norm or rope changes those columns")


def test_tokens_that_lie_in_the_caches_are_read_before_any_is_written(backend):
    k_cache, v_cache = (randn(2, 16, 2, 64, seed=seed, dtype=backend.dtype, device=backend.device) for seed in (0, 1))
    slots = torch.arange(32, device=backend.device).flip(0).view(2, 16)
    for _ in range(2):
        expected = v_cache.flip(0, 1), k_cache.flip(0, 1)
        headlong.store_kv(v_cache, k_cache, k_cache, v_cache, slots)
        assert_same_bits((k_cache, v_cache), expected)


def test_a_step_whose_tokens_lie_in_the_caches():
    caches = randn(2, 4, 2, 8), randn(2, 4, 2, 8, seed=1)
    tokens, copies = (caches[0][:, :2], caches[1][:, 1:3], caches[0][:, :2]), [cache.clone() for cache in caches]
    expected = headlong.attention_step(*(x.clone() for x in tokens), *copies, LENGTHS)
    assert "q, since it overlaps a cache" in str(headlong.explain(headlong.attention_step, *tokens, *caches, LENGTHS))
    assert_same_bits((headlong.attention_step(*tokens, *caches, LENGTHS), *caches), (expected, *copies))


@pytest.mark.parametrize("function", [headlong.paged_attention, headlong.attention_step])
def test_an_out_may_overlap_q_but_not_a_cache_or_itself(monkeypatch, function):
    _, arguments = by_step(K, V, randn(2, 4, 2, 8), randn(2, 4, 2, 8, seed=1))
    if function is headlong.paged_attention:
        del arguments["k"], arguments["v"]
    q = K.clone()
    assert function(**arguments | {"q": q}, out=q).equal(function(**arguments))
    for out, message in (
        (arguments["k_cache"][:, 2:], "out overlaps k_cache"),
        (arguments["v_cache"][0].view(K.shape), "out overlaps v_cache"),
        (pool(3, 2, 8).unfold(0, 2, 1).permute(0, 3, 1, 2), "out overlaps itself"),
    ):
        assert_refused(monkeypatch, function, arguments | {"out": out}, ValueError, message)


def test_a_slot_that_is_named_twice_is_refused():
    caches = pool(), pool()
    with pytest.raises(ValueError, match=r"slots\[0, 1\] is 5; it must be named only once"):
        headlong.store_kv(K, V, *caches, indices([[0, 5], [-1, 5]]))
    assert not caches[0].any()
    headlong.store_kv(K, V, *caches, indices([[-1, 5], [-1, -1]]))
    assert caches[0][1, 1].equal(K[0, 1])


@pytest.mark.parametrize(
    ("lengths", "table", "options", "entry"),
    [
        ([6, 6], [[0, 2], [1, 2]], {}, "0, 1"),  # both write one slot
        ([8, 5], [[0, 2], [1, 2]], {}, "1, 1"),  # the first reads what the second writes
        ([6, 2], [[0, 0], [1, -1]], {}, "0, 1"),  # a sequence overwrites its own earlier key
        ([6, 6], [[0, 2], [1, 2]], {"key_start": indices([6, 6])}, "0, 1"),  # though no query reads them
        ([5, 6], [[0, 1], [0, 2]], {}, None),  # a shared prefix
        ([6, 0], [[0, 2], [0, 2]], {}, None),  # a padding row
        ([6, 2], [[0, 0], [1, -1]], {"window": 4}, None),  # a ring buffer
        ([8, 5], [[0, 2], [1, 2]], {"window": 3}, None),
    ],
)
def test_a_step_that_would_overwrite_another_key_is_refused(lengths, table, options, entry):
    caches, x = (pool(3, 4, 2, 8), pool(3, 4, 2, 8)), K[:, :1]
    arguments = x, x, x, *caches, indices(lengths), indices(table)
    if entry is None:
        headlong.attention_step(*arguments, **options)
        assert caches[0][table[0][1], lengths[0] - 5].equal(x[0, 0])
    else:
        with pytest.raises(ValueError, match=rf"block_table\[{entry}\] is .; it must be a page of its own"):
            headlong.attention_step(*arguments, **options)
        assert not caches[0].any()


@pytest.fixture
def repeats(monkeypatch):
    """A CPU that poses as a GPU, and back ends that note each repeat."""
    seen = []
    monkeypatch.setattr(store, "run", lambda call: Repeat([call.k, call.v, call.cache.k, call.cache.v], seen.append))
    monkeypatch.setattr(
        step, "run", lambda call, out, lse: Repeat([call.k, call.v, call.attention.k, out], seen.append)
    )
    monkeypatch.setattr(paged, "run", lambda call, out, lse: Repeat([call.q, call.k, out], seen.append))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("headlong._ops.launch_cache.checks_wanted", lambda tensor: False)
    yield seen
    launch_cache.clear()


@each_write
def test_a_repeat_on_caches_that_overlap_is_refused(repeats, write):
    for _ in range(2):
        whole = pool(3, 2, 4, 2, 8)
        run(*write(K, V, whole[:2, 0], whole[:2, 1]))
    assert len(repeats) == 1
    for v_cache in (whole[:2, 0], whole[1:, 0]):
        with pytest.raises(ValueError, match=OVERLAP):
            run(*write(K, V, whole[:2, 0], v_cache))
    run(*write(whole[0, 0].view(K.shape), V, whole[:2, 0], whole[:2, 1]))  # on a copy of k
    assert len(repeats) == 1


@each_write
def test_a_repeat_on_a_latent_cache_needs_v_to_be_k_s_columns(repeats, write):
    for k in (-K, V):
        cache = pool()
        run(*write(k, k[..., :4], cache, cache[..., :4]))
    assert len(repeats) == 1
    with pytest.raises(ValueError, match=OVERLAP):
        run(*write(K, V[..., :4], cache, cache[..., :4]))


def test_a_repeat_with_an_out_in_a_cache_is_refused(repeats):
    cache = pool()
    for _ in range(2):
        headlong.paged_attention(K, cache, cache, LENGTHS, out=torch.empty_like(K))
    with pytest.raises(ValueError, match="out overlaps k_cache"):
        headlong.paged_attention(K, cache, cache, LENGTHS, out=cache[1].view(K.shape))
    assert len(repeats) == 1
