"""The forward kernel's tile shapes: pure functions of a call's sizes, tuned once on an H100."""

from typing import NamedTuple

from headlong._backends.cuda.hardware import SHARED_BYTES
from headlong._backends.cuda.runtime.tensor_maps import PANEL_COLUMNS

MAX_HEAD_DIM = 256  # the widest wgmma, and with it half of a thread's registers


class Tiles(NamedTuple):
    """The fields are constants of `kernels/forward.cu`."""

    head_dim: int  # padded with zeros to whole steps of a product
    value_dim: int  # likewise to whole steps of a store
    consumers: int  # warpgroups, of 64 rows each
    block_keys: int
    queries_in_registers: bool
    take_turns: bool
    query_stages: int = 1
    key_stages: int = 2
    value_stages: int = 2
    narrow: int = 0

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def tile_bytes(self) -> int:
        """The shared memory that queries, keys and values take."""
        key_columns, value_columns = round_up(self.head_dim, PANEL_COLUMNS), round_up(self.value_dim, PANEL_COLUMNS)
        key_rows = self.query_stages * self.rows + self.key_stages * self.block_keys
        return 2 * (key_rows * key_columns + self.value_stages * self.block_keys * value_columns)

    def constants(self) -> dict[str, int | bool]:
        spare = SHARED_BYTES - self.tile_bytes - 1024  # for barriers and tile descriptions
        return self._asdict() | {
            # Whether the next tile's queries can arrive before this tile ends.
            "queries_come_early": self.queries_in_registers or self.query_stages > 1,
            "staged_matrices": 4 if spare >= 4 * self.consumers * 512 else 2,
            # The warpgroups share 512 registers a thread, less what rounding at launch leaves out.
            "producer_registers": 40 if self.consumers == 2 else 32,
            "consumer_registers": 232 if self.consumers == 2 else 160,
            "shared_bytes": SHARED_BYTES,
        }


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def choose_tiles(head_dim: int, value_dim: int) -> Tiles:
    dims = round_up(head_dim, 16), round_up(value_dim, 32)
    if max(dims) <= 64:
        return Tiles(*dims, consumers=3, block_keys=128, queries_in_registers=False, take_turns=True, query_stages=2)
    if max(dims) <= 128:
        return Tiles(*dims, consumers=2, block_keys=128, queries_in_registers=True, take_turns=True)
    if max(dims) <= 192:
        return Tiles(*dims, consumers=2, block_keys=112, queries_in_registers=False, take_turns=True)
    return Tiles(*dims, consumers=2, block_keys=80, queries_in_registers=False, take_turns=True)


def choose_heads_per_tile(group: int, rows: int, tokens: int, packed_sequences: int) -> int:
    """How many of a KV head's `group` query heads share a tile of `rows`: whatever makes the fewest tiles.

    `tokens` is the length of one dense sequence, or of all packed ones. Among equals the most heads win: the tile then
    spans the fewest tokens, so the least of its work lies beyond a causal mask or a window.
    """

    def tiles(heads: int) -> float:
        tokens_per_tile = rows // heads
        if packed_sequences:  # on average each ends half a tile early, but none takes less than one
            return max(tokens / tokens_per_tile + packed_sequences / 2, packed_sequences) / heads
        return -(-tokens // tokens_per_tile) / heads

    return min((heads for heads in range(min(group, rows), 0, -1) if group % heads == 0), key=tiles)
