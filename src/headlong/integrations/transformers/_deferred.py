"""Attention in a compiled graph, for the masks whose best form depends on their values.

A graph cannot branch on whether padding has holes, or size a tensor by the number of documents. Assuming the worst
costs a dense mask, or a sequence for every token. So one op brings that number to the host, once for each mask, and
each layer's op reads it there as it runs, with no wait for the device.
"""

from typing import Any

import torch
from torch import Tensor

import headlong
from headlong._core import torch_compat

# A replay would repeat the choice that was made at the capture.
_TAGS = (torch.Tag.cudagraph_unsafe,)

# The schema of the arguments of `_options`.
_OPTIONS = (
    "Tensor host_value, Tensor? documents, Tensor? key_start, Tensor? key_end, Tensor? mask, Tensor? q_offsets, "
    "SymInt? q_offset, SymInt? left, SymInt? right, float? scale, float? softcap"
)


@torch.library.custom_op("headlong::_transformers_to_host", mutates_args=(), tags=_TAGS)
def to_host(number: Tensor, worst: int) -> Tensor:
    """Return the number as `[1]` on the CPU, or `worst` in a graph capture, where nothing can be read."""
    capturing = number.is_cuda and torch.cuda.is_current_stream_capturing()
    return torch.tensor([worst if capturing else int(number)], device="cpu")


to_host.register_fake(lambda number, worst: torch.empty(1, dtype=torch.int64, device="cpu"))


def assert_not(condition: Tensor, message: str) -> None:
    """Assert on the device, with no sync."""
    torch_compat.assert_on_device(~condition, message)


@torch.library.custom_op("headlong::_transformers_refuse_if", mutates_args=(), tags=_TAGS)
def refuse_if(condition: Tensor, message: str) -> None:
    """Raise a `ValueError` as the graph runs. In a graph capture nothing can be read, so the device asserts."""
    if condition.is_cuda and torch.cuda.is_current_stream_capturing():
        assert_not(condition, message)
    elif condition:
        raise ValueError(message)


refuse_if.register_fake(lambda condition, message: None)
torch.fx.has_side_effect(torch.ops.headlong._transformers_refuse_if.default)  # or it is dropped as dead code


def attention(q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None = None, **options: Any) -> Tensor:
    """With `documents`, run `varlen_attention` over the first `host_value` offsets. Otherwise run `attention` with the
    mask if `host_value` is not 0, and else with the key range. There is no bias or dropout.
    """
    if torch.is_autocast_enabled(q.device.type):  # it is off by the time that a compiled graph runs
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in (q, k, v))
    offset = options.get("q_offset")
    tensors = [options.get(name) for name in ("sinks", "key_start", "key_end", "mask")]
    out: Tensor = _forward(
        *(q, k, v, tensors[0], options["host_value"], documents, *tensors[1:]),
        *((offset, None) if isinstance(offset, Tensor) else (None, offset)),
        *options.get("window", (None, None)),
        *(options["scale"], options["softcap"]),
    )[0]
    return out


def _options(
    host_value: Tensor,
    documents: Tensor | None,
    key_start: Tensor | None,
    key_end: Tensor | None,
    mask: Tensor | None,
    q_offsets: Tensor | None,
    q_offset: int | None,
    left: int | None,
    right: int | None,
    scale: float | None,
    softcap: float | None,
) -> dict[str, Any]:
    options: dict[str, Any] = {"window": (left, right), "scale": scale, "softcap": softcap}
    if documents is not None:
        return {**options, "cu_seqlens_q": documents[: int(host_value)]}
    options["q_offset"] = q_offset if q_offsets is None else q_offsets
    return {**options, "mask": mask} if int(host_value) else {**options, "key_start": key_start, "key_end": key_end}


def _run_forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *others: Any) -> Any:
    function: Any = headlong.varlen_attention if q.dim() == 3 else headlong.attention
    with torch.no_grad():
        return function(q, k, v, sinks=sinks, return_lse=True, **_options(*others))


def _run_backward(dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
    return headlong.attention_backward(dout, q, k, v, out, lse, sinks=others[0], **_options(*others[1:]))


_INPUTS = f"Tensor q, Tensor k, Tensor v, Tensor? sinks, {_OPTIONS}"
_forward = torch.library.custom_op(
    "headlong::_transformers_attention",
    _run_forward,
    mutates_args=(),
    schema=f"({_INPUTS}) -> (Tensor, Tensor)",
    tags=_TAGS,
)
_backward = torch.library.custom_op(
    "headlong::_transformers_attention_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor dout, Tensor out, Tensor lse, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


@_forward.register_fake
def _new_outputs(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *batch, queries, heads, _ = q.shape
    lse = q.new_empty(*batch, heads, queries, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(*batch, queries, heads, v.shape[-1]), lse


@_backward.register_fake
def _new_gradients(dout: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:-5])
    ctx.numbers = tuple(inputs[-5:])


def _differentiate(context: Any, dout: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, q, k, v, sinks, *others = context.saved_tensors + context.numbers
    dsinks = None
    if context.needs_input_grad[3]:  # a sink is a key whose value is 0
        delta = (dout.to(lse.dtype) * out).sum(-1).transpose(-1, -2)  # like the LSE, [..., H, Sq]
        by_row = ((sinks[:, None] - lse).exp() * -delta).masked_fill(lse == -torch.inf, 0)
        dsinks = by_row.movedim(-2, 0).flatten(1).sum(1).to(sinks.dtype)
    return *_backward(dout, out, lse, q, k, v, sinks, *others), dsinks, *[None] * len(others)


_forward.register_autograd(_differentiate, setup_context=_save)
