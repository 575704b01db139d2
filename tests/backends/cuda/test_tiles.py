"""The tile table, which needs no GPU."""

import itertools

import pytest

from headlong._backends.cuda.tiles import choose_heads_per_tile, choose_tiles

DIMS = range(8, 257, 8)


def test_every_pair_of_dims_fits_the_chip():
    for head_dim, value_dim in itertools.product(DIMS, DIMS):
        tiles = choose_tiles(head_dim, value_dim)
        assert 0 <= tiles.head_dim - head_dim < 16
        assert 0 <= tiles.value_dim - value_dim < 16
        assert tiles.block_keys >= 64
        assert tiles.shared_bytes <= 227 * 1024
        constants = tiles.constants()
        assert constants["producer_registers"] + tiles.consumers * constants["consumer_registers"] <= 512
        assert tiles.value_dim // 2 + tiles.block_keys * 3 // 4 <= constants["consumer_registers"] - 28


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
