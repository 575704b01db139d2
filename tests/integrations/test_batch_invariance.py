"""`num_splits=1`, by which FlashAttention and PyTorch promise bits that do not depend on the batch."""

import pytest
import torch

from headlong._backends import selection
from headlong.integrations import flash_attn as fa2
from headlong.integrations import flash_attn_3 as fa3
from headlong.integrations.sdpa import _operators
from tests.integrations.flash_reference import Draw

pytestmark = pytest.mark.only_on("torch-cpu", "cuda-gpu")


def counting(q, step):
    return torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * step


def packed(q, k, v):
    return q[:, 0], k.flatten(0, 1), v.flatten(0, 1), counting(q, 1), counting(q, k.shape[1]), 1, k.shape[1]


def used(q, k):
    return counting(q, k.shape[1] - 9).diff()


def appending(module, new):
    def call(q, k, v, **splits):
        tokens = k[:, :new].clone(), v[:, :new].clone()
        return module.flash_attn_with_kvcache(q, k.clone(), v.clone(), *tokens, cache_seqlens=used(q, k), **splits)

    return call


def operator_with_pages(q, k, v, **splits):
    lengths = counting(q, 1), None, 1, k.shape[1]
    pages = {"seqused_k": used(q, k), "block_table": counting(q, 1)[:-1, None]}
    return _operators.forward(q[:, 0], k, v, *lengths, 0.0, False, False, **pages, **splits)[0]


# Each takes one query a sequence, as `[B, 1, H, D]`, and `[B, S, Hkv, D]` keys and values.
CALLS = {
    "2 cache": fa2.flash_attn_with_kvcache,
    "2 step": appending(fa2, 1),
    "3 cache": fa3.flash_attn_with_kvcache,
    "3 step": appending(fa3, 1),
    "3 append": appending(fa3, 2),
    "3 dense": fa3.flash_attn_func,
    "3 varlen": lambda *qkv, **splits: fa3.flash_attn_varlen_func(*packed(*qkv), **splits),
    "3 pass": lambda *qkv, **splits: fa3._flash_attn_forward(*qkv, **splits)[0],
    "3 pass, cache": lambda q, k, v, **splits: fa3._flash_attn_forward(
        q, k, v, kv_batch_idx=counting(q, 1)[:-1], **splits
    )[0],
    "operator": lambda q, k, v, **splits: _operators.forward(q, k, v, None, None, 1, 0, 0.0, False, False, **splits)[0],
    "operator, varlen": lambda *qkv, **splits: _operators.forward(*packed(*qkv), 0.0, False, False, **splits)[0],
    "operator, seqused_k": lambda q, k, v, **splits: _operators.forward(
        *packed(q, k, v), 0.0, False, False, seqused_k=used(q, k), **splits
    )[0],
    "operator, pages": operator_with_pages,
}


@pytest.mark.parametrize("name", CALLS)
def test_one_split_gives_the_same_bits_in_any_batch(backend, name):
    draw, length = Draw(backend), 200 if backend.device == "cpu" else 2048
    q, k, v = draw(9, 1, 8, 64), draw(9, length, 2, 64), draw(9, length, 2, 64)
    assert CALLS[name](q[4:5], k[4:5], v[4:5], num_splits=1).equal(CALLS[name](q, k, v, num_splits=1)[4:5])


@pytest.mark.parametrize("name", CALLS)
def test_only_one_split_asks_for_that(name, monkeypatch):
    asked = []

    def observe(choice, call):
        if choice.operation != "store":
            asked.append(getattr(call, "attention", call).batch_invariant)

    monkeypatch.setattr(selection, "observers", [observe])
    for splits in (0, 1, 2):
        CALLS[name](torch.ones(2, 1, 2, 8), torch.ones(2, 20, 2, 8), torch.ones(2, 20, 2, 8), num_splits=splits)
    assert asked == [False, True, False]


def test_version_3_takes_one_split_by_default_where_it_has_no_cache(calls):
    x = torch.ones(1, 3, 3, 2, 8)
    fa3.flash_attn_qkvpacked_func(x)
    fa3.flash_attn_func(*x.unbind(2))
    assert [call.batch_invariant for call in calls] == [True, True]
