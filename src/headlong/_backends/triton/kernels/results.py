"""The last step of a forward pass: from a row's sums to its output and LSE."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.devices import INTERPRETED
from headlong._backends.triton.kernels.formats import narrow_to_bf16, narrow_to_fp8
from headlong._backends.triton.kernels.memory import row_pointers, store_rows
from headlong._backends.triton.kernels.pages import load_scale
from headlong._backends.triton.kernels.sequences import Sequence
from headlong._backends.triton.kernels.softmax import add_score, finish
from headlong._backends.triton.kernels.visibility import Rows

_INTERPRETED = tl.constexpr(INTERPRETED)


class Results(NamedTuple):
    out: View
    lse: View | None
    sinks: View | None
    gain: Value  # multiplies the output, as does V's scale
    v_scale: View | None
    out_factor: Value  # an FP8 output is divided by these two
    out_scale: View | None
    end: None = None


@triton.jit
def store_results(
    results: Results,
    sequence: Sequence,
    kv_head: tl.tensor,
    rows: Rows,
    columns: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    with_lse: tl.tensor,
    OUT_FP8: tl.constexpr,
) -> None:
    """Add the sinks, normalise and store. `top` is in natural units."""
    number, tokens = sequence.number, sequence.first_query + rows.query
    gain = tl.where(sequence.bad, float("nan"), tl.full(top.shape, 1.0, tl.float32) * results.gain)
    if results.sinks is not None:
        sinks = tl.load(row_pointers(results.sinks, number, tokens, rows.head)).to(tl.float32)
        top, total, sink_factor, _ = add_score(top, total, tl.where(sequence.real, sinks, float("-inf")))
        gain *= sink_factor
    inverse, lse = finish(top, total)
    out_rows = row_pointers(results.out, number, tokens, rows.head)
    # One factor at a time, since a product of two could leave the range of fp32.
    out = sums * inverse[:, None] * gain[:, None]
    if results.v_scale is not None:
        out *= load_scale(results.v_scale, sequence, kv_head)
    if OUT_FP8 is not None:
        divisor = tl.full(top.shape, 1.0, tl.float32) * results.out_factor
        if results.out_scale is not None:
            divisor *= load_scale(results.out_scale, sequence, rows.head)
        out = narrow_to_fp8(tl.div_rn(out, divisor[:, None]), OUT_FP8)
    elif _INTERPRETED and results.out.pointer.dtype.element_ty == tl.bfloat16:
        out = narrow_to_bf16(out)
    store_rows(results.out, out_rows, columns, rows.live, out)
    if results.lse is not None:
        lse_rows = row_pointers(results.lse, number, tokens, rows.head)
        tl.store(lse_rows, tl.where(sequence.bad, float("nan"), lse), rows.live & with_lse)
