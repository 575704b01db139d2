"""From short descriptions of calls of `qk_norm_rope` and `attention_step` to their tensors, and checks of both."""

import dataclasses
import math
import zlib
from dataclasses import dataclass

import torch

import headlong
from tests.inputs import poison, randn, relayout
from tests.oracle import bits, data_and_scale, is_dynamic
from tests.paged_inputs import PagedCase
from tests.rotary_oracle import assert_rotated, assert_rotation_gradients, assert_step_matches, placed_tokens


def check_rotate(function=headlong.qk_norm_rope, **arguments):
    """Call with poisoned memory, compare q and k with the oracle's, and return them. No input may change."""
    before = Memory(arguments)
    poison(arguments["q"].device)
    result = function(**arguments)
    assert_rotated(result, **arguments)
    before.assert_unchanged()
    return result


def rotation_gradients(arguments, douts, function=headlong.qk_norm_rope):
    """The call's result, and the gradients of q, k and any weights."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in "qk"}
    weights = {}
    if (norm := arguments.get("norm")) is not None:
        weights = {name: getattr(norm, name).detach().requires_grad_() for name in ("q_weight", "k_weight")}
        norm = dataclasses.replace(norm, **weights)
    result = function(**arguments | leaves | {"norm": norm})
    poison(douts[0].device)
    return result, torch.autograd.grad(result, [*leaves.values(), *weights.values()], douts)


def check_rotate_gradients(arguments, layout="contiguous", function=headlong.qk_norm_rope):
    """Compare the result and its gradients with the oracle's, and return the latter. `layout` is the douts'."""
    q, k = arguments["q"], arguments["k"]
    douts = [
        relayout(randn(*x.shape, dtype=x.dtype, device=x.device, seed=seed), layout) for seed, x in enumerate((q, k))
    ]
    result, gradients = rotation_gradients(arguments, douts, function)
    assert_rotated(result, **arguments)
    assert_rotation_gradients(gradients, douts, **arguments)
    return gradients


def check_step(function=headlong.attention_step, **arguments):
    """Call with poisoned memory, and compare the output, LSE and new slots with the oracle's. No other byte of an
    argument's storage may change."""
    arguments.setdefault("return_lse", True)
    before = Memory(arguments)
    poison(arguments["q"].device)
    result = function(**arguments)
    assert_step_matches(result, **arguments)
    before.assert_unchanged(placed_tokens(**arguments))
    return result


class Memory:
    """A copy of the storage of every argument but `out`, gaps included."""

    def __init__(self, arguments):
        self.tensors = {}
        for name, value in arguments.items():
            parts = vars(value) if dataclasses.is_dataclass(value) else {"data": value}
            self.tensors |= {(name, field): part for field, part in parts.items() if torch.is_tensor(part)}
        self.tensors.pop(("out", "data"), None)
        self.written = [(name, "data") for name in ("k_cache", "v_cache")]
        if "k_cache" in arguments and is_dynamic(arguments["k_cache"]):
            self.written += [(name, "scale") for name in ("k_cache", "v_cache")]
        self.copies = {_address(tensor): _storage(tensor).clone() for tensor in self.tensors.values()}

    def assert_unchanged(self, tokens=None):
        """But for the slots of `tokens`."""
        for key in () if tokens is None or not len(tokens.page) else self.written:
            now = bits(self.tensors[key])
            copy = self.copies[_address(now)].view(now.dtype).as_strided(now.shape, now.stride(), now.storage_offset())
            copy[tokens.page, tokens.offset] = now[tokens.page, tokens.offset]
        for (name, field), tensor in self.tensors.items():
            assert torch.equal(_storage(tensor), self.copies[_address(tensor)]), f"{name}.{field} changed"


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _storage(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@dataclass(frozen=True, kw_only=True)
class Rotating:
    """The fields that describe a norm and a RoPE.

    The tables are random, so that a wrong row shows in every dimension, and nothing can rely on cos² + sin² = 1.
    """

    norm: bool = True
    eps: float = 1e-6
    weight_offset: float = 0.0
    weight_dtype: torch.dtype | None = None  # q's by default
    rotary_dim: int | None = None  # the whole head by default; 0 for no RoPE
    interleaved: bool = False
    table_dtype: torch.dtype = torch.float32
    tables: str = "contiguous"  # the layout of the tables and weights; one of `relayout`'s
    positions: str | None = None  # one for each "token", "sequence" or "column", or "one" for all

    def turned(self, head_dim):
        return head_dim // 2 * 2 if self.rotary_dim is None else self.rotary_dim

    def build_rotation(self, q, rows, generator):
        """`norm`, `rope` with so many rows, and `positions`."""

        def laid_out(values, dtype):
            return relayout(values.to(q.device, dtype)[:, None], self.tables)[:, 0]

        arguments, head_dim = {}, q.shape[-1]
        if self.norm:
            weights = 1 - self.weight_offset + torch.randn(2, 1, head_dim, generator=generator) / 4
            weights = [laid_out(weight, self.weight_dtype or q.dtype)[0] for weight in weights]
            arguments["norm"] = headlong.QKNorm(*weights, self.eps, self.weight_offset)
        if half := self.turned(head_dim) // 2:
            tables = 2.4 * torch.rand(2, rows, half, generator=generator) - 1.2
            arguments["rope"] = headlong.Rope(*(laid_out(one, self.table_dtype) for one in tables), self.interleaved)
        if self.positions is not None:
            tokens = q.shape[:-2]
            shape = {"token": tokens, "sequence": (tokens[0], 1), "column": tokens[-1:], "one": ()}[self.positions]
            positions = torch.randint(rows, (*shape, 2), generator=generator)
            positions = positions.to(q.device, torch.int64 if self.indices == "int64" else torch.int32)[..., 1]
            arguments["positions"] = positions if self.indices == "strided" else positions.contiguous()
        return arguments


def _laid_out(tensors, layout):
    """As `relayout`, or for "qkv" as slices of one buffer's columns."""
    if layout != "qkv":
        return [relayout(tensor, layout) for tensor in tensors]
    columns = [tensor.flatten(-2) for tensor in tensors]
    parts = torch.cat(columns, -1).split([part.shape[-1] for part in columns], -1)
    return [part.unflatten(-1, tensor.shape[-2:]) for part, tensor in zip(parts, tensors, strict=True)]


@dataclass(frozen=True)
class RotateCase(Rotating):
    """A call of `qk_norm_rope`."""

    name: str
    tokens: tuple[int, ...] = (2, 5)  # [B, S] or [T]
    heads: tuple[int, int] = (4, 2)
    dim: int = 64
    dtype: torch.dtype | None = None  # the back end's usual one by default
    layout: str = "contiguous"  # one of `relayout`'s, or "qkv"
    size: float = 1.0  # multiplies q and k
    indices: str = "int32"  # or "int64", "strided"
    large: bool = False  # too much work for a CPU

    def build(self, device="cpu", dtype=torch.bfloat16):
        """The call's arguments, all by name."""
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()))
        drawn = [torch.randn(*self.tokens, heads, self.dim, generator=generator) for heads in (*self.heads, 1)]
        q, k, _ = _laid_out([(self.size * x).to(device, self.dtype or dtype) for x in drawn], self.layout)
        rows = 50 if self.positions else max(self.tokens[-1], 1)
        return {"q": q, "k": k} | self.build_rotation(q, rows, generator)


@dataclass(frozen=True)
class StepCase(Rotating, PagedCase):
    """A call of `attention_step`. `layout` is also that of k and v, and may be "qkv".

    The new tokens' slots hold NaN too. A token with no place has NaN for its k and v, and garbage for its position. One
    before `key_start` has NaN in its first head.
    """

    kv_size: float = 1.0  # multiplies the new k and v

    def build(self, device="cpu", dtype=torch.bfloat16):
        arguments = PagedCase.build(dataclasses.replace(self, layout="contiguous"), device, dtype)
        generator = torch.Generator().manual_seed(zlib.crc32(self.name.encode()) + 1)
        q, tokens = arguments["q"], placed_tokens(**arguments)
        new = []
        for name, dim in zip(("k_cache", "v_cache"), self.dims, strict=True):
            data = data_and_scale(arguments[name])[0]
            bits(data)[tokens.page, tokens.offset] = 255 if data.itemsize == 1 else -1
            rows = q.new_full((q.shape[:-2].numel(), self.heads[1], dim), math.nan)
            values = self.kv_size * torch.randn(len(tokens.row), *rows.shape[1:], generator=generator)
            if self.scales == "dynamic":
                arguments[name].scale[tokens.page, tokens.offset] = math.nan
                values *= self._row_sizes(len(values), generator)
            rows[tokens.row] = values.to(q)
            if (start := arguments.get("key_start")) is not None:
                rows[tokens.row[tokens.place < start[tokens.sequence]], 0] = math.nan
            new.append(rows.unflatten(0, q.shape[:-2]))
        arguments |= zip("qkv", _laid_out([q, *new], self.layout), strict=True)

        arguments |= self.build_rotation(q, 50 if self.positions else max([1, *self.lengths]), generator)
        if self.positions == "token":
            unplaced = torch.ones(q.shape[:-2].numel(), dtype=torch.bool, device=device).index_fill(
                0, tokens.row, False
            )
            arguments["positions"].masked_fill_(unplaced.view(q.shape[:-2]), -(2**31))
        return arguments

    def _live_keys(self):
        """With the new tokens, which need pages even if no query sees them."""
        sequence, key = super()._live_keys()
        end, queries = (torch.tensor(values, dtype=torch.int64) for values in (self.lengths, self.queries))
        every = torch.arange(max(self.lengths, default=0))
        used = ((end - queries)[:, None] <= every) & (every < end[:, None])
        used[sequence, key] = True
        return used.nonzero().unbind(1)
