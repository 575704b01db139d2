"""MLA and sparse calls from the launch cache: at other token counts, and only while V lies where it did."""

import pytest
import torch

import headlong
from headlong._backends.cuda import sparse
from headlong._ops import launch_cache
from tests.backends.cuda.test_resizing import driver, empty, outcome  # noqa: F401
from tests.paged_inputs import E4M3

POOL, ROWS, FP8 = empty(9, 64, 1, 576), empty(500, 1, 512), empty(9, 64, 1, 576, dtype=E4M3)
CACHE, SCALE = headlong.LatentCache(empty(9, 64, 1, 656, dtype=torch.uint8)), torch.ones(1)


@pytest.fixture
def plans(driver, monkeypatch):  # noqa: F811
    def run(*arguments, original=sparse.run):
        driver.plans += 1
        return original(*arguments)

    monkeypatch.setattr(sparse, "run", run)
    return driver


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def pair(*rows):
    return empty(*rows, 16, 512), empty(*rows, 16, 192)[..., 128:]


def lists(tokens, q, k, v, **more):
    return headlong.sparse_attention, {"q": q, "k": k, "v": v, "indices": ints(tokens, 700), **more}


def paged(batch, q, **more):
    caches = {"k_cache": POOL, "v_cache": POOL[..., :512]}
    return headlong.paged_attention, {"q": q, **caches, "seq_lens": ints(batch), "block_table": ints(batch, 9), **more}


def store(tokens, cache):
    rows = {"k": empty(tokens, 1, 576), "v": None, "k_cache": cache, "v_cache": None, "slots": ints(tokens)}
    return headlong.store_kv, rows


CALLS = {
    "pool": lambda n: lists(n, empty(n, 16, 576), POOL, POOL[..., :512], counts=ints(n), return_lse=True),
    "k_is_v": lambda n: lists(n, empty(n, 16, 512), ROWS, ROWS, out=empty(n, 16, 512), sinks=torch.ones(16)),
    "latent": lambda n: lists(n, pair(n), CACHE, CACHE, return_lse=True),
    "fp8": lambda n: lists(n, pair(n), headlong.Quantized(FP8, SCALE), headlong.Quantized(FP8[..., :512], SCALE)),
    "paged_pair": lambda n: paged(n, pair(n, 2), return_lse=True, out=empty(n, 2, 16, 512)),
    "packed_pair": lambda n: paged(n // 2, pair(n), cu_seqlens_q=ints(n // 2 + 1), return_lse=True),
    "store_keys": lambda n: store(n, POOL),
    "store_latent": lambda n: store(n, CACHE),
}


@pytest.mark.parametrize("kind", CALLS)
def test_the_launches_at_a_new_token_count_are_those_of_a_full_call(plans, kind):
    outcome(plans, *CALLS[kind](40))
    resized = outcome(plans, *CALLS[kind](61))
    assert plans.plans == 1
    launch_cache.clear()
    assert outcome(plans, *CALLS[kind](61)) == resized


@pytest.mark.parametrize("name", ["q", "indices", "counts"])
def test_sizes_that_disagree_are_refused(plans, name):
    def arguments(tokens):
        return lists(tokens, pair(tokens), CACHE, CACHE, counts=ints(tokens))[1]

    headlong.sparse_attention(**arguments(40))
    other = (pair(41)[0], pair(42)[1]) if name == "q" else arguments(42)[name]
    with pytest.raises(ValueError, match="shape"):
        headlong.sparse_attention(**arguments(41) | {name: other})


@pytest.mark.parametrize("function", ["sparse_attention", "paged_attention", "attention", "training"])
def test_values_that_leave_the_keys_memory_are_planned_anew(plans, function):
    def launches(k, v):
        q = empty(1, 20, 16, 512).requires_grad_(function == "training")
        if function == "paged_attention":
            return outcome(plans, headlong.paged_attention, {"q": q, "k_cache": k, "v_cache": v, "seq_lens": ints(1)})
        if function == "attention":
            return outcome(plans, headlong.attention, {"q": q, "k": k, "v": v})
        return outcome(plans, *lists(20, q[0], k, v))

    k, v = empty(2, 1, 64, 1, 512)
    shared, apart = launches(k, k[:]), launches(k, v)
    assert shared != apart
    assert (launches(v, v[:]), launches(v, k)) == (shared, apart)
