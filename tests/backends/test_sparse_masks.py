"""`key_ranges` and a `BlockMask`: what they mean at their edges, garbage in them, and long sequences."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import headlong
from tests import patterns
from tests.backends.forward.test_graphs import capture
from tests.gradients import check_autograd, through_autograd, upstream
from tests.inputs import Case, attend, check, indices, randn
from tests.oracle import assert_gradients_match, assert_matches, assert_same_bits

SMALL = {"batch": 1, "heads": (2, 1)}


def means(backend, keys, queries=1, **options):
    """With equal scores, a query's output is the mean of the indices of the keys that it sees."""
    q = torch.zeros(1, queries, 1, 16, dtype=backend.dtype, device=backend.device)
    v = torch.arange(keys, device=backend.device).to(q.dtype)[None, :, None, None].repeat(1, 1, 1, 16)
    out, lse = headlong.attention(q, torch.zeros_like(v), v, **options, return_lse=True)
    return out[0, :, 0, 0].tolist(), lse.exp().round()[0, 0].tolist()


def test_a_key_in_several_ranges_counts_once(backend):
    ranges = [[[0, 4], [2, 6], [2, 3]], [[9, 2**40], [5, 5], [8, 1]], [[-(2**40), 1], [20, 30], [0, 0]], [[3, 1]] * 3]
    found = means(backend, 12, 4, key_ranges=indices([ranges], backend.device, torch.int64))
    assert found == ([2.5, 10, 0, 0], [6, 3, 1, 0])


def test_mask_mod_decides_only_in_partial_blocks(backend):
    lists = (indices([[[x]]], backend.device) for x in (1, [1, 0, 0], 1, [2, 0, 0]))
    options = {"BLOCK_SIZE": 64, "mask_mod": lambda b, h, i, j: j % 64 == 0, "seq_lengths": (1, 130)}
    assert means(backend, 130, mask=BlockMask.from_kv_blocks(*lists, **options)) == ([107], [3])  # 64, 128 and 129


def test_garbage_in_a_block_mask_is_skipped(backend):
    counts, listed = [[[99, -3, 2]]], [[[[7, 1, -1, 2**31 - 1], [0, 1, 2, 0], [2, 2, 0, 1]]]]
    mask = BlockMask(
        (130, 130), *(indices(x, backend.device) for x in (counts, listed)), *[None] * 6, (64, 64), patterns.causal
    )
    arguments = Case("garbage", 130, **SMALL).build(backend.device, backend.dtype) | {"return_lse": True}
    dense = torch.zeros(130, 130, dtype=torch.bool, device=backend.device)
    dense[128:, 128:] = True
    assert_matches(attend(**arguments, mask=mask), **arguments, mask=dense.tril())


@pytest.mark.slow_to_interpret
def test_garbage_in_the_ranges_of_rows_that_do_not_count(backend):
    """Every int64 is a range. Those of a bad sequence, and of rows outside the offsets, reach nothing."""
    arguments = Case("garbage", [70, 130], None, {"key_start": [0, 9]}, heads=(2, 1), margins=(3, 5)).build(
        backend.device, backend.dtype
    )
    ranges = torch.randint(-(2**62), 2**62, (208, 4, 2), generator=torch.Generator().manual_seed(0))
    check_autograd(arguments | {"key_ranges": ranges.to(backend.device)})


@pytest.mark.parametrize("options", [{"key_ranges": "few"}, {"mask": "few/64"}], ids=["ranges", "blocks"])
@pytest.mark.slow_to_interpret
def test_a_row_that_sees_nothing_ignores_its_gradient(backend, options):
    arguments = Case("empty", 200, 300, options, **SMALL).build(backend.device, backend.dtype) | {"return_lse": True}
    dout, dlse = upstream(arguments, with_dlse=True)
    (out, lse), gradients = through_autograd(arguments, dout, dlse)
    empty = lse.mT == -math.inf
    assert 0.9 < empty.float().mean() < 1
    assert not out[empty].any()
    assert not gradients["q"][empty].any()
    dout[empty] = 100
    assert_same_bits(
        through_autograd(arguments | {"deterministic": True}, dout, dlse)[1],
        through_autograd(arguments | {"deterministic": True}, *upstream(arguments, True))[1],
    )


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("options", [{"key_ranges": "shared_prompt"}, {"mask": "listed/64"}], ids=["ranges", "blocks"])
def test_a_deterministic_backward_pass_repeats_its_bits(backend, options):
    arguments = Case("repeat", 400, 700, options | {"deterministic": True}, **SMALL).build(
        backend.device, backend.dtype
    )
    assert_same_bits(check_autograd(arguments), check_autograd(arguments))


@pytest.mark.slow_to_interpret
def test_a_sequence_has_the_same_bits_in_any_batch(backend):
    options = {"key_ranges": "shared_prompt", "batch_invariant": True, "return_lse": True}
    arguments = Case("batch", [37, 200, 5], [50, 330, 70], options).build(backend.device, backend.dtype)
    out, lse = attend(**arguments)
    rows, keys = slice(37, 237), slice(50, 380)
    alone = {
        name: arguments[name][part] for name, part in (("q", rows), ("k", keys), ("v", keys), ("key_ranges", rows))
    }
    offsets = {"cu_seqlens_q": indices([0, 200], backend.device), "cu_seqlens_k": indices([0, 330], backend.device)}
    assert_same_bits(attend(**arguments | alone | offsets), (out[rows], lse[:, rows]))


@pytest.mark.only_on("gpu")
def test_a_graph_reads_new_ranges_blocks_and_captured_values(backend):
    options = {"key_ranges": "documents", "mask": "listed/64", "score_mod": "relative", "return_lse": True}
    arguments, later = (Case(name, 300, None, options).build("cuda", backend.dtype) for name in ("first", "second"))
    graph, result = capture(lambda: attend(**arguments))
    arguments["key_ranges"].copy_(later["key_ranges"])
    arguments["mask"].kv_indices.copy_(later["mask"].kv_indices)
    arguments["score_mod"].table.copy_(later["score_mod"].table)
    graph.replay()
    assert_matches(result, **arguments)


def test_a_repeated_call_follows_its_functions_state(backend):
    """The launch cache must not take a function for the same because it is the same object."""
    arguments = Case("state", 70, **SMALL).build(backend.device, backend.dtype)
    state = {}

    def mask_mod(b, h, i, j):
        return (i - j).abs() < state["width"][h] + state["more"]

    for width, more in (([3, 9], 0), ([20, 1], 0), ([20, 1], 7)):
        state.update(width=indices(width, backend.device), more=more)
        check(**arguments, mask=create_block_mask(mask_mod, None, 2, 70, 70, backend.device))


@pytest.mark.not_on("interpreter", "torch-gpu")  # where every tile is visited
@pytest.mark.parametrize("form", ["ranges", "blocks"])
def test_128k_tokens_need_no_tensor_of_length_squared(backend, form):
    """A boolean one would take 16 GiB."""
    length, size, device = 2**17, 128, backend.device
    q, k, v, dout = (randn(1, length, 1, 16, dtype=backend.dtype, device=device, seed=seed) for seed in range(4))
    first = torch.arange(length, device=device) // size * size
    options = {"key_ranges": torch.stack([first, first + size], 1)[None, :, None]}
    if form == "blocks":
        own = torch.arange(length // size, device=device, dtype=torch.int32)[None, None]
        lists = torch.ones_like(own), own[..., None]
        options = {"mask": BlockMask.from_kv_blocks(*lists, seq_lengths=(length, length), compute_q_blocks=False)}
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    out, gradients = through_autograd({"q": q, "k": k, "v": v, **options}, dout)
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() - before < 1024 * length
    for part in (slice(size), slice(-size, None)):
        inputs = [x[:, part] for x in (q, k, v)]
        assert_matches(out[:, part], *inputs)
        assert_gradients_match({name: x[:, part] for name, x in gradients.items()}, dout[:, part], *inputs)
