// The softmax of a thread's two accumulator rows, for weights that are to be rounded to E4M3.
//
// Each block of keys is weighed against its own largest score, which gets exactly 2^TOP. So the key that matters most
// is not rounded, none clips, and a block far below the row's maximum keeps all of the format's range. A factor in fp32
// then takes the block to the row's reference, which is lazy as in forward/softmax.cuh.
#pragma once
#include "forward/maxima.cuh"
#include "totals.cuh"

class BlockSoftmax {
 public:
  static constexpr float TOP = 8, HEADROOM = 16;
  static constexpr float LARGE_EXPONENT = 1024;    // as in forward/softmax.cuh
  static constexpr float SMALLEST_SCALE = 1e-30f;  // gives equal weights as 0 does, and keeps a masked score at -inf

  float factors[2];  // of the latest block's weights

  DEVICE void clear() {
    reference[0] = reference[1] = -3e38f;  // finite, so that a block with no visible key gets the factor 0
    sum[0] = sum[1] = 0;
  }

  // Turns scores into weights, for positive scales. `output` holds all earlier blocks, and follows the reference.
  template <int SIZE, int OUTPUTS>
  DEVICE void weigh(float (&scores)[SIZE], const float (&scales)[2], float (&output)[OUTPUTS]) {
    float tops[2], exponents[2], shifts[2];
    bool usual = true;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      tops[half] = positive_maximum(scores, half);
      exponents[half] = __fmul_rn(tops[half], scales[half]);
      shifts[half] = TOP - exponents[half];
      usual &= tops[half] > 0 && exponents[half] < fminf(reference[half] + HEADROOM, LARGE_EXPONENT);
    }
    if (__builtin_expect(!__all_sync(ALL_LANES, usual), false)) {
      if (__any_sync(ALL_LANES, tops[0] == 0 || tops[1] == 0)) {
#pragma unroll
        for (int half = 0; half < 2; half++) tops[half] = row_maximum(scores, half);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) exponents[half] = __fmul_rn(tops[half], scales[half]);
      settle_shifts(scores, tops, exponents, shifts);
      move_references(exponents, output);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) factors[half] = fast_exp2(exponents[half] - reference[half]);
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      scores[index] = fast_exp2(fmaf(scores[index], scales[row_half(index)], shifts[row_half(index)]));
    }
    float sums[4] = {scores[0], scores[1], scores[2], scores[3]};  // two chains a row, so that fewer additions stall
#pragma unroll
    for (int index = 4; index < SIZE; index++) sums[index % 4] += scores[index];
#pragma unroll
    for (int half = 0; half < 2; half++)
      sum[half] = fmaf(sums[2 * half] + sums[2 * half + 1], factors[half], sum[half]);
  }

  DEVICE RowTotal close(int half) const {
    const float pair = sum[half] + __shfl_xor_sync(ALL_LANES, sum[half], 1);
    return {reference[half] - TOP, pair + __shfl_xor_sync(ALL_LANES, pair, 2)};
  }

 private:
  float reference[2];  // in powers of two; the same in the four lanes of a row
  float sum[2];        // this lane's share of the weights so far

  // The larger of 0 and the row's scores.
  template <int SIZE>
  static DEVICE float positive_maximum(const float (&scores)[SIZE], int half) {
    const int own = __float_as_int(upper_bound(scores, half));
    const auto other = [&](int distance) { return __shfl_xor_sync(ALL_LANES, own, distance); };
    return __int_as_float(max(max(own, other(1)), max(other(2), other(3))));
  }

  // What to add to each scaled score.
  template <int SIZE>
  static DEVICE void settle_shifts(float (&scores)[SIZE], const float (&tops)[2], const float (&exponents)[2],
                                   float (&shifts)[2]) {
    float large[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const bool small = fabsf(exponents[half]) < LARGE_EXPONENT;
      shifts[half] = small ? TOP - exponents[half] : TOP;
      large[half] = small || tops[half] == -infinity() ? 0 : tops[half];
    }
    if (__builtin_expect(__any_sync(ALL_LANES, large[0] != 0 || large[1] != 0), false)) {
#pragma unroll
      for (int index = 0; index < SIZE; index++) scores[index] -= large[row_half(index)];
    }
  }

  template <int OUTPUTS>
  DEVICE void move_references(const float (&exponents)[2], float (&output)[OUTPUTS]) {
    float corrections[2];
    bool any = false;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const bool moves = exponents[half] >= reference[half] + HEADROOM;
      corrections[half] = moves ? fast_exp2(reference[half] - exponents[half]) : 1;
      reference[half] = moves ? exponents[half] : reference[half];
      any |= moves && sum[half] != 0;
      sum[half] *= corrections[half];
    }
    if (__any_sync(ALL_LANES, any)) {
#pragma unroll
      for (int index = 0; index < OUTPUTS; index++) output[index] *= corrections[row_half(index)];
    }
  }
};
