"""More calls for the backward pass, whose kernels own tiles of up to 128 keys and walk blocks of 32 to 128 queries.

So dq is a sum over tiles, and dk and dv are sums over blocks and a group's heads. Each case has several tiles and
blocks, with ragged ends. The dims and options are ones that `cases.py` has, which keeps the compilations few.
"""

from tests.cases import CAUSAL, MANY_RAGGED
from tests.inputs import Case

WIDE = {"dims": (128, 128)}

# fmt: off
SUMS = [
    Case("tiles_full", 333, 401, batch=1, heads=(2, 1), **WIDE),
    Case("tiles_causal", 417, None, CAUSAL, heads=(6, 2), **WIDE),
    Case("tiles_whole", 256, 384, CAUSAL, batch=1, heads=(2, 2), **WIDE),
    Case("tiles_more_queries", 530, 259, CAUSAL, batch=1, heads=(3, 1), **WIDE),
    Case("tiles_one_kv_head", 161, 290, CAUSAL, batch=1, heads=(11, 1), **WIDE),
    Case("tiles_few_queries", 3, 643, CAUSAL, heads=(8, 2), **WIDE),
    Case("tiles_few_keys", 515, 3, batch=1, heads=(4, 1), **WIDE),
    # Tiles of keys that no block visits, and blocks of queries that no tile visits.
    Case("tiles_window", 600, None, {"causal": True, "window": 150}, batch=1, heads=(2, 1), **WIDE),
    Case("tiles_window_on_edges", 385, 513, {"window": (128, 64)}, batch=1, heads=(2, 1)),
    Case("tiles_window_leaves_keys", 97, 700, {"window": (33, 31), "q_offset": 290}, batch=1, heads=(3, 1)),
    Case("tiles_window_leaves_queries", 700, 140, {"window": (40, 70), "q_offset": -300}, batch=1, heads=(2, 1)),
    Case("tiles_offsets", 200, 400, {"causal": True, "q_offset": [-129, 0, 127, 399]}, batch=4, heads=(2, 1), **WIDE),
    Case("tiles_key_ranges", 170, 520,
         {"causal": True, "key_start": [127, 128, 300, 0], "key_end": [385, 384, 301, 0]},
         batch=4, heads=(2, 1), **WIDE),
    Case("tiles_packed", [257, 0, 31, 400, 128, 1], None, CAUSAL, heads=(4, 1), margins=(7, 33), **WIDE),
    Case("tiles_packed_cross", [300, 5, 0, 140, 65], [130, 390, 150, 0, 257], {"window": (140, 20)}, margins=(1, 130)),
    Case("tiles_dim_32", 290, 390, CAUSAL, batch=1, heads=(3, 1), dims=(32, 32)),
    Case("tiles_dim_64", 390, 300, CAUSAL, batch=1, heads=(6, 2)),
    Case("tiles_dim_96", 270, 300, CAUSAL, batch=1, heads=(3, 1), dims=(96, 96)),
    Case("tiles_dim_192_128", 270, 300, {"window": (200, 9)}, batch=1, dims=(192, 128)),
    Case("tiles_dim_256", 270, 300, CAUSAL, batch=1, heads=(3, 1), dims=(256, 256)),
]

# More work than a GPU holds at once, and one KV head whose work must be shared out to fill it.
LARGE_SUMS = [
    Case("many_tiles_grouped", 1300, None, CAUSAL, heads=(32, 8), large=True, **WIDE),
    Case("many_tiles_one_kv_head", 1500, None, CAUSAL, batch=1, heads=(32, 1), large=True, **WIDE),
    Case("many_tiles_odd_group", 700, 1100, batch=1, heads=(71, 1), large=True),
    Case("many_tiles_in_one_sum", 200, 18000, batch=1, heads=(2, 1), large=True, **WIDE),
    Case("many_blocks_in_one_sum", 18000, 200, batch=1, heads=(2, 1), large=True, **WIDE),
    Case("many_tiles_window", 2500, None, {"causal": True, "window": 300}, batch=1, heads=(8, 4), large=True, **WIDE),
    Case("many_tiles_packed", MANY_RAGGED, None, CAUSAL, heads=(16, 1), margins=(3, 200), large=True, **WIDE),
    Case("many_tiles_dim_256", 900, None, CAUSAL, batch=3, heads=(16, 2), dims=(256, 256), large=True),
]
# fmt: on
