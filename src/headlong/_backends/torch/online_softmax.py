"""An online softmax over tiles of keys, for one block of queries at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from headlong._backends.torch.dropout import Dropout
from headlong._backends.torch.quantize import saturated
from headlong._backends.torch.scores import add_biases, capped_scores, tile_of
from headlong._backends.torch.visibility import Block, Visibility
from headlong._core.limits import FP8_DTYPES, lse_dtype, sum_scale
from headlong._core.spec import Spec

_FP8_NAN = 0x7F  # in both formats


class Tiles(NamedTuple):
    batch: int
    rows: int
    keys: int

    def __str__(self) -> str:
        return f"{self.batch} sequences × {self.rows} queries × {self.keys} keys, for all heads at once"


class Forward:
    """Within a block, tensors are [batch, heads, rows, ...]."""

    def __init__(self, call: Spec, tiles: Tiles) -> None:
        self.call = call
        self.tiles = tiles
        self.visibility = Visibility(call)
        self.dropout = Dropout(call, self.visibility) if call.score.dropout_p > 0 else None
        self.dtype = lse_dtype(call.q.dtype)
        self.sum_scale = sum_scale(call.v.dtype)
        self.q, self.k, self.v = ((x[None] if call.packed else x).transpose(1, 2) for x in (call.q, call.k, call.v))

    def fill(self, out: Tensor, lse: Tensor | None) -> None:
        for batch in slices(range(out.shape[0]), self.tiles.batch):
            for rows in slices(range(out.shape[1]), self.tiles.rows):
                for block in self.visibility.blocks(batch, rows):
                    sums, maximum, total = self._attend(block)
                    self._normalise(block, sums, total)
                    if out.dtype in FP8_DTYPES:
                        divisor = self._scales(block, *self.call.scales.out)
                        # A row that sees nothing stays 0, whatever scale it or its neighbour has.
                        sums = saturated(sums, divisor, out.dtype).masked_fill_(sums == 0, 0)
                    out[block.batch, block.rows] = sums.transpose(1, 2)
                    if lse is not None:
                        torch.add(maximum, total.log(), out=lse[block.batch, :, block.rows, None])
        self.mark_special_rows(out, lse)

    def mark_special_rows(self, out: Tensor, lse: Tensor | None) -> None:
        """Packed rows outside the offsets have no sink, and bad sequences get NaN."""
        if self.call.packed and self.call.score.sinks is not None and lse is not None:
            lse.masked_fill_(~self.visibility.spans.inside[:, None], -math.inf)
        if not self.visibility.uniform:
            bad = self.visibility.spans.bad
            if not out.is_cpu or bad.any():
                if out.dtype in FP8_DTYPES:  # which PyTorch fills only on some devices
                    out.view(torch.uint8).masked_fill_(bad[:, :, None, None], _FP8_NAN)
                else:
                    out.masked_fill_(bad[:, :, None, None], math.nan)
                if lse is not None:
                    lse.masked_fill_(bad[:, None], math.nan)

    def load(self, batch: slice, keys: slice) -> tuple[Tensor, Tensor]:
        """A tile of keys and of values, [batch, KV heads, keys, ...]."""
        return self.k[batch, :, keys].to(self.dtype), self.v[batch, :, keys].to(self.dtype)

    def _scales(self, block: Block, factor: float, scale: Tensor | None) -> Tensor:
        """`factor * scale` for each of the block's queries; broadcasts to [batch, heads, rows, 1].

        A query sees only its own sequence and KV head, so the scales of k and v can go with it too.
        """
        product = self.q.new_full((1,), factor, dtype=self.dtype)
        if scale is None or scale.numel() == 1:
            return product if scale is None else product * scale.reshape(1)
        if scale.dim() == 2:
            scale = scale[None, None]
        elif self.call.packed:
            scale = scale[self.visibility.sequence[:, block.rows], 0]
        else:
            scale = scale[block.batch]
        return product * scale.transpose(1, 2).repeat_interleave(self.q.shape[1] // scale.shape[2], 1)

    def _normalise(self, block: Block, sums: Tensor, total: Tensor) -> None:
        """From sums to outputs, in place. The scales come last, since they could take a sum out of range."""
        call = self.call
        # The largest score adds 1 to the total, so only a row that sees nothing is clamped.
        sums.div_(total.clamp(min=1).mul_(self.sum_scale))
        if call.scales.v.factor != 1 or call.scales.v.tensor is not None:
            # The scale of a sequence with no keys may be anything.
            zeros = sums == 0
            sums.mul_(self._scales(block, *call.scales.v)).masked_fill_(zeros, 0)
        if 0 < call.score.dropout_p < 1:
            sums.div_(1 - call.score.dropout_p)

    def _attend(self, block: Block) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted sum of values times `sum_scale`, the largest score, and the sum of exp(score - largest)."""
        call, dtype = self.call, self.dtype
        q = self.q[block.batch, :, block.rows]
        shape = q.shape[:3]
        q = q.to(dtype, memory_format=torch.contiguous_format)
        for factor, scale in (call.scales.q, call.scales.k):
            if factor != 1 or scale is not None:
                q = q * self._scales(block, factor, scale)
        # The heads that share a KV head become more rows of one matmul, so K and V are never repeated.
        q = q.reshape(shape[0], self.k.shape[1], -1, q.shape[3])
        # A finite floor under the maximum keeps -inf - -inf out of rows that have seen nothing yet.
        floor = torch.finfo(dtype).min
        state = None

        for keys in slices(block.keys, self.tiles.keys):
            k, v = self.load(block.batch, keys)
            scores = capped_scores(call, q, k, shape)
            del k
            add_biases(call, scores, self.visibility, block, keys)
            if (hidden := self.visibility.hidden(block, keys)) is not None:
                v = _quarantine(v, scores)
                scores.masked_fill_(hidden, -math.inf)
            if call.mask.dense is not None:
                scores.masked_fill_(~tile_of(call.mask.dense, block, keys), -math.inf)

            maximum = scores.amax(3, keepdim=True).clamp_(min=floor if state is None else state[1])
            weights = scores.sub_(maximum).exp_()
            total = weights.sum(3, keepdim=True)
            if self.dropout is not None:
                weights.masked_fill_(self.dropout.dropped(block, keys), 0)
            if self.sum_scale != 1:  # which goes on the smaller operand
                if v.numel() < weights.numel():
                    v = v * self.sum_scale
                else:
                    weights *= self.sum_scale
            sums = (weights.view(*q.shape[:3], -1) @ v).view(*shape, -1)
            if state is not None:
                decay = (state[1] - maximum).exp_()
                sums.addcmul_(state[0], decay)
                total.addcmul_(state[2], decay)
            state = sums, maximum, total

        if state is None:
            state = q.new_zeros((*shape, self.v.shape[3])), q.new_full((*shape, 1), floor), q.new_zeros((*shape, 1))
        return state if call.score.sinks is None else _with_sinks(*state, call.score.sinks.to(dtype)[:, None, None])


def _quarantine(v: Tensor, scores: Tensor) -> Tensor:
    """`v` without NaN or infinity, which a weight of 0 would not hide. Such a key's scores become NaN in its place."""
    if v.is_cpu and math.isfinite(v.sum()):
        return v
    unsafe = ~v.isfinite().all(3)  # [batch, KV heads, keys]
    scores.view(*v.shape[:2], -1, v.shape[2]).masked_fill_(unsafe[:, :, None], math.nan)
    return v.nan_to_num(0, 0, 0)


def _with_sinks(sums: Tensor, maximum: Tensor, total: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    raised = maximum.maximum(sinks)
    decay = (maximum - raised).exp_()
    return sums.mul_(decay), raised, total * decay + (sinks - raised).exp_()


def slices(whole: range, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, whole.stop)) for start in whole[::step])
