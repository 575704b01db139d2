"""From a short description of a call on a cache to its tensors."""

import math
import zlib
from dataclasses import dataclass, field
from itertools import accumulate

import torch

import headlong
from tests.inputs import build_options, poison, relayout
from tests.oracle import assert_paged_matches, bits, contents, data_and_scale, stored, stored_scales
from tests.targets import FP8

E4M3, E5M2 = FP8


def check_paged(**arguments):
    """Call with poisoned memory, compare the output and LSE with the oracle's, and return them."""
    arguments.setdefault("return_lse", True)
    poison(arguments["seq_lens"].device)
    result = headlong.paged_attention(**arguments)
    assert_paged_matches(result, **arguments)
    return result


def check_store(k, v, k_cache, v_cache, slots, store=headlong.store_kv):
    """Store, and compare every slot and scale of both caches with the oracle's."""
    sides = [(cache, x) for cache, x in ((k_cache, k), (v_cache, v)) if x is not None]
    expected = [(stored(cache, x, slots), stored_scales(cache, x, slots)) for cache, x in sides]
    assert store(k, v, k_cache, v_cache, slots) is None
    found = [(contents(cache), data_and_scale(cache)[1].cpu()) for cache, _ in sides]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def new_pools(pages, page_size, heads, dims, dtype, device, layout="token_major"):
    """Pools for K and V that hold NaN, as do the gaps between their elements."""

    def new(*shape):  # all ones is a NaN in every float dtype
        size = math.prod(shape) * dtype.itemsize
        return torch.full((size,), 255, dtype=torch.uint8, device=device).view(dtype).view(shape)

    if layout == "halves":
        return new(pages, 2, page_size, heads, dims[0]).unbind(1)
    if layout == "v_in_k":
        k = new(pages, page_size, heads, dims[0])
        return k, k[..., : dims[1]]
    make = {
        "token_major": lambda dim: new(pages, page_size, heads, dim),
        "head_major": lambda dim: new(pages, heads, page_size, dim).transpose(1, 2),
        "layer": lambda dim: new(3, pages, heads, page_size, dim)[1].transpose(1, 2),
        "heads_first": lambda dim: new(heads, pages, page_size, dim).permute(1, 2, 0, 3),
        "padded": lambda dim: new(pages, page_size + 1, heads + 1, dim + 32)[:, 1:, 1:, 16:-16],
        "odd_rows": lambda dim: new(pages, page_size, heads, dim + 1)[..., :-1],
        "unaligned": lambda dim: new(pages * page_size * heads * dim + 1)[1:].view(pages, page_size, heads, dim),
        "every_other": lambda dim: new(pages, page_size, heads, 2 * dim)[..., ::2],
    }
    layouts = ("token_major", "head_major") if layout == "unlike" else (layout, layout)
    return tuple(make[own](dim) for own, dim in zip(layouts, dims, strict=True))


def with_dynamic_scales(pools, layout="token_major"):
    """The pools as `Quantized`, with dynamic scales that hold NaN, in one of `new_pools`'s layouts."""
    scales = new_pools(*pools[0].shape[:3], (1, 1), torch.float32, pools[0].device, layout)
    return tuple(headlong.Quantized(pool, scale, dynamic=True) for pool, scale in zip(pools, scales, strict=True))


def as_pair(q, layout, dims):
    """q as `(q_latent, q_rope)`: two tensors ("pair"), two slices of q ("pair_of_views"), or as engines have them
    ("pair_heads_first"): the result of a `bmm` over the heads, and the end of each head of another projection."""
    latent, rope = q.tensor_split([dims[1] if dims[1] < dims[0] else max(dims[0] - 64, (dims[0] + 1) // 2)], -1)
    if layout == "pair_heads_first":
        wide = q.new_full((*q.shape[:-1], 128 + rope.shape[-1]), math.nan)
        return latent.movedim(-2, 0).contiguous().movedim(0, -2), wide[..., 128:].copy_(rope)
    return (latent, rope) if layout == "pair_of_views" else (latent.contiguous(), rope.contiguous())


def draw_trees(counts, width, generator, shape="random"):
    """The rows of `draft_mask` for sequences with these numbers of queries. The columns past those hold garbage.

    A token's parent is any earlier token or none ("random"), one of the last few ("deep"), the one before it ("chain"),
    or none ("flat").
    """
    rows, first = torch.rand(sum(counts), width, generator=generator) < 0.5, 0
    for count in counts:
        tree = torch.eye(count, dtype=torch.bool)
        for token, chance in enumerate(torch.rand(count, generator=generator).tolist()):
            back = int(chance * {"random": token + 1, "deep": 3}.get(shape, 0))
            if shape != "flat" and back < token:
                tree[token] |= tree[token - 1 - back]
        rows[first : first + count, :count] = tree
        first += count
    return rows


def with_scales(pools, kind, batch, generator, sign=1):
    """The pools as `Quantized`, with scales near 1/4 and 1/2; for the kind None, as they are."""
    if kind is None:
        return pools
    if kind == "dynamic":
        return with_dynamic_scales(pools)
    if kind == "number":
        return tuple(headlong.Quantized(pool, sign * scale) for pool, scale in zip(pools, (0.25, 0.5), strict=True))
    heads = pools[0].shape[2]
    shapes = {"one": (), "head": (heads, 1), "sequence": (batch, 1, heads, 1)}
    quantized = []
    for pool, own, size in zip(pools, kind if isinstance(kind, tuple) else (kind, kind), (0.25, 0.5), strict=True):
        scale = (sign * size * (0.5 + torch.rand((*shapes[own], 2), generator=generator))).to(pool.device)
        quantized.append(headlong.Quantized(pool, scale[..., 1]))  # strided
    return tuple(quantized)


@dataclass(frozen=True)
class PagedCase:
    """A call of `paged_attention`. It is packed if `queries` is a list of lengths. `options` are as in `Case`.

    The pages are shuffled. Every slot that the promises say cannot matter holds NaN, and every such table entry holds
    -1 or garbage.
    """

    name: str
    lengths: list[int]
    queries: int | list[int] = 1
    options: dict = field(default_factory=dict)
    page_size: int | None = 16  # None for a contiguous cache
    spare: int = 2  # table entries, or a contiguous cache's slots, past the longest sequence
    heads: tuple[int, int] = (8, 2)
    dims: tuple[int, int] = (64, 64)
    dtype: torch.dtype | None = None  # q's; the back end's usual one by default
    cache_dtype: torch.dtype | None = None  # q's by default
    scales: str | tuple[str, str] | None = None  # "number", "dynamic"; or "one", "head", "sequence", for both or each
    sign: int = 1  # of the scales
    spread: int = 2  # the powers of two by which the rows under dynamic scales differ
    tree: str | None = None  # one of `draw_trees`'s shapes; strided as `indices` says
    tree_width: int | None = None  # of a packed `draft_mask`; the most queries by default
    pool: str = "token_major"  # one of `new_pools`'s layouts, which dynamic scales have too
    layout: str = "contiguous"  # q's; one of `relayout`'s, or of `as_pair`'s
    q_size: float = 1.0  # multiplies q
    indices: str = "int32"  # or "int64", "strided"
    narrow: bool = False  # sinks and slopes in q's dtype, and strided
    margins: tuple[int, int] = (0, 0)  # packed rows before the first offset and after the last
    large: bool = False  # too much work for a CPU; its keys are drawn on the device

    @property
    def packed(self):
        return isinstance(self.queries, list)

    @property
    def sizes(self):
        """Each sequence's queries and keys."""
        return list(zip(self.queries if self.packed else [self.queries] * len(self.lengths), self.lengths, strict=True))

    def build(self, device="cpu", dtype=torch.bfloat16):
        """The call's arguments, all by name."""
        dtype, batch = self.dtype or dtype, len(self.lengths)
        seed = zlib.crc32(self.name.encode())
        generator = torch.Generator().manual_seed(seed)
        rows = (sum(self.queries) + sum(self.margins),) if self.packed else (batch, self.queries)
        q = self.q_size * torch.randn(*rows, self.heads[0], self.dims[0], generator=generator)
        options = {"seq_lens": self.lengths, **self.options}
        if self.packed:
            q[: self.margins[0]] = q[len(q) - self.margins[1] :] = math.nan
            options["cu_seqlens_q"] = list(accumulate(self.queries, initial=self.margins[0]))

        sequence, key = self._live_keys()
        if self.page_size is None:
            pages, page_size, page = batch, max(self.lengths, default=0) + self.spare, sequence
        else:
            page_size = self.page_size
            table, pages = self._table(sequence, key // page_size, generator)
            page = table[sequence, key // page_size]
        pools = new_pools(pages, page_size, self.heads[1], self.dims, self.cache_dtype or dtype, device, self.pool)
        source = torch.Generator(device).manual_seed(seed) if self.large else generator
        place = page.to(device), (key % max(page_size, 1)).to(device)
        for pool in pools:
            values = torch.randn(len(key), *pool.shape[2:], generator=source, device=source.device)
            values = (values if self.scales is None else 4 * values).to(pool.dtype)
            bits(pool)[place] = bits(values).to(device)

        if self.scales == "dynamic":
            k_cache, v_cache = with_dynamic_scales(pools, "token_major" if self.pool == "v_in_k" else self.pool)
            for cache in (k_cache, v_cache):
                cache.scale[place] = (self.sign / 2 * self._row_sizes(len(key), generator)).to(device)
        else:
            k_cache, v_cache = with_scales(pools, self.scales, batch, generator, self.sign)
        q = q.to(device, dtype)
        q = as_pair(q, self.layout, self.dims) if self.layout.startswith("pair") else relayout(q, self.layout)
        arguments = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
        if self.page_size is not None:
            table = table.to(device, torch.int64 if self.indices == "int64" else torch.int32)
            arguments["block_table"] = table.T.contiguous().T if self.indices == "strided" else table
        if self.tree is not None:
            arguments["draft_mask"] = self._draft_mask(generator).to(device)
        return arguments | build_options(self, options, generator, device, dtype)

    @property
    def width(self):
        """The columns of `draft_mask`."""
        return (self.tree_width or max([1, *self.queries])) if self.packed else self.queries

    def _draft_mask(self, generator):
        counts = self.queries if self.packed else [self.queries] * len(self.lengths)
        before, after = (torch.rand(rows, self.width, generator=generator) < 0.5 for rows in self.margins)
        mask = draw_trees(counts, self.width, generator, self.tree)
        mask = torch.cat([before, mask, after]) if self.packed else mask.view(len(counts), self.width, self.width)
        return mask.mT.contiguous().mT if self.indices == "strided" else mask

    def _row_sizes(self, tokens, generator):
        return 2 ** (-self.spread * torch.rand(tokens, self.heads[1], 1, generator=generator))

    def _live_keys(self):
        """The sequence and the index of every key that may matter."""
        end = torch.tensor(self.lengths, dtype=torch.int64)
        queries = torch.tensor(self.queries, dtype=torch.int64)
        start = torch.tensor(self.options.get("key_start") or [0] * len(end), dtype=torch.int64)
        window = self.options.get("window")
        if (left := window - 1 if isinstance(window, int) else window and window[0]) is not None:
            start = start.maximum(end - queries - left)
        key = torch.arange(max(self.lengths, default=0))
        return ((start[:, None] <= key) & (key < (end * (queries > 0))[:, None])).nonzero().unbind(1)

    def _table(self, sequence, entry, generator):
        """The table, and the number of pages. The first and last page, where a clamped entry lands, stay unused."""
        width = -(-max(self.lengths, default=0) // self.page_size) + self.spare
        live = torch.zeros(len(self.lengths), width, dtype=torch.bool)
        live[sequence, entry] = True
        pages = int(live.sum()) + 2
        garbage = torch.tensor([-1, -1, -1, 0, pages - 1, pages, 2**31 - 1, -(2**31)])
        table = garbage[torch.randint(len(garbage), live.shape, generator=generator)]
        table[live] = 1 + torch.randperm(pages - 2, generator=generator)
        return table, pages
