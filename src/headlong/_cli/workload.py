"""Small calls of the public functions that select every kernel which a model can need, at any batch size and length."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headlong as hl
from headlong._backends.cuda import registry
from headlong._backends.cuda.decode import MAX_QUERIES
from headlong._backends.cuda.sm90 import backward_tiles, short
from headlong._core.latent import LAYOUTS
from headlong._core.limits import MAX_DRAFTS, MAX_HEAD_DIM, MAX_VALUE_DIM

Calls = Iterator[Callable[[], object]]

_KEYS = 1024  # enough that `attention` splits them for a few queries
_QUERIES = range(1, MAX_QUERIES + 2)  # each height of the decode kernel's tiles, and then prefill
_PREFILL = 1024  # enough queries that an FP8 cache is widened ahead
_SMALL_PAGE = 16  # the wide kernel loads such pages in smaller boxes


class Layer(NamedTuple):
    """All about such attention that chooses among kernels, other than the lengths."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    softcap: bool = False
    alibi: bool = False
    qk_norm: bool = False
    rope: str = "halves"

    @property
    def wide(self) -> bool:
        return max(self.head_dim, self.value_dim) > (registry.FORWARD.max_head_dim or 0)

    def tokens(self, queries: int, keys: int) -> list[Tensor]:
        """q, k and v of one sequence."""
        shapes = (queries, self.heads, self.head_dim), *((keys, self.kv_heads, dim) for dim in self[2:4])
        return [torch.zeros(1, *shape, dtype=self.dtype) for shape in shapes]

    def caches(self) -> Iterator[list[Any]]:
        """Yield a k_cache and a v_cache; in FP8, also with dynamic scales."""
        pools = [torch.empty(1, _KEYS, self.kv_heads, dim, dtype=self.kv_dtype) for dim in self[2:4]]
        yield pools
        if self.kv_dtype.itemsize == 1:
            yield [hl.Quantized(pool, torch.ones(*pool.shape[:3], 1), dynamic=True) for pool in pools]

    def scoring(self) -> dict[str, Any]:
        slopes = torch.ones(self.heads) if self.alibi else None
        return {"softcap": 30.0 if self.softcap else None, "alibi_slopes": slopes}

    def rotation(self) -> dict[str, Any]:
        """The rotary dim chooses no kernel."""
        weight = torch.ones(self.head_dim, dtype=self.dtype)
        rope = partial(hl.Rope.build, min(16, self.head_dim // 2 * 2), _KEYS, interleaved=self.rope == "interleaved")
        return {
            "norm": hl.QKNorm(weight, weight) if self.qk_norm else None,
            "rope": None if self.rope == "none" else rope(),
        }


def _attend(layer: Layer, tokens: list[Tensor], packed: bool, fp8: bool = False, **options: Any) -> Any:
    offsets = [torch.tensor([0, x.shape[1]]) for x in tokens[:2]] if packed else []
    inputs: list[Any] = [x[0] if packed else x for x in tokens]
    function: Any = hl.varlen_attention if packed else hl.attention
    return function(*(map(hl.quantize, inputs) if fp8 else inputs), *offsets, **layer.scoring(), **options)


def _forward(layer: Layer) -> Calls:
    for packed in (False, True):
        for queries, invariant in itertools.product(_QUERIES, (False, True)):
            yield partial(_attend, layer, layer.tokens(queries, _KEYS), packed, batch_invariant=invariant)
        yield partial(_attend, layer, layer.tokens(16, 16), packed)  # with no KV splits
        if layer.wide:  # in clusters
            yield partial(_attend, layer, layer.tokens(_PREFILL, _KEYS), packed)
    yield lambda: hl.qk_norm_rope(*layer.tokens(1, 1)[:2], **layer.rotation())


def _differentiate(*outputs: Tensor) -> None:
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def _backward(layer: Layer) -> Calls:
    yield from _forward(layer)
    q, k, v = (x.requires_grad_() for x in layer.tokens(16, 16))

    def dense(queries: int) -> None:
        _differentiate(_attend(layer, [x.requires_grad_() for x in layer.tokens(queries, 16)], packed=False))

    yield from (partial(dense, queries) for queries in backward_tiles.HEIGHTS)
    yield lambda: _differentiate(_attend(layer, [q, k, v], packed=True))
    yield lambda: _differentiate(*hl.qk_norm_rope(q, k, **layer.rotation()))


def _short(layer: Layer) -> Calls:
    """Many short sequences, with the fewest rows and keys that take each size of tile."""

    def many(pairs: int, rows: int, keys: int) -> list[Tensor]:
        tokens = layer.tokens(-(-rows * layer.kv_heads // layer.heads), keys)
        return [x.expand(-(-pairs // layer.kv_heads), -1, -1, -1) for x in tokens]

    def train(rows: int, keys: int) -> None:
        _differentiate(_attend(layer, [x.requires_grad_() for x in many(short.MIN_PAIRS, rows, keys)], packed=False))

    def packed(rows: int, keys: int) -> None:
        q, k, v = many(short.MIN_PACKED_PAIRS, rows, keys)
        offsets = (torch.arange(len(x) + 1) * x.shape[1] for x in (q, k))
        tokens = (x.flatten(0, 1).detach().requires_grad_() for x in (q, k, v))
        _differentiate(hl.varlen_attention(*tokens, *offsets, **layer.scoring()))

    for keys in range(1, short.MAX_KEYS, 16):
        yield from (partial(train, rows, keys) for rows in {1, 17, 33, keys + 16})
    yield from (partial(packed, rows, keys) for rows, keys in ((1, 1), (1, 64), (32, 1)))


def _fp8(layer: Layer) -> Calls:
    for packed in (False, True):
        yield partial(_attend, layer, layer.tokens(16, 16), packed, fp8=True)


def _batches(layer: Layer, most: int = _PREFILL) -> Iterator[tuple[list[Tensor], dict[str, Any]]]:
    """New tokens, and the other arguments of a call against a cache."""
    common = {"seq_lens": torch.tensor([_KEYS]), **layer.scoring()}
    for (k_cache, v_cache), queries, invariant in itertools.product(layer.caches(), (*_QUERIES, most), (False, True)):
        tokens = layer.tokens(queries, queries)
        arguments = common | {"k_cache": k_cache, "v_cache": v_cache, "batch_invariant": invariant}
        # With a table and a first key, the forward kernel gathers its keys, as it does from small pages.
        layouts: list[dict[str, Any]] = [{}, {"block_table": torch.tensor([[0]]), "key_start": torch.tensor([0])}]
        if layer.wide and isinstance(k_cache, Tensor):
            small = [cache.view(-1, _SMALL_PAGE, *cache.shape[2:]) for cache in (k_cache, v_cache)]
            layouts.append({"k_cache": small[0], "v_cache": small[1], "block_table": torch.arange(len(small[0]))[None]})
        for pages in layouts:
            yield tokens, arguments | pages
            yield [x[0] for x in tokens], arguments | pages | {"cu_seqlens_q": torch.tensor([0, queries])}


def _paged(layer: Layer) -> Calls:
    for (q, _, _), arguments in _batches(layer):
        yield partial(hl.paged_attention, q, **arguments)
    q, k, v = layer.tokens(1, 1)
    yield lambda: hl.qk_norm_rope(q, k, **layer.rotation())
    for k_cache, v_cache in layer.caches():
        yield partial(hl.store_kv, k, v, k_cache, v_cache, torch.tensor([[0]]))


def _step(layer: Layer) -> Calls:
    rotation = layer.rotation()
    for (q, k, v), arguments in _batches(layer):
        yield partial(hl.attention_step, q, k, v, **arguments, **rotation)


def _trees(layer: Layer) -> Calls:
    rotation = layer.rotation()
    for (q, k, v), arguments in _batches(layer, MAX_DRAFTS):
        tree = torch.eye(q.shape[-3], dtype=torch.bool).view(*q.shape[:-2], -1)
        yield partial(hl.paged_attention, q, **arguments, draft_mask=tree)
        yield partial(hl.attention_step, q, k, v, **arguments, **rotation, draft_mask=tree)


def _masks(layer: Layer) -> Calls:
    def train(tokens: list[Tensor], packed: bool, masks: dict[str, Any]) -> None:
        _differentiate(_attend(layer, [x.requires_grad_() for x in tokens], packed, **masks))

    for queries, keys in ((16, 16), (1, _KEYS), (_PREFILL, _KEYS)):
        tokens, ranges = layer.tokens(queries, keys), torch.zeros(1, queries, 1, 2, dtype=torch.int32)
        yield partial(train, tokens, False, {"key_ranges": ranges})
        yield partial(train, tokens, True, {"key_ranges": ranges[0]})
        yield partial(train, tokens, False, {"mask": torch.ones(queries, keys, dtype=torch.bool)})


def _latent_layer(layer: Layer) -> Layer:
    """DeepSeek-V4's rows have 512 columns. Those of other models with MLA have 576, whatever their heads' dims."""
    columns = MAX_VALUE_DIM if layer.head_dim == MAX_VALUE_DIM else MAX_HEAD_DIM
    return Layer(layer.heads, 1, columns, MAX_VALUE_DIM, layer.dtype, layer.kv_dtype)


def _queries(q: Tensor) -> list[Any]:
    """Whole, and as the pair that engines have."""
    return [q, q.split(MAX_VALUE_DIM, -1)] if q.shape[-1] > MAX_VALUE_DIM else [q]


def _latent(layer: Layer) -> Calls:
    layer = _latent_layer(layer)
    for (q, _, _), arguments in _batches(layer):
        if isinstance(pool := arguments["k_cache"], Tensor):  # the kernel takes no dynamic scales
            arguments["v_cache"] = pool[..., :MAX_VALUE_DIM]
            yield from (partial(hl.paged_attention, queries, **arguments) for queries in _queries(q))
    k, pool, slots = layer.tokens(1, 1)[1], next(layer.caches())[0], torch.tensor([[0]])
    yield partial(hl.store_kv, k, None, pool, None, slots)
    if layer.head_dim > MAX_VALUE_DIM:  # or the row's two parts, with no concatenation
        (latent, rope), (latents, ropes) = k.split(MAX_VALUE_DIM, -1), pool.split(MAX_VALUE_DIM, -1)
        yield partial(hl.store_kv, latent, rope, latents, ropes, slots)


def _sparse(layer: Layer) -> Calls:
    def train(q: Tensor, rows: Tensor, indices: Tensor, deterministic: bool) -> None:
        k = rows.detach().requires_grad_()
        _differentiate(hl.sparse_attention(q, k, k[..., :MAX_VALUE_DIM], indices, deterministic=deterministic))

    layer = _latent_layer(layer)
    q, rows, _ = (x[0] for x in layer.tokens(1, 1))
    indices, pool, slots = torch.zeros(1, _KEYS, dtype=torch.int32), next(layer.caches())[0], torch.tensor([0])
    caches: list[tuple[Any, Any]] = [(pool, pool[..., :MAX_VALUE_DIM])]
    if layer.kv_dtype.itemsize == 1:
        size = next(size for size, layout in LAYOUTS.items() if layout.head_dim == layer.head_dim)
        packed = hl.LatentCache(torch.zeros(1, _SMALL_PAGE, 1, size, dtype=torch.uint8))
        caches.append((packed, packed))
    for k, v in caches:
        yield partial(hl.store_kv, rows, None, k, None, slots)
        yield from (partial(hl.sparse_attention, queries, k, v, indices) for queries in _queries(q))
    yield from (partial(train, q, rows, indices, deterministic) for deterministic in (False, True))


CALLS: dict[str, Callable[[Layer], Calls]] = {
    "forward": _forward,
    "backward": _backward,
    "short": _short,
    "fp8": _fp8,
    "paged": _paged,
    "step": _step,
    "trees": _trees,
    "masks": _masks,
    "latent": _latent,
    "sparse": _sparse,
}
