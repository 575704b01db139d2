"""Writes the wgmma wrappers that `kernels/ptx/wgmma.cuh` declares.

The instruction names every accumulator register, so its text differs for each width and no template can spell it.
"""

from collections.abc import Iterable

import torch

_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}

# A name, both operands' dtypes, and whether the left one is in registers.
_Overload = tuple[str, torch.dtype, torch.dtype, bool]


def wgmma_header(widths: Iterable[int], dtype: torch.dtype) -> str:
    """Write `Wgmma<N>` for each of `widths`.

    `add` adds to the result, if told to keep it. `start` only writes it, so its registers are free until then. Each
    takes its first operand either in shared memory or in registers. `add_bfloat16` is `add` whatever `dtype` is.
    """
    overloads = [(name, dtype, dtype, in_registers) for name in ("start", "add") for in_registers in (False, True)]
    return _header(widths, [*overloads, ("add_bfloat16", torch.bfloat16, torch.bfloat16, True)])


def fp8_wgmma_header(widths: Iterable[int], queries: torch.dtype, keys: torch.dtype) -> str:
    """Write them for FP8. A first operand in shared memory is Q, and one in registers is P in E4M3."""
    lefts = ((queries, False), (torch.float8_e4m3fn, True))
    return _header(widths, [(name, left, keys, held) for name in ("start", "add") for left, held in lefts])


def _header(widths: Iterable[int], overloads: list[_Overload]) -> str:
    return "".join(
        f"template <> struct Wgmma<{width}> {{\n{''.join(_function(width, *each) for each in overloads)}}};\n"
        for width in sorted(set(widths))
    )


def _function(width: int, name: str, left_dtype: torch.dtype, dtype: torch.dtype, left_in_registers: bool) -> str:
    count, shape = width // 2, f"m64n{width}k{32 // dtype.itemsize}.f32.{_PTX_TYPES[left_dtype]}.{_PTX_TYPES[dtype]}"
    keep_parameter, keep_value, access = ("", "0", "=") if name == "start" else (", bool keep", "keep", "+")
    accumulator = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"{access}f"(result[{index}])' for index in range(count))
    right, keep, transposed, left_transposed, *left = (f"%{count + index}" for index in range(8))
    if left_in_registers:
        parameter, inputs = "const u32* left", ", ".join(f'"r"(left[{index}])' for index in range(4))
        first, transposes = f"{{{', '.join(left)}}}", f", {transposed}"
    else:
        parameter, inputs = "u64 left", '"l"(left)'
        first, transposes = left[0], f", {left_transposed}, {transposed}"
    operands = f"{first}, {right}, p, 1, 1{transposes if dtype.itemsize == 2 else ''}"  # FP8 cannot be transposed
    return (
        f"  template <bool RIGHT_IS_ROW_MAJOR, bool LEFT_IS_COLUMN_MAJOR = false>\n"
        f"  static DEVICE void {name}(float* result, {parameter}, u64 right{keep_parameter}) {{\n"
        f'    asm volatile("{{.reg .pred p; setp.ne.b32 p, {keep}, 0; "\n'
        f'      "wgmma.mma_async.sync.aligned.{shape} {{{accumulator}}}, {operands};}}"\n'
        f"      : {outputs}\n"
        f'      : "l"(right), "r"(u32{{{keep_value}}}), "n"(int{{RIGHT_IS_ROW_MAJOR}}),\n'
        f'        "n"(int{{LEFT_IS_COLUMN_MAJOR}}), {inputs});\n'
        f"  }}\n"
    )
