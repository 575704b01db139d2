"""Tiles for the kernels that treat every token alike. A *row* is one head of one token, and heads run fastest."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import Value, View
from headlong._backends.triton.kernels.memory import row_pointers


class Sizes(NamedTuple):
    rows: Value  # batch × tokens × heads
    tokens: Value  # in each sequence, or if packed in all
    heads: Value


class Rows(NamedTuple):
    """Each field is [ROWS]."""

    live: Value
    batch: Value
    token: Value
    head: Value


@triton.jit
def find_rows(sizes: Sizes, tile: tl.tensor, ROWS: tl.constexpr) -> Rows:
    row = tile * ROWS + tl.arange(0, ROWS)
    live = row < sizes.rows
    head, row = row % sizes.heads, row // sizes.heads
    token, batch = row % sizes.tokens, row // sizes.tokens
    return Rows(live, batch, token, head)


@triton.jit
def pointers_to(view: View, rows: Rows) -> tl.tensor:
    return row_pointers(view, rows.batch, rows.token, rows.head)
