"""The tile tables and launch arguments, which need no GPU."""

import itertools

import pytest
import torch

import headlong
from headlong._backends.cuda.arguments import Problem, divisor
from headlong._backends.cuda.sm90.backward_tiles import (
    Sizes,
    choose_height,
    choose_passes,
    choose_slices,
    choose_stagger,
)
from headlong._backends.cuda.sm90.forward import choose_heads_per_tile, choose_tiles
from headlong._ops.paged import describe_paged

DIMS = range(8, 257, 8)


def test_every_pair_of_dims_fits_the_chip():
    for head_dim, value_dim in itertools.product(DIMS, DIMS):
        tiles = choose_tiles(head_dim, value_dim)
        assert 0 <= tiles.head_dim - head_dim < 16
        assert 0 <= tiles.value_dim - value_dim < 16
        assert tiles.tile_keys >= 64
        assert tiles.shared_bytes <= 227 * 1024
        constants = tiles.constants()
        assert constants["producer_registers"] + tiles.consumers * constants["consumer_registers"] <= 512
        assert tiles.value_dim // 2 + tiles.tile_keys * 3 // 4 <= constants["consumer_registers"] - 28


@pytest.mark.parametrize(
    ("group", "tokens", "packed_sequences", "heads"),
    [
        (1, 4096, 0, 1),
        (4, 4096, 0, 4),
        (8, 1, 0, 8),  # decode reads each key once
        (71, 1, 0, 71),
        (71, 4096, 0, 1),  # two tokens of 71 heads would leave a quarter of the rows empty
        (256, 1, 0, 128),  # a group wider than a tile
        (7, 500, 500, 7),
    ],
)
def test_heads_share_a_tile_where_that_saves_tiles(group, tokens, packed_sequences, heads):
    assert choose_heads_per_tile(group, 192, tokens, packed_sequences) == heads


def test_a_bias_goes_through_shared_memory_where_there_is_room():
    for head_dim, value_dim, size in itertools.product(DIMS, DIMS, (2, 4)):
        shapes = (
            choose_tiles(head_dim, value_dim, bias_bytes=size),
            *choose_passes(head_dim, value_dim, True, size),
        )
        assert all(shape.shared_bytes <= 227 * 1024 for shape in shapes)
        assert max(head_dim, value_dim) > 64 or all(shape.bias_bytes == size for shape in shapes)


def test_every_backward_fits_the_chip_and_gives_each_gradient_once():
    for head_dim, value_dim, nonlinear in itertools.product(DIMS, DIMS, (False, True)):
        passes = choose_passes(head_dim, value_dim, nonlinear)
        assert sum(shape.wants_dq_dk for shape in passes) == sum(shape.wants_dv for shape in passes) == 1
        assert passes[0].wants_dq_dk  # whose Q tiles the scratch is sized for
        assert len(passes) == 1 or max(head_dim, value_dim) > 128
        assert all(shape.shared_bytes <= 227 * 1024 and shape.accumulators <= 200 for shape in passes)


@pytest.mark.parametrize(
    ("packed", "sequences", "length", "group", "width", "single_heads"),
    [
        (False, 4, 4096, 4, 4, 12),
        (False, 4, 4096, 32, 4, 12),  # one KV head is shared out like many
        (False, 4, 4096, 1, 1, 1),  # for the last wave
        (False, 1, 16384, 4, 2, 0),
        (False, 1, 512, 32, 1, 0),  # too few tiles to fill the chip otherwise
        (True, 100, 32768, 8, 4, 0),
    ],
)
def test_heads_share_a_backward_work_tile(packed, sequences, length, group, width, single_heads):
    slices = choose_slices(Sizes(packed, sequences, length, length, 32, group, 128, 128), 132)
    assert (slices.heads_per_slice, sequences * 32 - width * slices.wide_slices) == (width, single_heads)


@pytest.mark.parametrize(("sequences", "queries", "splits"), [(2, 4096, 6), (1, 65536, 13), (1, 100, 1), (13, 4096, 1)])
def test_few_keys_fill_the_chip_with_splits_of_queries(sequences, queries, splits):
    assert choose_slices(Sizes(False, sequences, queries, 77, 10, 1, 64, 64), 132).max_q_splits == splits


def test_division_by_multiplying():
    for value in (*range(1, 300), 2**16 + 1, 2**29 - 1, 2**29):
        _, multiplier, shift = divisor(value).values()
        assert multiplier < 2**32
        last = (2**31 - 1) // value * value
        for number in (0, value - 1, value, last - 1, last, 2**31 - 1):
            assert (number * multiplier >> 32) + number >> shift == number // value


def test_an_empty_pool_keeps_its_page_size():
    """With another, a key would be looked up past the end of the table."""
    q, pool = torch.zeros(2, 1, 4, 64), torch.zeros(0, 48, 2, 64)
    tables = {"seq_lens": torch.tensor([0, 7]), "block_table": torch.zeros(2, 3, dtype=torch.int32)}
    call = describe_paged(headlong.paged_attention.__kwdefaults__ | {"q": q, "k_cache": pool, "v_cache": pool} | tables)
    cache = Problem(call, q, None).fields()["cache"]
    assert (cache["pages"], cache["page_size"]) == (0, divisor(48))


@pytest.mark.parametrize(
    ("length", "heads", "masked", "split_heads", "splits"),
    [
        (4608, 24, False, 2, 3),
        (4096, 10, False, 2, 2),
        (4096, 10, True, 0, 1),  # whose short work tiles fill the last wave
        (4096, 8, False, 0, 1),  # two waves, nearly full
        (32768, 12, False, 1, 3),
        (384, 12, False, 0, 1),  # too short to pay for the sums of dk and dv
    ],
)
def test_the_last_wave_of_equal_work_tiles_is_split(length, heads, masked, split_heads, splits):
    slices = choose_slices(Sizes(False, 1, length, length, heads, 1, 128, 128, masked=masked), 132)
    assert (heads - slices.wide_slices, slices.max_q_splits) == (split_heads, splits)


@pytest.mark.parametrize(
    ("sizes", "stagger"),
    [
        (Sizes(False, 1, 4608, 4608, 24, 1, 128, 128), 2),
        (Sizes(False, 1, 4608, 4608, 24, 1, 128, 128, masked=True), 0),
        (Sizes(True, 1, 4608, 4608, 24, 1, 128, 128), 0),
        (Sizes(False, 1, 4608, 4608, 24, 1, 64, 64), 0),  # one store buffer
        (Sizes(False, 1, 384, 384, 12, 1, 128, 128), 2),
        (Sizes(False, 64, 384, 384, 12, 1, 128, 128), 0),
    ],
)
def test_unmasked_work_tiles_are_staggered(sizes, stagger):
    (shape,) = choose_passes(sizes.head_dim, sizes.value_dim, False)
    assert choose_stagger(sizes, shape, choose_slices(sizes, 132), 132) == stagger


def test_only_whole_groups_have_their_queries_split():
    for sequences, length, group in itertools.product((1, 3), range(100, 9000, 450), (1, 3, 7)):
        slices = choose_slices(Sizes(False, sequences, length, length, 2 * group, group, 64, 64), 132)
        assert slices.wide_slices >= 0
        assert slices.max_q_splits == 1 or slices.wide_slices * slices.heads_per_slice % group == 0


def test_long_sequences_take_the_tallest_q_tile():
    assert {choose_height(queries) for queries in range(768, 3000)} == {128}
