"""How many tokens the forward kernels' Q tiles take of a dense sequence.

A lower tile leaves warpgroups idle, but ends sooner. That wins where a few tall ones would leave SMs idle, or the last
wave mostly empty. Under a causal mask the last tokens take longest, so it may be only their tiles that are lower.
"""

import functools
import math
from typing import NamedTuple

IDLE_CONSUMER = 0.4  # its part of a KV tile's time, against a busy one's
_SET_UP_KEYS = 240  # that take as long as starting and ending a Q tile
_SURE_GAIN = 0.94  # the estimates are good to about this
_MOST_CAUSAL_WAVES = 2  # of tall tiles, past which those even out by themselves
_SHARES = 6  # that are tried


class Heights(NamedTuple):
    """The fields after the first are those of `LowTiles` in kernels/sm90/forward/work.cuh."""

    tokens: int
    step: int = 0
    lower: int = 0
    lowest: int = 0

    @property
    def left_out(self) -> int:
        """The tokens that the low tiles would hold if they were tall, and do not."""
        return self.step * (self.lower + self.lowest)

    def low_tiles(self) -> dict[str, int]:
        return dict(step=self.step, lower=self.lower, lowest=self.lowest)

    def __str__(self) -> str:
        least = self.tokens - self.step * (bool(self.lower) + bool(self.lowest))
        return f"{least} to {self.tokens}" if self.lower else str(self.tokens)


@functools.lru_cache(maxsize=256)
def choose(consumers: int, heads: int, tokens: int, slices: int, sms: int, causal_keys: int | None) -> Heights:
    """Choose for sequences of `tokens`, in tiles of `heads`, with `slices` of those in all the batch.

    `causal_keys` is the number of keys, if later queries see more of them.
    """

    def pace(height: int) -> float:
        busy = -(-height * heads // 64)
        return (busy + IDLE_CONSUMER * (consumers - busy)) / consumers

    def time_in_waves(heights: Heights) -> float:
        whole, rest = divmod(tokens, heights.tokens)
        waves, all_waves = (-(-slices * tiles // sms) for tiles in (whole, whole + bool(rest)))
        return waves * pace(heights.tokens) + (all_waves - waves) * pace(rest)

    def causal_time(heights: Heights) -> float:
        """That of the slowest CTA, if each wave goes to them in the reverse order of the last."""
        tall, step, lower, lowest = heights
        tiles = slices * -(-(tokens + heights.left_out) // tall)

        def of_tile(number: int) -> float:
            end = tokens - number * tall + step * (min(number, lower) + min(number, lowest))
            return pace(min(tall - step * ((number < lower) + (number < lowest)), end)) * (end + earlier_keys)

        def of_cta(cta: int) -> float:
            own = (wave * sms + (sms - 1 - cta if wave % 2 else cta) for wave in range(-(-tiles // sms)))
            return sum(of_tile(tile // slices) for tile in own if tile < tiles)

        # The first with a tile of each height, the first with two tiles, and the last.
        ctas = 0, lowest * slices, lower * slices, 2 * sms - tiles, sms
        return max(map(of_cta, {min(max(cta, 0), sms - 1) for cta in ctas}))

    def ending_by(share: float) -> Heights:
        """With as few low tiles as let every tile end in this share of the time that a tall last one takes."""
        limit, step = share * (tokens + earlier_keys), -(-64 // heads)
        counts, left = [0, 0], tokens
        for index, height in enumerate((tallest.tokens - 2 * step, tallest.tokens - step)):
            if height > 0:
                excess = left + earlier_keys - limit / pace(height + step)
                counts[index] = max(min(math.ceil(excess / height), left // height), 0)
                left -= counts[index] * height
        return Heights(tallest.tokens, step, sum(counts), counts[0])

    *lower, tallest = [Heights(height) for busy in range(1, consumers + 1) if (height := 64 * busy // heads)]
    time = time_in_waves
    if lower and causal_keys is not None:
        if slices * tokens > _MOST_CAUSAL_WAVES * sms * tallest.tokens:
            return tallest
        time, earlier_keys = causal_time, max(causal_keys - tokens, 0) + _SET_UP_KEYS
        if slices * -(-tokens // lower[0].tokens) > sms:
            least = pace(lower[0].tokens)
            lower += [ending_by(least + (1 - least) * part / _SHARES) for part in range(_SHARES)]
    best = min(lower, key=time, default=tallest)
    return best if time(best) < _SURE_GAIN * time(tallest) else tallest
