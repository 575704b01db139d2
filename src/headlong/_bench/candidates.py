"""Each implementation that can be measured, as a call with its arguments bound."""

import importlib
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Final, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import headlong
from headlong._bench.problems import Inputs, Problem

Backend = Literal["cuda", "triton", "torch"]
OURS: tuple[Backend, ...] = ("cuda", "triton", "torch")
AUTOMATIC: Final = "headlong"  # whichever back end a call chooses
Ours = Backend | Literal["headlong"]
ALL_OURS: tuple[Ours, ...] = (*OURS, AUTOMATIC)
DETERMINISTIC = "-deterministic"  # after the name of one of ours: its backward with `deterministic=True`
QUANTIZE = "-quantize"  # likewise: its FP8 forward, with `quantize` of q, k and v in the time

_Binder = TypeVar("_Binder")


class Unavailable(Exception):
    """A candidate is not installed, or does not serve the problem."""


class Bound(NamedTuple):
    """Only `call` is timed, so no candidate pays for choosing its kernel or for another's layout."""

    call: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # `call` runs inside it
    output: Callable[[Any], Any] = lambda result: result  # a view of what `call` returns, in the inputs' layout
    note: str | None = None
    period: int = 1  # `call` cycles through this many copies of its inputs
    precision: torch.dtype | None = None  # the format that it multiplies in, if that is not q's


def find(candidates: Mapping[str, _Binder], name: str) -> _Binder:
    if name not in candidates:
        raise Unavailable("it takes no part in this suite")
    return candidates[name]


def running_on(backend: Ours) -> AbstractContextManager[Any]:
    return nullcontext() if backend == AUTOMATIC else headlong.use_backend(backend)


def explain_on(backend: Ours, call: partial[Any]) -> str:
    """Say how one of our back ends would run the call, unless it declines."""
    try:
        with running_on(backend):
            return str(headlong.explain(call.func, *call.args, **call.keywords))
    except ValueError as error:
        if backend == AUTOMATIC:  # which declines nothing
            raise
        raise Unavailable(str(error).partition(". Without use_backend")[0]) from error


def bind_headlong(backend: Ours, problem: Problem, inputs: Inputs, **options: Any) -> Bound:
    function: Callable[..., Any] = headlong.varlen_attention if problem.packed else headlong.attention
    tensors = [tensor for tensor in inputs if tensor is not None]
    options |= problem.options(inputs.q)
    call = partial(function, *tensors, causal=problem.causal, window=problem.window, **options)
    return Bound(call, partial(running_on, backend), note=explain_on(backend, call))


def served_options(problem: Problem, q: Tensor, *served: str) -> dict[str, Any]:
    """Return the problem's options, unless it has one that a peer does not take."""
    options = problem.options(q)
    if lacking := [name for name in options if name not in served]:
        raise Unavailable(f"it takes no {' or '.join(lacking)}")
    return options


def flash_options(problem: Problem, q: Tensor) -> dict[str, Any]:
    """Return the keywords that FlashAttention-3 and 4 share, unless they do not serve the problem."""
    require_gpu(q)
    if problem.dtype == torch.float32 or problem.head_dim > 256:
        raise Unavailable("it takes neither fp32 nor a head dim over 256")
    window = {"window_size": (problem.window - 1, 0)} if problem.window else {}
    return {"causal": problem.causal, **window, **served_options(problem, q, "softcap")}


def _heads_first(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    return inputs.q.transpose(1, 2), inputs.k.transpose(1, 2), inputs.v.transpose(1, 2)


def _tokens_first(out: Tensor) -> Tensor:
    return out.transpose(1, 2)


def _first(result: Any) -> Any:
    """Some releases of FlashAttention return the LSE whether it is asked for or not."""
    return result[0] if isinstance(result, tuple) else result


def _sdpa(kernel: SDPBackend | None, problem: Problem, inputs: Inputs) -> Bound:
    if problem.packed or problem.window:
        raise Unavailable("PyTorch's attention takes neither offsets nor a window")
    options = served_options(problem._replace(form="dense"), inputs.q, "dropout_p", "mask", "bias")
    (q, k, v), group = _heads_first(inputs), problem.heads // problem.kv_heads
    attend = partial(
        scaled_dot_product_attention,
        attn_mask=options.get("mask", options.get("bias")),
        dropout_p=problem.dropout_p,
        is_causal=problem.causal,
    )
    call: Callable[[], Tensor] = partial(attend, q, k, v, enable_gqa=group > 1)
    if kernel is None:
        return Bound(call, output=_tokens_first)
    require_gpu(q)
    if kernel == SDPBackend.EFFICIENT_ATTENTION and group > 1:  # it has no grouped heads
        call = lambda: attend(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))  # noqa: E731
    try:
        with sdpa_kernel(kernel), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the reasons of every kernel
            call()
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            raise Unavailable("PyTorch says that this kernel does not serve the call") from error
        raise
    return Bound(call, partial(sdpa_kernel, kernel), _tokens_first)


def bind_flash_attention(modules: tuple[str, ...], problem: Problem, inputs: Inputs, **options: Any) -> Bound:
    options |= flash_options(problem, inputs.q)
    module = import_any(modules)
    if problem.packed:
        longest = max(problem.lengths)
        options.update(cu_seqlens_q=inputs.offsets, cu_seqlens_k=inputs.offsets)
        options.update(max_seqlen_q=longest, max_seqlen_k=longest)
    function = module.flash_attn_varlen_func if problem.packed else module.flash_attn_func
    return Bound(partial(function, inputs.q, inputs.k, inputs.v, **options), output=_first, note=module.__name__)


def _flex(problem: Problem, inputs: Inputs) -> Bound:
    require_gpu(inputs.q)
    if problem.pattern:
        return _flex_on_pattern("TRITON", problem, inputs)
    window, length = problem.window, problem.lengths[0]
    if problem.packed or window is None:
        raise Unavailable("it compiles for seconds on each shape, so it runs only on windows and masks")
    served_options(problem, inputs.q)
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window)

    block_mask = create_block_mask(visible, None, None, length, length, device=inputs.q.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return Bound(partial(compiled, *_heads_first(inputs), block_mask=block_mask, enable_gqa=True), output=_tokens_first)


def _flex_on_flash(problem: Problem, inputs: Inputs) -> Bound:
    require_gpu(inputs.q)
    if not problem.pattern:
        raise Unavailable("it compiles for seconds on each shape, so it runs only on masks")
    import_any(("flash_attn.cute",))
    return _flex_on_pattern("FLASH", problem, inputs)


def _flex_on_pattern(backend: Literal["TRITON", "FLASH"], problem: Problem, inputs: Inputs) -> Bound:
    from torch.nn.attention.flex_attention import flex_attention

    mask = served_options(problem._replace(form="blocks"), inputs.q, "mask")["mask"]
    grouped = problem.heads != problem.kv_heads

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped, kernel_options={"BACKEND": backend})

    # Dynamo compiles one code object only eight times, and the rows need more.
    attend.__code__ = attend.__code__.replace()
    compiled = torch.compile(attend, dynamic=False, fullgraph=True)
    return Bound(partial(compiled, *_heads_first(inputs)), output=_tokens_first)


def require_gpu(q: Tensor) -> None:
    if not q.is_cuda:
        raise Unavailable("it needs a GPU")


def import_any(names: tuple[str, ...]) -> Any:
    for name in names:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # it is there, but lacks something of its own
                raise
    raise Unavailable(f"{' or '.join(names)} is not installed")


# Each takes a problem and its inputs. Ours and FlashAttention also pass keywords on.
CANDIDATES: dict[str, Callable[..., Bound]] = {
    **{backend: partial(bind_headlong, backend) for backend in ALL_OURS},
    "sdpa": partial(_sdpa, None),
    "fa2": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "fa3": partial(bind_flash_attention, ("flash_attn_interface", "fa3_fwd_interface")),
    "fa4": partial(bind_flash_attention, ("flash_attn.cute",)),
    "flex": _flex,
    "flex-fa4": _flex_on_flash,
}
