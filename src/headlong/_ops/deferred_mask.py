"""Attention in a compiled graph, with a dense mask that is built only if the graph finds that it needs one.

A graph cannot branch on whether padding has holes, or an image's tokens lie together, and assuming the worst costs a
dense mask. So the op reads the answer from a flag on the CPU as it runs, with no wait for the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlong._core.spec import new_lse
from headlong._ops import dtypes, flops
from headlong._ops.attention import attention, attention_backward
from headlong._ops.forward import gradient_of_sinks


class Groups(NamedTuple):
    """A test that a range expresses only if each group is one run: outside `start..end`, a query sees its own group."""

    of_query: Tensor  # [B, Sq or 1], like the bounds
    of_key: Tensor  # [B, Sk]
    start: Tensor
    end: Tensor


def dense(tests: Sequence[Groups]) -> Tensor:
    """Return the keys that pass all the tests, [B, 1, Sq or 1, Sk]."""
    (of_query, of_key, start, end), *others = tests
    keys = torch.arange(of_key.shape[1], device=of_key.device)
    seen = (of_query[:, :, None] == of_key[:, None, :]) | ((start[:, :, None] <= keys) & (keys < end[:, :, None]))
    return seen[:, None] & dense(others) if others else seen[:, None]


def attend_with_deferred_mask(
    q: Tensor, k: Tensor, v: Tensor, tests: list[Tensor], loose: Tensor, **options: Any
) -> Tensor:
    """Run `attention`, with the mask of these flattened `Groups` only if `loose` holds. There is no bias or dropout."""
    offset = options.get("q_offset")
    out: Tensor = _forward(
        *map(dtypes.autocast, (q, k, v)),  # it is off by the time that a compiled graph runs
        *(options["sinks"], tests, loose),
        *(options["key_start"], options["key_end"], options["key_ranges"]),
        *((offset, None) if isinstance(offset, Tensor) else (None, offset)),
        *options.get("window", (None, None)),
        *(options["scale"], options["softcap"]),
    )[0]
    return out


def _options(tests: list[Tensor], loose: Tensor, *others: Any) -> dict[str, Any]:
    key_start, key_end, key_ranges, q_offsets, q_offset, left, right, scale, softcap = others
    groups = [Groups(*tests[place : place + 4]) for place in range(0, len(tests), 4)]
    return {
        **{"key_start": key_start, "key_end": key_end, "key_ranges": key_ranges},
        **{"q_offset": q_offset if q_offsets is None else q_offsets, "window": (left, right)},
        **{"mask": dense(groups) if loose else None, "scale": scale, "softcap": softcap},
    }


def _run_forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *others: Any) -> Any:
    with torch.no_grad():
        return attention(q, k, v, sinks=sinks, return_lse=True, **_options(*others))


def _run_backward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *others: Any) -> Any:
    *options, dout, out, lse = others
    return attention_backward(dout, q, k, v, out, lse, sinks=sinks, **_options(*options))


_INPUTS = (  # after the sinks, those of `_options`
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor[] tests, Tensor loose, Tensor? key_start, Tensor? key_end, "
    "Tensor? key_ranges, Tensor? q_offsets, SymInt? q_offset, SymInt? left, SymInt? right, float? scale, float? softcap"
)
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a replay would repeat the choice that was made at the capture
_forward = torch.library.custom_op(
    "headlong::attention_with_deferred_mask",
    _run_forward,
    mutates_args=(),
    schema=f"({_INPUTS}) -> (Tensor, Tensor)",
    tags=_TAGS,
)
_backward = torch.library.custom_op(
    "headlong::attention_with_deferred_mask_backward",
    _run_backward,
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor dout, Tensor out, Tensor lse) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


@_forward.register_fake
def _new_outputs(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    flops.register()  # by which a compiler chooses what to recompute
    return q.new_empty(*q.shape[:-1], v.shape[-1]), new_lse(q)


@_backward.register_fake
def _new_gradients(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4], *inputs[5:-5], *inputs[4])
    ctx.numbers = tuple(inputs[-5:])


def _differentiate(context: Any, dout: Tensor, unused: Tensor) -> tuple[Any, ...]:
    out, lse, q, k, v, sinks, *saved = context.saved_tensors
    tests, others = saved[5:], (*saved[:5], *context.numbers)
    dsinks = gradient_of_sinks(sinks, dout, out, lse) if context.needs_input_grad[3] else None
    gradients = _backward(q, k, v, sinks, tests, *others, dout, out, lse)
    return *gradients, dsinks, [None] * len(tests), *[None] * len(others)


_forward.register_autograd(_differentiate, setup_context=_save)
flops.declare_dense(torch.ops.headlong.attention_with_deferred_mask, backward=False)
flops.declare_dense(torch.ops.headlong.attention_with_deferred_mask_backward, backward=True)
forward_op = torch.ops.headlong.attention_with_deferred_mask.default
