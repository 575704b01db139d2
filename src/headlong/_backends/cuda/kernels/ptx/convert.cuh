// Conversions to and from FP8.
#pragma once
#include "common.cuh"

// Gives the FP8 numbers that a true division gives. Multiplying by the reciprocal now and then does not, and a division
// for each element costs more time than the memory does. One correction by the exact remainder rounds the quotient as a
// division would (Markstein's method), provided that no step overflows.
template <int COUNT>
DEVICE void divide(float (&values)[COUNT], float divisor) {
  if (COUNT > 1 && divisor >= 0x1p-60f && divisor <= 0x1p60f) {
    const float reciprocal = __frcp_rn(divisor), saturating = divisor * 0x1p16f;
#pragma unroll
    for (float& value : values) {
      asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(saturating));  // keeps the sign, and NaN
      const float estimate = __fmul_rn(value, reciprocal), excess = __fmaf_rn(estimate, divisor, -value);
      value = __fmaf_rn(-excess, reciprocal, estimate);
    }
  } else {
#pragma unroll
    for (float& value : values) value = __fdiv_rn(value, divisor);
  }
}

// The largest finite size among these numbers and `largest`.
template <int COUNT>
DEVICE float amax(const float (&values)[COUNT], float largest = 0) {
#pragma unroll
  for (float value : values) largest = fmaxf(largest, fabsf(value) < infinity() ? fabsf(value) : 0);
  return largest;
}

// The scale that takes a row's `amax` to the format's largest number. `lanes` neighbours hold the row: a power of two.
template <Format FORMAT>
DEVICE float dynamic_scale(float own_amax, int lanes) {
  const u32 group = ALL_LANES >> 32 - lanes << (lane_index() & -lanes);
  const float largest = __uint_as_float(__reduce_max_sync(group, __float_as_uint(own_amax)));
  return fmaxf(__fdiv_rn(largest, FORMAT == Format::float8_e4m3fn ? 448 : 57344), 0x1p-126f);
}

// Rounds two numbers to a format of 8 or 16 bits, `low` at the lower address. FP8 saturates, and keeps NaN.
template <Format FORMAT>
DEVICE u32 narrow_pair(float low, float high) {
  u16 pair = 0;
  if constexpr (FORMAT == Format::float8_e4m3fn) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else if constexpr (FORMAT == Format::float8_e5m2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  if constexpr (FORMAT == Format::bfloat16 || FORMAT == Format::float16) {
    return pack_pair<FORMAT>(low, high);
  } else {
    return pair;
  }
}

// Four FP8 numbers in fp16 or bf16, which hold all of either format exactly.
template <Format FORMAT, Format TO = Format::float16>
DEVICE uint2 widen_four(u32 bytes) {
  uint2 pairs;
  if constexpr (FORMAT == Format::float8_e4m3fn) {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(bytes));
  } else {  // E5M2 is the upper byte of fp16
    pairs = {__byte_perm(bytes, 0, 0x1404), __byte_perm(bytes, 0, 0x3424)};
  }
  if constexpr (TO == Format::float16) return pairs;
  const auto convert = [](u32 pair) {
    return pack_pair<TO>(widen(pair, Format::float16), widen(pair >> 16, Format::float16));
  };
  return {convert(pairs.x), convert(pairs.y)};
}
