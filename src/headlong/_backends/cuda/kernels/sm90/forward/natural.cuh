// The forward kernel's UNBOUNDED scores and their epilogues. They are in natural units, as is each `RowSum`'s exponent.
#pragma once
#include "attention/bias.cuh"
#include "sm90/forward/consumer.cuh"

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// Each consumer warp copies the bias of its own rows, a KV tile ahead.
struct StagedBias {
  BiasTile<64 * CONSUMERS, TILE_KEYS> tile;
  Barrier loaded[CONSUMER_WARPS];  // a phase per KV tile that the warp visits: its lanes to each other
};

// Starts the copy, once the warp has read the bias of the tile before.
template <class Consumer>
DEVICE void stage_bias(const Consumer& consumer, const BiasMap& bias, int kv_tile) {
  StagedBias& staged = *consumer.shared.bias;
  const WorkTile& work = consumer.work();
  const int key = work.first_key_of(kv_tile), first_row = consumer.first_row();
  Barrier& loaded = staged.loaded[first_row / 16];
  __syncwarp();
  if (bias.given) {
    staged.tile.load<16>(first_row, bias.map, loaded, work.query(consumer.schedule.place(first_row)), key);
    loaded.arrive();
  } else {
    const Place place = consumer.schedule.place(first_row + lane_index() % 16);
    const u64 own = reinterpret_cast<u64>(consumer.elementwise.bias.at(work.query(place), key));
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      const int row = first + lane_index() / 8;
      const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, own, row));
      staged.tile.gather(first_row + row, from, consumer.problem.batch.key_rows - key);
    }
    loaded.arrive_after_gathers();
  }
}

// As `apply_score`.
template <class Consumer, int SIZE>
DEVICE void apply_elementwise(const Consumer& consumer, float (&scores)[SIZE], int kv_tile) {
  const Elementwise& elementwise = consumer.elementwise;
  const WorkTile& work = consumer.work();
  const int first_key = work.first_key_of(kv_tile), column = lane_index() % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const Query query = work.query(consumer.place(half));
    const float distance = query.index - first_key - column;
    const float alibi_distance = work.kv.distance_of(kv_tile) + consumer.position(half) - column;
    const auto staged =
        (*consumer.shared.bias).tile.reader(consumer.row(half), elementwise.bias.at(query, first_key), column);
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      if (row_half(index) != half) continue;
      const int offset = column_offset(index), key = first_key + column + offset;
      const float bias = STAGES_BIAS ? staged.at(0, offset) : elementwise.load_bias(query, key);
      const auto score =
          elementwise.score<NONLINEAR, BIASED>(consumer.problem.score, scores[index], query, key, distance - offset,
                                               BIASED ? consumer.biases[half] : Bias{}, alibi_distance - offset, bias);
      scores[index] = score.value;
    }
  }
}

// As `finalise_rows`. An LSE of -1e9 is rounded once, so that no score lies above it.
template <class Consumer>
DEVICE void finalise_natural_rows(const Consumer& consumer, const RowSum (&rows)[2], float (&factors)[2]) {
  const Problem& problem = consumer.problem;
  const WorkTile& work = consumer.work();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const Place own = consumer.place(half);
    const bool has_sink = problem.score.has_sinks() && work.validity == Validity::valid;
    const float sink = has_sink ? problem.score.sinks.at(0, work.head + own.head) : -infinity();
    const float top = fmaxf(rows[half].exponent, sink);
    const auto below_top = [&](float score) { return score == top ? 1 : fast_exp(score - top); };
    const float share = below_top(rows[half].exponent), sum = fmaf(rows[half].sum, share, below_top(sink));
    const bool bad = work.validity == Validity::bad;
    factors[half] = bad ? not_a_number() : rows[half].sum == 0 ? 0 : share * fast_reciprocal(sum);
    store_if(problem.lse != nullptr && own.token < work.tokens && lane_index() % 4 == 0,
             problem.lse_at(work.batch, work.query_row + own.token, work.head + own.head),
             bad ? not_a_number() : fmaf(fast_log2(sum), LN_2, top));
  }
}

// Replaces the `RowWeights` of the rows whose LSE, which is given, is too coarse. `BackwardCall` defines the factor.
template <class Consumer>
DEVICE void renormalise_rows(const Consumer& consumer, const RowSum (&rows)[2]) {
  const Problem& problem = consumer.problem;
  const Elementwise& elementwise = consumer.elementwise;
  const WorkTile& work = consumer.work();
  const int half = lane_index() % 2;
  const float row_max = half ? rows[1].exponent : rows[0].exponent, sum = half ? rows[1].sum : rows[0].sum;
  const Place own = consumer.place(half);
  const Query query = work.query(own);
  const i64 offset = problem.lse_at(work.batch, query.row, query.head) - problem.lse;
  const float lse = problem.lse[offset];
  if (own.token < work.tokens && lane_index() % 4 < 2 && !is_empty(lse) && fabsf(lse) > LARGE_LSE && sum > 0) {
    const bool has_sink = elementwise.whole_rows && problem.score.has_sinks();
    const float sink = has_sink ? fast_exp(fminf(problem.score.sinks.at(0, query.head) - lse, 0)) : 0;
    const float share = fast_exp(fminf(row_max - lse, 0)), total = fmaf(sum, share, sink);
    const float factor = total > (elementwise.whole_rows ? 0x1p-100f : 1) ? fast_reciprocal(total) : 1;
    elementwise.rows[offset].shift = row_max;
    elementwise.rows[offset].weight = share * factor;
    elementwise.delta[offset] *= factor;
  }
  __syncwarp();
}
