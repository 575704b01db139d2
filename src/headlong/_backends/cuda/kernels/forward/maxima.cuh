// The largest scores in one of a thread's two accumulator rows.
#pragma once
#include "hardware/products.cuh"

// The larger of 0 and this lane's scores. Floats that are not negative order as their bits do, and Hopper has a
// maximum of three integers but not of three floats, so this takes half the instructions of the exact one.
template <int SIZE>
DEVICE float upper_bound(const float (&scores)[SIZE], int half) {
  int bound = 0;
#pragma unroll
  for (int index = 2 * half; index < SIZE; index += 4) {
    bound = max(bound, max(__float_as_int(scores[index]), __float_as_int(scores[index + 1])));
  }
  return __int_as_float(bound);
}

template <int SIZE>
DEVICE float row_maximum(const float (&scores)[SIZE], int half) {
  float top = fmaxf(scores[2 * half], scores[2 * half + 1]);
#pragma unroll
  for (int index = 4 + 2 * half; index < SIZE; index += 4) {
    top = fmaxf(top, fmaxf(scores[index], scores[index + 1]));
  }
  top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
  return fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
}
