"""From a short description of a call to its tensors. The same description gives the same numbers on every device."""

import math
import zlib
from dataclasses import dataclass, field
from itertools import accumulate

import torch

import headlong
from tests import patterns
from tests.oracle import assert_matches


def randn(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def indices(values, device="cpu", dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def poison(device):
    """Fill the allocator's free memory with NaN, so that an output or workspace that is not written shows."""
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
        # Best fit: ask for the holes between live tensors, largest first, then for new segments in both pools.
        segments = torch.cuda.memory_snapshot()
        holes = [block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive"]
        sizes = [*sorted(holes, reverse=True), 2**27, *[2**20] * 16]
    else:
        sizes = [2**power for power in range(6, 22) for _ in range(2)]
    # All ones is a NaN in every float dtype, and -1 in every integer one.
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
    del blocks


def attend(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    """`headlong.varlen_attention` if there are offsets, or else `headlong.attention`."""
    if cu_seqlens_q is None:
        return headlong.attention(q, k, v, **options)
    return headlong.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)


def check(*tensors, **arguments):
    """Call with poisoned memory, compare the output and LSE with the oracle's, and return them."""
    arguments.setdefault("return_lse", True)
    poison((tensors[0] if tensors else arguments["q"]).device)
    result = attend(*tensors, **arguments)
    assert_matches(result, *tensors, **arguments)
    return result


def relayout(tensor, layout):
    """The same values with other strides, and NaN in the gaps."""
    *leading, heads, width = tensor.shape
    if layout == "contiguous":
        return tensor
    if layout == "transposed":  # [B, H, S, D] in memory
        return tensor.transpose(-3, -2).contiguous().transpose(-3, -2)
    if layout == "length_first":  # [S, B, H, D] in memory
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)
    if layout == "fused":  # some heads of a QKV buffer
        view = tensor.new_full((*leading, 2 * heads + 1, width), math.nan)[..., 1 : heads + 1, :]
    elif layout == "padded":  # aligned rows of a wider buffer
        gap = max(8, 16 // tensor.itemsize)
        view = tensor.new_full((*leading, heads, width + 2 * gap), math.nan)[..., gap:-gap]
    elif layout == "odd_rows":  # an aligned base, but unaligned strides
        view = tensor.new_full((*leading, heads, width + 1), math.nan)[..., :width]
    elif layout == "unaligned":  # contiguous, one element off alignment
        view = tensor.new_full((tensor.numel() + 1,), math.nan)[1:].view(tensor.shape)
    else:
        assert layout == "every_other"
        view = tensor.new_full((*leading, heads, 2 * width), math.nan)[..., ::2]
    return view.copy_(tensor)


@dataclass(frozen=True)
class Case:
    """A call. It is packed if `queries` is a list of lengths.

    `options` are the call's keywords, with a list of integers for an index tensor, a name from `patterns.py` for
    `key_ranges`, a `BlockMask` or a `score_mod`, and a shape for any other tensor.
    Every key, value and packed query that the promises say cannot matter is NaN.
    """

    name: str
    queries: int | list[int]
    keys: int | list[int] | None = None  # as `queries` by default; packed, they then share their offsets
    options: dict = field(default_factory=dict)
    batch: int = 2
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int] = (64, 64)
    dtype: torch.dtype | None = None  # the back end's usual one by default
    layout: str = "contiguous"  # one of `relayout`'s, or "expanded" for k and v with stride 0 over batch and heads
    scores: str = "normal"  # or "peaked", "rising", "very_negative"
    indices: str = "int32"  # or "int64", "strided"
    narrow: bool = False  # sinks, slopes and bias in the inputs' dtype, and strided
    margins: tuple[int, int] = (0, 0)  # packed rows before the first offset and after the last
    large: bool = False  # too much work for a CPU

    @property
    def packed(self):
        return isinstance(self.queries, list)

    @property
    def sizes(self):
        """Each sequence's queries and keys."""
        lengths = self.queries, self.queries if self.keys is None else self.keys
        return list(zip(*lengths, strict=True)) if self.packed else [lengths] * self.batch

    def build(self, device="cpu", dtype=torch.bfloat16):
        """The call's arguments, all by name."""
        dtype = self.dtype or dtype
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()))
        arguments = {}
        for name, tensor in zip("qkv", self._qkv(generator), strict=True):
            tensor = tensor.to(device, dtype)
            if self.layout != "expanded":
                tensor = relayout(tensor, self.layout)
            elif name != "q":
                tensor = (tensor[:, :1] if self.packed else tensor[:1, :, :1]).expand(tensor.shape)
            arguments[name] = tensor

        options = dict(self.options)
        if self.packed:
            options["cu_seqlens_q"] = list(accumulate(self.queries, initial=self.margins[0]))
            if self.keys is not None:
                options["cu_seqlens_k"] = list(accumulate(self.keys, initial=self.margins[0]))
        return arguments | build_options(self, options, generator, device, dtype)

    def _qkv(self, generator):
        lengths = self.queries, self.queries if self.keys is None else self.keys
        rows, keys = ((sum(n) + sum(self.margins),) if self.packed else (self.batch, n) for n in lengths)
        q = torch.randn(*rows, self.heads[0], self.dims[0], generator=generator)
        k = torch.randn(*keys, self.heads[1], self.dims[0], generator=generator)
        v = torch.randn(*keys, self.heads[1], self.dims[1], generator=generator)

        if self.scores == "peaked":
            q *= 6
        elif self.scores != "normal":
            # Each score is one key element times a power of two. Plain attention then has exact scores even in 16
            # bits (at head dim 64), which keeps the promised bound tight although the scores are large.
            factors = torch.tensor([8, 2, 32, -8] if self.scores == "rising" else [8, 16, 128, 4])
            q.zero_()[..., 0] = factors[torch.randint(4, q.shape[:-1], generator=generator)]
            noise = torch.randint(8, k.shape[:-1], generator=generator)
            k[..., 0] = (torch.arange(keys[-1])[:, None] + noise) / 8 if self.scores == "rising" else noise - 200

        if self.packed:
            q[: self.margins[0]] = q[len(q) - self.margins[1] :] = math.nan
        if self.layout != "expanded":
            unused = ~self._used_keys(keys, *lengths)
            k[unused] = v[unused] = math.nan
        return q, k, v

    def _used_keys(self, shape, queries, keys):
        used = torch.zeros(shape, dtype=torch.bool)
        if not self.packed:
            queries, keys = [queries] * self.batch, [keys] * self.batch
        window = self.options.get("window")
        left = window - 1 if isinstance(window, int) else window and window[0]

        def option(name, b, default):
            value = self.options.get(name)
            return default if value is None else value[b] if isinstance(value, list) else value

        for b, first in enumerate(list(accumulate(keys, initial=self.margins[0]))[:-1]):
            start, end = option("key_start", b, 0), option("key_end", b, keys[b])
            if left is not None:
                start = max(start, option("q_offset", b, end - queries[b]) - left)
            (used[first:] if self.packed else used[b])[start:end] = True
        return used


def build_options(case, options, generator, device, dtype):
    """`options`, with tensors in place of lists and shapes."""
    arguments = {}
    for name, value in options.items():
        if name == "key_ranges":
            value = patterns.key_ranges(value, case.sizes, generator, case.margins if case.packed else None)
        if isinstance(value, list) or name == "key_ranges":
            value = torch.as_tensor(value, dtype=torch.int64 if case.indices == "int64" else torch.int32).to(device)
            value = _strided(value) if case.indices == "strided" else value
        elif name == "score_mod":
            value = patterns.score_mod(value, len(case.sizes), case.heads[0], generator, device)
        elif name == "mask" and isinstance(value, str):
            value = patterns.block_mask(value, case.batch, case.heads[0], *case.sizes[0], generator, device)
        elif name == "mask":
            value = (torch.rand(value, generator=generator) < 0.7).to(device)
        elif name in ("sinks", "alibi_slopes", "bias"):
            noise = torch.randn(value, generator=generator).to(device)
            value = noise.abs() / 16 if name == "alibi_slopes" else 2 * noise
            value = _strided(value.to(dtype)) if case.narrow else value
        arguments[name] = value
    return arguments


def _strided(tensor):
    return torch.stack([torch.full_like(tensor, -1), tensor], -1)[..., 1]
