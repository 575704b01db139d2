"""The gradients of sparse attention over latent rows."""

from torch import Tensor

from headlong._backends.cuda import arguments, registry
from headlong._backends.cuda.sm90 import sparse_backward
from headlong._core.calls import Plan
from headlong._core.sparse import LATENT_VALUE_DIM, SparseBackwardCall

_HEAD_DIMS = (512, 576)


def decline(call: SparseBackwardCall) -> str | None:
    forward, kernel = call.forward, registry.SPARSE_BACKWARD_DQ
    q, k, v = forward.q, forward.k, forward.v
    sizes = {"rows": q.shape[:-1].numel(), "rows of k": k.shape[:-1].numel()}
    sizes |= {"entries a query": forward.indices.shape[-1], "heads a KV head": q.shape[-2] // k.shape[-2]}
    if (reason := kernel.decline(q, sizes=sizes)) is not None:
        return reason
    if k.shape[-1] not in _HEAD_DIMS or v.shape[-1] != LATENT_VALUE_DIM:
        return f"{kernel.name} serves head dims of 576/512 and 512/512, not {k.shape[-1]}/{v.shape[-1]}"
    if not (call.folds_dv or arguments.starts_with(k, v)):
        return f"{kernel.name} needs v to be a view of k's first columns"
    return arguments.decline_indices(forward.indices, forward.counts)


def plan(call: SparseBackwardCall) -> Plan:
    copies = arguments.copies(q=call.forward.q, k=call.forward.k, out=call.out, dout=call.dout)
    return sparse_backward.plan(call)._replace(copies=copies)


def run(call: SparseBackwardCall, dq: Tensor, dk: Tensor, dv: Tensor | None, delta: Tensor) -> None:
    sparse_backward.run(call, dq, dk, dv, delta)
