"""The merge kernel: a softmax over the parts' LSEs weights their outputs."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.memory import Sizes, find_rows, load_rows, pointers_to, store_rows
from headlong._backends.triton.kernels.softmax import add_score, finish

SLOTS = 4  # parts in one launch


class Part(NamedTuple):
    out: View
    lse: View


class Running(NamedTuple):
    """What one launch hands the next, in fp32. An LSE in place of the max and sum would round P each time."""

    acc: View
    row_max: View
    row_sum: View


@triton.jit
def merge_parts(
    parts: "tuple[Part, ...]",
    before: "Running | None",
    after: "Running | None",
    result: "Part | None",
    parts_in_use: tl.tensor,
    scale: tl.tensor,  # a power of two for P, so that the accumulator stays within the largest part
    sizes: Sizes,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add `parts` to the running state `before`, and store either the running state `after` or the `result`."""
    rows = find_rows(sizes, first_program + tl.program_id(0).to(tl.int64), ROWS)
    columns = tl.arange(0, COLUMNS)

    if before is None:
        row_max = tl.full([ROWS], float("-inf"), tl.float32)
        row_sum = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    else:
        row_max = tl.load(pointers_to(before.row_max, rows), rows.live, other=0)
        row_sum = tl.load(pointers_to(before.row_sum, rows), rows.live, other=0)
        acc = load_rows(before.acc, pointers_to(before.acc, rows), columns, rows.live)

    for slot in tl.static_range(len(parts)):
        wanted = rows.live & (slot < parts_in_use)
        lse = tl.load(pointers_to(parts[slot].lse, rows), wanted, other=float("-inf"))
        lse = tl.where(lse == float("inf"), float("-inf"), lse)
        out = load_rows(parts[slot].out, pointers_to(parts[slot].out, rows), columns, wanted)
        out = tl.where((lse == float("-inf"))[:, None], 0.0, out.to(tl.float32))
        row_max, row_sum, factor, p = add_score(row_max, row_sum, lse)
        acc = tl.fma(out, (p * scale)[:, None], acc * factor[:, None])

    if after is not None:
        tl.debug_barrier()  # several warps read each row's max and sum from the memory that is now overwritten
        tl.store(pointers_to(after.row_max, rows), row_max, rows.live)
        tl.store(pointers_to(after.row_sum, rows), row_sum, rows.live)
        store_rows(after.acc, pointers_to(after.acc, rows), columns, rows.live, acc)
    if result is not None:
        inverse, lse = finish(row_max, row_sum)
        tl.store(pointers_to(result.lse, rows), lse, rows.live)
        out_rows = pointers_to(result.out, rows)
        store_rows(result.out, out_rows, columns, rows.live, acc * tl.div_rn(inverse, scale)[:, None])
