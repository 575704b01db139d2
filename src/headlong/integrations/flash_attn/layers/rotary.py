"""FlashAttention-2's rotary embeddings, on `qk_norm_rope`. Tables are `[positions, rotary_dim / 2]`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from headlong import Rope
from headlong._core import checks
from headlong._core.limits import CACHE_DTYPES
from headlong.integrations._flash import arguments, packing
from headlong.integrations._flash.modes import rotate, rotate_pair

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair `(a, b)` of the last dimension into `(-b, a)`."""
    sizes, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    first, second = x.unflatten(-1, sizes).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate `[B, S, H, D]` in plain PyTorch, with tables of `[S, rotary_dim / 2]` or `[B, S, rotary_dim / 2]`."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cos has shape {list(cos.shape)}; its last size must be at most half of x's, {x.shape[-1]}")
    cos, sin = (
        torch.stack([table, table], -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for table in (cos, sin)
    )
    turned, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([turned * cos + rotate_half(turned, interleaved) * sin, rest], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate `[B, S, H, D]`, or `[T, H, D]` with `cu_seqlens`. Each sequence's positions start at `seqlen_offsets`."""
    rotated = rotate(x, Rope(cos, sin, bool(interleaved)), _positions(x, cos, seqlen_offsets, cu_seqlens))
    return _overwrite(x, [(..., rotated)]) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Run `apply_rotary_emb` as `flash_attn.ops.triton.rotary` has it. `conjugate` rotates the other way."""
    return apply_rotary_emb(x, cos, -sin if conjugate else sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k within `[B, S, 3, H, D]` or `[B, S, num_heads_q + 2 * Hkv, D]`. `cos_k` is for k alone."""
    parts: tuple[int | slice, int | slice] = 0, 1
    if isinstance(qkv, Tensor) and qkv.dim() == 4:
        heads, kv_heads = arguments.count_kv_heads(qkv, num_heads_q)
        parts = slice(heads), slice(heads, heads + kv_heads)
    else:
        arguments.check_stack("qkv", qkv, 3)
    q_index, k_index = ((slice(None), slice(None), part) for part in parts)
    q, k, rope = qkv[q_index], qkv[k_index], Rope(cos, sin, bool(interleaved))
    if cos_k is None and sin_k is None:
        q, k = rotate_pair(q, k, rope, _positions(q, cos, seqlen_offsets))
    else:
        q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
        cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
        k = apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets)
    return _overwrite(qkv, [(q_index, q), (k_index, k)])


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate k within `[B, S, 2, Hkv, D]`."""
    index = slice(None), slice(None), 0
    k = arguments.check_stack("kv", kv, 2)[index]
    return _overwrite(kv, [(index, apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets))])


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` dimensions of q and k in place, with tables that grow as needed.

    `scale_base` turns on XPos (Sun et al., 2022), which scales q and k by opposite powers of their positions.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        decay = None if scale_base is None else (self._pair_starts(device) + 0.4 * dim) / (1.4 * dim)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        # Models read and override these members and the two methods below, so they keep FlashAttention's names.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None
        self._traced_for_inference = False

    def _compute_inv_freq(self, device: torch.device | str | int | None = None) -> Tensor:
        return torch.pow(self.base, self._pair_starts(device) / self.dim).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        held = self._cos_cached
        fits = held is not None and seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype)
        # Autograd cannot save a table that was made in inference mode. Eager code leaves that mode to make them. A
        # compiled graph can neither leave it nor detect it, so its tables are made again for training.
        trains, compiling = torch.is_grad_enabled(), torch.compiler.is_compiling()
        if fits and not (trains and (self._traced_for_inference or (not compiling and held.is_inference()))):
            return
        with nullcontext() if compiling else torch.inference_mode(False), torch.set_grad_enabled(trains):
            self._make_tables(self._seq_len_cached if fits else seqlen, device, dtype)
        self._traced_for_inference = compiling and not trains

    def _make_tables(self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None) -> None:
        # The angles are in fp32, as those that the weights were trained with, even if the module has been narrowed.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(device)
        tables = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            growth = self.scale.to(device, torch.float32) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((table / growth).to(dtype) for table in tables)
            tables = tables[0] * growth, tables[1] * growth
        self._cos_cached, self._sin_cached = (table.to(dtype) for table in tables)
        self._seq_len_cached = seqlen

    def _pair_starts(self, device: torch.device | str | int | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return `qkv`, laid out as for `apply_rotary_emb_qkv_`. With `kv`, `qkv` is q alone and both are returned.

        A tensor of offsets is not read on the host, so `max_seqlen` must then size the tables, in this call or before.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + max(qkv.shape[1], 1 if kv is None else kv.shape[1])
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif (held := self._cos_cached) is None:
            raise ValueError("max_seqlen is None; with a tensor as seqlen_offset, the first call must give it")
        elif self._traced_for_inference:
            self._update_cos_sin_cache(self._seq_len_cached, device=held.device, dtype=held.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        cos_k, sin_k = (None, None) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        if cos_k is not None and sin_k is not None:
            cos, sin = cos_k, sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)


def _positions(x: Tensor, cos: Tensor, starts: int | Tensor, cu_seqlens: Tensor | None = None) -> Tensor | None:
    batch = arguments.count_sequences("x", x, "cu_seqlens", cu_seqlens)
    rows = checks.check_rank("cos", cos, CACHE_DTYPES, "[positions, rotary_dim / 2]").shape[0]
    if isinstance(starts, Tensor):
        checks.check_per_sequence("seqlen_offsets", starts, batch, x.device)
    else:
        start = checks.check_integer("seqlen_offsets", starts, "an integer or a tensor of shape [batch]")
        end = start + (x.shape[1] if cu_seqlens is None else 0)
        if start < 0 or end > rows:
            raise ValueError(f"seqlen_offsets is {start} and x needs positions up to {end}; cos has 0 up to {rows}")
        if cu_seqlens is None:
            return None if start == 0 else torch.arange(start, end, device=x.device)
        starts = cu_seqlens.new_full((batch,), start)
    return packing.positions(x, cu_seqlens, starts) if batch > 0 else None


def _overwrite(x: Tensor, parts: list[tuple[Any, Tensor]]) -> Tensor:
    """Write each part at its index, and return a tensor that has x's new values and carries their gradient."""
    try:
        for index, part in parts:
            x[index] = part
    except RuntimeError:
        # Autograd records no write to a leaf, or to one of `unbind`'s or `split`'s results, and says so before it
        # writes. FlashAttention takes those too, and gives the gradient to what it returns.
        if not (x.requires_grad and torch.is_grad_enabled()):
            raise
        recorded = x.clone()
        for index, part in parts:
            recorded[index] = part
        x.data.copy_(recorded.detach())
        return recorded
    return x
