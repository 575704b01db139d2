"""From q·k to the softmax's input, in place, for a tile of [batch, heads, rows, keys]."""

from torch import Tensor

from headlong._backends.torch.visibility import Block, Visibility
from headlong._core.calls import AttentionCall


def scale_and_cap(call: AttentionCall, scores: Tensor) -> None:
    scores.mul_(call.scale)
    if call.softcap is not None:
        scores.div_(call.softcap).tanh_().mul_(call.softcap)


def add_biases(call: AttentionCall, scores: Tensor, visibility: Visibility, block: Block, keys: slice) -> None:
    if (slopes := call.alibi_slopes) is not None:
        if slopes.dim() == 2:
            sequence = visibility.sequence
            slopes = slopes[sequence[:, block.rows] if call.packed else sequence[block.batch]].mT
        else:
            slopes = slopes[:, None]
        distance = visibility.distance(block, keys).to(scores.dtype)
        scores.addcmul_(slopes[..., None].to(scores.dtype), distance, value=-1)
    if call.bias is not None:
        scores.add_(tile_of(call.bias, block, keys))


def tile_of(tensor: Tensor, block: Block, keys: slice) -> Tensor:
    """The block's part of a mask or bias, with its broadcast dimensions still of size 1."""
    parts = (block.batch, slice(None), block.rows, keys)[4 - tensor.dim() :]
    return tensor[tuple(slice(None) if size == 1 else part for size, part in zip(tensor.shape, parts, strict=True))]
