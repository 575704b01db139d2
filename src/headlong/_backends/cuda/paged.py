"""Attention over a cache: short sequences of queries on the decode kernel, and long ones on the forward kernel."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from headlong._backends.cuda import arguments, registry
from headlong._backends.cuda.jit.program import Program
from headlong._backends.cuda.sm90 import decode, forward
from headlong._core.calls import Plan, Repeat, size_class
from headlong._core.spec import Spec

_MOST_DECODE_ROWS = 32


class _Kernels(NamedTuple):
    decode: decode.Shape | None
    forward: bool


def decline(call: Spec, step: bool = False) -> str | None:
    # Without ranges, the decode kernel serves all that the other does.
    if (reason := arguments.decline(registry.FORWARD if call.masks_elements else registry.DECODE, call)) is not None:
        return reason
    if call.k.numel() and not (arguments.is_aligned(call.k) and arguments.is_aligned(call.v)):
        return "it needs a cache whose rows are contiguous and 16-byte aligned"
    shape, prefills = choose_kernels(call, step)
    # With `batch_invariant`, the rest of the batch may not pick the back end.
    if (prefills or call.batch_invariant) and (reason := registry.FORWARD.decline(call.q, call.k, call.v)):
        return f"{reason}, and is needed with batch_invariant or over {decode.MAX_QUERIES} queries a sequence"
    return shape and registry.DECODE.decline(call.q, sizes=decode.sizes(call, shape))


def plan(call: Spec, step: bool = False) -> Plan:
    shape, prefills = choose_kernels(call, step)
    plans = [*([] if shape is None else [decode.plan(shape)]), *([forward.plan(call)] if prefills else [])]
    return Plan(
        kernel=", then ".join(part.kernel for part in plans),
        tiles="; ".join(part.tiles for part in plans),
        copies=arguments.copies(q=call.q),
    )


def run(call: Spec, out: Tensor, lse: Tensor | None) -> Repeat:
    program, kernels = Program(call.device), choose_kernels(call)
    add(program, call, out, lse, kernels)
    return program.run(resized_numbers(call, kernels.decode))


def resized_numbers(call: Spec, shape: decode.Shape | None) -> Callable[[int, int], tuple[int, int]] | None:
    """For `Program.run`. None unless twice the tokens and sequences would still be inside the kernels' limits."""
    units = 0 if shape is None else decode.sizes(call, shape)["16-key units"]
    if (
        call.batch * call.q.shape[-2] > 2**21
        or call.q.numel() > 2**30
        or 2 * units > registry.DECODE.limits["16-key units"]
    ):
        return None
    queries = None if call.packed else call.q.shape[1]
    return lambda rows, batch: (batch, rows if queries is None else queries)


def add(program: Program, call: Spec, out: Tensor, lse: Tensor | None, kernels: _Kernels) -> None:
    problem, (shape, prefills) = arguments.Problem(call, out, lse), kernels
    if shape is not None:
        decode.add(program, problem, shape, alone=not prefills)
    if prefills:
        forward.add(program, problem, 0 if shape is None else shape.queries)


def choose_kernels(call: Spec, step: bool = False) -> _Kernels:
    """With `batch_invariant`, which kernel serves a sequence depends on its own number of queries alone.

    The decode kernel takes on a `step` only where it serves every sequence.
    """
    if call.masks_elements:
        return _Kernels(None, forward=True)
    most = max(call.most_queries, 1)
    few = most <= (decode.choose_shape(call, None).queries if call.batch_invariant else decode.MAX_QUERIES)
    if few and not is_too_tall(call, shape := decode.choose_shape(call, most, step)):
        return _Kernels(shape, forward=False)
    shape = decode.choose_shape(call, None)
    decodes = call.packed and not is_too_tall(call, shape) and not _is_small_prefill(call)
    return _Kernels(shape if decodes else None, forward=True)


def _is_small_prefill(call: Spec) -> bool:
    """Say whether a packed batch has a long sequence by its bound, and so few that the others are not worth a launch.

    Their Q tiles then fit one wave of the forward kernel, which splits their keys too.
    """
    if call.sequences.max_seqlen_q is None or call.batch_invariant or call.k.dtype != call.q.dtype:
        return False
    return size_class(call.batch) * call.k.shape[-2] <= registry.target(call.device).sms


def is_too_tall(call: Spec, shape: decode.Shape) -> bool:
    """Say whether the decode kernel would read each key several times, or has more rows than its MMAs keep up with.

    The second is not worth a step's extra launches. The forward kernel is too slow at widening FP8 to gain by either.
    """
    tall = shape.row_tiles > 1 or (shape.rows > _MOST_DECODE_ROWS and not shape.tiles.step)
    if not tall or call.batch_invariant or call.k.dtype != call.q.dtype:
        return False
    return registry.FORWARD.decline(call.q, call.k, call.v) is None
