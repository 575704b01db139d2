// The arithmetic between the backward kernel's products, on a thread's share of 64 keys × BLOCK_QUERIES queries.
#pragma once
#include "backward_layout.cuh"
#include "store.cuh"

constexpr int SCORES = BLOCK_QUERIES / 2;

// One of the notes' arrays, at the column of this thread's index'th score. Eight scores share one load.
DEVICE float noted(const float (&numbers)[BLOCK_QUERIES], int index) {
  const float4 four = reinterpret_cast<const float4*>(numbers)[index / 8 * 4 + lane_index() % 4];
  return index % 8 < 4 ? (index % 2 ? four.y : four.x) : (index % 2 ? four.w : four.z);
}

class Weights {
 public:
  // The tile has `keys`, and this thread's are `own_key` and the eighth after it.
  DEVICE Weights(const Problem& problem, const Notes& notes, int own_key, const int& keys)
      : problem(problem), notes(notes), own_key(own_key), keys(keys) {}

  // Turns the scores into rounded weights, and leaves in their place each weight's derivative by its scaled score.
  DEVICE void weigh(float (&scores)[SCORES], u32 (&weights)[SCORES / 2], Care care) const {
    if (__builtin_expect(care == Care::none, true)) {
      weigh<Care::none>(scores, weights);
    } else if (care == Care::mask) {
      weigh<Care::mask>(scores, weights);
    } else {
      weigh<Care::mask_and_large_lse>(scores, weights);
    }
  }

  // From the weights' gradients, dout · valuesᵀ, to the scaled scores'.
  DEVICE void differentiate(const float (&derivatives)[SCORES], float (&gradients)[SCORES],
                            u32 (&rounded)[SCORES / 2]) const {
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      gradients[index] = derivatives[index] * (gradients[index] - noted(notes.row_dots, index));
    }
    round_pairs<INPUT_FORMAT>(gradients, rounded);
  }

 private:
  const Problem& problem;
  const Notes& notes;
  const int own_key;
  const int& keys;

  // A bit for each of this thread's columns: whether that query sees the key.
  DEVICE u32 seen_by(int key) const {
    const Window window = mirrored(problem.window);
    const int first = window.first_key(notes.key_place + key, 0);
    const int end = key < keys ? window.end_key(notes.key_place + key, BLOCK_QUERIES) : 0;
    return low_bits(own_columns_before<BLOCK_QUERIES>(end)) & ~low_bits(own_columns_before<BLOCK_QUERIES>(first));
  }

  // The mask comes after the exponential, where it serves a scale of either sign and silences an overflow.
  template <Care CARE>
  DEVICE void weigh(float (&scores)[SCORES], u32 (&weights)[SCORES / 2]) const {
    const u32 seen[2] = {CARE == Care::none ? ~0u : seen_by(own_key), CARE == Care::none ? ~0u : seen_by(own_key + 8)};
    const float distance = ALIBI ? notes.key_place + own_key - lane_index() % 4 * 2 : 0;
    const float slope = ALIBI ? notes.slope : 0;
#pragma unroll
    for (int pair = 0; pair < SCORES / 2; pair++) {
      float both[2];
#pragma unroll
      for (int index = 2 * pair; index < 2 * pair + 2; index++) {
        const float score = SOFTCAP ? fast_tanh(scores[index] * problem.cap_scale) : scores[index];
        const float lse = noted(notes.lse, index);
        float exponent = fmaf(score, problem.score_scale, -lse);
        if (ALIBI) exponent = fmaf(-slope, fabsf(distance + (8 * row_half(index) - column_offset(index))), exponent);
        // Within the LSE's own rounding error of it, a score is taken to have all the weight. Otherwise that error
        // alone could make the weight 0 or infinite.
        if (CARE == Care::mask_and_large_lse && exponent > -0x1p-22f * fabsf(lse)) exponent = 0;
        float weight = fast_exp2(exponent);
        if (!(seen[row_half(index)] & 1u << (index / 4 * 2 + index % 2))) weight = 0;
        both[index % 2] = weight;
        scores[index] = SOFTCAP ? weight * fmaf(-score, score, 1) : weight;
      }
      weights[pair] = pack_pair<INPUT_FORMAT>(both[0], both[1]);
    }
  }
};
