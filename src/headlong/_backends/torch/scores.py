"""From q and k to the softmax's input, for a tile of [batch, heads, rows, keys]."""

import torch
from torch import Tensor

from headlong._backends.torch.visibility import Block, Visibility
from headlong._core.spec import Spec

_FEW_ROWS = 4
_COLUMNS_A_SUM = 32


def capped_scores(call: Spec, q: Tensor, k: Tensor, shape: torch.Size) -> Tensor:
    """`q` has the heads that share a KV head as more rows, and `shape` is the tile's [batch, heads, rows]."""
    if call.q.dtype == torch.float32 and shape[2] < min(_FEW_ROWS, q.shape[2]):
        # A matmul of few rows keeps several partial sums of each q·k. Taken together, the heads' rows would get one
        # long sum, with twice the error.
        (q, k), *others = zip(*(x.flatten(0, 1).split(_COLUMNS_A_SUM, 2) for x in (q, k)), strict=True)
        products = q @ k.mT
        for q, k in others:
            products.baddbmm_(q, k.mT)
    else:
        products = q @ k.mT
    scores: Tensor = products.view(*shape, -1).mul_(call.score.scale)
    return scores if call.score.softcap is None else scores.div_(call.score.softcap).tanh_().mul_(call.score.softcap)


def score_derivative(call: Spec, scores: Tensor) -> Tensor | None:
    """Return the derivative of `capped_scores` by the scaled q·k, or None if it is 1."""
    return None if call.score.softcap is None else (scores / call.score.softcap).square_().neg_().add_(1)


def add_biases(call: Spec, scores: Tensor, visibility: Visibility, block: Block, keys: slice) -> None:
    if (slopes := call.score.alibi_slopes) is not None:
        if slopes.dim() == 2:
            sequence = visibility.sequence
            slopes = slopes[sequence[:, block.rows] if call.packed else sequence[block.batch]].mT
        else:
            slopes = slopes[:, None]
        distance = visibility.distance(block, keys).to(scores.dtype)
        scores.addcmul_(slopes[..., None].to(scores.dtype), distance, value=-1)
    if call.score.bias is not None:
        scores.add_(tile_of(call.score.bias, block, keys))


def tile_of(tensor: Tensor, block: Block, keys: slice) -> Tensor:
    """The block's part of a mask or bias, with its broadcast dimensions still of size 1, and 0 past its last key."""
    parts = (block.batch, slice(None), block.rows, keys)[4 - tensor.dim() :]
    tile = tensor[tuple(slice(None) if size == 1 else part for size, part in zip(tensor.shape, parts, strict=True))]
    if tensor.dim() and 1 < tensor.shape[-1] < keys.stop:
        return torch.nn.functional.pad(tile, (0, keys.stop - keys.start - tile.shape[-1]))
    return tile
