"""The internal API: all that `integrations` and `distributed` need beyond the public functions and `_core`."""

from typing import Any

import torch
from torch import Tensor

from headlong._backends.selection import capability as capability
from headlong._backends.selection import forced_backend as forced_backend
from headlong._backends.selection import select
from headlong._backends.targets import TARGETS as TARGETS
from headlong._backends.torch import gpu_kernels as gpu_kernels
from headlong._core.flattening import flatten
from headlong._core.spec import Arguments, Spec
from headlong._ops import sparse
from headlong._ops.attention import _attention, _backward, attention, attention_backward, describe_attention
from headlong._ops.backward import differentiate
from headlong._ops.deferred_mask import Groups as Groups
from headlong._ops.deferred_mask import attend_with_deferred_mask as attend_with_deferred_mask
from headlong._ops.deferred_mask import dense as dense
from headlong._ops.dtypes import autocast as autocast
from headlong._ops.dtypes import autocast_dtype as autocast_dtype
from headlong._ops.explain import DROP_INS as DROP_INS
from headlong._ops.explain import Explanation as Explanation
from headlong._ops.explain import record_drop_in as record_drop_in
from headlong._ops.forward import forward_op
from headlong._ops.forward import gradient_of_sinks as gradient_of_sinks
from headlong._ops.out import fill as fill
from headlong._ops.overlap import has_address as has_address
from headlong._ops.overlap import overlap as overlap
from headlong._ops.paged import describe_paged, paged_attention
from headlong._ops.seeds import draw_seed as draw_seed
from headlong._ops.sharding import PER_SCORE as PER_SCORE
from headlong._ops.sharding import Axes as Axes
from headlong._ops.sharding import Sharding as Sharding
from headlong._ops.values import check_values
from headlong._ops.values import checks_wanted as checks_wanted

_ATTENTION_DEFAULTS = {**(attention.__kwdefaults__ or {}), "return_lse": True}
_BACKWARD_DEFAULTS = attention_backward.__kwdefaults__ or {}


def check_attention(arguments: Arguments) -> Spec:
    """Raise what `attention(**arguments)` would, or describe the call, with q, k and v cast for autocast."""
    call = describe_attention({**_ATTENTION_DEFAULTS, **arguments})
    select("forward", call)  # a forced back end may decline
    return call


def attention_with_seed(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Run `attention`, with a `dropout_seed` from `Sharding.seed` among the options."""
    return _attention({"q": q, "k": k, "v": v, **_ATTENTION_DEFAULTS, "return_lse": False, **options})


def attention_backward_with_seed(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    """Run `attention_backward`, with the forward call's `dropout_seed` among the options."""
    tensors = {"dout": dout, "q": q, "k": k, "v": v, "out": out, "lse": lse}
    return _backward({**tensors, **_BACKWARD_DEFAULTS, **options})


def attention_with_row_maxima(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Run `attention` with `return_max_score`, but give each row's largest score, laid out like the LSE."""
    wanted = {"return_max_score": True, "max_of": "row"}
    return _attention({"q": q, "k": k, "v": v, **_ATTENTION_DEFAULTS, "return_lse": False, **options, **wanted})


def check_paged(arguments: Arguments) -> None:
    """Raise what `paged_attention(**arguments)` would."""
    call = describe_paged({**(paged_attention.__kwdefaults__ or {}), **arguments})
    select("paged", call)
    check_values(call)


def sparse_forward(
    q: Any,
    k: Any,
    v: Any,
    indices: Tensor,
    *,
    counts: Tensor | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_max: bool = False,
    flash_mla: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the output and LSE of `sparse_attention`, and the largest scores. `SparseCall` defines the last flags."""
    rows = {"q": q, "k": k, "v": v, "indices": indices, "counts": counts, "scale": scale, "sinks": sinks, "out": out}
    options = {"batch_invariant": batch_invariant, "return_max": return_max, "flash_mla": flash_mla}
    out, lse, largest = sparse.attend({**rows, **options, "deterministic": None, "out_dtype": None, "return_lse": True})
    return out, lse, largest if return_max else None


def seeded_forward(q: Tensor, k: Tensor, v: Tensor, options: Arguments, rng_state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and LSE of `attention`, or with offsets of `varlen_attention`, under a given dropout pattern.

    It serves two passes that are called apart and share only `rng_state`: two 64-bit integers, the first the seed.
    """
    out, lse = forward_op(*flatten(_seeded(q, k, v, options, rng_state)))
    return out, lse


def seeded_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Arguments, rng_state: Tensor
) -> tuple[Tensor, ...]:
    """Return dq, dk and dv. `options` may have `dlse`. In a ring, `out` and `lse` span more keys than k."""
    forward = flatten(_seeded(q, k, v, options, rng_state))
    return differentiate(forward, (out, lse, dout, options.get("dlse")), wants_dbias=False, whole_rows=False)[:3]


def _seeded(q: Tensor, k: Tensor, v: Tensor, options: Arguments, rng_state: Tensor) -> Spec:
    call = describe_attention({**_ATTENTION_DEFAULTS, **options, "q": q, "k": k, "v": v})
    # The passes are separate calls, and `use_backend` may hold for only one. Every back end draws the same pattern.
    return call._replace(score=call.score._replace(dropout_seed=rng_state.view(torch.int64)[:1]), backend=None)
