// The softmax of a thread's two accumulator rows, for weights that are to be rounded to E4M3.
//
// Each block of keys is weighed against its own largest score, which gets exactly 2^TOP. So the key that matters most
// is not rounded, none clips, and a block far below the row's maximum keeps all of the format's range. A factor in fp32
// then takes the block to the row's reference, which is lazy as in sm90/forward/softmax.cuh.
//
// Behind an attention sink, most of a block's weights would underflow in E4M3. If the sink's value is near 0, those
// are the whole result. So such a row's weights are rounded to bf16 instead, for that block.
#pragma once
#include "attention/softmax.cuh"
#include "ptx/wgmma.cuh"

class Fp8Softmax {
 public:
  static constexpr float TOP = 8, HEADROOM = 16;
  static constexpr float FAINT = -3;               // E4M3 is subnormal from 2^-6 down
  static constexpr float LARGE_EXPONENT = 1024;    // as in sm90/forward/softmax.cuh
  static constexpr float SMALLEST_SCALE = 1e-30f;  // gives equal weights as 0 does, and keeps a masked score at -inf

  float factors[2];  // of the latest block's weights

  DEVICE void clear() {
    row_max[0] = row_max[1] = -3e38f;  // finite, so that a block with no visible key gets the factor 0
    sum[0] = sum[1] = 0;
  }

  // Turns scores into weights, for positive scales. `output` holds all earlier blocks, and follows the reference.
  // `add_in_bf16(step, p)` must add to it the step'th 16 values times p, the first operand of an mma.sync.
  template <int SIZE, int OUTPUTS, class Add>
  DEVICE void weigh(float (&scores)[SIZE], const float (&scales)[2], float (&output)[OUTPUTS], Add add_in_bf16) {
    float tops[2], exponents[2], shifts[2], depths[2];
    bool usual = true, reaches[2];  // whether one of this lane's keys is sure to get a weight that is not faint
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float own = upper_bound(scores, half);
      tops[half] = quad_maximum(own);
      exponents[half] = __fmul_rn(tops[half], scales[half]);
      shifts[half] = TOP - exponents[half];
      depths[half] = exponents[half] - row_max[half];
      reaches[half] = own > 0 && fmaf(own, scales[half], shifts[half]) >= FAINT;
      usual &= reaches[half] && exponents[half] < fminf(row_max[half] + HEADROOM, LARGE_EXPONENT);
    }
    if (__builtin_expect(!__all_sync(ALL_LANES, usual), false)) {
      if (__any_sync(ALL_LANES, tops[0] == 0 || tops[1] == 0)) {
#pragma unroll
        for (int half = 0; half < 2; half++) tops[half] = row_maximum(scores, half);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) exponents[half] = __fmul_rn(tops[half], scales[half]);
      settle_shifts(scores, tops, exponents, shifts);
      raise_row_max(exponents, output);
      depths[0] = exponents[0] - row_max[0], depths[1] = exponents[1] - row_max[1];
      if (!__all_sync(ALL_LANES, reaches[0] && reaches[1])) {
        divert_faint_rows(scores, scales, depths, shifts, reaches, add_in_bf16);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) factors[half] = fast_exp2(depths[half]);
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

  DEVICE RowSum close(int half) const {
    const float pair = sum[half] + __shfl_xor_sync(ALL_LANES, sum[half], 1);
    return {row_max[half] - TOP, pair + __shfl_xor_sync(ALL_LANES, pair, 2)};
  }

 private:
  float row_max[2];  // in powers of two; the same in the four lanes of a row
  float sum[2];      // this lane's share of the weights so far

  // Over the four lanes of a row, for numbers that are not negative.
  static DEVICE float quad_maximum(float value) {
    const int own = __float_as_int(value);
    const auto other = [&](int distance) { return __shfl_xor_sync(ALL_LANES, own, distance); };
    return __int_as_float(max(max(own, other(1)), max(other(2), other(3))));
  }

  // Adds in bf16 each row of which at least half the visible keys are faint, and masks it for the E4M3 GEMM. Only a row
  // with a lane that does not reach is looked at, whatever brought its warp here, so no row depends on its neighbours.
  template <int SIZE, class Add>
  DEVICE void divert_faint_rows(const float (&scores)[SIZE], const float (&scales)[2], const float (&depths)[2],
                                float (&shifts)[2], const bool (&reaches)[2], Add add_in_bf16) {
    bool diverted[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float faint = __fdividef(FAINT - shifts[half], scales[half]);
      int surplus = 0;  // of faint keys over the other visible ones
#pragma unroll
      for (int index = 0; index < SIZE; index++) {
        if (row_half(index) == half) surplus += scores[index] >= faint ? -1 : scores[index] > -infinity();
      }
      surplus += __shfl_xor_sync(ALL_LANES, surplus, 1);
      surplus += __shfl_xor_sync(ALL_LANES, surplus, 2);
      const bool suspect = quad_maximum(!reaches[half]) > 0;
      diverted[half] = suspect && surplus >= 0 && depths[half] > -126;
    }
    if (!__any_sync(ALL_LANES, diverted[0] || diverted[1])) return;
#pragma unroll 1  // unrolled, it would double the kernel's size
    for (int step = 0; step < SIZE / 8; step++) {
      const auto weight = [&](int at) {
        float score = scores[at];
#pragma unroll
        for (int later = 1; later < SIZE / 8; later++) score = step == later ? scores[8 * later + at] : score;
        const int half = row_half(at);
        return diverted[half] ? fast_exp2(fmaf(score, scales[half], shifts[half]) + depths[half]) : 0;
      };
      u32 operand[4];
#pragma unroll
      for (int word = 0; word < 4; word++) {
        const float first = weight(2 * word), second = weight(2 * word + 1);
        sum[word % 2] += first + second;
        operand[word] = pack_pair<Format::bfloat16>(first, second);
      }
      add_in_bf16(step, operand);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) shifts[half] = diverted[half] ? -infinity() : shifts[half];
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
  DEVICE void raise_row_max(const float (&exponents)[2], float (&output)[OUTPUTS]) {
    float corrections[2];
    bool any = false;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const bool moves = exponents[half] >= row_max[half] + HEADROOM;
      corrections[half] = moves ? fast_exp2(row_max[half] - exponents[half]) : 1;
      row_max[half] = moves ? exponents[half] : row_max[half];
      any |= moves && sum[half] != 0;
      sum[half] *= corrections[half];
    }
    if (__any_sync(ALL_LANES, any)) {
#pragma unroll
      for (int index = 0; index < OUTPUTS; index++) output[index] *= corrections[row_half(index)];
    }
  }
};
