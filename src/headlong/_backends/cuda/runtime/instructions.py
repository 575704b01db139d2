"""Writes the wgmma wrappers that `kernels/products.cuh` declares.

The instruction names every accumulator register, so its text differs for each width and no template can spell it.
"""

from collections.abc import Iterable

import torch

_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def wgmma_header(widths: Iterable[int], dtype: torch.dtype) -> str:
    """`Wgmma<N>` for each of `widths`.

    `add` adds to the result, if told to keep it. `start` only writes it, so its registers are free until then. Each
    takes its first operand either in shared memory or in registers. `add_bfloat16` is `add` whatever `dtype` is.
    """
    forms = [(name, dtype, in_registers) for name in ("start", "add") for in_registers in (False, True)]
    forms.append(("add_bfloat16", torch.bfloat16, True))
    return "".join(
        f"template <> struct Wgmma<{width}> {{\n{''.join(_function(width, *form) for form in forms)}}};\n"
        for width in sorted(set(widths))
    )


def _function(width: int, name: str, dtype: torch.dtype, left_in_registers: bool) -> str:
    count, kind = width // 2, _PTX_TYPES[dtype]
    keep_parameter, keep_value, access = ("", "0", "=") if name == "start" else (", bool keep", "keep", "+")
    accumulator = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"{access}f"(result[{index}])' for index in range(count))
    right, keep, transposed, left_transposed, *left = (f"%{count + index}" for index in range(8))
    if left_in_registers:
        parameter, inputs = "const u32* left", ", ".join(f'"r"(left[{index}])' for index in range(4))
        operands = f"{{{', '.join(left)}}}, {right}, p, 1, 1, {transposed}"
    else:
        parameter, inputs = "u64 left", '"l"(left)'
        operands = f"{left[0]}, {right}, p, 1, 1, {left_transposed}, {transposed}"
    return (
        f"  template <bool RIGHT_IS_ROW_MAJOR, bool LEFT_IS_COLUMN_MAJOR = false>\n"
        f"  static DEVICE void {name}(float* result, {parameter}, u64 right{keep_parameter}) {{\n"
        f'    asm volatile("{{.reg .pred p; setp.ne.b32 p, {keep}, 0; "\n'
        f'      "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{{accumulator}}}, {operands};}}"\n'
        f"      : {outputs}\n"
        f'      : "l"(right), "r"(u32{{{keep_value}}}), "n"(int{{RIGHT_IS_ROW_MAJOR}}),\n'
        f'        "n"(int{{LEFT_IS_COLUMN_MAJOR}}), {inputs});\n'
        f"  }}\n"
    )
