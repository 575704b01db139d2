"""The last step of a forward pass: from a row's sums to its output and LSE."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.memory import row_pointers, store_rows
from headlong._backends.triton.kernels.sequences import Rows, Sequence
from headlong._backends.triton.kernels.softmax import add_score, finish


class Results(NamedTuple):
    out: View
    lse: View | None
    sinks: View | None
    end: None = None


@triton.jit
def store_results(
    results: Results,
    sequence: Sequence,
    rows: Rows,
    columns: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    gain: tl.tensor,
    with_lse: tl.tensor,
) -> None:
    """Add the sinks, normalise and store. `top` is in natural units, and `gain` multiplies the output."""
    number, tokens = sequence.number, sequence.first_query + rows.query
    gain = tl.where(sequence.bad, float("nan"), tl.full(top.shape, 1.0, tl.float32) * gain)
    if results.sinks is not None:
        sinks = tl.load(row_pointers(results.sinks, number, tokens, rows.head)).to(tl.float32)
        top, total, sink_factor, _ = add_score(top, total, tl.where(sequence.real, sinks, float("-inf")))
        gain *= sink_factor
    inverse, lse = finish(top, total)
    out_rows = row_pointers(results.out, number, tokens, rows.head)
    store_rows(results.out, out_rows, columns, rows.live, sums * (gain * inverse)[:, None])
    if results.lse is not None:
        lse_rows = row_pointers(results.lse, number, tokens, rows.head)
        tl.store(lse_rows, tl.where(sequence.bad, float("nan"), lse), rows.live & with_lse)
