"""From a short description of a call of `sparse_attention` to its tensors."""

import math
import zlib
from dataclasses import dataclass, field

import torch

import headlong
from tests import sparse_oracle
from tests.inputs import build_options, poison, randn, relayout
from tests.oracle import bits
from tests.paged_inputs import as_pair, new_pools, with_scales


def check_sparse(**arguments):
    """Call with poisoned memory, compare the output and LSE with the oracle's, and return them."""
    arguments.setdefault("return_lse", True)
    poison(arguments["indices"].device)
    result = headlong.sparse_attention(**arguments)
    sparse_oracle.assert_matches(result, **arguments)
    return result


def with_leaves(arguments):
    """The arguments with tensors that need gradients, and those by their names in `assert_gradients_match`."""
    q, k, v = (arguments[name] for name in "qkv")
    shared = v.data_ptr() == k.data_ptr() and k.numel()
    q = q.detach().requires_grad_() if torch.is_tensor(q) else tuple(part.detach().requires_grad_() for part in q)
    leaves = {"q": q, "kv" if shared else "k": (keys := k.detach().requires_grad_())}
    if shared:
        values = keys if v.shape == k.shape else keys[..., : v.shape[-1]]
    else:
        leaves["v"] = values = v.detach().requires_grad_()
    if arguments.get("sinks") is not None:
        leaves["sinks"] = arguments["sinks"].detach().requires_grad_()
    return arguments | {"q": q, "k": keys, "v": values, "sinks": leaves.get("sinks")}, leaves


def sparse_gradients(arguments, with_dlse=False, function=headlong.sparse_attention, poisoned=True):
    """The gradients by name from a plain `backward()`, and the `dout` and `dlse` that it took."""
    given, leaves = with_leaves(arguments)
    out, lse = function(**given | {"return_lse": True})
    dout = randn(*out.shape, dtype=out.dtype, device=out.device, seed=1)
    dout = dout.to(sparse_oracle.whole(given["q"]).dtype).to(out.dtype)
    dlse = randn(*lse.shape, dtype=lse.dtype, device=out.device, seed=2) if with_dlse else None
    if poisoned:
        poison(out.device)
    torch.autograd.backward(*(((out, lse), (dout, dlse)) if with_dlse else (out, dout)))
    found = {
        name: x.grad if torch.is_tensor(x) else torch.cat([part.grad for part in x], -1) for name, x in leaves.items()
    }
    return found, dout, dlse


def check_sparse_gradients(arguments, with_dlse=False, function=headlong.sparse_attention):
    found, dout, dlse = sparse_gradients(arguments, with_dlse, function)
    sparse_oracle.assert_gradients_match(found, dout, **arguments, dlse=dlse)
    return found


def check_latent_store(k, cache, slots, store=headlong.store_kv):
    """Store, and compare every byte of the `LatentCache` with the oracle's. Only a NaN's own bits may differ."""
    expected = sparse_oracle.stored_latent(cache.data, k, slots)
    assert store(k, None, cache, None, slots) is None
    rows = sparse_oracle.latent_rows(expected)
    torch.testing.assert_close(cache.dequantize().cpu().double(), rows, rtol=0, atol=0, equal_nan=True)
    assert (cache.data.cpu() != expected).sum() <= 2 * k.isnan().sum()


def new_latent_cache(pages, page_size, size, device, padding=0):
    """Its bytes are all ones, which is NaN in each of its formats. So are the `padding` bytes after each page."""
    data = torch.full((pages, page_size * size + padding), 255, dtype=torch.uint8, device=device)
    return headlong.LatentCache(data[:, : page_size * size].view(pages, page_size, 1, size))


@dataclass(frozen=True)
class SparseCase:
    """A call of `sparse_attention`. `options` are as in `Case`.

    Every row that no entry names holds NaN, the first and the last among them. Entries past a count hold garbage.
    """

    name: str
    queries: int = 3
    entries: int = 70
    options: dict = field(default_factory=dict)
    rows: int = 200  # or a few more, to fill a page
    page_size: int | None = None  # None for flat rows
    heads: tuple[int, int] = (8, 1)
    dims: tuple[int, int] = (576, 512)
    dtype: torch.dtype | None = None  # q's; the back end's usual one by default
    cache_dtype: torch.dtype | None = None  # q's by default
    scales: str | None = None  # as in `PagedCase`, but not for each sequence
    latent: int | None = None  # the bytes a token of a `LatentCache`
    padding: int = 0  # bytes after each of its pages
    any_scales: bool = False  # its fp32 scales are not powers of two
    pool: str = "v_in_k"  # one of `new_pools`'s layouts. With equal dims, "v_in_k" passes k as v
    layout: str = "contiguous"  # q's; one of `relayout`'s, or of `as_pair`'s
    lists: str = "distinct"  # or "repeats"; "negatives", anywhere; "padded", with -1 to the end; "same" for all queries
    by_head: bool = False  # each KV head has its own list
    counts: str | list[int] | None = None  # "random" has a 0 and a full list among them
    indices: str = "int32"  # or "int64", "strided"
    narrow: bool = False  # sinks in q's dtype, and strided
    q_size: float = 1.0  # multiplies q
    backward: bool = False  # its test takes gradients
    large: bool = False  # too much work for a CPU

    @property
    def shared(self):
        """Whether V is K's first columns."""
        return self.pool == "v_in_k"

    def build(self, device="cpu", dtype=torch.bfloat16):
        """The call's arguments, all by name."""
        dtype, generator = self.dtype or dtype, torch.Generator().manual_seed(zlib.crc32(self.name.encode()))
        q = (self.q_size * torch.randn(self.queries, self.heads[0], self.dims[0], generator=generator)).to(
            device, dtype
        )
        q = as_pair(q, self.layout, self.dims) if self.layout.startswith("pair") else relayout(q, self.layout)
        indices, counts = self._lists(generator)
        counted = indices if counts is None else indices.where(torch.arange(self.entries) < counts[:, None, None], -1)
        k, v = self._rows(counted[counted >= 0].unique(), generator, device, dtype)
        options = self.options | ({} if counts is None else {"counts": counts.tolist()})
        indices = (indices if self.by_head else indices[:, 0]).to(
            device, torch.int64 if self.indices == "int64" else torch.int32
        )
        indices = torch.stack([indices, indices], -1)[..., 1] if self.indices == "strided" else indices
        return {"q": q, "k": k, "v": v, "indices": indices} | build_options(self, options, generator, device, dtype)

    def _lists(self, generator):
        shape, usable = (self.queries, self.heads[1] if self.by_head else 1, self.entries), max(self.rows - 2, 0)
        if usable == 0:
            indices = torch.full(shape, -1)
        elif self.lists == "repeats" or self.entries > usable:
            indices = 1 + torch.randint(min(usable, self.entries // 3 + 1), shape, generator=generator)
        else:
            indices = 1 + torch.rand(*shape[:2], usable, generator=generator).topk(self.entries).indices
        if self.lists == "same":
            indices = indices[:1].expand(shape)
        elif self.lists == "negatives":  # the first list is empty, and the second has a long gap
            negatives = torch.tensor([-1, -1, -2, -(2**31)])[torch.randint(4, shape, generator=generator)]
            indices = indices.where(torch.rand(shape, generator=generator) < 0.6, negatives)
            indices[:1], indices[1:2, :, : self.entries * 7 // 8] = -1, -1
        elif self.lists == "padded":
            lengths = torch.randint(self.entries + 1, (*shape[:2], 1), generator=generator)
            indices = indices.where(torch.arange(self.entries) < lengths, -1)
        if self.counts is None:
            return indices, None
        if self.counts == "random":
            counts = torch.randint(self.entries + 1, shape[:1], generator=generator)
            counts[:1], counts[2:3] = self.entries, 0
        else:
            counts = torch.tensor(self.counts)
        garbage = torch.tensor([0, -1, self.rows - 1, 10 * self.rows, 2**31 - 1])[
            torch.randint(5, shape, generator=generator)
        ]
        return indices.where(torch.arange(self.entries) < counts[:, None, None], garbage), counts

    def _rows(self, named, generator, device, dtype):
        page_size = self.page_size or self.rows
        pages = math.ceil(self.rows / page_size) if self.page_size else 1
        if self.latent:
            cache = new_latent_cache(pages, page_size, self.latent, device, self.padding)
            sizes = 2 ** (-3 * torch.rand(len(named), 1, self.dims[0] // 64, generator=generator))
            rows = torch.randn(len(named), 1, self.dims[0], generator=generator) * 2 * sizes.repeat_interleave(64, 2)
            cache.data.copy_(sparse_oracle.stored_latent(cache.data, rows, named, self.any_scales))
            return cache, cache
        pools = new_pools(pages, page_size, self.heads[1], self.dims, self.cache_dtype or dtype, device, self.pool)
        place = tuple(each.to(device) for each in (named // max(page_size, 1), named % max(page_size, 1)))
        for pool in pools:
            values = torch.randn(len(named), *pool.shape[2:], generator=generator)
            bits(pool)[place] = bits((values if self.scales is None else 4 * values).to(pool.dtype)).to(device)
        k, v = with_scales(pools, self.scales, 0, generator)
        for cache in (k, v) if self.scales == "dynamic" else ():
            cache.scale[place] = 2 ** (-1 - 2 * torch.rand(len(named), self.heads[1], 1, generator=generator)).to(
                device
            )
        if self.page_size is None:
            k, v = _first_page(k), _first_page(v)
        return k, k if self.shared and self.dims[0] == self.dims[1] else v


def _first_page(pool):
    if torch.is_tensor(pool):
        return pool[0]
    return headlong.Quantized(pool.data[0], pool.scale[0] if pool.dynamic else pool.scale, pool.dynamic)
