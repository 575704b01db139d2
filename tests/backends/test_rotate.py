"""The table of calls of `qk_norm_rope`, forward and backward, on every back end.

A GPU compiles a kernel for each dtype, head dim and kind of rotation, so most rows keep the defaults.
"""

import pytest
from torch import bfloat16, float16, float32, float64

from tests.step_inputs import RotateCase, check_rotate, check_rotate_gradients

# fmt: off
CASES = [
    RotateCase("both"),
    RotateCase("norm_alone", rotary_dim=0),
    RotateCase("norm_alone_with_positions", rotary_dim=0, positions="token"),
    RotateCase("rope_alone", norm=False),
    RotateCase("interleaved", interleaved=True, positions="token"),
    RotateCase("partial", rotary_dim=16),
    RotateCase("partial_48", rotary_dim=48, norm=False, positions="token"),
    RotateCase("partial_interleaved", rotary_dim=32, interleaved=True, norm=False),
    RotateCase("partial_10", rotary_dim=10),
    RotateCase("weight_offset", weight_offset=1.0),
    RotateCase("large_eps", eps=0.5),
    RotateCase("no_eps", eps=0.0),
    RotateCase("tiny_inputs", size=1e-3),
    RotateCase("squares_past_float16", size=3000, dtype=float16),

    *(RotateCase(f"positions_by_{kind}", positions=kind) for kind in ("token", "sequence", "column", "one")),
    *(RotateCase(f"positions_{kind}", positions="token", indices=kind) for kind in ("int64", "strided")),
    *(RotateCase(layout, layout=layout)
      for layout in ("qkv", "transposed", "length_first", "padded", "odd_rows", "unaligned", "every_other")),
    *(RotateCase(f"tables_{layout}", tables=layout) for layout in ("padded", "unaligned", "every_other")),

    RotateCase("packed", (9,)),
    RotateCase("packed_qkv", (37,), layout="qkv", positions="token", indices="strided"),
    RotateCase("one_token", (1, 1), positions="token"),
    RotateCase("decode", (19, 1), positions="sequence", layout="qkv"),
    RotateCase("long", (3, 70)),
    *(RotateCase(f"heads_{heads}_{kv_heads}", heads=(heads, kv_heads))
      for heads, kv_heads in ((1, 1), (9, 3), (71, 1), (2, 5))),
    RotateCase("no_batch", (0, 5)),
    RotateCase("no_tokens", (0,), positions="token"),

    RotateCase("float16", dtype=float16),
    RotateCase("float32", dtype=float32, weight_offset=1.0, rotary_dim=32),
    RotateCase("float64", dtype=float64, table_dtype=float64),
    RotateCase("float32_weights", weight_dtype=float32, table_dtype=float16),
    RotateCase("bfloat16_tables", weight_dtype=bfloat16, table_dtype=bfloat16),
    RotateCase("float64_tables", weight_dtype=float64, table_dtype=float64),

    RotateCase("dim_1", dim=1),
    RotateCase("dim_35", dim=35, interleaved=True),
    RotateCase("dim_72", dim=72, rotary_dim=32, layout="padded"),
    RotateCase("dim_96", dim=96),
    RotateCase("dim_128", dim=128, layout="qkv"),
    RotateCase("dim_256", dim=256, rotary_dim=64, weight_offset=1.0),
    RotateCase("dim_512", dim=512),
    RotateCase("dim_576", dim=576, rotary_dim=64, heads=(3, 1)),
    RotateCase("large", (2, 2049), heads=(32, 8), dim=128, layout="qkv", large=True),
]
# fmt: on

ALWAYS_INTERPRETED = {
    "norm_alone", "partial_interleaved", "positions_by_sequence", "tables_every_other", "packed_qkv", "heads_2_5",
    "no_batch", "float32", "dim_35",
}  # fmt: skip
assert {case.name for case in CASES}.issuperset(ALWAYS_INTERPRETED)

every_case = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case.name in ALWAYS_INTERPRETED else pytest.mark.slow_to_interpret)
        for case in CASES
    ],
)


@every_case
def test_rotate_case(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    backend.must_run = arguments["q"].numel() > 0
    assert all(out.is_contiguous() for out in check_rotate(**arguments))
    assert backend.runs == ["rotate"] * backend.must_run


@every_case
def test_rotate_gradients(backend, case):
    arguments = case.build(backend.device, backend.dtype)
    backend.must_run = arguments["q"].numel() > 0
    check_rotate_gradients(arguments, "transposed" if case.layout == "qkv" else case.layout)
    assert backend.runs == ["rotate", "rotate_backward"] * backend.must_run
