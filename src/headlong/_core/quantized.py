"""`Quantized`: FP8 data with its scale."""

from dataclasses import dataclass

from torch import Tensor


# Not a tuple, since indexing one would silently drop the scale.
@dataclass(frozen=True, eq=False)
class Quantized:
    """An FP8 tensor that stands for `data * scale`. Pass it wherever a q, k, v or cache goes.

    Attributes:
        data: `[..., heads, head_dim]`, in `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale: A number, or an fp32 tensor of one value, of shape `[heads, 1]`, or of shape `[B, 1, heads, 1]`, where
            `B` counts sequences.
    """

    data: Tensor
    scale: float | Tensor

    def dequantize(self) -> Tensor:
        """`data * scale`, in fp32. A scale for each sequence needs data of shape `[B, length, heads, head_dim]`."""
        data, scale = self.data, self.scale
        if not isinstance(scale, Tensor):
            return data.float() * scale
        scale = scale.float()
        if scale.numel() == 1:
            return data.float() * scale.reshape(())
        per_head = (*data.shape[-2:-1], 1)
        if scale.shape != per_head and not (data.dim() == 4 and scale.shape == (data.shape[0], 1, *per_head)):
            raise ValueError(
                f"scale has shape {list(scale.shape)} and data has {list(data.shape)}; to dequantize, scale must be "
                "one value, [heads, 1], or [batch, 1, heads, 1] beside data of [batch, length, heads, head_dim]"
            )
        return data.float() * scale
