"""The merge kernel: a softmax over the parts' LSEs weights their outputs."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.memory import load_rows, store_rows
from headlong._backends.triton.kernels.softmax import add_score, finish
from headlong._backends.triton.kernels.tokens import Sizes, find_rows, pointers_to

SLOTS = 4  # parts in one launch


class Part(NamedTuple):
    out: View
    lse: View


class Running(NamedTuple):
    """What one launch hands the next, in fp32. An LSE in place of top and total would round the weights each time."""

    sums: View
    top: View
    total: View


@triton.jit
def merge_parts(
    parts: "tuple[Part, ...]",
    before: "Running | None",
    after: "Running | None",
    result: "Part | None",
    parts_in_use: tl.tensor,
    scale: tl.tensor,  # a power of two for the weights, so that the sums stay within the largest part
    sizes: Sizes,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add `parts` to the running sums `before`, and store either the running sums `after` or the `result`."""
    rows = find_rows(sizes, first_program + tl.program_id(0).to(tl.int64), ROWS)
    columns = tl.arange(0, COLUMNS)

    if before is None:
        top = tl.full([ROWS], float("-inf"), tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    else:
        top = tl.load(pointers_to(before.top, rows), rows.live, other=0)
        total = tl.load(pointers_to(before.total, rows), rows.live, other=0)
        sums = load_rows(before.sums, pointers_to(before.sums, rows), columns, rows.live)

    for slot in tl.static_range(len(parts)):
        wanted = rows.live & (slot < parts_in_use)
        lse = tl.load(pointers_to(parts[slot].lse, rows), wanted, other=float("-inf"))
        lse = tl.where(lse == float("inf"), float("-inf"), lse)
        out = load_rows(parts[slot].out, pointers_to(parts[slot].out, rows), columns, wanted)
        out = tl.where((lse == float("-inf"))[:, None], 0.0, out.to(tl.float32))
        top, total, factor, weight = add_score(top, total, lse)
        sums = tl.fma(out, (weight * scale)[:, None], sums * factor[:, None])

    if after is not None:
        tl.debug_barrier()  # several warps read each row's top and total from the memory that is now overwritten
        tl.store(pointers_to(after.top, rows), top, rows.live)
        tl.store(pointers_to(after.total, rows), total, rows.live)
        store_rows(after.sums, pointers_to(after.sums, rows), columns, rows.live, sums)
    if result is not None:
        inverse, lse = finish(top, total)
        tl.store(pointers_to(result.lse, rows), lse, rows.live)
        store_rows(
            result.out, pointers_to(result.out, rows), columns, rows.live, sums * tl.div_rn(inverse, scale)[:, None]
        )
