import pytest

from headlong._backends.cuda.sm90 import tile_heights


@pytest.fixture
def warpgroups():
    """How many a dense call's Q tile keeps busy on Hopper, at most. Calls as small as the tests' would all take one."""
    return 3


@pytest.fixture(autouse=True)
def _tile_height(warpgroups, monkeypatch):
    def choose(consumers, heads_per_tile, *sizes):
        if warpgroups == "all":  # the last tile has one, the one before it two, and the others all
            tall, step, tokens = 64 * consumers // heads_per_tile, -(-64 // heads_per_tile), sizes[0]
            lowest = int(0 < tall - 2 * step <= tokens)
            lower = lowest + (0 < tall - step <= tokens - lowest * (tall - 2 * step))
            return tile_heights.Heights(tall, step, lower, lowest)
        return tile_heights.Heights(max(64 * min(warpgroups, consumers) // heads_per_tile, 1))

    if warpgroups is not None:
        monkeypatch.setattr(tile_heights, "choose", choose)
