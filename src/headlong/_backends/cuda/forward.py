"""Dense and packed attention: on the forward kernel, or for a few queries over many keys on the decode kernel."""

from torch import Tensor

from headlong._backends.cuda import alignment, hardware
from headlong._backends.cuda.launchers import decode, forward
from headlong._backends.cuda.launchers.decode_tiles import MAX_QUERIES
from headlong._backends.cuda.launchers.forward_tiles import MAX_HEAD_DIM
from headlong._backends.cuda.launchers.problem import Problem, unsuitable
from headlong._backends.cuda.runtime.program import Program
from headlong._core.calls import Plan, Repeat
from headlong._core.limits import FP8_DTYPES
from headlong._core.spec import Spec

_MANY_KEYS = 512  # by estimate, the forward kernel takes fewer in about the time of a split call


def decline(call: Spec) -> str | None:
    if (reason := hardware.unsuitable(call.device) or unsuitable(call)) is not None:
        return reason
    if call.mask.dense is not None or call.score.bias is not None or call.score.dropout_p > 0:
        return "it serves no mask, bias or dropout"
    head_dim, value_dim = call.q.shape[-1], call.v.shape[-1]
    multiple = 16 // call.k.itemsize
    if head_dim % multiple or value_dim % multiple or head_dim > MAX_HEAD_DIM or value_dim > MAX_HEAD_DIM:
        return (
            f"it serves head dims that are multiples of {multiple} up to {MAX_HEAD_DIM}, "
            f"not {head_dim} with {value_dim} in v"
        )
    if call.q.dtype not in FP8_DTYPES and (call.k.dtype in FP8_DTYPES or call.out_dtype in FP8_DTYPES):
        return "it serves FP8 keys, values or output only with FP8 queries"
    return None


def plan(call: Spec) -> Plan:
    shape = _decode_shape(call)
    return (forward.plan(call) if shape is None else decode.plan(call, shape))._replace(
        copies=alignment.copies(q=call.q, k=call.k, v=call.v)
    )


def run(call: Spec, out: Tensor, lse: Tensor | None) -> Repeat:
    program, shape = Program(call.device), _decode_shape(call)
    if shape is None:
        forward.add(program, Problem.of(call, out, lse))
    else:
        decode.add(program, Problem.of(call, out, lse), shape, alone=True)
    return program.run()


def _decode_shape(call: Spec) -> decode.Shape | None:
    """With `batch_invariant` the choice may not depend on k's length, which other sequences' padding decides."""
    few_over_many = 0 < call.q.shape[1] <= MAX_QUERIES and (call.batch_invariant or call.k.shape[1] >= _MANY_KEYS)
    if call.packed or call.q.dtype in FP8_DTYPES or not few_over_many:
        return None
    shape = decode.choose_shape(call, call.q.shape[1])
    return None if decode.too_long(call, shape) else shape
