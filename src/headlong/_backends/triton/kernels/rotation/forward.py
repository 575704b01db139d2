"""The kernel of `qk_norm_rope`. The grid has the tiles of q, then those of k."""

import triton
import triton.language as tl

from headlong._backends.triton.arguments import View
from headlong._backends.triton.kernels.memory import store_rows
from headlong._backends.triton.kernels.rotation.rows import Heads, Tables, rotate_rows
from headlong._backends.triton.kernels.tokens import find_rows, pointers_to


@triton.jit
def _rotate_tile(heads: Heads, out: View, tables: Tables, tile: tl.tensor, TILE: tl.constexpr) -> None:
    rows, columns = find_rows(heads.sizes, tile, TILE.rows), tl.arange(0, TILE.dims)
    rotated = rotate_rows(heads, tables, rows, columns, rows.token, rows.live, TILE.interleaved)
    store_rows(out, pointers_to(out, rows), columns, rows.live, rotated)


@triton.jit
def rotate_heads(
    q: Heads, k: Heads, q_out: View, k_out: View, tables: Tables, first_program: tl.tensor, TILE: tl.constexpr
) -> None:
    program = first_program + tl.program_id(0).to(tl.int64)
    if program < q.tiles:
        _rotate_tile(q, q_out, tables, program, TILE)
    else:
        _rotate_tile(k, k_out, tables, program - q.tiles, TILE)
