"""The forward kernel's KV splits: which sequences get them, and that the merged result is right."""

from functools import partial

import pytest
import torch

import headlong
from headlong._backends.cuda.jit import program
from headlong._backends.cuda.sm90.kv_splits import LIST_BYTES
from tests.backends.forward.test_graphs import capture
from tests.inputs import Case, check
from tests.oracle import assert_paged_matches, assert_same_bits
from tests.paged_inputs import E4M3, PagedCase, check_paged

CAUSAL = {"causal": True}
LLAMA = {"heads": (32, 8), "dims": (128, 128)}


@pytest.fixture
def splits(monkeypatch):
    """Gives the last call's splits by sequence, or its tokens a tile, from the list that ends its scratch.

    The scratch starts as NaN.
    """
    scratches = []

    def allocate(device, *layout, original=program.allocator):
        scratches[:] = [original(device)(*layout).fill_(255)]
        return scratches[0]

    def read(height=False):
        words = scratches[0][-LIST_BYTES:].view(torch.int32).cpu()
        if height:
            return words[5].item()
        return {index: count for index, _, _, count, *_ in words[8:].view(-1, 8)[: words[0]].tolist()}

    monkeypatch.setattr(program, "allocator", lambda device: partial(allocate, device))
    return read


def paged(name, lengths, queries, options=None, **fields):
    return PagedCase(name, lengths, queries, options or {}, large=True, **fields)


OVER_A_CACHE = [  # with the sequences that are split
    (paged("turn", [20_000], 32, **LLAMA), {0}),
    (paged("one_kv_head", [30_001], 16, heads=(8, 1), dims=(128, 128)), {0}),
    (paged("several_q_tiles", [9000, 9100], 101, {"sinks": (8,)}, q_size=4), {0, 1}),
    (paged("past_one_wave", [12_000], 480, **LLAMA), {0}),
    (paged("group_of_7", [5000], 61, {"out_dtype": torch.float32}, heads=(14, 2), dims=(40, 104)), {0}),
    (paged("wide", [5000], 70, heads=(2, 1), dims=(256, 256), dtype=torch.float16), {0}),
    (paged("skewed", [40, 0, 12_000, 90], 12, {"alibi_slopes": (4, 8), "softcap": 9.0}), {2}),
    (paged("window", [9000], 200, {"window": 3000, "key_start": [6100]}, page_size=3), {0}),
    (paged("pages_of_1", [7000], 20, page_size=1, indices="int64"), {0}),
    (paged("e4m3", [7000, 8000], 20, cache_dtype=E4M3, scales="sequence"), {0, 1}),
    (paged("dynamic", [7000], 20, cache_dtype=E4M3, scales="dynamic", spread=30), {0}),
    (paged("dynamic_fp16", [7000], 20, cache_dtype=E4M3, scales="dynamic", dtype=torch.float16), {0}),
    (paged("tree", [7000, 4020], 64, {"window": 3500}, tree="deep"), {0, 1}),
    (paged("tall", [9000], 2, heads=(71, 1)), {0}),
    (paged("mixed", [900, 16_000, 70, 0, 300], [1, 64, 70, 0, 2], margins=(3, 5)), {1}),
    (paged("many_sequences", [130] * 600 + [20_000], [1] * 300 + [9] * 301), {600}),
    (paged("more_than_a_warp", [4000] * 40, 9, heads=(4, 1)), set(range(40))),
    (paged("short_in_a_large_table", [100, 120], 30, spare=500), set()),
]


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize(("case", "split"), OVER_A_CACHE, ids=lambda value: getattr(value, "name", ""))
def test_over_a_cache(backend, splits, case, split):
    arguments = case.build("cuda")
    first = check_paged(**arguments)
    assert_same_bits(headlong.paged_attention(**arguments, return_lse=True), first)
    assert splits().keys() == split


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize(
    ("case", "tokens"),
    [
        (paged("three_consumers", [2000], 720, **LLAMA), 48),
        (paged("two", [2000] * 7, 61, **LLAMA), 32),
        (paged("one", [1000], 220, {"window": 700}, **LLAMA), 16),
        (paged("packed", [2000, 0, 1900, 50], [230, 0, 201, 1], margins=(3, 5), **LLAMA), 32),
        (paged("group_of_7", [1000], 250, heads=(28, 4), dims=(128, 128), cache_dtype=E4M3), 9),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_tiles_are_as_low_as_fills_the_chip(backend, splits, case, tokens):
    check_paged(**case.build("cuda"))
    assert splits(height=True) == tokens


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize(
    "case",
    [
        Case("dense", 40, 9000, CAUSAL | {"sinks": (4,)}),
        Case("key_ranges", 40, 9000, {"key_start": [5, 8990], "key_end": [9000, 8999]}, scores="peaked"),
        Case("later_splits_unseen", 300, 9000, CAUSAL | {"q_offset": [2000, 8000]}, scores="rising"),
        Case("very_negative", 30, 5000, scores="very_negative"),
        Case("packed", [1, 130, 0, 9], [12_000, 7000, 50, 0], CAUSAL, margins=(2, 3)),
    ],
    ids=lambda case: case.name,
)
def test_without_a_cache(backend, splits, case):
    check(**case.build("cuda"))
    assert 0 in splits()


@pytest.mark.only_on("cuda")
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("entry", [0, 250, 499])
def test_one_bad_page_poisons_every_row_of_its_sequence(backend, splits, entry):
    arguments = paged("bad", [8000, 8000], 100).build("cuda")
    right, _ = check_paged(**arguments)
    arguments["block_table"][1, entry] = -1
    out, lse = headlong.paged_attention(**arguments, return_lse=True)
    assert splits().keys() == {0, 1}
    assert_same_bits(out[0], right[0])
    assert out[1].isnan().all()
    assert lse[1].isnan().all()


@pytest.mark.only_on("cuda")
def test_a_graph_splits_by_the_lengths_of_each_replay(backend, splits):
    arguments = paged("graph", [12_000, 12_000], 24).build("cuda") | {"return_lse": True}
    graph, result = capture(lambda: headlong.paged_attention(**arguments))
    for lengths, split in (([12_000, 30], {0}), ([24, 100], set()), ([0, 9000], {1}), ([8000, 8001], {0, 1})):
        arguments["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert splits().keys() == split
        assert_paged_matches(result, **arguments)


@pytest.mark.parametrize(
    ("queries", "keys", "options", "kernels"),
    [
        (32, 4096, {}, ["forward", "merge_splits"]),
        (32, 4096, {"batch_invariant": True}, ["forward"]),
        (32, 4096, {"window": 128}, ["forward"]),
        (32, 256, {}, ["forward"]),
        (4096, 4096, {}, ["forward"]),
        (2, 4096, {}, ["decode"]),
        (3, 4096, {}, ["forward", "merge_splits"]),  # 48 rows
        (8, 4096, {"batch_invariant": True}, ["decode"]),
    ],
    ids=str,
)
def test_the_sizes_that_get_room_for_splits(queries, keys, options, kernels):
    q, k = (torch.empty(1, *size, 128, dtype=torch.bfloat16) for size in ((queries, 16), (keys, 1)))
    with program.dry_run() as sources, headlong.use_backend("cuda"):
        headlong.attention(q, k, k, causal=True, **options)
    assert sorted(source.stem for source in sources) == kernels
