"""In a call on a cache, unused memory and batch mates never matter, and every output is written."""

import math

import pytest
import torch

import headlong
from tests.inputs import indices, poison, relayout
from tests.oracle import assert_merged, assert_paged_matches, assert_same_bits, bits, data_and_scale
from tests.paged_inputs import E4M3, E5M2, PagedCase, check_paged

# fmt: off
CASES = [
    PagedCase("after_the_end", [1, 17, 48, 127], spare=0),
    PagedCase("contiguous", [1, 17, 48, 127], page_size=None, spare=1),
    PagedCase("before_the_start", [140, 90], 2, {"key_start": [129, 3], "window": 70}),
    PagedCase("e4m3", [1, 17, 127], 2, {"key_start": [0, 5, 70]}, cache_dtype=E4M3, scales="head"),
    PagedCase("e5m2", [17, 127], cache_dtype=E5M2, scales="head"),
    PagedCase("mixed", [127, 150], [1, 70], {"window": 50}, heads=(4, 1)),
    PagedCase("split", [9001, 1, 3333], 2, {"key_start": [777, 0, 1]}, dims=(128, 128), large=True),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.slow_to_interpret
def test_unused_slots_give_the_same_bits_whatever_they_hold(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    expected = check_paged(**arguments)
    pools = [data_and_scale(arguments[name])[0] for name in ("k_cache", "v_cache")]
    unused = pools[0].float().isnan()
    assert unused.any()
    largest = torch.finfo(pools[0].dtype).max
    for filler in (0, -largest if case.cache_dtype == E4M3 else math.inf):
        for pool in pools:
            bits(pool).masked_fill_(unused, bits(torch.tensor([filler]).to(pool.dtype)).item())
        assert_same_bits(headlong.paged_attention(**arguments, return_lse=True), expected)


@pytest.mark.parametrize("format", [None, E4M3, E5M2], ids=str)
@pytest.mark.slow_to_interpret
def test_nan_in_a_live_key_or_value_shows_in_its_own_sequence(backend, format):
    arguments = PagedCase("live", [40, 40, 40], page_size=None, cache_dtype=format).build(backend.device, backend.dtype)
    clean, _ = check_paged(**arguments)
    nan = bits(arguments["k_cache"])[0, -1, 0, 0].item()
    bits(arguments["k_cache"])[0, 33, :, 5] = bits(arguments["v_cache"])[2, 33, :, 5] = nan
    out, _ = headlong.paged_attention(**arguments, return_lse=True)
    assert out[::2, ..., 5].isnan().all()
    assert_same_bits(out[1], clean[1])


@pytest.mark.slow_to_interpret
def test_padding_rows(backend):
    out, lse = check_paged(**PagedCase("padding", [5, 9, 130, 1, 77, 0, 0, 0]).build(backend.device, backend.dtype))
    assert (out[5:] == 0).all()
    assert (lse[5:] == -math.inf).all()


def test_an_empty_pool(backend):
    arguments = PagedCase("empty", [0, 7], 1, {"key_start": [0, 7]}).build(backend.device, backend.dtype)
    pools = {name: arguments[name][:0] for name in ("k_cache", "v_cache")}
    poison(backend.device)
    assert (headlong.paged_attention(**arguments | pools) == 0).all()


@pytest.mark.slow_to_interpret
def test_partial_results_merge_even_if_empty(backend):
    lengths = [0, 1, 17, 300 if backend.id == "triton-interpreter" else 8192]
    arguments = PagedCase("parts", lengths, 1, {"out_dtype": torch.float32}).build(backend.device, backend.dtype)
    cut = indices([0, 1, 0, 150], backend.device)
    outs, lses = zip(check_paged(**arguments | {"seq_lens": cut}), check_paged(**arguments, key_start=cut), strict=True)
    merged = headlong.merge_states(outs, lses)
    assert_merged(merged, outs, lses)
    assert_paged_matches(merged, **arguments)


@pytest.mark.slow_to_interpret
def test_sequences_may_share_pages(backend):
    arguments = PagedCase("shared", [150, 150, 150]).build(backend.device, backend.dtype)
    arguments["block_table"][1:, :5] = arguments["block_table"][0, :5]
    arguments["block_table"][2, 6] = arguments["block_table"][2, 5]
    check_paged(**arguments)
    check_paged(**arguments | {"block_table": arguments["block_table"][:1].expand(3, -1)})


@pytest.mark.parametrize("layout", ["contiguous", "padded", "unaligned", "q"])
@pytest.mark.slow_to_interpret
def test_out_receives_the_result(backend, layout):
    arguments = PagedCase("out", [37, 0, 150], 2).build(backend.device, backend.dtype)
    expected = check_paged(**arguments)
    out = arguments["q"] if layout == "q" else relayout(torch.full_like(expected[0], math.nan), layout)
    version = out._version
    result = headlong.paged_attention(**arguments, out=out, return_lse=True)
    assert result[0] is out
    assert out._version > version
    assert_same_bits(result, expected)


@pytest.mark.slow_to_interpret
def test_nothing_is_written_beside_out(backend):
    case = PagedCase("beside", [37, 150], [1, 70], heads=(4, 1), margins=(1, 2))
    arguments = case.build(backend.device, backend.dtype)
    whole = torch.full((3, *arguments["q"].shape), math.nan, device=backend.device)
    assert_paged_matches(headlong.paged_attention(**arguments, out=whole[1]), **arguments, out_dtype=torch.float32)
    assert whole[::2].isnan().all()


def moved(arguments, pages, entries):
    """The same sequences on other pages, in a pool with `pages` more and a table with `entries` more."""
    table, count = arguments["block_table"], len(arguments["k_cache"])
    table = torch.where((table >= 0) & (table < count), count + pages - 1 - table, -1)
    result = {"block_table": torch.nn.functional.pad(table, (0, entries), value=-1)}
    for name in ("k_cache", "v_cache"):
        pool = bits(arguments[name])
        result[name] = torch.cat([pool.new_zeros(pages, *pool.shape[1:]), pool.flip(0)]).view(arguments[name].dtype)
    return arguments | result


@pytest.mark.parametrize(
    ("queries", "format", "window"), [(1, None, None), (2, E4M3, 555), (70, None, None)], ids=["decode", "fp8", "chunk"]
)
@pytest.mark.slow_to_interpret
def test_batch_mates_change_no_bit(backend, queries, format, window):
    interpreted = backend.id == "triton-interpreter"
    lengths = [(977 * index) % (60 if interpreted else 3000 if queries < 9 else 200) for index in range(64)]
    lengths = lengths[:3] if interpreted else lengths
    lengths[1] = 600 if interpreted else 5000
    options = {"batch_invariant": True, "window": window, "out_dtype": torch.float32, "return_lse": True}
    case = PagedCase("mates", lengths, queries, options, heads=(4, 1), cache_dtype=format)
    crowd = case.build(backend.device, backend.dtype)
    alone = crowd | {name: crowd[name][1:2] for name in ("q", "seq_lens", "block_table")}
    expected = check_paged(**alone)
    out, lse = headlong.paged_attention(**crowd)
    assert_same_bits((out[1:2], lse[1:2]), expected)
    assert_same_bits(headlong.paged_attention(**moved(alone, 100, 700)), expected)


@pytest.mark.slow_to_interpret
def test_packed_batch_mates_change_no_bit(backend):
    lengths = [130, 600, 200] if backend.id == "triton-interpreter" else [1300, 5000, 2000]
    options = {"batch_invariant": True, "out_dtype": torch.float32, "return_lse": True}
    crowd = PagedCase("mates", lengths, [33, 2, 70], options, heads=(4, 1)).build(backend.device, backend.dtype)
    out, lse = check_paged(**crowd)
    for sequence, rows in ((1, slice(33, 35)), (2, slice(35, 105))):
        queries = rows.stop - rows.start
        alone = crowd | {name: crowd[name][sequence, None] for name in ("seq_lens", "block_table")}
        alone |= {"q": crowd["q"][rows], "cu_seqlens_q": indices([0, queries], backend.device)}
        assert_same_bits(headlong.paged_attention(**alone, max_seqlen_q=queries), (out[rows], lse[:, rows]))


@pytest.mark.only_on("gpu")
def test_repeated_runs_give_the_same_bits(backend):
    """The KV splits of a sequence finish in a different order each time."""
    arguments = CASES[-1].build(backend.device, backend.dtype)
    first = check_paged(**arguments)
    for _ in range(30):
        assert_same_bits(headlong.paged_attention(**arguments, return_lse=True), first)
