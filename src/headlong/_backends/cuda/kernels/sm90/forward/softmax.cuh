// The online softmax of a thread's two accumulator rows, one KV tile at a time.
//
// P = 2^((S - row_max) * scale), for a positive scale. The running max need only be close to the true one, so it stays
// put until a score outgrows it by 2^HEADROOM (FlashAttention-4's conditional rescaling). Most KV tiles then need no
// exact maximum, no shuffle and no rescaling of the output. Each row decides for itself, so its bits never depend on
// its neighbours. P is then multiplied by 2^SHIFT: see attention/softmax.cuh.
//
// If TRACKS_MAX, each lane also keeps the exact maximum of its own scores.
#pragma once
#include "constants.cuh"
#include "attention/promotion.cuh"
#include "attention/softmax.cuh"
#include "ptx/wgmma.cuh"

template <int SHIFT>
class Softmax {
 public:
  static constexpr int PROMOTED = TRACKS_MAX ? 8 : 4;  // numbers that `promote` keeps beside the output

  // score * scale - row_max * scale is one instruction, but inherits the rounding error of the second term. Past this
  // size that error would show, and at last overflow the exponential, so the subtraction goes first.
  static constexpr float LARGE_EXPONENT = 1024;

  float largest[2];  // if TRACKS_MAX: one of the row's scores, and at least all of this lane's

  // For rows that have no scores at all.
  DEVICE void clear() {
    row_max[0] = row_max[1] = -infinity();
    row_sum[0] = row_sum[1] = 0;
    largest[0] = largest[1] = -infinity();
  }

  // Turns the first KV tile's S into P.
  template <int SIZE>
  DEVICE void start(float (&scores)[SIZE], float scale) {
    float exponent[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      row_max[half] = largest[half] = row_maximum(scores, half);
      row_sum[half] = -0.0f;  // the zero that adding to folds away
    }
    choose_exponents(scores, exponent, scale);
    compute_p(scores, exponent, scale);
  }

  // Turns a later KV tile's S into P. `rescale` must follow, once the output has all earlier tiles in it.
  template <int SIZE>
  DEVICE void update(float (&scores)[SIZE], float scale) {
    float exponent[2];
    needs_rescale = false;
    if constexpr (TRACKS_MAX) {
      track_max(scores, exponent, scale);
    } else if (__builtin_expect(!is_steady({upper_bound(scores, 0), upper_bound(scores, 1)}, exponent, scale, scale),
                                false)) {
      raise_row_max(scores, scale);
      choose_exponents(scores, exponent, scale);
    }
    compute_p(scores, exponent, scale);
  }

  // Likewise for scores that are yet to be multiplied by positive factors of at most `most`, at no cost for each score:
  // `scales` holds those times `scale`. If a running max may have to move, it does nothing and returns false.
  template <int SIZE, class Scales>
  DEVICE bool try_update(float (&scores)[SIZE], float scale, float most, const Scales& scales) {
    float exponent[2];
    const float bounds[2] = {upper_bound(scores, 0), upper_bound(scores, 1)};
    if (__builtin_expect(!is_steady(bounds, exponent, scale, scale * most), false)) return false;
    needs_rescale = false;
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      scores[index] = fast_exp2(shifted(scores[index], scales[index], exponent[row_half(index)]));
    }
    return true;
  }

  // A step of its own, because beside the exponentials ptxas puts each addition so close behind one that it stalls.
  template <int SIZE>
  DEVICE void add_to_sums(const float (&p)[SIZE]) {
    float tile_sum[2] = {-0.0f, -0.0f};  // one by one, small terms would vanish in a long row's sum
#pragma unroll
    for (int index = 0; index < SIZE; index++) tile_sum[row_half(index)] += p[index];
    row_sum[0] += tile_sum[0];
    row_sum[1] += tile_sum[1];
  }

  template <int SIZE>
  DEVICE void rescale(float (&output)[SIZE]) const {
    if (__builtin_expect(needs_rescale, false)) {
#pragma unroll
      for (int index = 0; index < SIZE; index++) output[index] *= correction[row_half(index)];
    }
  }

  // In its place, for an output that has a factor for each row.
  DEVICE void rescale_rows(float (&factors)[2]) const {
    if (needs_rescale) factors[0] *= correction[0], factors[1] *= correction[1];
  }

  // Ends a row: moves each running max to the exact one, and scales the output's `factors` to match.
  DEVICE void adopt_row_max(float (&factors)[2], float scale) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float pair = fmaxf(largest[half], __shfl_xor_sync(ALL_LANES, largest[half], 1));
      const float exact = fmaxf(pair, __shfl_xor_sync(ALL_LANES, pair, 2));
      const float factor = exact == row_max[half] ? 1 : fast_exp2((row_max[half] - exact) * scale);
      row_max[half] = exact;
      row_sum[half] *= factor;
      factors[half] *= factor;
    }
  }

  DEVICE float own_sum(int half) const { return row_sum[half]; }

  // The sum is that of P without its shift, and the exponent is the running max times `unit`.
  DEVICE RowSum finalise(int half, float scale, float unit) const {
    const float exponent = row_max[half] * scale;
    const float excess =
        fabsf(exponent) < LARGE_EXPONENT ? excess_of_p<SHIFT>(shifted(row_max[half], scale, exponent)) : 0;
    const float pair = row_sum[half] + __shfl_xor_sync(ALL_LANES, row_sum[half], 1);
    return {row_max[half] * unit, (pair + __shfl_xor_sync(ALL_LANES, pair, 2) - excess) * power_of_two(-SHIFT)};
  }

  // Keeps a segment's output, running maxima and row sums for the next.
  template <int SIZE>
  DEVICE void promote(const float (&output)[SIZE], OuterSums<SIZE + PROMOTED>& outer) const {
    outer.store(0, output);
    outer.store_rows(SIZE, {row_max[0], row_max[1]}, {row_sum[0], row_sum[1]});
    if constexpr (TRACKS_MAX) outer.store_rows(SIZE + 4, {largest[0], largest[1]}, {});
  }

  // Merges the earlier segments into this one.
  template <int SIZE>
  DEVICE void add_promoted(float (&output)[SIZE], const OuterSums<SIZE + PROMOTED>& outer, float scale) {
    if constexpr (TRACKS_MAX) {
      const float4 kept = outer.load(SIZE + 4);
      largest[0] = fmaxf(largest[0], kept.x), largest[1] = fmaxf(largest[1], kept.y);
    }
    const float4 earlier = outer.load(SIZE);
    const float row_maxima[2] = {earlier.x, earlier.y}, sums[2] = {earlier.z, earlier.w};
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float new_max = fmaxf(row_maxima[half], row_max[half]);
      const auto correction_of = [&](float own) { return fast_exp2(own == new_max ? 0 : (own - new_max) * scale); };
      factors[half] = correction_of(row_maxima[half]);
      correction[half] = correction_of(row_max[half]);
      row_max[half] = new_max;
      row_sum[half] = fmaf(sums[half], factors[half], row_sum[half] * correction[half]);
    }
    needs_rescale = true;
    rescale(output);
    outer.add_to(output, 0, {factors[0], factors[0], factors[1], factors[1]});
  }

 private:
  float row_max[2];  // the same in the four lanes of a row; -inf until the row sees a key
  float row_sum[2];  // this lane's part of the running sum
  float correction[2];
  bool needs_rescale;  // whether any row of this warp needs its output multiplied by `correction`

  // Whether every running max of the warp may stay, for this lane's scores of at most `bounds`. If so, `exponent` is
  // what to subtract from each scaled score. A lane whose bounds are not `valid` says no.
  DEVICE bool is_steady(const float (&bounds)[2], float (&exponent)[2], float scale, float most_scale,
                        bool valid = true) const {
    bool steady = valid;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      exponent[half] = row_max[half] * scale;
      steady &= fmaf(bounds[half], most_scale, -exponent[half]) <= HEADROOM;
      steady &= fabsf(exponent[half]) < LARGE_EXPONENT;
    }
    return __all_sync(ALL_LANES, steady);
  }

  // The first step of `update`, if TRACKS_MAX. The bound that the test needs anyway is exact, so this costs nothing for
  // each score. Only while all of a lane's scores so far are negative do they take a second pass.
  template <int SIZE>
  DEVICE void track_max(float (&scores)[SIZE], float (&exponent)[2], float scale) {
    const float earlier[2] = {largest[0], largest[1]};
#pragma unroll
    for (int half = 0; half < 2; half++) largest[half] = upper_bound(scores, half, earlier[half]);
    if (__builtin_expect(is_steady(largest, exponent, scale, scale, fminf(largest[0], largest[1]) >= 0), true)) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      largest[half] = fmaxf(largest[half], fmaxf(earlier[half], negative_maximum(scores, half)));
    }
    if (is_steady(largest, exponent, scale, scale)) return;
    raise_row_max(scores, scale);
    choose_exponents(scores, exponent, scale);
  }

  // The logarithm of P.
  static DEVICE float shifted(float score, float scale, float exponent) {
    return fmaf(score, scale, SHIFT == 0 ? -exponent : __fsub_rn(SHIFT, exponent));
  }

  template <int SIZE>
  static DEVICE void compute_p(float (&scores)[SIZE], const float (&exponent)[2], float scale) {
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      scores[index] = fast_exp2(shifted(scores[index], scale, exponent[row_half(index)]));
    }
  }

  template <int SIZE>
  DEVICE void raise_row_max(const float (&scores)[SIZE], float scale) {
    bool any = false;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float new_max = row_maximum(scores, half);
      // The very test that found the row unsteady, so that no row's max depends on which row brought the warp here.
      const float old = row_max[half] * scale;
      const float growth = fabsf(old) < LARGE_EXPONENT ? fmaf(new_max, scale, -old) : (new_max - row_max[half]) * scale;
      const bool moves = growth > HEADROOM;
      correction[half] = moves ? fast_exp2((row_max[half] - new_max) * scale) : 1;
      row_max[half] = moves ? new_max : row_max[half];
      row_sum[half] *= correction[half];
      any |= moves;
    }
    needs_rescale = __any_sync(ALL_LANES, any);
  }

  // What to subtract from each scaled score.
  template <int SIZE>
  DEVICE void choose_exponents(float (&scores)[SIZE], float (&exponent)[2], float scale) const {
    float large[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float scaled_max = row_max[half] * scale;
      const bool small = fabsf(scaled_max) < LARGE_EXPONENT;
      exponent[half] = small ? scaled_max : 0;
      large[half] = small || row_max[half] == -infinity() ? 0 : row_max[half];
    }
    if (__builtin_expect(__any_sync(ALL_LANES, large[0] != 0 || large[1] != 0), false)) {
#pragma unroll
      for (int index = 0; index < SIZE; index++) scores[index] -= large[row_half(index)];
    }
  }
};
