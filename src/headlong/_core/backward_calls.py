"""The checked, frozen description of a backward pass, and what it fills."""

from typing import NamedTuple

import torch
from torch import Tensor

from headlong._core.calls import AttentionCall, new_lse

# Past this size, an LSE is rounded by more than the softmax's own arithmetic rounds a weight.
COARSE_LSE = 16.0


class Gradients(NamedTuple):
    """Contiguous tensors, of which a back end writes every element."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None  # in the bias's own shape and dtype, so summed wherever it is broadcast
    row_dots: Tensor  # like the LSE: `dout·out - dlse` times the row's gain, for the gradient of a sink


class BackwardCall(NamedTuple):
    """The backward pass of `forward`. Shapes, dtypes and devices have been checked, and strides are arbitrary.

    A weight is `exp(score - lse)` times its row's gain, which is 1 unless there is a bias and the LSE is coarse.
    A bias of -1e9 leaves an LSE no digits for the log of the number of keys, so the gain then makes the row's weights,
    its sink's among them, add up to 1. Without `whole_rows` they may rightly add up to less, so it is at most 1 there,
    and the sinks do not count. A back end may use a gain without a bias too.

    - A query that sees no key gets a `dq` of 0 and adds nothing to `dk` and `dv`. Its `row_dots` is still as defined,
      since the gradient of a sink needs it, but is 0 for packed rows outside the offsets.
    - A row whose LSE is +inf, FlashAttention-2's mark of an empty row, is like one whose LSE is -inf.
    - A key that no query sees gets a `dk` and `dv` of 0, whatever k and v hold where `AttentionCall` allows anything.
    - A bad sequence gets a `dq` of NaN, and a `dk` and `dv` of 0 or NaN.
    - Key offsets that fall may spoil every sequence, also where the one that falls is out of range.
    """

    forward: AttentionCall  # whose `out_dtype` and `return_lse` mean nothing here
    out: Tensor  # in q's dtype, or fp32
    lse: Tensor
    dout: Tensor  # in q's dtype
    dlse: Tensor | None  # in the LSE's dtype
    grad_dtype: torch.dtype  # of dq, dk and dv: q's dtype, or fp32
    wants_dbias: bool  # never for a bias whose last size is 1, which autograd works out from `row_dots`
    whole_rows: bool  # whether `out` and `lse` are known to span no more keys than k
    deterministic: bool

    @property
    def device(self) -> torch.device:
        return self.forward.device

    @property
    def backend(self) -> str | None:
        return self.forward.backend

    @property
    def has_pairs(self) -> bool:
        """Whether there is a sequence, a query and a key. Otherwise no back end is asked to run."""
        forward = self.forward
        return bool(forward.q.numel() and forward.k.numel() and forward.batch)

    def new_outputs(self) -> Gradients:
        """Uninitialised."""
        q, k, v, bias = self.forward.q, self.forward.k, self.forward.v, self.forward.bias
        dq, dk, dv = (tensor.new_empty(*tensor.shape, dtype=self.grad_dtype) for tensor in (q, k, v))
        dbias = bias.new_empty(bias.shape) if bias is not None and self.wants_dbias else None
        return Gradients(dq, dk, dv, dbias, new_lse(q))
