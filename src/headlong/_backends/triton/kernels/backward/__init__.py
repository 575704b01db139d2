"""The backward kernels: `queries` for dq, then `keys` for dk and dv, and `bias`.

Each finds the weights again from q, k and the LSE, and each of its programs sums a tile of a gradient that no other
program writes. So there are no atomics and no waits, and the same call always gives the same bits. With a bias,
`queries` first finds the rows' `gains`, and leaves them for the others.

Constants that they share:

- `DEPTH` is 0 if a program holds whole rows, `DIMS` wide for q and k and `VALUES` wide for v and dout. Otherwise the
  rows stream through the scores' products `DEPTH` columns at a time, and a program sums only that many
  of the columns: `DIMS` of dq or dk, and `VALUES` of dv.
- `LOOPS` is 2 to take the tiles that need no masks in a loop of their own.
- `STRETCH` is as in `stretches`.
"""
