"""What is particular to Hopper's sparse backward pass: its blocks of heads, its chunks, its sums and its launches."""

import math

import pytest
import torch
from torch import bfloat16, float16, float32

import headlong
from headlong._backends import targets
from headlong._backends.cuda import sparse_backward
from headlong._backends.cuda.sm90 import sparse_backward as launcher
from headlong._core.sparse import SparseBackwardCall, SparseCall
from tests import sparse_oracle
from tests.backends.cuda.launches import launched
from tests.backends.cuda.test_compilation import compile_cleanly
from tests.inputs import randn
from tests.oracle import assert_same_bits
from tests.sparse_inputs import SparseCase

on_gpu = pytest.mark.only_on("cuda")
both_orders = pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
both_sums = pytest.mark.parametrize("folds_dv", [True, False], ids=["folded", "apart"])


def describe(arguments, folds_dv=True, deterministic=False, dout_size=1.0):
    """The backward pass of a forward pass on `torch`, with a `dlse`."""
    with headlong.use_backend("torch"):
        out, lse = headlong.sparse_attention(**arguments, return_lse=True)
    q, k, v, indices = (arguments[name] for name in ("q", "k", "v", "indices"))
    k, v = (pool if pool.dim() == 4 else pool[None] for pool in (k, v))
    indices, scale = indices if indices.dim() == 3 else indices[:, None], arguments.get("scale", q.shape[2] ** -0.5)
    forward = SparseCall(q, None, k, v, indices, arguments.get("counts"), scale, None, out.dtype, True, "cuda")
    dout = dout_size * randn(*out.shape, dtype=q.dtype, device=q.device, seed=1)
    dlse = dout_size * randn(*lse.shape, dtype=lse.dtype, device=q.device, seed=2)
    return SparseBackwardCall(forward._replace(deterministic=deterministic), out, lse, dout, dlse, folds_dv)


def differentiate(call):
    assert sparse_backward.decline(call) is None
    outputs = [each if each is None else each.fill_(math.inf) for each in call.new_outputs()]
    sparse_backward.run(call, *outputs)
    dq, dk, dv, delta = outputs
    expected = (call.dout.double() * call.out).sum(2).T - call.dlse
    torch.testing.assert_close(delta, expected.float(), rtol=1e-4, atol=1e-4, equal_nan=True)
    return {"q": dq, "kv": dk} if call.folds_dv else {"q": dq, "k": dk, "v": dv}


def check(arguments, *options, **more):
    found = differentiate(call := describe(arguments, *options, **more))
    pools = {"k": call.forward.k, "v": call.forward.v}
    sparse_oracle.assert_gradients_match(found, call.dout, **arguments | pools, dlse=call.dlse)
    return found


@on_gpu
@both_sums
@pytest.mark.parametrize("dim", [512, 576])
@pytest.mark.parametrize("group", [8, 20, 48, 64, 72, 128])
def test_every_block_of_heads(backend, group, dim, folds_dv):
    """Enough tiles that every buffer is used again, and a second KV head just past each group."""
    case = SparseCase("blocks", 4, 400, rows=500, heads=(2 * group, 2), dims=(dim, 512), by_head=True, counts="random")
    check(case.build(backend.device, float16 if folds_dv == (dim == 512) else bfloat16), folds_dv)


@on_gpu
@both_orders
def test_every_edge_of_a_tile(backend, deterministic):
    case = SparseCase("edges", 131, 130, heads=(16, 1), counts=list(range(131)), page_size=7, indices="int64")
    check(case.build(backend.device), True, deterministic)


@on_gpu
@both_orders
@both_sums
def test_chunks_may_end_between_a_tokens_heads(backend, monkeypatch, folds_dv, deterministic):
    monkeypatch.setattr(launcher.Variant, "chunk_lists", lambda *_: 4)
    case = SparseCase("chunks", 5, 150, heads=(30, 3), lists="negatives", indices="strided", dtype=float16)
    check(case.build(backend.device), folds_dv, deterministic)


@on_gpu
@both_sums
@pytest.mark.parametrize("lists", ["distinct", "repeats"])
def test_the_deterministic_mode_repeats_its_bits(backend, lists, folds_dv):
    """More CTAs than SMs add to the same few rows, and the last chunk is short."""
    arguments = SparseCase("bits", 300, 192, heads=(128, 1), lists=lists).build(backend.device)
    expected, call = check(arguments, folds_dv, True), describe(arguments, folds_dv, True)
    for _ in range(3):
        assert_same_bits(differentiate(call), expected)


@on_gpu
@pytest.mark.usefixtures("unchecked")
@both_orders
def test_a_bad_query_adds_nothing(backend, deterministic):
    arguments = SparseCase("bad", 6, 100, heads=(72, 1), counts=[100] * 6, indices="int64").build(backend.device)
    counts, indices = arguments["counts"].clone(), arguments["indices"].clone()
    arguments["counts"][1:5] = 0
    call = describe(arguments, True, deterministic)
    counts[1], counts[2], indices[3, 99], indices[4, 0] = -1, 101, 200, 2**32 + 5
    bad = describe(arguments | {"counts": counts, "indices": indices}, True, deterministic)
    bad.dout[1:5] = math.nan
    found = differentiate(bad)
    assert found["q"][1:5].isnan().all()
    found["q"][1:5] = 0
    pools = {"k": call.forward.k, "v": call.forward.v}
    sparse_oracle.assert_gradients_match(found, call.dout, **arguments | pools, dlse=call.dlse)


@on_gpu
@both_sums
def test_small_weights_keep_their_digits_in_fp16(backend, folds_dv):
    check(
        SparseCase("small", 2, 3000, rows=4000, q_size=3, dtype=float16).build(backend.device), folds_dv, dout_size=64
    )


@on_gpu
def test_scores_too_large_for_the_lse_keep_their_weight(backend):
    """With one key a query, dv is dout. These q·k are exact, so only their scaling rounds."""
    arguments = SparseCase("huge", 4, 1, rows=4000).build(backend.device)
    arguments["q"].round_().mul_(2**30)
    arguments["k"].round_()
    call = describe(arguments, folds_dv=False)
    found = differentiate(call)["v"][0, arguments["indices"][:, 0].long(), 0]
    torch.testing.assert_close(found, call.dout.float().sum(1).to(found.dtype))


@on_gpu
@pytest.mark.usefixtures("unchecked")
@both_orders
def test_a_graph_replays_with_new_indices(backend, deterministic):
    arguments = SparseCase("graph", 5, 150, heads=(16, 1)).build(backend.device)
    call, graph = describe(arguments, True, deterministic), torch.cuda.CUDAGraph()
    indices, outputs = call.forward.indices.clone(), call.new_outputs()
    call.forward.indices.fill_(-1)
    sparse_backward.run(call, *outputs)
    with torch.cuda.graph(graph):
        sparse_backward.run(call, *outputs)
    call.forward.indices.copy_(indices)
    graph.replay()
    graph.replay()
    found = {"q": outputs[0], "kv": outputs[1][0]}
    sparse_oracle.assert_gradients_match(found, call.dout, **arguments, dlse=call.dlse)


@on_gpu
@both_orders
def test_launches_and_scratch(backend, monkeypatch, deterministic):
    """Beside one chunk, the scratch is an fp32 copy of dk and an int32 copy of the indices."""
    monkeypatch.setattr(launcher, "CHUNK_BYTES", 16 << 20)
    call = describe(SparseCase("many", 300, 512, rows=600, heads=(64, 1)).build("cuda"), True, deterministic)
    outputs = call.new_outputs()
    sparse_backward.run(call, *outputs)
    torch.cuda.reset_peak_memory_stats()
    names = launched(lambda: sparse_backward.run(call, *outputs))
    first, *middle, last = (name.rpartition("_")[2] for name in names if name.startswith("headlong_sparse_backward"))
    assert (first, last) == ("preprocess", "postprocess")
    assert middle == ["dq", "dkv", *["sum"] * deterministic] * middle.count("dq")
    assert middle.count("dq") > 1
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 20 << 20


def empty_call(group=8, entries=4, dims=(576, 512), dtype=bfloat16, apart=False):
    q, k = torch.empty(1, group, dims[0], dtype=dtype), torch.empty(1, 9, 1, dims[0], dtype=dtype)
    v, indices = (k.clone() if apart else k)[..., : dims[1]], torch.empty(1, 1, entries, dtype=torch.int32)
    forward, out = SparseCall(q, None, k, v, indices, None, 1.0, None, dtype, True, None), q[..., : dims[1]]
    return SparseBackwardCall(forward, out, torch.empty(group, 1), out, None, False)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dtype": float32}, "not torch.float32"),
        ({"dims": (576, 256)}, "576/512 and 512/512, not 576/256"),
        ({"apart": True}, "v to be a view of k's first columns"),
        ({"group": 129}, "at most 128 heads a KV head, not 129"),
        ({"entries": 32769}, "at most 32768 entries a query, not 32769"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_other_calls_are_declined(change, words):
    with targets.assuming(targets.named("sm_90")):
        assert sparse_backward.decline(empty_call()) is None
        assert "headlong_sparse_backward_dq" in sparse_backward.plan(empty_call()).kernel
        assert words in sparse_backward.decline(empty_call(**change))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("variant", "output_format"),
    [
        (launcher.Variant(bfloat16, 576, 2, 64, folds_dv=True, deterministic=False), bfloat16),
        (launcher.Variant(float16, 576, 2, 64, folds_dv=False, deterministic=True), float32),
        (launcher.Variant(float16, 512, 1, 32, folds_dv=True, deterministic=False), float16),
    ],
    ids=["folded", "deterministic", "two_stages"],
)
def test_there_is_no_spill_and_no_serialised_wgmma(variant, output_format):
    for source in launcher.sources(variant, output_format):
        compile_cleanly(source)
