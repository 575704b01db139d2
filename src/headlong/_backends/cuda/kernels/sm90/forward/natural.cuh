// The forward kernel's epilogues for UNBOUNDED scores. Those are in natural units, and so is each `RowSum`'s exponent.
#pragma once
#include "sm90/forward/consumer.cuh"

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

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
