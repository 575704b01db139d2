"""Matrix products, summed in fp32."""

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.memory import load_rows


@triton.jit
def add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if left.dtype == tl.float32:
        # Summing each product apart keeps the rounding error of a long sum small. Triton would fold a plain `+` back
        # into the product.
        sums = tl.fma(tl.dot(left, right, input_precision=PRECISION), 1.0, sums)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def stream_products(
    left: View,
    left_rows: tl.tensor,
    left_wanted: "tl.tensor | None",
    right: View,
    right_rows: tl.tensor,
    right_wanted: "tl.tensor | None",
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[left rows, right rows] products of whole rows, loaded `DEPTH` columns at a time."""
    products = tl.zeros([left_rows.shape[0], right_rows.shape[0]], tl.float32)
    for first in range(0, left.columns.to(tl.int32), DEPTH):
        columns = first + tl.arange(0, DEPTH)
        left_piece = load_rows(left, left_rows, columns, left_wanted)
        right_piece = load_rows(right, right_rows, columns, right_wanted)
        products = add_product(products, left_piece, tl.trans(right_piece), PRECISION)
    return products
