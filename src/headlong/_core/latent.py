"""The two FP8 layouts in which engines keep DeepSeek's latent rows, as FlashMLA defines them."""

from typing import NamedTuple

import torch
from torch import Tensor

from headlong._core import checks

ROPE_DIM = 64  # the last columns of a row, which stay in bf16


class Layout(NamedTuple):
    """A row is `fp8_dim` columns of E4M3, in blocks that each have a scale, and then `ROPE_DIM` columns of bf16.

    A store gives a block the least power of two that takes its largest finite size to 448 or less, as vLLM does. Some
    of FlashMLA's kernels read only a scale's exponent. A reader takes any fp32 scale.
    """

    token_bytes: int
    fp8_dim: int
    block: int
    least_exponent: int  # of a scale that a store sets
    e8m0: bool  # whether a page has all its data rows and then 8 bytes of scales a token, and not fp32 scales in a row

    @property
    def head_dim(self) -> int:
        return self.fp8_dim + ROPE_DIM

    @property
    def blocks(self) -> int:
        return self.fp8_dim // self.block

    @property
    def row_bytes(self) -> int:
        """From one token's data to the next one's. Its bf16 columns are the last of these."""
        return self.token_bytes - 8 * self.e8m0

    def scale_place(self, page_size: int) -> tuple[int, int]:
        """Return the byte in a page of its first token's scales, and how far on the next token's are."""
        return (page_size * self.row_bytes, 8) if self.e8m0 else (self.fp8_dim, self.row_bytes)

    def parts(self, data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """View the bytes of the FP8 columns, the scales and the bf16 columns, each as [pages, page_size, bytes]."""
        pages, page_size = data.shape[:2]
        flat, end = data.view(pages, page_size * self.token_bytes), page_size * self.row_bytes
        rows = flat[:, :end].view(pages, page_size, self.row_bytes)
        scales = flat[:, end:].view(pages, page_size, 8) if self.e8m0 else rows[..., self.fp8_dim : -2 * ROPE_DIM]
        return rows[..., : self.fp8_dim], scales, rows[..., -2 * ROPE_DIM :]

    def decode(self, *parts: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the rows that some tokens' `parts` stand for."""
        fp8, scales, rope = (part.clone(memory_format=torch.contiguous_format) for part in parts)  # which aligns them
        scales = scales[..., : self.blocks].view(torch.float8_e8m0fnu) if self.e8m0 else scales.view(torch.float32)
        blocks = fp8.view(torch.float8_e4m3fn).to(dtype).unflatten(-1, (self.blocks, self.block))
        return torch.cat([(blocks * scales.float()[..., None]).flatten(-2), rope.view(torch.bfloat16).to(dtype)], -1)


# DeepSeek-V3.2's and V4's, by their bytes a token.
LAYOUTS = {each.token_bytes: each for each in (Layout(656, 512, 128, -13, False), Layout(584, 448, 64, -22, True))}


def layout_of(cache: Tensor) -> Layout | None:
    """Return the layout of a checked cache's tensor, if that is a `LatentCache`'s."""
    return LAYOUTS[int(cache.shape[-1])] if cache.dtype == torch.uint8 else None


def check_latent(name: str, value: object, device: torch.device | None = None) -> Tensor:
    data = checks.check_tensor(name, value, (torch.uint8,), device)
    if data.dim() != 4 or data.shape[2] != 1 or all(data.shape[3] != size for size in LAYOUTS):
        raise ValueError(f"{name} has shape {list(data.shape)}; it must be [pages, page_size, 1, 656 or 584]")
    if data.stride(3) != 1 or (data.shape[1] > 1 and data.stride(1) != data.shape[3]):
        raise ValueError(f"{name} has strides {list(data.stride())}; the bytes of each page must be contiguous")
    return data
