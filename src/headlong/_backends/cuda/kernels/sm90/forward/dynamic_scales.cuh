// Dynamic scales in the forward kernel: a key's multiplies its column of S, and a value's its column of P.
#pragma once
#include "common.cuh"

// The scale of each number of a thread's accumulator. Beside wgmma shared memory is slow, so the first EARLY pairs are
// loaded here, before the wait for the GEMM.
template <int EARLY = 0>
class ColumnScales {
 public:
  DEVICE explicit ColumnScales(const float* scales) : own(reinterpret_cast<const float2*>(scales) + lane_index() % 4) {
#pragma unroll
    for (int pair = 0; pair < EARLY; pair++) early[pair] = own[4 * pair];
  }

  DEVICE float operator[](int index) const {
    const float2 pair = index / 4 < EARLY ? early[index / 4] : own[index / 4 * 4];
    return index % 2 ? pair.y : pair.x;
  }

  template <int SIZE>
  DEVICE void apply(float (&accumulator)[SIZE], bool wanted = true) const {
#pragma unroll
    for (int index = 0; index < SIZE; index++) accumulator[index] *= wanted ? (*this)[index] : 1;
  }

 private:
  const float2* own;
  float2 early[EARLY + 1];
};

template <int SIZE>
DEVICE void scale_rows(float (&accumulator)[SIZE], const float (&factors)[2]) {
#pragma unroll
  for (int index = 0; index < SIZE; index++) accumulator[index] *= factors[row_half(index)];
}

// P times a scale has fp32's range. To be rounded to fp16 it is counted in a unit for each row, as the output then is.
// Like the running max, a unit grows only when it must.
struct Units {
  float sizes[2];
  float factors[2];  // from the units before the last `adopt`

  // Takes P to the units. `rescale` must follow for an output that holds earlier tiles.
  template <int SIZE>
  DEVICE void adopt(float (&p)[SIZE]) {
    float largest[2] = {}, reciprocals[2];
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      largest[row_half(index)] = fmaxf(largest[row_half(index)], fabsf(p[index]));
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float pair = fmaxf(largest[half], __shfl_xor_sync(ALL_LANES, largest[half], 1));
      const float all = fmaxf(pair, __shfl_xor_sync(ALL_LANES, pair, 2)), old = sizes[half];
      sizes[half] = fmaxf(all > old * 0x1p15f ? all * 0x1p-12f : old, 0x1p-126f);
      reciprocals[half] = fast_reciprocal(sizes[half]);
      factors[half] = sizes[half] == old ? 1 : old * reciprocals[half];
    }
    scale_rows(p, reciprocals);
  }

  template <int SIZE>
  DEVICE void rescale(float (&output)[SIZE]) const {
    if (__builtin_expect(__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1), false)) scale_rows(output, factors);
  }
};
