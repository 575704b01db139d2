"""The bandwidth of `qk_norm_rope`, `store_kv` and `quantize` on a long prompt, beside a copy of as many bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import headlong
from headlong._bench.candidates import OURS, Backend, Bound, explain_on, find
from headlong._bench.problems import FORMAT_NAMES, Inputs, Problem, cold_copies, size_name
from headlong._bench.reference import ERROR_LIMITS, check_rows
from headlong._bench.results import Result, Results, Settings, Table
from headlong._bench.timing import Burst, checked_burst, time_candidates

COPY = "copy"
GPU_TOKENS, CPU_TOKENS = 16384, 256
PAGE_SIZE = 16

Per = Literal["head", "tensor"]


class Rotation(NamedTuple):
    """As in Qwen3: weights in the model's dtype, and RoPE on the whole head with pairs half a head apart."""

    norm: headlong.QKNorm
    rope: headlong.Rope

    @classmethod
    def draw(cls, head_dim: int, positions: int, device: torch.device, dtype: torch.dtype) -> "Rotation":
        generator = torch.Generator(device).manual_seed(1)
        q_weight, k_weight = torch.rand(2, head_dim, generator=generator, device=device, dtype=dtype) + 0.5
        return cls(headlong.QKNorm(q_weight, k_weight), headlong.Rope.build(head_dim, positions, 1e6, device=device))

    def expected(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`positions` broadcasts to [B, S]."""
        cos, sin = (table[positions].double()[..., None, :] for table in (self.rope.cos, self.rope.sin))

        def rotate(x: Tensor, weight: Tensor) -> Tensor:
            x = x.double()
            first, second = (x * (x.square().mean(-1, keepdim=True) + self.norm.eps).rsqrt() * weight).chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        return rotate(q, self.norm.q_weight), rotate(k, self.norm.k_weight)


class Work(NamedTuple):
    """Calls that are the same but for their memory, so that cycling through them finds nothing in L2."""

    calls: Sequence[partial[Any]]
    outputs: Callable[[partial[Any], Any], tuple[Tensor, ...]]  # from a call and what it returned
    expected: dict[str, Tensor]  # the outputs by name, in fp64
    limit: float
    moved: int  # bytes of rows that a call reads, and that it writes

    def bind(self, **fields: Any) -> Bound:
        calls = cycle(self.calls)
        return Bound(lambda: self.outputs(call := next(calls), call()), period=len(self.calls), **fields)

    def bind_headlong(self, backend: Backend) -> Bound:
        return self.bind(context=partial(headlong.use_backend, backend), note=explain_on(backend, self.calls[0]))

    def check(self, outputs: tuple[Tensor, ...], precision: torch.dtype | None = None) -> float:
        pairs = zip(self.expected.items(), outputs, strict=True)
        return max(check_rows(name, output, expected, self.limit) for (name, expected), output in pairs)


def table(settings: Settings, heads: tuple[int, int, int], ours: Sequence[str]) -> Table:
    problem = Problem((GPU_TOKENS if settings.on_gpu else CPU_TOKENS,), *heads)
    size = f"{size_name(problem.lengths)}-{problem.heads}/{problem.kv_heads}-{problem.head_dim}"
    works = {f"qk_norm_rope-{size}": rotation}
    for dtype in (settings.dtype, torch.float8_e4m3fn):
        works[f"store_kv-{size}-{FORMAT_NAMES[dtype]}"] = partial(store, dtype=dtype)
    rows = {name: partial(_measure, work, problem, settings) for name, work in works.items()}
    return Table("bandwidth", "qk_norm_rope and store_kv, against a copy", "GB/s", rows, (COPY, *ours))


def quantize_table(settings: Settings, heads: tuple[int, int, int], ours: Sequence[str]) -> Table:
    lengths, (query_heads, kv_heads, head_dim) = (GPU_TOKENS if settings.on_gpu else CPU_TOKENS,), heads
    cases: list[tuple[int, Per]] = [(query_heads, "head"), (kv_heads, "head"), (query_heads, "tensor")]
    rows = {
        f"quantize-{size_name(lengths)}-{count}-{head_dim}-per-{per}": partial(
            _measure, partial(quantization, per=per), Problem(lengths, count, 1, head_dim), settings
        )
        for count, per in cases
    }
    return Table("quantize", "quantize to E4M3, against a copy", "GB/s", rows, (COPY, *ours))


def quantization(inputs: Inputs, per: Per) -> Work:
    """Count one read, although the scale must be known before anything is written."""
    x = inputs.q.double()
    scale = (x.abs().amax((0, 1, 3))[:, None] if per == "head" else x.abs().max()) / 448
    calls = [partial(headlong.quantize, inputs.q.clone(), per=per) for _ in range(cold_copies(inputs.q.nbytes))]
    expected, moved = {"the data": x / scale, "the scale": scale}, inputs.q.nbytes + x.numel()
    return Work(calls, lambda call, result: (result.data, result.scale), expected, 2.0**-4, moved)  # half an epsilon


def rotation(inputs: Inputs) -> Work:
    q, k = inputs.q, inputs.k
    drawn = Rotation.draw(q.shape[-1], q.shape[1], q.device, q.dtype)
    size = q.nbytes + k.nbytes
    calls = [partial(headlong.qk_norm_rope, q.clone(), k.clone(), **drawn._asdict()) for _ in range(cold_copies(size))]
    expected = dict(zip("qk", drawn.expected(q, k, torch.arange(q.shape[1], device=q.device)), strict=True))
    return Work(calls, lambda call, result: result, expected, ERROR_LIMITS[q.dtype], 2 * size)


def store(inputs: Inputs, dtype: torch.dtype) -> Work:
    """The tokens fill the pool, whose pages are shuffled."""
    k, v, device = inputs.k, inputs.v, inputs.k.device
    shape = (k.shape[1] // PAGE_SIZE, PAGE_SIZE, *k.shape[2:])
    pages = torch.randperm(shape[0], generator=torch.Generator(device).manual_seed(0), device=device)
    slots = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).view(1, -1)
    pool = k.new_zeros(shape, dtype=dtype)
    calls = [
        partial(headlong.store_kv, k.clone(), v.clone(), pool.clone(), pool.clone(), slots)
        for _ in range(cold_copies(k.nbytes + v.nbytes))
    ]
    expected = {name: x.to(dtype).double().view(shape)[pages.argsort()] for name, x in (("k_cache", k), ("v_cache", v))}
    moved = 2 * k.numel() * (k.element_size() + dtype.itemsize)
    return Work(calls, lambda call, result: call.args[2:4], expected, 0, moved)


def copy(moved: int, like: Tensor) -> Work:
    generator = torch.Generator(like.device).manual_seed(0)
    source = like.new_empty(moved // 2 // like.element_size()).normal_(generator=generator)
    calls = [partial(Tensor.copy_, torch.zeros_like(source), source.clone()) for _ in range(cold_copies(source.nbytes))]
    return Work(calls, lambda call, result: (result,), {"the copy": source.double()}, 0, 2 * source.nbytes)


def _measure(build: Callable[[Inputs], Work], problem: Problem, settings: Settings, names: Sequence[str]) -> Results:
    inputs = problem.draw(settings.device, settings.dtype)
    moved = build(inputs).moved

    def prepare(name: str) -> tuple[Result, Burst]:
        if name == COPY:
            work = copy(moved, inputs.q)
            return checked_burst(work.bind(), work, settings.device, rest=0)
        backend = find({backend: backend for backend in OURS}, name)
        work = build(inputs)  # afresh, so that no candidate passes on what another stored
        return checked_burst(work.bind_headlong(backend), work, settings.device, rest=0)

    return time_candidates(names, prepare, settings.device, settings.rounds, lambda seconds: moved / 1e9 / seconds)
