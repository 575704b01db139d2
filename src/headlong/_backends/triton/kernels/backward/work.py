"""What every backward kernel is given, and how a sum that is too long for one program is cut into pieces."""

from typing import NamedTuple

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View


class Operands(NamedTuple):
    q: View
    k: View
    v: View
    dout: View
    terms: View  # the rows' `Terms`, as int32 columns. A head's rows are contiguous
    gains: View | None  # the rows', where there is a bias
    end: None = None


@triton.jit
def piece_of(steps: tl.tensor, piece: tl.tensor, pieces: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of one piece of a loop."""
    size = tl.cdiv(steps, pieces.to(steps.dtype))
    start = size * piece.to(steps.dtype)
    return start, tl.minimum(start + size, steps)
