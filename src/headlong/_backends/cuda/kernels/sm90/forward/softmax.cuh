// The online softmax of a thread's two accumulator rows, one block of keys at a time.
//
// A weight is 2^((score - reference) * scale), for a positive scale. The reference need not be the row's maximum,
// only close to it, so it stays put until a score outgrows it by 2^HEADROOM (the idea is FlashAttention-4's). Most
// blocks then need no exact maximum, no exchange between lanes and no rescaling of the output. Each row decides for
// itself, so its bits never depend on its neighbours. All weights are then multiplied by 2^SHIFT: see
// attention/softmax.cuh.
#pragma once
#include "attention/promotion.cuh"
#include "attention/softmax.cuh"
#include "ptx/wgmma.cuh"

template <int SHIFT>
class Softmax {
 public:
  static constexpr float HEADROOM = 8;  // as `p_exponent` assumes

  // score * scale - reference * scale is one instruction, but inherits the rounding error of the second product.
  // Past this size that error would show, and at last overflow the exponential, so the subtraction goes first.
  static constexpr float LARGE_EXPONENT = 1024;

  // For rows that have no scores at all.
  DEVICE void clear() {
    row_max[0] = row_max[1] = -infinity();
    sum[0] = sum[1] = 0;
  }

  // Turns the scores of new rows into weights.
  template <int SIZE>
  DEVICE void start(float (&scores)[SIZE], float scale) {
    float exponent[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      row_max[half] = row_maximum(scores, half);
      sum[half] = -0.0f;  // the zero that adding to folds away
    }
    settle_exponents(scores, exponent, scale);
    weigh(scores, exponent, scale);
  }

  // Turns a later block's scores into weights. `rescale` must follow, once the output has all earlier blocks in it.
  template <int SIZE>
  DEVICE void proceed(float (&scores)[SIZE], float scale) {
    float exponent[2];
    bool steady = true;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      exponent[half] = row_max[half] * scale;
      steady &= fmaf(upper_bound(scores, half), scale, -exponent[half]) <= HEADROOM;
      steady &= fabsf(exponent[half]) < LARGE_EXPONENT;
    }
    moved = false;
    if (__builtin_expect(!__all_sync(ALL_LANES, steady), false)) {
      raise_row_max(scores, scale);
      settle_exponents(scores, exponent, scale);
    }
    weigh(scores, exponent, scale);
  }

  // Adds the weights to the sums, and rounds them into the first operand of a product, padded with zeros. This is a
  // step of its own because beside the exponentials ptxas puts each addition so close behind one that it stalls.
  template <Format FORMAT, int SIZE, int PAIRS>
  DEVICE void collect(const float (&p)[SIZE], u32 (&operand)[PAIRS]) {
    float tile_sum[2] = {-0.0f, -0.0f};  // one by one, small weights would vanish in a long row's sum
#pragma unroll
    for (int index = 0; index < SIZE; index++) tile_sum[row_half(index)] += p[index];
    sum[0] += tile_sum[0];
    sum[1] += tile_sum[1];
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      operand[pair] = 2 * pair < SIZE ? pack_pair<FORMAT>(p[2 * pair], p[2 * pair + 1]) : 0;
    }
  }

  template <int SIZE>
  DEVICE void rescale(float (&output)[SIZE]) const {
    if (__builtin_expect(moved, false)) {
#pragma unroll
      for (int index = 0; index < SIZE; index++) output[index] *= correction[row_half(index)];
    }
  }

  // The total is that of the weights without their shift.
  DEVICE RowSum close(int half, float scale) const {
    const float pair = sum[half] + __shfl_xor_sync(ALL_LANES, sum[half], 1);
    return {row_max[half] * scale, (pair + __shfl_xor_sync(ALL_LANES, pair, 2)) * power_of_two(-SHIFT)};
  }

  // Keeps a segment's output, references and sums for the next.
  template <int SIZE>
  DEVICE void promote(const float (&output)[SIZE], OuterSums<SIZE + 4>& outer) const {
    outer.store(0, output);
    outer.store_rows(SIZE, {row_max[0], row_max[1]}, {sum[0], sum[1]});
  }

  // Merges the earlier segments into this one.
  template <int SIZE>
  DEVICE void add_promoted(float (&output)[SIZE], const OuterSums<SIZE + 4>& outer, float scale) {
    const float4 earlier = outer.load(SIZE);
    const float row_maxima[2] = {earlier.x, earlier.y}, sums[2] = {earlier.z, earlier.w};
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float top = fmaxf(row_maxima[half], row_max[half]);
      const auto to_top = [&](float own) { return fast_exp2(own == top ? 0 : (own - top) * scale); };
      factors[half] = to_top(row_maxima[half]);
      correction[half] = to_top(row_max[half]);
      row_max[half] = top;
      sum[half] = fmaf(sums[half], factors[half], sum[half] * correction[half]);
    }
    moved = true;
    rescale(output);
    outer.add_to(output, 0, {factors[0], factors[0], factors[1], factors[1]});
  }

 private:
  float row_max[2];  // the same in the four lanes of a row; -inf until the row sees a key
  float sum[2];      // this lane's share of the weights so far
  float correction[2];
  bool moved;  // whether any row of this warp needs its output multiplied by `correction`

  template <int SIZE>
  static DEVICE void weigh(float (&scores)[SIZE], const float (&exponent)[2], float scale) {
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      const float own = exponent[row_half(index)];
      scores[index] = fast_exp2(fmaf(scores[index], scale, SHIFT == 0 ? -own : __fsub_rn(SHIFT, own)));
    }
  }

  template <int SIZE>
  DEVICE void raise_row_max(const float (&scores)[SIZE], float scale) {
    bool any = false;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float top = row_maximum(scores, half);
      // The very test that found the row unsteady, so that a row moves or not whichever row brought the warp here.
      const float old = row_max[half] * scale;
      const float growth = fabsf(old) < LARGE_EXPONENT ? fmaf(top, scale, -old) : (top - row_max[half]) * scale;
      const bool moves = growth > HEADROOM;
      correction[half] = moves ? fast_exp2((row_max[half] - top) * scale) : 1;
      row_max[half] = moves ? top : row_max[half];
      sum[half] *= correction[half];
      any |= moves;
    }
    moved = __any_sync(ALL_LANES, any);
  }

  // What to subtract from each scaled score.
  template <int SIZE>
  DEVICE void settle_exponents(float (&scores)[SIZE], float (&exponent)[2], float scale) const {
    float large[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float product = row_max[half] * scale;
      const bool small = fabsf(product) < LARGE_EXPONENT;
      exponent[half] = small ? product : 0;
      large[half] = small || row_max[half] == -infinity() ? 0 : row_max[half];
    }
    if (__builtin_expect(__any_sync(ALL_LANES, large[0] != 0 || large[1] != 0), false)) {
#pragma unroll
      for (int index = 0; index < SIZE; index++) scores[index] -= large[row_half(index)];
    }
  }
};
