// The arithmetic between the backward kernel's GEMMs, on a thread's fragment of 64 keys × TILE_QUERIES queries.
#pragma once
#include "sm90/backward/elementwise.cuh"
#include "ptx/store.cuh"

class Softmax {
 public:
  // The tile has `keys`, and this thread's are `own_key` and the eighth after it.
  DEVICE Softmax(const Problem& problem, const QueryStats& stats, int own_key, const int& keys)
      : problem(problem), stats(stats), own_key(own_key), keys(keys) {}

  // Takes S through the score function, and multiplies dP - delta by its derivative.
  DEVICE void apply_function(float (&scores)[SCORES], float (&ds)[SCORES]) const {
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      scores[index] = Score::function(scores[index] * problem.score.input_scale);
      if (WANTS_DQ_DK) ds[index] *= Score::derivative(scores[index]);
    }
  }

  // Turns S into P. The usual case is one basic block, in which the instructions can interleave.
  DEVICE void compute_p(float (&scores)[SCORES], TileKind kind, const Visible& visible) const {
    if (__builtin_expect(kind == TileKind::full, true)) {
      scale_scores(scores);
      exponentiate(scores);
    } else {
      scale_scores(scores);
      if (kind == TileKind::exact) subtract_lse(scores);
      mask(scores, visible);
      exponentiate(scores);
    }
  }

 private:
  const Problem& problem;
  const QueryStats& stats;
  const int own_key;
  const int& keys;

  static DEVICE void exponentiate(float (&scores)[SCORES]) {
#pragma unroll
    for (float& score : scores) score = fast_exp2(score);
  }

  // Scales to base 2, with the bias. NONLINEAR scores lose their LSE here, since the GEMM could not take it.
  DEVICE void scale_scores(float (&scores)[SCORES]) const {
    const float distance = BIASED ? stats.diagonal + own_key - lane_index() % 4 * 2 : 0;
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      scores[index] = scores[index] * problem.score.scale - (NONLINEAR ? stats.lse_of(index) : 0);
      if (BIASED)
        scores[index] = stats.bias.add(scores[index], distance + (8 * row_half(index) - column_offset(index)));
    }
  }

  // A score within the LSE's own rounding error of it gets P = 1, or that error alone could make P 0 or infinite.
  DEVICE void subtract_lse(float (&scores)[SCORES]) const {
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      const float lse = stats.lse_of(index), exponent = NONLINEAR ? scores[index] : scores[index] - lse;
      scores[index] = exponent > -0x1p-22f * fabsf(lse) ? 0 : exponent;
    }
  }

  DEVICE void mask(float (&scores)[SCORES], const Visible& visible) const {
#pragma unroll
    for (int index = 0; LISTED && index < SCORES; index++) {
      if (!visible[index]) scores[index] = -infinity();
    }
#pragma unroll
    for (int half = 0; !LISTED && half < 2; half++) {
      const int key = own_key + 8 * half;
      problem.mask.apply_transposed(scores, half, stats.diagonal + key, key < keys);
    }
  }
};
