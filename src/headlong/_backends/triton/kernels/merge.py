"""The merge kernel: a softmax over the parts' LSEs weights their outputs."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.memory import load_rows, row_pointers, store_rows
from headlong._backends.triton.kernels.softmax import add_score, finish

SLOTS = 4  # parts in one launch


class Part(NamedTuple):
    out: View
    lse: View


class Running(NamedTuple):
    """What one launch hands the next, in fp32. An LSE in place of top and total would round the weights each time."""

    sums: View
    top: View
    total: View


class Sizes(NamedTuple):
    parts: Value
    rows: Value  # batch × tokens × heads
    tokens: Value
    heads: Value


@triton.jit
def merge_parts(
    parts: "tuple[Part, ...]",
    before: "Running | None",
    after: "Running | None",
    result: "Part | None",
    sizes: Sizes,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add `parts` to the running sums `before`, and store either the running sums `after` or the `result`."""
    row = (first_program + tl.program_id(0).to(tl.int64)) * ROWS + tl.arange(0, ROWS)
    live = row < sizes.rows
    head, row = row % sizes.heads, row // sizes.heads
    token, batch = row % sizes.tokens, row // sizes.tokens
    columns = tl.arange(0, COLUMNS)

    if before is None:
        top = tl.full([ROWS], float("-inf"), tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    else:
        top = tl.load(row_pointers(before.top, batch, token, head), live, other=0)
        total = tl.load(row_pointers(before.total, batch, token, head), live, other=0)
        sums = load_rows(before.sums, row_pointers(before.sums, batch, token, head), columns, live)

    for slot in tl.static_range(len(parts)):
        wanted = live & (slot < sizes.parts)
        lse = tl.load(row_pointers(parts[slot].lse, batch, token, head), wanted, other=float("-inf"))
        out = load_rows(parts[slot].out, row_pointers(parts[slot].out, batch, token, head), columns, wanted)
        out = tl.where((lse == float("-inf"))[:, None], 0.0, out.to(tl.float32))
        top, total, factor, weight = add_score(top, total, lse)
        sums = tl.fma(out, weight[:, None], sums * factor[:, None])

    if after is not None:
        tl.debug_barrier()  # several warps read each row's top and total from the memory that is now overwritten
        tl.store(row_pointers(after.top, batch, token, head), top, live)
        tl.store(row_pointers(after.total, batch, token, head), total, live)
        store_rows(after.sums, row_pointers(after.sums, batch, token, head), columns, live, sums)
    if result is not None:
        inverse, lse = finish(top, total)
        tl.store(row_pointers(result.lse, batch, token, head), lse, live)
        store_rows(result.out, row_pointers(result.out, batch, token, head), columns, live, sums * inverse[:, None])
