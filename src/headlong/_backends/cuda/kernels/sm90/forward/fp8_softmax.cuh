// The softmax of a thread's two accumulator rows, for a P that is to be rounded to E4M3.
//
// Each KV tile's P is relative to the row's largest score in that tile, which gets exactly 2^SHIFT. So the key that
// matters most is not rounded, none clips, and a tile far below the running max keeps all of the format's range. A
// factor in fp32 then takes the tile to the running max, which is updated lazily as in sm90/forward/softmax.cuh.
//
// Behind an attention sink, most of a tile's P would underflow in E4M3. If the sink's value is near 0, those entries
// are the whole result. So such a row of P is rounded to bf16 instead, for that tile.
#pragma once
#include "constants.cuh"
#include "attention/promotion.cuh"
#include "attention/softmax.cuh"
#include "ptx/wgmma.cuh"

class Fp8Softmax {
 public:
  static constexpr float SHIFT = 8;
  static constexpr float MAX_GROWTH = 16;        // in place of HEADROOM, since only the fp32 `factors` feel it
  static constexpr float TINY = -3;              // a P below 2^TINY is tiny: E4M3 is subnormal from 2^-6 down
  static constexpr float LARGE_EXPONENT = 1024;  // as in sm90/forward/softmax.cuh

  float factors[2];  // from the latest KV tile's P to the running max
  float largest[2];  // if TRACKS_MAX: the exact max, in base 2

  DEVICE void clear() {
    largest[0] = largest[1] = -infinity();
    row_max[0] = row_max[1] = -NO_MAX;  // which the first KV tile cannot outgrow
    row_sum[0] = row_sum[1] = 0;
  }

  // Turns S into P, for positive scales. `output` holds all earlier KV tiles, and is rescaled with the running max.
  // `add_in_bf16(step, p)` must add to it the step'th 16 values times p, the A operand of an mma.sync.
  template <int SIZE, int OUTPUTS, class Add>
  DEVICE void compute_p(float (&scores)[SIZE], const float (&scales)[2], bool first, float (&output)[OUTPUTS],
                        Add add_in_bf16) {
    float bounds[2], tile_max[2], exponents[2], shifts[2];
    float reach[2];  // if the tile's max is below this, one of this lane's keys gets a P that is not tiny
    bool usual = true;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      bounds[half] = upper_bound(scores, half, -0.0f);  // whose bits are the least integer
      tile_max[half] = quad_maximum(bounds[half]);
      reach[half] = fmaf(bounds[half], scales[half], SHIFT - TINY);
      exponents[half] = __fmul_rn(tile_max[half], scales[half]);
      shifts[half] = SHIFT - exponents[half];
      // All but the comparison runs under the shuffles.
      usual &= lies_between_zero_and(exponents[half], row_max[half] + MAX_GROWTH, LARGE_EXPONENT, reach[half]);
    }
    if (__builtin_expect(!__all_sync(ALL_LANES, usual), false)) {
      if (first) row_max[0] = row_max[1] = NO_MAX;
      if (!__all_sync(ALL_LANES, bounds[0] > 0 && bounds[1] > 0)) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const float own = negative_maximum(scores, half);
          if (!(bounds[half] > 0)) reach[half] = fmaf(own, scales[half], SHIFT - TINY);
          const float pair = fmaxf(own, __shfl_xor_sync(ALL_LANES, own, 1));
          const float all = fmaxf(pair, __shfl_xor_sync(ALL_LANES, pair, 2));
          if (__float_as_int(tile_max[half]) <= 0) tile_max[half] = all;
          exponents[half] = __fmul_rn(tile_max[half], scales[half]);
        }
      }
      const auto needs_no_test = [&](int half) {
        return exponents[half] < reach[half] || tile_max[half] == -infinity();
      };
      const bool has_large[2] = {needs_no_test(0), needs_no_test(1)};
      choose_shifts(scores, tile_max, exponents, shifts);
      raise_row_max(exponents, output);
      if (!__all_sync(ALL_LANES, has_large[0] && has_large[1])) {
        const float depths[2] = {exponents[0] - row_max[0], exponents[1] - row_max[1]};
        divert_tiny_rows(scores, scales, depths, shifts, has_large, add_in_bf16);
      }
    } else if (first) {
      row_max[0] = exponents[0], row_max[1] = exponents[1];
    }
#pragma unroll
    for (int half = 0; half < 2; half++) factors[half] = fast_exp2(exponents[half] - row_max[half]);
    if constexpr (TRACKS_MAX)
      largest[0] = fmaxf(largest[0], exponents[0]), largest[1] = fmaxf(largest[1], exponents[1]);
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      scores[index] = fast_exp2(fmaf(scores[index], scales[row_half(index)], shifts[row_half(index)]));
    }
    float sums[4] = {scores[0], scores[1], scores[2], scores[3]};  // two chains a row, so that fewer additions stall
#pragma unroll
    for (int index = 4; index < SIZE; index++) sums[index % 4] += scores[index];
#pragma unroll
    for (int half = 0; half < 2; half++)
      row_sum[half] = fmaf(sums[2 * half] + sums[2 * half + 1], factors[half], row_sum[half]);
    // The sums' sign is +. With half a tile, ptxas would otherwise leave them until the next GEMM runs, and spill.
    if constexpr (SIZE < 64) scores[0] = copysignf(scores[0], row_sum[0] + row_sum[1]);
  }

  DEVICE float own_sum(int half) const { return row_sum[half]; }

  DEVICE RowSum finalise(int half) const {
    const float pair = row_sum[half] + __shfl_xor_sync(ALL_LANES, row_sum[half], 1);
    return {row_max[half] - SHIFT, pair + __shfl_xor_sync(ALL_LANES, pair, 2)};
  }

 private:
  static constexpr float NO_MAX = -3e38f;  // finite, so that a KV tile with no visible key gets the factor 0

  float row_max[2];  // in base 2; the same in the four lanes of a row
  float row_sum[2];  // this lane's part of the running sum

  // Over the four lanes of a row, if one of them is not negative. Otherwise the result is negative too.
  static DEVICE float quad_maximum(float value) {
    const int own = __float_as_int(value);
    const auto other = [&](int distance) { return __shfl_xor_sync(ALL_LANES, own, distance); };
    return __int_as_float(max(max(own, other(1)), max(other(2), other(3))));
  }

  // Whether 0 <= value < each limit. As integers that takes two instructions: a negative limit makes the least one 0.
  static DEVICE bool lies_between_zero_and(float value, float first, float second, float third) {
    const int least = min(min(__float_as_int(first), __float_as_int(second)), __float_as_int(third));
    return __float_as_uint(value) < u32(max(least, 0));
  }

  // False only if none of this lane's visible scores in a row lies below `limit`. Most rows on a diagonal end here, at
  // one instruction a score: negative floats order as their bits do, and the addition wraps -inf to 0.
  template <int SIZE>
  static DEVICE bool may_lie_below(const float (&scores)[SIZE], int half, float limit) {
    const auto rank = [](float score) { return __float_as_uint(score) + 0x800000; };
    u32 lowest[2] = {};
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      if (row_half(index) == half) lowest[index % 2] = max(lowest[index % 2], rank(scores[index]));
    }
    return !(limit < 0) | max(lowest[0], lowest[1]) > rank(limit);
  }

  // Adds in bf16 each row with a tiny P for at least half its visible keys, and masks it for the E4M3 GEMM. Only a row
  // with a lane that lacks `has_large` is tested, whatever brought its warp here, so no row depends on its neighbours.
  template <int SIZE, class Add>
  DEVICE void divert_tiny_rows(float (&scores)[SIZE], const float (&scales)[2], const float (&depths)[2],
                               float (&shifts)[2], const bool (&has_large)[2], Add add_in_bf16) {
    const float limits[2] = {__fdividef(TINY - shifts[0], scales[0]), __fdividef(TINY - shifts[1], scales[1])};
    if (!__any_sync(ALL_LANES, may_lie_below(scores, 0, limits[0]) | may_lie_below(scores, 1, limits[1]))) return;
    bool diverted[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float tiny = limits[half];
      int surplus = 0;  // of keys with a tiny P over the other visible ones
#pragma unroll
      for (int index = 0; index < SIZE; index++) {
        if (row_half(index) == half) surplus += scores[index] >= tiny ? -1 : scores[index] > -infinity();
      }
      surplus += __shfl_xor_sync(ALL_LANES, surplus, 1);
      surplus += __shfl_xor_sync(ALL_LANES, surplus, 2);
      const bool suspect = quad_maximum(!has_large[half]) > 0;
      diverted[half] = suspect && surplus >= 0 && depths[half] > -126;
    }
    if (!__any_sync(ALL_LANES, diverted[0] || diverted[1])) return;
    // Through local memory, the loop can stay rolled, and takes none of the main loop's registers.
    OuterSums<SIZE> saved;
    saved.store(0, scores);
#pragma unroll 1
    for (int step = 0; step < SIZE / 8; step++) {
      const float4 early = saved.load(8 * step), late = saved.load(8 * step + 4);
      const float own[8] = {early.x, early.y, early.z, early.w, late.x, late.y, late.z, late.w};
      const auto p_at = [&](int at) {
        const int half = row_half(at);
        return diverted[half] ? fast_exp2(fmaf(own[at], scales[half], shifts[half]) + depths[half]) : 0;
      };
      u32 operand[4];
#pragma unroll
      for (int word = 0; word < 4; word++) {
        const float first = p_at(2 * word), second = p_at(2 * word + 1);
        row_sum[word % 2] += first + second;
        operand[word] = pack_pair<Format::bfloat16>(first, second);
      }
      add_in_bf16(step, operand);
    }
#pragma unroll
    for (float& score : scores) score = 0;
    saved.add_to(scores, 0);
#pragma unroll
    for (int half = 0; half < 2; half++) shifts[half] = diverted[half] ? -infinity() : shifts[half];
  }

  // What to add to each scaled score.
  template <int SIZE>
  static DEVICE void choose_shifts(float (&scores)[SIZE], const float (&tile_max)[2], const float (&exponents)[2],
                                   float (&shifts)[2]) {
    float large[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const bool small = fabsf(exponents[half]) < LARGE_EXPONENT;
      shifts[half] = small ? SHIFT - exponents[half] : SHIFT;
      large[half] = small || tile_max[half] == -infinity() ? 0 : tile_max[half];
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
      const bool moves = exponents[half] >= row_max[half] + MAX_GROWTH;
      corrections[half] = moves ? fast_exp2(row_max[half] - exponents[half]) : 1;
      row_max[half] = moves ? exponents[half] : row_max[half];
      any |= moves && row_sum[half] != 0;
      row_sum[half] *= corrections[half];
    }
    if (__any_sync(ALL_LANES, any)) {
#pragma unroll
      for (int index = 0; index < OUTPUTS; index++) output[index] *= corrections[row_half(index)];
    }
  }
};
