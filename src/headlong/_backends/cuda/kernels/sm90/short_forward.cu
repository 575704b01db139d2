// The forward pass of many short sequences. A CTA takes TILE_ROWS rows of one sequence and KV head, 16 to a warp. The
// memory sets the speed, so there is no pipeline: an SM holds many small CTAs, and some load while others compute.
//
// A dense sequence's keys fit one tile. A packed one may have any number, and its CTAs walk a list of row tiles.
#include "sm90/short/list.cuh"
#include "sm90/short/scores.cuh"

struct Arguments {
  Problem problem;
  Elementwise elementwise;
  Heads q, k, v;
  Divisor kv_heads;   // the CTAs count through these, and then through the row tiles
  Divisor row_tiles;  // of a dense sequence
  TileList list;      // if PACKED
};

struct Shared {
  PaddedTile<TILE_ROWS, HEAD_DIM> q;
  PaddedTile<TILE_KEYS, HEAD_DIM> k;
  PaddedTile<TILE_KEYS, VALUE_DIM> v;
  Optional<STAGES_BIAS, WarpBias[WARPS]> bias;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Stores a row's LSE, and returns the factor that normalises it. An LSE of -1e9 is rounded once, so that no score lies
// above it.
DEVICE float finalise(const Work& work, const Rows& rows, int half) {
  const Problem& problem = work.problem;
  const Query& query = rows.queries[half];
  float top = rows.row_max[half], sum = rows.row_sum[half], share = 1;
  if (problem.score.has_sinks() && work.sequence.validity == Validity::valid) {
    const float sink = problem.score.sinks.at(0, query.head);
    top = fmaxf(top, sink);
    const auto below_top = [&](float score) { return score == top ? 1 : fast_exp(score - top); };
    share = below_top(rows.row_max[half]);
    sum = fmaf(sum, share, below_top(sink));
  }
  store_if(problem.lse != nullptr && rows.exists[half] && lane_index() % 4 == 0, problem.lse + work.lse_index(query),
           work.is_bad() ? not_a_number() : fmaf(fast_log2(sum), LN_2, top));
  return work.is_bad() ? not_a_number() : rows.row_sum[half] == 0 ? 0 : share * fast_reciprocal(sum);
}

DEVICE void attend(const Arguments& arguments, Shared& shared, const Work& work, int first_row) {
  constexpr int SHIFT = p_exponent(INPUT_FORMAT, INPUT_FORMAT), OUTPUTS = decltype(shared.v)::COLUMNS / 2;
  const Problem& problem = arguments.problem;
  const int warp = WARPS == 1 ? 0 : threadIdx.x / 32, own_row = first_row + 16 * warp;
  const Span tokens{work.query(first_row).index, work.query(first_row + TILE_ROWS - 1).index + 1};
  const Span keys = PACKED ? problem.mask.keys_of_any<false>(work.sequence, tokens) : Span{0, TILE_KEYS};
  float output[OUTPUTS] = {};
  if (keys.start < keys.end) work.gather_rows(shared.q, arguments.q, first_row);
  Rows rows(work, arguments.elementwise, own_row, (*shared.bias)[warp]);
#pragma unroll 1
  for (int first_key = keys.start; first_key < keys.end; first_key += TILE_KEYS) {
    work.gather_keys(shared.k, arguments.k, first_key);
    work.gather_keys(shared.v, arguments.v, first_key);
    rows.meet_keys(first_key);
    wait_gathers();
    __syncthreads();  // the tiles have landed

    if (!PACKED && own_row >= work.rows) return;
    if (own_row < work.rows) {
      // S = Q·Kᵀ, and the softmax.
      float scores[SCORES], derivatives[SCORES];
      multiply_by_keys(scores, shared.q, 16 * warp, shared.k);
      rows.exponentiate<SHIFT>(scores, derivatives);
      rows.for_dropped([&](int index) { scores[index] = 0; });

      // O = P·V.
      u32 p[SCORES / 2];
      round_pairs<INPUT_FORMAT>(scores, p);
#pragma unroll
      for (int index = 0; PACKED && index < OUTPUTS; index++) output[index] *= rows.corrections[row_half(index)];
      add_over_keys(output, p, shared.v);
    }
    if constexpr (PACKED) __syncthreads();  // the tiles are free
  }
  if (own_row >= work.rows) return;

  const float factor = power_of_two(-SHIFT) * (DROPOUT ? arguments.elementwise.dropout.rescale : 1);
  Destination<OUTPUT_FORMAT, VALUE_DIM> out{problem.out};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    out.rows[half] = work.out_row(rows.queries[half]);
    out.exists[half] = rows.exists[half];
    out.factors[half] = finalise(work, rows, half) * factor;
  }
  out.store(output);
}

extern "C" __global__ __launch_bounds__(THREADS, MIN_CTAS) void headlong_short_forward(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const Divisor& kv_heads = arguments.kv_heads;
  if constexpr (PACKED) {
    walk(arguments.list, problem.batch, kv_heads, [&](const FoundTile& tile) {
      const Work work(problem, tile.index, tile.sequence, tile.kv_head);
      const int first_row = tile.number * TILE_ROWS;
      if (first_row < work.rows) attend(arguments, shared, work, first_row);  // unless the offsets have changed
    });
  } else {
    pdl_wait();
    const int number = kv_heads.divide(blockIdx.x), sequence = arguments.row_tiles.divide(number);
    const int first_row = (number - sequence * arguments.row_tiles.value) * TILE_ROWS;
    const Work work(problem, sequence, problem.batch.sequence<false>(sequence), blockIdx.x - number * kv_heads.value);
    attend(arguments, shared, work, first_row);
  }
}
