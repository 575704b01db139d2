// All that a call may do score by score, beyond what follows from positions: the sparse masks, `score_mod`, a bias and
// dropout. Only the variants that do any of it have this argument.
#pragma once
#include "attention/dropout.cuh"
#include "attention/problem.cuh"
#include "attention/sparse.cuh"
#include "attention/tile_map.cuh"

// Past this size the rounding of a score less its LSE begins to show.
constexpr float LARGE_LSE = 1024;

// What the backward kernel needs of a row when scores are UNBOUNDED: P = exp(score - shift) * weight. That is the LSE
// and 1, unless the LSE is too coarse. Then the forward kernel finds the row's max and sum again, with RENORMALISE.
struct alignas(16) RowWeights {
  float shift, weight, delta;
};

struct Elementwise {
  Sparse sparse;
  TileMap map;
  Captured captured;
  ScoreTensor bias;
  Dropout dropout;
  float scale;        // of q·k, or of the softcap's tanh, in natural units
  RowWeights* rows;   // like the LSE
  float* delta;       // likewise, for RENORMALISE to multiply by its factor
  int whole_rows;     // as in `BackwardCall`
  ScoreTensor dbias;  // fp32 sums
  float* dcaptured;

  // The score in natural units, since in base 2 the lowest finite bias would overflow. The key must exist if there is
  // a bias. `distance` is from the query's position.
  template <bool NONLINEAR, bool ALIBI>
  DEVICE ModifiedScore<LEARNED_LOADS> score(const Score& rules, float qk, const Query& query, int key, Bias alibi,
                                            float distance) const {
    const float capped = NONLINEAR ? Score::function(qk * rules.input_scale) : qk;
    auto found = score_mod(captured, capped * scale, query.sequence, query.head, query.index, key);
    if constexpr (NONLINEAR) found.derivative *= Score::derivative(capped);
    if constexpr (ALIBI) found.value = Bias{alibi.slope * LN_2}.add(found.value, distance);
    if constexpr (BIAS) found.value += load_float<BIAS_FORMAT>(bias.at(query, key));
    return found;
  }
};
