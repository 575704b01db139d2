"""The batch-invariant forward pass. A matmul's bits may depend on its shape, its strides and its addresses, so each
sequence goes alone, through fresh copies of tiles that count from its own first query and key.

Off the CPU the lengths cannot be read. There each sequence is padded to whole tiles of the longest that it could be.
"""

import math

import torch
from torch import Tensor

from headlong._backends.torch.online_softmax import Forward, Tiles
from headlong._core.limits import FP8_DTYPES
from headlong._core.spec import KV, Scales, Sequences, Spec

TILES = Tiles(batch=1, rows=64, keys=512)


def fill(call: Spec, out: Tensor, lse: Tensor | None) -> None:
    """`out` is [B, Sq, H, Dv] and `lse` is [B, H, Sq], where a packed call has a B of 1."""
    tokens = out.shape[:2].numel()
    first_rows, counts = _extents(call, call.sequences.cu_seqlens_q, call.q.shape[-3])
    first_keys, ends = _extents(call, call.sequences.cu_seqlens_k, call.k.shape[-3])
    if not call.packed:
        first_rows = torch.arange(call.batch, device=call.device) * call.q.shape[1]
    if call.sequences.key_end is not None:
        ends = ends.minimum(call.sequences.key_end.clamp(min=0))
    offsets = call.sequences.q_offsets
    if offsets is None:
        offsets = ends - counts if call.sequences.q_offset is None else torch.full_like(ends, call.sequences.q_offset)

    # The spare last row takes what the padding gives.
    q, outs = call.q.flatten(0, -3), _raw(out).new_zeros(tokens + 1, *out.shape[2:])
    lses = q.new_full(outs.shape[:2], -math.inf, dtype=torch.float32 if lse is None else lse.dtype)
    k, v = (
        q.new_empty((), dtype=x.dtype).expand(1, round_up(x.shape[-3], TILES.keys), *x.shape[-2:])
        for x in (call.k, call.v)
    )
    for number in range(call.batch):
        own, queries = slice(number, number + 1), call.q.shape[-3]
        if call.packed:
            queries = int(counts[number]) if counts.is_cpu else round_up(queries, TILES.rows)
        if queries == 0:
            continue
        query = torch.arange(queries, device=call.device)
        row = torch.where(query < counts[own], first_rows[own] + query, tokens)
        alone = dense_part(call, own, take(q, (row.clamp(max=tokens - 1)[None],)), KV(k, v), offsets, ends)
        own_out, own_lse = alone.new_outputs()
        assert own_lse is not None
        source = (call.k, call.v) if call.packed else (call.k[number], call.v[number])
        _SequenceForward(alone, source, first_keys[own]).fill(own_out, own_lse)
        outs[row], lses[row] = _raw(own_out)[0], own_lse[0].T.to(lses.dtype)

    _raw(out).copy_(outs[:-1].view_as(out))
    if lse is not None:
        lse.copy_(lses[:-1].view(out.shape[:-1]).mT)
    Forward(call, TILES).mark_special_rows(out, lse)


def take(tensor: Tensor, place: tuple[Tensor, ...]) -> Tensor:
    return _raw(tensor)[place].view(tensor.dtype)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _raw(tensor: Tensor) -> Tensor:
    """PyTorch indexes FP8 only on some devices."""
    return tensor.view(torch.uint8) if tensor.dtype in FP8_DTYPES else tensor


def _extents(call: Spec, offsets: Tensor | None, tokens: int) -> tuple[Tensor, Tensor]:
    """Each sequence's first token and its length, both made to fit the tensor."""
    if offsets is None:
        first = torch.zeros(call.batch, dtype=torch.int64, device=call.device)
        return first, first + tokens
    offsets = offsets.long().clamp(0, tokens)
    return offsets[:-1], offsets.diff().clamp_(min=0)


def dense_part(call: Spec, own: slice, q: Tensor, kv: KV, q_offsets: Tensor, key_end: Tensor) -> Spec:
    """Make a dense call on q and `kv`, with the `own` sequences' part of all else that has a batch dimension."""

    def part(tensor: Tensor | None, rank: int = 4) -> Tensor | None:
        return tensor[own] if tensor is not None and tensor.dim() == rank and len(tensor) > 1 else tensor

    return call._replace(
        q=q,
        kv=kv,
        sequences=Sequences(
            key_start=part(call.sequences.key_start, 1), key_end=key_end[own], q_offsets=q_offsets[own]
        ),
        mask=call.mask._replace(dense=part(call.mask.dense)),
        score=call.score._replace(alibi_slopes=part(call.score.alibi_slopes, 2), bias=part(call.score.bias)),
        scales=Scales(*(scale.select(own) for scale in call.scales)),
        return_lse=True,
    )


class _SequenceForward(Forward):
    """The call's k and v have a shape but no data. That is in `source`, [keys, KV heads, ...], from `first_key` on."""

    def __init__(self, call: Spec, source: tuple[Tensor, Tensor], first_key: Tensor) -> None:
        super().__init__(call, TILES)
        self.source, self.first_key = source, first_key

    def load(self, batch: slice, keys: slice) -> tuple[Tensor, Tensor]:
        """The last key stands in for those past the end, which the forward pass hides."""
        key = torch.arange(keys.start, keys.stop, device=self.call.device) + self.first_key
        place = (key.clamp_(max=len(self.source[0]) - 1)[None],)
        k, v = (take(tensor, place).to(self.dtype).contiguous().transpose(1, 2) for tensor in self.source)
        return k, v
