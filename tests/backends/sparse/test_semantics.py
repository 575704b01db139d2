"""What `sparse_attention` means, in answers that need no oracle, and what it does with bad values."""

import math
from dataclasses import replace

import pytest
import torch

import headlong
from headlong._ops.internal import sparse_forward
from tests import sparse_oracle
from tests.inputs import indices, poison
from tests.oracle import assert_same_bits
from tests.sparse_inputs import SparseCase, check_sparse, sparse_gradients


def sized(backend, name, *sizes, **fields):
    """MLA's shape on a GPU, and on a CPU one that Triton interprets quickly."""
    small = {"dims": (16, 8), "heads": (2, 1)} if backend.id in ("torch-cpu", "triton-interpreter") else {}
    return SparseCase(name, *sizes, **{"heads": (20, 1)} | fields | small)


def test_known_answers(backend):
    """With q = 0, the output is the mean of the named values."""
    arguments = sized(backend, "known", 5, 4, rows=9).build(backend.device, backend.dtype)
    arguments["q"].zero_()
    arguments["k"].copy_(torch.tensor([0, 1, 2, 3, 4, 5, 6, math.nan, 8])[:, None, None])
    lists = [[1, 3, -1, -5], [2, 2, 2, 6], [8, 7, 7, 99], [-1, -1, -1, -1], [0, 7, 7, 7]]
    arguments |= {"indices": indices(lists, backend.device), "counts": indices([4, 4, 1, 4, 0], backend.device)}
    out, lse = headlong.sparse_attention(**arguments, return_lse=True)
    assert [row.unique().tolist() for row in out] == [[2], [3], [8], [0], [0]]
    torch.testing.assert_close(lse.cpu(), torch.tensor([2, 4, 1, 0, 0]).log().expand(lse.shape))


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "width", [pytest.param(torch.int32, marks=pytest.mark.slow_to_interpret), torch.int64], ids=str
)
def test_a_bad_query_spoils_only_itself(backend, width):
    entries = 700 if backend.device == "cuda" else 6
    case = sized(backend, "bad", 7, entries, {"deterministic": True}, entries + 9, counts=[entries] * 7)
    good = case.build(backend.device, backend.dtype)
    good |= {name: good[name].to(width) for name in ("indices", "counts")}
    lists, counts, bad = good["indices"].clone(), good["counts"].clone(), [0, 2, 3, 5]
    lists[0, -1], lists[2, 0] = case.rows, 2**32 + 1 if width == torch.int64 else 2**31 - 1
    counts[3], counts[5] = -1, entries + 1
    damaged = good | {"indices": lists, "counts": counts}

    clean, (out, lse) = check_sparse(**good), headlong.sparse_attention(**damaged, return_lse=True)
    assert out[bad].isnan().all()
    assert lse[:, bad].isnan().all()
    out[bad], lse[:, bad] = clean[0][bad], clean[1][:, bad]
    sparse_oracle.assert_matches((out, lse), **good)

    # It adds to the keys' gradient what a query with no entries would.
    found, dout, _ = sparse_gradients(damaged)
    assert found["q"][bad].isnan().all()
    found["q"][bad] = 0
    sparse_oracle.assert_gradients_match(
        found, dout, **good | {"counts": counts.index_fill(0, counts.new_tensor(bad).long(), 0)}
    )


@pytest.mark.usefixtures("unchecked")
@pytest.mark.slow_to_interpret
def test_a_bad_list_spoils_only_its_own_heads(backend):
    case = replace(sized(backend, "bad_list", 2, 9, by_head=True), heads=(4, 2))
    arguments = case.build(backend.device, backend.dtype)
    clean = check_sparse(**arguments)[0]
    arguments["indices"][1, 0, 3] = case.rows
    out = headlong.sparse_attention(**arguments)
    assert out[1, :2].isnan().all()
    assert_same_bits((out[0], out[1, 2:]), (clean[0], clean[1, 2:]))


def test_checked_values_are_refused_by_name(backend, monkeypatch):
    monkeypatch.setenv("HEADLONG_CHECK", "1")
    arguments = sized(backend, "checked", 2, 3, rows=9).build(backend.device, backend.dtype)
    arguments["indices"][1, 2] = 9
    with pytest.raises(ValueError, match=r"indices\[1, 2\] is 9; it must be below 9"):
        headlong.sparse_attention(**arguments)
    with pytest.raises(ValueError, match=r"counts\[0\] is 4; it must be from 0 to 3"):
        headlong.sparse_attention(**arguments, counts=indices([4, 2], backend.device))
    check_sparse(**arguments, counts=indices([3, 2], backend.device))


@pytest.mark.parametrize("entries", [9, pytest.param(1500, marks=pytest.mark.only_on("gpu"))])
def test_the_largest_scores_and_flash_mlas_conventions(backend, entries):
    case = sized(backend, "flash", 3, entries, rows=entries + 9, lists="negatives")
    arguments = case.build(backend.device, backend.dtype)
    sinks = torch.linspace(-1, 2, case.heads[0], device=backend.device)
    sinks[0] = -math.inf
    right = sparse_oracle.largest_scores(**arguments).float()
    poison(backend.device)
    out, lse, largest = sparse_forward(**arguments, sinks=sinks, return_max=True)
    sparse_oracle.assert_matches((out, lse), **arguments, sinks=sinks)
    torch.testing.assert_close(largest, right, rtol=1e-5, atol=1e-5)

    past = arguments | {"indices": arguments["indices"].where(arguments["indices"] != -1, case.rows)}
    for _ in range(2):  # the second from the launch cache
        out, lse, largest = sparse_forward(**past, sinks=sinks, return_max=True, flash_mla=True)
        assert lse.mT.is_contiguous()
        assert largest.mT.is_contiguous()
        assert (lse[:, 0] == math.inf).all()
        sparse_oracle.assert_matches(out, **arguments, sinks=sinks)
        without_sinks = sparse_oracle.attention(**arguments)[1].float()
        torch.testing.assert_close(lse, without_sinks.nan_to_num(neginf=math.inf), rtol=0, atol=1e-3)
        torch.testing.assert_close(largest, right, rtol=1e-5, atol=1e-5)
    assert not sparse_forward(**past, sinks=sinks.fill_(math.inf), flash_mla=True)[0].any()


@pytest.mark.slow_to_interpret
def test_batch_invariance(backend):
    entries, queries = (2100, 150) if backend.device == "cuda" else (40, 5)
    options = {"batch_invariant": True, "out_dtype": torch.float32, "return_lse": True}
    counts = [entries, 3, 0, entries // 2 + 1, *[9] * (queries - 4)]
    arguments = sized(backend, "invariant", queries, entries, options, 3000, counts=counts).build(
        backend.device, backend.dtype
    )
    out, lse = headlong.sparse_attention(**arguments)
    own = {name: arguments[name][3:4].clone() for name in ("q", "indices", "counts")}
    own["indices"] = own["indices"][:, : counts[3]].clone()
    assert_same_bits((out[3:4], lse[:, 3:4]), check_sparse(**arguments | own))


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("wish", ["keyword", "global"])
def test_deterministic_gradients_repeat(backend, wish, monkeypatch):
    """Every query adds to the same few rows, so atomic sums would not."""
    case = SparseCase("repeat", 300, 130, rows=200, heads=(16, 1), lists="repeats", options={"sinks": (16,)})
    arguments = case.build(backend.device, backend.dtype) | {"deterministic": True if wish == "keyword" else None}
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: wish == "global")
    first, dout, _ = sparse_gradients(arguments)
    sparse_oracle.assert_gradients_match(first, dout, **arguments)
    for _ in range(3):
        assert_same_bits(sparse_gradients(arguments)[0], first)


@pytest.mark.only_on("torch", "triton")
@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("deterministic", [False, True])
def test_many_runs_of_queries_and_tiles_of_entries(backend, deterministic, monkeypatch):
    monkeypatch.setattr("headlong._backends.torch.sparse._TILE_ELEMENTS", 1)
    monkeypatch.setattr("headlong._backends.torch.sparse._MOST_ENTRIES", 16)
    if backend.name == "triton":
        monkeypatch.setattr("headlong._backends.triton.sparse_backward.MAX_WORKSPACE", 1)
    case = SparseCase("runs", 3, 70, heads=(4, 2), dims=(16, 8), pool="token_major", lists="repeats", counts="random")
    arguments = case.build(backend.device, backend.dtype) | {"deterministic": deterministic}
    check_sparse(**arguments)
    found, dout, dlse = sparse_gradients(arguments, with_dlse=True)
    sparse_oracle.assert_gradients_match(found, dout, **arguments, dlse=dlse)


def test_no_queries(backend):
    backend.must_run = False
    arguments = sized(backend, "none", 0, 5).build(backend.device, backend.dtype)
    found = sparse_gradients(arguments)[0]
    assert found["q"].shape == arguments["q"].shape
    assert not found["kv"].any()
    assert not backend.runs


@pytest.mark.only_on("gpu")
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("latent", [None, 656, 584])
def test_rows_past_4_gib(backend, latent):
    dims = (512, 512) if latent == 584 else (576, 512)
    arguments = SparseCase("far", page_size=64, dims=dims, latent=latent).build(backend.device, backend.dtype)
    near = arguments["k"].data
    far = near.new_empty(2**32 // near[0].nbytes + 9, *near.shape[1:])
    far[-len(near) :] = near
    k = headlong.LatentCache(far) if latent else far
    lists = arguments["indices"] + 64 * (len(far) - len(near))
    result = headlong.sparse_attention(arguments["q"], k, k if latent else k[..., :512], lists, return_lse=True)
    sparse_oracle.assert_matches(result, **arguments)
