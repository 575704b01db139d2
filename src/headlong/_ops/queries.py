"""MLA's queries, which may come as the pair `(q_latent, q_rope)`."""

from torch import Tensor

from headlong._core import checks
from headlong._core.limits import FLOAT_DTYPES
from headlong._ops import dtypes


def is_pair(q: object) -> bool:
    return isinstance(q, (tuple, list))


def check_pair(pair: tuple[object, ...] | list[object]) -> tuple[Tensor, Tensor]:
    if len(pair) != 2:
        raise ValueError(f"q has {len(pair)} parts; it must be one tensor, or the pair (q_latent, q_rope)")
    q = checks.check_tensor("q[0]", pair[0], FLOAT_DTYPES)
    q_rope = checks.check_tensor("q[1]", pair[1], FLOAT_DTYPES, q.device)
    if q.dtype != q_rope.dtype and dtypes.autocast_dtype(q) != dtypes.autocast_dtype(q_rope):
        raise TypeError(f"q[0] and q[1] have dtypes {q.dtype} and {q_rope.dtype}; they must have the same one")
    if q.dim() != q_rope.dim() or q.shape[:-1] != q_rope.shape[:-1] or 0 in (*q.shape[-1:], *q_rope.shape[-1:]):
        raise ValueError(
            f"q[0] and q[1] have shapes {list(q.shape)} and {list(q_rope.shape)}; they may differ only in their last "
            "sizes, which must be at least 1"
        )
    return q, q_rope
