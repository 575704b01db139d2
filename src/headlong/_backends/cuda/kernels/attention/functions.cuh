// What a user's `score_mod` and `mask_mod` are made of. functions.py writes them, from the primitives that
// _core/functions/graph.py defines.
#pragma once
#include "common.cuh"

// Strides count bytes.
struct CapturedTensor {
  const char* data;
  i64 strides[6];
  int sizes[6];
  int gradient_start;  // in the vector of all the gradients

  // A negative index counts from the end, and one that is still out of range names the last element.
  DEVICE u32 in_range(int axis, int index) const {
    return min(u32(index) + (index < 0 ? sizes[axis] : 0), u32(sizes[axis] - 1));
  }
  DEVICE u32 in_range(int axis, i64 index) const {
    return min(u64(index) + (index < 0 ? sizes[axis] : 0), u64(sizes[axis] - 1));
  }
};

// The numbers are arguments, so that other values need no other kernel. A float has its bits in the low half.
struct Captured {
  CapturedTensor tensors[8];
  i64 score_numbers[32], mask_numbers[32];
};

// Loads from memory that no kernel of the call writes. The compiler may share such a load among a row's scores.
template <class Value>
DEVICE Value load_constant(const char* from) {
  if constexpr (sizeof(Value) == 8) {
    u64 bits;
    asm("ld.global.nc.b64 %0, [%1];" : "=l"(bits) : "l"(from));
    return reinterpret_cast<const Value&>(bits);
  } else {
    u32 bits;
    if constexpr (sizeof(Value) == 4) asm("ld.global.nc.b32 %0, [%1];" : "=r"(bits) : "l"(from));
    if constexpr (sizeof(Value) == 2) asm("ld.global.nc.u16 %0, [%1];" : "=r"(bits) : "l"(from));
    if constexpr (sizeof(Value) == 1) asm("ld.global.nc.u8 %0, [%1];" : "=r"(bits) : "l"(from));
    if constexpr (sizeof(Value) == 4) return reinterpret_cast<const Value&>(bits);
    if constexpr (sizeof(Value) < 4) return static_cast<Value>(bits);
  }
}

template <Format FORMAT>
DEVICE float load_float(const char* from) {
  if constexpr (FORMAT == Format::float64) return load_constant<double>(from);
  if constexpr (FORMAT == Format::float32) return load_constant<float>(from);
  if constexpr (FORMAT < Format::float32) return widen(load_constant<u16>(from), FORMAT);
}

// Integers wrap. An overflow must not be undefined, or the compiler could drop the test of an index.
namespace integer {
DEVICE int add(int x, int y) { return u32(x) + u32(y); }
DEVICE i64 add(i64 x, i64 y) { return u64(x) + u64(y); }
DEVICE int sub(int x, int y) { return u32(x) - u32(y); }
DEVICE i64 sub(i64 x, i64 y) { return u64(x) - u64(y); }
DEVICE int mul(int x, int y) { return u32(x) * u32(y); }
DEVICE i64 mul(i64 x, i64 y) { return u64(x) * u64(y); }
DEVICE i64 abs(i64 x) { return x < 0 ? sub(i64{0}, x) : x; }
DEVICE int abs(int x) {
  asm("abs.s32 %0, %0;" : "+r"(x));
  return x;
}
DEVICE int shift_left(int x, int y) { return u32(x) << y; }
DEVICE i64 shift_left(i64 x, i64 y) { return u64(x) << y; }

template <class Integer>
DEVICE Integer remainder(Integer x, Integer y) {
  const Integer rest = x % (y == 0 || y == -1 ? 1 : y);
  return (y > 0 ? rest < 0 : rest > 0) ? rest + y : rest;
}

template <class Integer>
DEVICE Integer floor_divide(Integer x, Integer y) {
  const Integer divisor = y == 0 || y == -1 ? 1 : y, rest = x % divisor;
  return y == -1 ? sub(Integer{0}, x) : x / divisor - (y > 0 ? rest < 0 : rest > 0);
}
}  // namespace integer

namespace real {
DEVICE float min(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

DEVICE float max(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// The quotient may round up to a whole number. The library's would loop.
DEVICE float fmod(float x, float y) {
  const float size = fabsf(x), step = fabsf(y), rest = fmaf(-floorf(__fdiv_rn(size, step)), step, size);
  return size < step ? x : copysignf(rest < 0 ? rest + step : rest, x);
}

// Unlike `fast_exp2` it is not volatile, so the compiler may share it among scores, or drop it with an unused result.
DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// To within pi of 0, where the hardware's sine is good to 2^-21. The library's would need a stack.
DEVICE float reduce_angle(float x) {
  const float turns = rintf(x * 0.159154943f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}

template <Format FORMAT>
DEVICE float round_to(float x) {
  return widen(pack_pair<FORMAT>(x, 0), FORMAT);
}
}  // namespace real

// A `score_mod` at one score. LOADS of its loads need gradients: it has its derivative by each, and the element's
// place.
template <int LOADS>
struct ModifiedScore {
  float value, derivative;
  float partials[LOADS + !LOADS];
  int places[LOADS + !LOADS];
};

#include "user_functions.cuh"
