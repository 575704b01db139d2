"""The primitives of a `score_mod` or `mask_mod` that Triton lacks, or gives another meaning."""

import triton
import triton.language as tl

from headlong._backends.triton.kernels.softmax import LOG2_E


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh to fp32 accuracy on any target. Near 0 the exponential form cancels, so a polynomial serves there."""
    square = x * x
    series = tl.fma(square, -0.00570404252, 0.0206378615)
    series = tl.fma(square, series, -0.0537391565)
    series = tl.fma(square, series, 0.133314318)
    series = tl.fma(square, series, -0.333332813)
    far = 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0)
    return tl.where(tl.abs(x) < 0.625, tl.fma(x * square, series, x), far)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y)


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's own has the sign of x. A divisor of 0 or -1 could give LLVM's poison, which no clamp makes an index."""
    rest = x % tl.where((y == 0) | (y == -1), 1, y)
    return tl.where((rest != 0) & ((rest ^ y) < 0), rest + y, rest)


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """In fp64 the quotient does not round up to a whole number, and the product is exact."""
    size, step = tl.abs(x).to(tl.float64), tl.abs(y).to(tl.float64)
    rest = (size - tl.floor(size / step) * step).to(tl.float32)
    return tl.where(size < step, x, tl.where(x < 0, -rest, rest))


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    divisor = tl.where((y == 0) | (y == -1), 1, y)
    rounded_up = (x % divisor != 0) & ((x ^ y) < 0)
    return tl.where(y == -1, -x, x // divisor - rounded_up.to(x.dtype))


@triton.jit
def round_bfloat16(x: tl.tensor) -> tl.tensor:
    """Work on the bits, since Triton's interpreter truncates."""
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def in_range(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    size = size.to(index.dtype)
    index = tl.where(index < 0, index + size, index)
    return tl.where((index >= 0) & (index < size), index, size - 1).to(tl.int64)
