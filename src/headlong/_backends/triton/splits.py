"""Whether to split the keys among programs, and how finely: a pure function of the call's sizes and the device."""

from typing import NamedTuple

from headlong._backends.triton.devices import Device
from headlong._backends.triton.tiles import Tiles

FEW_QUERIES = 8  # a sequence with no more than these is decoding, or checking drafts
MAX_WORKSPACE = 2**26  # bytes. Tiles that would need more go in several rounds
PIECE_STEP = 128  # keys. A piece is a whole number of these, and so of any tile

_MOST_PIECES = 128


class Pieces(NamedTuple):
    """The device gives each sequence as many pieces as these limits allow."""

    most: int
    fewest_keys: int


def choose(programs: int, tiles: Tiles, keys: int, device: Device) -> Pieces | None:
    """For a grid of `programs`, each of which sees at most `keys` keys. None if one piece is best."""
    # Several waves of programs even out sequences of unequal length. Tall tiles pay more for each partial result.
    waves = 16 if tiles.rows <= 16 else 4
    # The fuller the GPU is already, the longer a piece must be to repay its start and its merge.
    steps = min(max(16 * programs // device.multiprocessors, 2), 16)
    fewest_keys = max(steps * tiles.keys, 4 * tiles.rows, PIECE_STEP)
    most = min(waves * device.multiprocessors // max(programs, 1), -(-keys // fewest_keys), _MOST_PIECES)
    return Pieces(most, fewest_keys) if most > 1 else None


def invariant(capacity: int) -> Pieces:
    """Cuts that depend on a sequence's own keys alone: the capacity only drops pieces that none could have."""
    fewest_keys = 1024
    return Pieces(min(max(-(-capacity // fewest_keys), 1), 16), fewest_keys)
