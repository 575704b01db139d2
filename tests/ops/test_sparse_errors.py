"""What `sparse_attention`, q as a pair and stores of latent rows refuse."""

import pytest
import torch

import headlong
from headlong import LatentCache, Quantized
from tests.ops.refusals import assert_refused
from tests.paged_inputs import E4M3, E5M2


def zeros(*shape, dtype=torch.float32, **options):
    return torch.zeros(shape, dtype=dtype, **options)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def latent(*shape):
    return LatentCache(zeros(*shape, dtype=torch.uint8))


def both(value):
    return {"k": value, "v": value}


Q, K, FP8, CACHE = zeros(3, 4, 8), zeros(9, 2, 8), zeros(9, 2, 8, dtype=E4M3), latent(2, 4, 1, 656)
LEARNED = zeros(3, 4, 8, requires_grad=True)

# fmt: off
PAIRS = [
    (lambda q: (q, q, q), ValueError, "q has 3 parts"),
    (lambda q: (q[..., :6], None), TypeError, "q[1] has type NoneType"),
    (lambda q: (q[..., :6].to(E4M3), q[..., 6:]), TypeError, "q[0] has dtype torch.float8_e4m3fn"),
    (lambda q: (q[..., :6], q[..., 6:].half()), TypeError, "q[0] and q[1] have dtypes torch.float32 and torch.float16"),
    (lambda q: (q[..., :6], q[..., :1, 6:]), ValueError, "q[0] and q[1] have shapes"),
    (lambda q: (q, q[..., :0]), ValueError, "which must be at least 1"),
    (lambda q: (q, q[..., :1]), ValueError, "which is ...9"),
]

SPARSE = [
    *(({"q": make(Q)}, error, message) for make, error, message in PAIRS),
    ({"q": Q[None]}, ValueError, "q has shape [1, 3, 4, 8]; it must be [tokens, heads, head_dim]"),
    ({"q": Quantized(Q.to(E4M3), 1.0)}, TypeError, "q has type headlong.Quantized"),
    ({"q": Q[:, :3]}, ValueError, "q has 3 heads and k has 2"),
    ({"q": zeros(3, 4, 577), "k": zeros(9, 2, 577)}, ValueError, "head dim 577; it must be from 1 to 576"),
    (both(K[0]), ValueError, "k has shape [2, 8]; it must be [rows, heads, head_dim] or [pages"),
    ({"v": K[1:]}, ValueError, "v has shape [8, 2, 8]"),
    ({"v": K[None]}, ValueError, "v has shape [1, 9, 2, 8]"),
    ({"v": zeros(9, 2, 513)}, ValueError, "v has head dim 513"),
    ({"k": K.half()}, TypeError, "q, k and v have dtypes"),
    ({"k": FP8, "v": FP8.to(E5M2)}, TypeError, "or k and v the same FP8 dtype"),
    ({"k": K.to("meta")}, ValueError, "k is on meta"),
    (both(Quantized(FP8, zeros(3, 1, 2, 1))), ValueError, "k.scale has shape [3, 1, 2, 1]"),
    ({"k": Quantized(FP8, zeros(9, 2, 1), dynamic=True), "v": FP8}, ValueError, "k has dynamic scales and v has not"),
    ({"k": CACHE}, ValueError, "one is a LatentCache; pass the same cache as both"),
    ({"k": CACHE, "v": latent(2, 4, 1, 656)}, ValueError, "pass the same cache as both"),
    (both(CACHE), ValueError, "k has head dim 576; it must have that of q, which is 8"),
    (both(CACHE.data), TypeError, "k has dtype torch.uint8"),
    (both(latent(2, 4, 1, 528)), ValueError, "k.data has shape [2, 4, 1, 528]"),
    (both(latent(8, 1, 656)), ValueError, "it must be [pages, page_size, 1, 656 or 584]"),
    (both(LatentCache(CACHE.data[:, ::2])), ValueError, "the bytes of each page must be contiguous"),
    (both(LatentCache(CACHE.data.view(E4M3))), TypeError, "k.data has dtype torch.float8_e4m3fn"),
    ({"indices": zeros(3, 5)}, TypeError, "indices has dtype torch.float32"),
    *(({"indices": ints(*shape)}, ValueError, "indices has shape")
      for shape in ((3,), (2, 5), (3, 4, 5), (1, 3, 2, 5))),
    ({"counts": ints(3, 1)}, ValueError, "counts has shape [3, 1]"),
    ({"counts": 5}, TypeError, "counts has type int"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"sinks": zeros(2)}, ValueError, "sinks has shape [2]"),
    *(({name: 1}, TypeError, f"{name} has type int") for name in ("deterministic", "batch_invariant", "return_lse")),
    ({"out_dtype": E4M3}, TypeError, "out_dtype is torch.float8_e4m3fn"),
    ({"out": zeros(3, 4, 7)}, ValueError, "out has shape [3, 4, 7]"),
    ({"out": zeros(1, 4, 8).expand(3, 4, 8)}, ValueError, "out is expanded"),
    ({"out": Q.clone(), "out_dtype": torch.float16}, TypeError, "out has dtype torch.float32"),
    ({"q": LEARNED, "out": Q.clone()}, ValueError, "q needs a gradient, and calls with out record none"),
    ({"q": LEARNED, **both(FP8)}, ValueError, "q needs a gradient, and calls with FP8 record none"),
    ({"q": zeros(3, 4, 576), **both(CACHE), "sinks": LEARNED[0, :, 0]}, ValueError, "sinks needs a gradient"),
]

POOL = zeros(2, 4, 1, 576, dtype=E4M3)
STORE = [
    ({"v": zeros(3, 1, 512)}, TypeError, "v_cache is None and v is not"),
    ({"v_cache": CACHE}, TypeError, "v is None and v_cache is not"),
    ({"v": zeros(3, 1, 512), "v_cache": CACHE}, ValueError, "pass None as v and v_cache"),
    ({"k": zeros(3, 1, 512)}, ValueError, "k has shape [3, 1, 512]; ...here [3, 1, 576]"),
    ({"k": zeros(3, 1, 576, requires_grad=True)}, ValueError, "k needs a gradient"),
    ({"slots": ints(2)}, ValueError, "slots has shape [2]"),
    ({"k_cache": latent(2, 4, 2, 656)}, ValueError, "k_cache.data has shape [2, 4, 2, 656]"),
    ({"k_cache": LatentCache(CACHE.data[:1].expand(2, -1, -1, -1))}, ValueError, "k_cache is expanded"),
    ({"k_cache": LatentCache(CACHE.data.as_strided((2, 4, 1, 656), (656, 656, 656, 1)))}, ValueError,
     "overlaps itself"),
    ({"k_cache": zeros(2, 4, 1, 577)}, ValueError, "k_cache has 1 heads, with dim 577"),
    ({"k_cache": Quantized(POOL, 0.0)}, ValueError, "k_cache.scale is 0.0"),
    ({"k_cache": Quantized(POOL, POOL.view(torch.float32)[..., :1], True)}, ValueError,
     "k_cache and k_cache.scale overlap"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "error", "message"), SPARSE)
def test_sparse_attention(monkeypatch, changes, error, message):
    arguments = {"q": Q, "k": K, "v": K, "indices": ints(3, 5)}
    assert_refused(monkeypatch, headlong.sparse_attention, arguments | changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), STORE)
def test_store_kv(monkeypatch, changes, error, message):
    arguments = {"k": zeros(3, 1, 576), "v": None, "k_cache": CACHE, "v_cache": None, "slots": torch.arange(3)}
    assert_refused(monkeypatch, headlong.store_kv, arguments | changes, error, message)


PAGED = {"q": Q[None], "k_cache": K[None], "v_cache": K[None] + 1, "seq_lens": ints(1)}


@pytest.mark.parametrize(
    ("make", "error", "message"), [*PAIRS, (lambda q: (q[..., :6], LEARNED[None, ..., 6:]), ValueError, "q needs a")]
)
def test_a_pair_in_paged_attention(monkeypatch, make, error, message):
    assert_refused(monkeypatch, headlong.paged_attention, PAGED | {"q": make(Q[None])}, error, message)


def test_where_neither_is_taken(monkeypatch):
    new = {"q": Q[None].split(6, -1), **both(K[None, :3])}
    assert_refused(monkeypatch, headlong.attention_step, PAGED | new, TypeError, "q has type tuple")
    caches = {"k_cache": CACHE, "v_cache": CACHE}
    assert_refused(
        monkeypatch, headlong.paged_attention, PAGED | caches, TypeError, "k_cache has type headlong.LatentCache"
    )
