"""Writes the wgmma wrappers that `kernels/products.cuh` declares.

The instruction names every accumulator register, so its text differs for each width and no template can spell it.
"""

from collections.abc import Iterable

import torch

_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def wgmma_header(widths: Iterable[int], dtype: torch.dtype) -> str:
    """`Wgmma<N>` for each of `widths`, with the first operand either in shared memory or in registers."""
    return "".join(
        f"template <> struct Wgmma<{width}> {{\n{_issue(width, dtype, False)}{_issue(width, dtype, True)}}};\n"
        for width in sorted(set(widths))
    )


def _issue(width: int, dtype: torch.dtype, left_in_registers: bool) -> str:
    count, kind = width // 2, _PTX_TYPES[dtype]
    accumulator = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(result[{index}])' for index in range(count))
    right, accumulate, transposed, *left = (f"%{count + index}" for index in range(7))
    if left_in_registers:
        parameter, inputs = "const u32* left", ", ".join(f'"r"(left[{index}])' for index in range(4))
        operands = f"{{{', '.join(left)}}}, {right}, p, 1, 1, {transposed}"
    else:
        parameter, inputs = "u64 left", '"l"(left)'
        operands = f"{left[0]}, {right}, p, 1, 1, 0, {transposed}"
    return (
        f"  template <bool RIGHT_IS_ROW_MAJOR>\n"
        f"  static DEVICE void issue(float* result, {parameter}, u64 right, bool accumulate) {{\n"
        f'    asm volatile("{{.reg .pred p; setp.ne.b32 p, {accumulate}, 0; "\n'
        f'      "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {{{accumulator}}}, {operands};}}"\n'
        f"      : {outputs}\n"
        f'      : "l"(right), "r"(u32{{accumulate}}), "n"(int{{RIGHT_IS_ROW_MAJOR}}), {inputs});\n'
        f"  }}\n"
    )
