"""What happens to each score of a [batch, heads, rows, keys] tile: scale, softcap, `score_mod`, biases and dropout."""

import torch
from torch import Tensor

from headlong._backends.torch.functions import evaluate
from headlong._backends.torch.mask import QTile, Visibility, tile_of
from headlong._core.spec import Score, Spec

_FEW_ROWS = 4
_COLUMNS_A_SUM = 32
_LOW_WORD = 2**32 - 1


def capped_scores(call: Spec, q: Tensor, k: Tensor, shape: torch.Size) -> Tensor:
    """Return the scores before the biases, for a `shape` of [batch, heads, rows]. `q` has a GQA group as more rows."""
    if call.q.dtype == torch.float32 and shape[2] < min(_FEW_ROWS, q.shape[2]):
        # A matmul of few rows keeps several partial sums of each q·k. Taken together, the heads' rows would get one
        # long sum, with twice the error.
        (q, k), *others = zip(*(x.flatten(0, 1).split(_COLUMNS_A_SUM, 2) for x in (q, k)), strict=True)
        qk = q @ k.mT
        for q, k in others:
            qk.baddbmm_(q, k.mT)
    else:
        qk = q @ k.mT
    scores: Tensor = qk.view(*shape, -1).mul_(call.score.scale)
    return scores if (softcap := call.score.softcap) is None else scores.div_(softcap).tanh_().mul_(softcap)


def score_derivative(score: Score, scores: Tensor) -> Tensor | None:
    """Return the derivative of `capped_scores` by the scaled q·k, or None if it is 1."""
    return None if score.softcap is None else (scores / score.softcap).square_().neg_().add_(1)


def modified(call: Spec, scores: Tensor, visibility: Visibility, tile: QTile, keys: slice) -> Tensor:
    """Apply any `score_mod`, in place."""
    if (function := call.score.function) is None:
        return scores
    return scores.copy_(evaluate(function, [function.result], call, visibility.indices(tile, keys), scores)[0])


def add_biases(call: Spec, scores: Tensor, visibility: Visibility, tile: QTile, keys: slice) -> None:
    if (slopes := call.score.alibi_slopes) is not None:
        if slopes.dim() == 2:
            sequence = visibility.sequence
            slopes = slopes[sequence[:, tile.rows] if call.packed else sequence[tile.batch]].mT
        else:
            slopes = slopes[:, None]
        distance = visibility.distance(tile, keys).to(scores.dtype)
        scores.addcmul_(slopes[..., None].to(scores.dtype), distance, value=-1)
    if call.score.bias is not None:
        scores.add_(tile_of(call.score.bias, tile, keys))


class Dropout:
    """Dropout as a hash of the seed and a score's place, so it depends on no tiling and never reads the seed back.

    The pattern is that of `triton/kernels/scores.py`, since a checkpoint may recompute a call on the other back end.
    Integer products wrap.
    """

    def __init__(self, call: Spec, visibility: Visibility) -> None:
        assert call.score.dropout_seed is not None
        queries, heads = call.q.shape[-3:-1]
        sequence = visibility.sequence[:, None]  # [B, 1, 1], or packed [1, 1, Tq]
        query = torch.arange(queries, device=call.device)
        head = torch.arange(heads, device=call.device)[:, None]
        self._first_key = None
        first_queries, first_keys = call.sequences.cu_seqlens_q, call.sequences.cu_seqlens_k
        if first_queries is not None and first_keys is not None:
            query = query - first_queries[sequence]
            self._first_key = first_keys[sequence][..., None].int()
        words = _philox(call.score.dropout_seed, query & _LOW_WORD, head, sequence)
        self._words = [word.int()[..., None] for word in words]  # [B, H, Sq, 1]
        self._threshold = round(call.score.dropout_p * 2**31)

    def dropped(self, tile: QTile, keys: slice) -> Tensor:
        """Return [batch, heads, rows, keys], true with probability `dropout_p`."""
        first, second = (word[tile.batch, :, tile.rows] for word in self._words)
        key = torch.arange(keys.start, keys.stop, dtype=torch.int32, device=first.device)
        if self._first_key is not None:
            key = key - self._first_key[:, :, tile.rows]
        bits = (key ^ first).mul_(0xCC9E2D51 - 2**32)
        bits.bitwise_xor_(_shifted(bits, 16)).bitwise_xor_(second).mul_(0x85EBCA6B - 2**32)
        bits.bitwise_xor_(_shifted(bits, 13)).mul_(0xC2B2AE35 - 2**32)
        return _shifted(bits, 1) <= self._threshold - 1  # the threshold itself may not fit in int32


def _shifted(bits: Tensor, count: int) -> Tensor:
    """Shift to the right, as if unsigned."""
    return (bits >> count).bitwise_and_(_LOW_WORD >> count)


def _philox(seed: Tensor, c0: Tensor, c1: Tensor, c2: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first two words of Philox4x32-10 (Salmon, Moraes, Dror and Shaw) on the counter (c0, c1, c2, 0).

    A word is the low half of an int64.
    """
    k0, k1, c3 = seed, seed >> 32, torch.zeros_like(c0)
    for _ in range(10):
        p0, p2 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = ((p2 >> 32) ^ c1 ^ k0) & _LOW_WORD, p2, ((p0 >> 32) ^ c3 ^ k1) & _LOW_WORD, p0
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1
