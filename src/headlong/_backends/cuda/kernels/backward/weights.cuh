// The arithmetic between the backward kernel's products, on a thread's share of 64 keys × BLOCK_QUERIES queries.
#pragma once
#include "backward/layout.cuh"
#include "hardware/store.cuh"

constexpr int SCORES = BLOCK_QUERIES / 2;

class Weights {
 public:
  // The tile has `keys`, and this thread's are `own_key` and the eighth after it.
  DEVICE Weights(const Problem& problem, const Notes& notes, int own_key, const int& keys)
      : problem(problem), notes(notes), own_key(own_key), keys(keys) {}

  // Takes the scores through the softcap's tanh, and their gradients back through it.
  DEVICE void cap(float (&scores)[SCORES], float (&gradients)[SCORES]) const {
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      scores[index] = fast_tanh(scores[index] * problem.cap_scale);
      if (WANTS_DQ_DK) gradients[index] *= fmaf(-scores[index], scores[index], 1);
    }
  }

  // Turns the scores into weights. The usual case is one run of code, in which the steps can interleave.
  DEVICE void weigh(float (&scores)[SCORES], Care care) const {
    if (__builtin_expect(care == Care::none, true)) {
      scale_scores(scores);
      exponentiate(scores);
    } else {
      scale_scores(scores);
      if (care == Care::exact) subtract_lse(scores);
      mask(scores);
      exponentiate(scores);
    }
  }

 private:
  const Problem& problem;
  const Notes& notes;
  const int own_key;
  const int& keys;

  static DEVICE void exponentiate(float (&scores)[SCORES]) {
#pragma unroll
    for (float& score : scores) score = fast_exp2(score);
  }

  // At the column of this thread's index'th score. Eight scores share one load.
  DEVICE float noted_lse(int index) const {
    const float4 four = reinterpret_cast<const float4*>(notes.lse)[index / 8 * 4 + lane_index() % 4];
    return index % 8 < 4 ? (index % 2 ? four.y : four.x) : (index % 2 ? four.w : four.z);
  }

  // To powers of two, with ALiBi's bias. Capped scores lose their LSE here, since the product could not take it.
  DEVICE void scale_scores(float (&scores)[SCORES]) const {
    const float distance = ALIBI ? notes.key_place + own_key - lane_index() % 4 * 2 : 0;
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      scores[index] = scores[index] * problem.score_scale - (SOFTCAP ? noted_lse(index) : 0);
      if (!ALIBI) continue;
      scores[index] -= notes.slope * fabsf(distance + (8 * row_half(index) - column_offset(index)));
    }
  }

  // A score within the LSE's own rounding error of it is taken to have all the weight. Otherwise that error alone
  // could make the weight 0 or infinite.
  DEVICE void subtract_lse(float (&scores)[SCORES]) const {
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      const float lse = noted_lse(index), exponent = SOFTCAP ? scores[index] : scores[index] - lse;
      scores[index] = exponent > -0x1p-22f * fabsf(lse) ? 0 : exponent;
    }
  }

  DEVICE void mask(float (&scores)[SCORES]) const {
    const Window window = mirrored(problem.window);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int key = own_key + 8 * half, place = notes.key_place + key;
      mask_row(scores, half, window.first_key(place, 0), key < keys ? window.end_key(place, BLOCK_QUERIES) : 0);
    }
  }
};
