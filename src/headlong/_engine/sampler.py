"""Chooses tokens on the device, with no state, so that a graph can replay it."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_TOKEN = -1  # what a row gets if its best logit is not finite

_LOW_BITS = 2**32 - 1


class Sampler(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # dividing by less could overflow

    def __call__(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        """Pick a token for each row of [B, vocabulary]. A sample depends only on its 32-bit seed and its position."""
        scores = logits
        if not self.greedy:
            scores = logits.double() / self.temperature
            if self.top_p < 1:
                scores = scores.masked_fill(logits < self._least_kept(logits), -torch.inf)
            # The largest sum of a score and Gumbel noise is a sample from the softmax. Unlike a search of the running
            # total, it seldom changes when the logits are rounded differently, as they are in another batch.
            scores = scores - _uniform(seeds, positions, logits.shape[1]).log_().neg_().log_()
        best, tokens = scores.max(dim=1)
        return tokens.masked_fill_(best.mul(0).isnan(), NO_TOKEN)  # fewer launches than `~isfinite`

    def _least_kept(self, logits: Tensor) -> Tensor:
        """Return the lowest logit among the fewest tokens whose probabilities reach `top_p`, as [B, 1]."""
        ranked = logits.sort(dim=1, descending=True).values
        short = (ranked.double() / self.temperature).softmax(dim=1).cumsum(dim=1)[:, :-1] < self.top_p
        return ranked.gather(1, short.sum(dim=1, keepdim=True))


def _uniform(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """Return [B, count] numbers strictly between 0 and 1, in fp64."""
    rows = _mix(_mix(seeds) ^ positions)[:, None]
    return (_mix(rows ^ _mix(torch.arange(count, device=seeds.device))).double() + 0.5) / 2**32


def _mix(x: Tensor) -> Tensor:
    """Permute 32-bit numbers held in int64, with multipliers from Chris Wellons's hash-prospector."""
    x = (x ^ x >> 16) * 0x21F0AAAD & _LOW_BITS
    x = (x ^ x >> 15) * 0x735A2D97 & _LOW_BITS
    return x ^ x >> 15
