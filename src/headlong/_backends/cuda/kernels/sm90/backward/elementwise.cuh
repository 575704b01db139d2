// The backward kernel's element test, and its arithmetic between the GEMMs under a `score_mod`, a bias or dropout.
#pragma once
#include "sm90/backward/layout.cuh"

constexpr int SCORES = TILE_QUERIES / 2;

// Which of a thread's scores are visible.
struct Visible : TransposedTileTest<TILE_QUERIES> {
  // The warp's keys start at `first_key` of the KV tile. Results from the map land during the GEMMs.
  DEVICE void find(const Problem& problem, const Elementwise& elementwise, const WorkTile& work, const StepPlace& step,
                   int first_key) {
    if (const int slot = LISTED ? warp_uniform(step.slot) : -1; slot >= 0) {
      const TileMap& map = elementwise.map;
      const u32* results =
          map.slot<WORDS * BACKWARD_THREADS>(step.head, work.map_row(problem, map, step.first_query), slot);
#pragma unroll
      for (int word = 0; word < WORDS; word++) words[word] = results[word * BACKWARD_THREADS + threadIdx.x - 128];
      return;
    }
    const int key = work.first_key() + first_key;
    run(elementwise.sparse, elementwise.captured, work.query(step.head, step.first_query), step.queries,
        work.origin->key + key, [&](int offset) {
          return problem.mask.keys_of(work.live.position + step.first_query + offset, work.live.keys).bits_from(key);
        });
  }
};

DEVICE void reduce_add_if(bool active, const void* to, float term) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2;}" ::"r"(u32{active}), "l"(to),
               "f"(term));
}

// A thread's terms for the gradient of one load. Most go to the same element as the one before, so they are added here.
class GradientSum {
 public:
  DEVICE void add(float* gradients, int own_place, float term) {
    reduce_add_if(own_place != place && sum != 0, gradients + place, sum);
    sum = own_place != place ? term : sum + term;
    place = own_place;
  }

  // A whole warp calls it.
  DEVICE void finish(float* gradients) {
    float all = sum;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) all += __shfl_xor_sync(ALL_LANES, all, distance);
    if (__all_sync(ALL_LANES, place == warp_uniform(place))) sum = lane_index() == 0 ? all : 0;
    reduce_add_if(sum != 0, gradients + place, sum);
  }

 private:
  int place = 0;
  float sum = 0;
};

// Takes each score all the way, in natural units: from q·k and dP to P after dropout and dS.
class ScoreByScore {
 public:
  // This thread's keys are `own_key` of the KV tile, and the eighth after it.
  DEVICE ScoreByScore(const Problem& problem, const Elementwise& elementwise, const WorkTile& work,
                      const Shared& shared, u32 stage, int own_key)
      : problem(problem),
        elementwise(elementwise),
        work(work),
        stats(shared.stats[stage % 2]),
        step((*shared.steps)[stage % 2]),
        dropout_rows(shared.dropout_rows[stage % 2]),
        first(work.query(step.head, step.first_query)),
        first_key(work.origin->key + work.first_key() + own_key),
        distance(first.index + column_of(0) - first_key),
        alibi_distance(BIASED ? column_of(0) - own_key - stats.diagonal : 0) {
#pragma unroll
    for (int index = 0; STAGES_BIAS && index < 2; index++) {
      const char* from = elementwise.bias.at(query_of<false>(index), first_key - own_key);
      staged[index] = (*shared.bias)[stage % 2].reader(column_of(index), from, own_key);
    }
  }

  // Takes q·k through the score's functions, and multiplies dP - delta by their derivative.
  DEVICE void modify(float (&scores)[SCORES], float (&ds)[SCORES]) const {
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      const auto score = score_of(scores[index], index, query_of<(BIAS && !STAGES_BIAS)>(index));
      scores[index] = score.value;
      if constexpr (WANTS_DQ_DK && !FOLDS_LSE) ds[index] *= score.derivative;
    }
  }

  // Without DROPOUT, `ds` comes in with delta already taken off. After `modify` it leaves dS without its factor P.
  template <TileKind KIND>
  DEVICE void run(float (&scores)[SCORES], float (&ds)[SCORES], const Visible& visible) const {
    constexpr bool MASKED = KIND != TileKind::full;
    GradientSum sums[LEARNED_LOADS + !LEARNED_LOADS];
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      const Query query = query_of<MASKED>(index);
      const bool seen = !MASKED || visible[index];  // if not, the score and its derivatives may be NaN
      const auto score =
          MODIFIES_FIRST ? ModifiedScore<LEARNED_LOADS>{scores[index]} : score_of(scores[index], index, query);
      const float unmasked = compute_p<KIND>(score.value, stats.lse_of(index), query), p = seen ? unmasked : 0;
      scores[index] = p;
      if constexpr (MODIFIES_FIRST) {
        if (WANTS_DQ_DK && !ADDITIVE && !seen) ds[index] = 0;
        continue;
      }

      const int key = first_key + 8 * row_half(index);
      float dp = ds[index];
      if constexpr (DROPOUT) {
        const DropoutRow row = dropout_rows[column_of(index)];
        const bool kept = elementwise.dropout.keeps(row.words, key);
        dp = fmaf(kept ? dp : 0, elementwise.dropout.rescale, -row.delta);
        scores[index] = kept ? p : 0;
      }
      if constexpr (WANTS_DQ_DK) {
        const auto times = [&](float derivative) { return !MASKED || !SCORE_MOD || seen ? p * dp * derivative : 0; };
        if constexpr (WANTS_DBIAS) reduce_add_if(p != 0, elementwise.dbias.at(query, key), p * dp);
#pragma unroll
        for (int load = 0; load < LEARNED_LOADS; load++) {
          sums[load].add(elementwise.dcaptured, score.places[load], times(score.partials[load]));
        }
        ds[index] = times(score.derivative);
      }
    }
#pragma unroll
    for (int load = 0; WANTS_DQ_DK && load < LEARNED_LOADS; load++) sums[load].finish(elementwise.dcaptured);
  }

 private:
  const Problem& problem;
  const Elementwise& elementwise;
  const WorkTile& work;
  const QueryStats& stats;
  const StepPlace step;
  const DropoutRow* dropout_rows;
  const Query first;
  const int first_key;
  const float distance, alibi_distance;                      // of the thread's first score
  BiasTile<TILE_QUERIES, TILE_KEYS>::Reader staged[2] = {};  // for its even and odd columns

  static DEVICE int column_of(int index) { return lane_index() % 4 * 2 + column_offset(index); }

  // If CLAMPED, the last query stands in for those past it.
  template <bool CLAMPED>
  DEVICE Query query_of(int index) const {
    return first.after(CLAMPED ? min(column_of(index), step.queries - 1) : column_of(index));
  }

  DEVICE ModifiedScore<LEARNED_LOADS> score_of(float qk, int index, const Query& query) const {
    const int row = 8 * row_half(index), key = first_key + row, offset = column_offset(index) - row;
    const float bias = STAGES_BIAS ? staged[index % 2].at(index / 4 * 8, row) : elementwise.load_bias(query, key);
    return elementwise.score<NONLINEAR, BIASED>(problem.score, qk, query, key, distance + offset, stats.bias,
                                                alibi_distance + offset, bias);
  }

  // `lse` is in natural units if the tile is exact, and otherwise in base 2.
  template <TileKind KIND>
  DEVICE float compute_p(float score, float lse, const Query& query) const {
    if constexpr (KIND != TileKind::exact) {
      return fast_exp2(FOLDS_LSE ? score * LOG2_E : fmaf(score, LOG2_E, -lse));
    } else if constexpr (UNBOUNDED) {
      const float weight = elementwise.rows[problem.lse_at(work.batch, query.row, query.head) - problem.lse].weight;
      return real::min(fast_exp2((score - lse) * LOG2_E) * weight, 1);
    } else {  // as in `Softmax`
      return fast_exp2(score - lse > -0x1p-22f * fabsf(lse) ? 0 : (score - lse) * LOG2_E);
    }
  }
};
