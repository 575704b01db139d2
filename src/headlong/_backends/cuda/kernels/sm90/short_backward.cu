// The backward pass of many short sequences, with no sums in global memory. A CTA holds all the keys of one sequence
// and KV head, and walks its rows in square tiles. For each tile, a warp first takes 16 rows, and finds their P, dS
// and dQ. Then it takes 16 keys, and adds to their dK and dV. Between the two, P and dS pass through shared memory.
//
// With WHOLE_ROWS, delta is the sum of P * dP, and the output is not read. A packed batch takes one launch for each
// size of tile, whose CTAs walk a list of the sequences that fit it.
#include "sm90/backward/delta.cuh"
#include "sm90/short/list.cuh"
#include "sm90/short/scores.cuh"

struct Arguments {
  Problem problem;
  Elementwise elementwise;
  Heads q, k, v, out, dout;
  const float* dlse;  // like the LSE, or null
  void *dq, *dk, *dv;
  Divisor kv_heads;   // the CTAs count through these, and then through the sequences
  int sequence_step;  // with SUMS_DBIAS, from one of a CTA's sequences to its next
  float scale;        // of q·k, whatever the softcap
  TileList list;      // if PACKED
};

static_assert(TILE_ROWS == TILE_KEYS && !(SUMS_DBIAS && MANY_TILES));

// Of one warp's rows. It has read their bias before it writes the others.
union WarpScores {
  WarpBias bias;
  struct {
    PaddedTile<16, TILE_KEYS> p, ds;
  } staged;
};

struct Shared {
  WarpScores scores[WARPS];
  PaddedTile<TILE_KEYS, HEAD_DIM> q, k;
  PaddedTile<TILE_KEYS, VALUE_DIM> dout, v;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

constexpr float P_SCALE = backward_p_scale(INPUT_FORMAT);

// What a thread reads of one of its rows from global memory, before it waits for the tiles.
struct RowInputs {
  float lse = 0, sink = -infinity();
  float delta = 0;  // with WHOLE_ROWS, still without dO·O

  DEVICE void load(const Arguments& arguments, const Work& work, const Query& query) {
    const Problem& problem = arguments.problem;
    if (needs_lse(problem)) lse = problem.lse[work.lse_index(query)];
    if (WHOLE_ROWS && problem.score.has_sinks()) sink = problem.score.sinks.at(0, query.head);
    if constexpr (!WHOLE_ROWS) {
      const uint4* out = arguments.out.at(work.batch(), query.row, query.head);
      const uint4* dout = arguments.dout.at(work.batch(), query.row, query.head);
#pragma unroll
      for (int first = 0; first < VALUE_DIM / 8; first += 4) {
        if (const int chunk = first + lane_index() % 4; chunk < VALUE_DIM / 8) delta += partial_dot(out, dout, chunk);
      }
      delta = row_total(delta);
    }
    if (arguments.dlse != nullptr) delta -= arguments.dlse[work.lse_index(query)];
  }

  // P is exp(score - row_max) * weight, and `BackwardCall` defines the factor.
  struct Weights {
    float weight, factor;
  };

  DEVICE Weights weights(const Problem& problem, float row_max, float row_sum) const {
    if (row_sum == 0 || is_empty(lse)) return {0, 1};
    if (!needs_lse(problem)) return {fast_reciprocal(row_sum), 1};
    // A max within the LSE's own rounding error of it counts as equal, or that error alone could make P 0.
    const bool equal = !UNBOUNDED && fabsf(lse) > LARGE_LSE && row_max - lse > -0x1p-22f * fabsf(lse);
    const float share = equal ? 1 : fast_exp(real::min(row_max - lse, 0));
    const float total = fmaf(row_sum, share, fast_exp(fminf(sink - lse, 0)));
    const float factor = total > (WHOLE_ROWS ? 0x1p-100f : 1) ? fast_reciprocal(total) : 1;
    return {share * factor, factor};
  }

  static DEVICE bool needs_lse(const Problem& problem) { return !WHOLE_ROWS || problem.score.has_sinks(); }
};

// A thread's terms of the bias's gradient. With SUMS_DBIAS, all of a CTA's sequences add to the same elements, so they
// are summed here first. With STORES_DBIAS, each element has one term.
struct BiasGradient {
  float sums[SCORES] = {};

  DEVICE void flush(const Arguments& arguments, const Work& work, int first_row) {
    constexpr Format FORMAT = STORES_DBIAS ? BIAS_FORMAT : Format::float32;
    constexpr int BYTES = FORMAT == Format::float32 ? 4 : 2;
    const int keys = arguments.problem.batch.key_rows;
#pragma unroll
    for (int index = 0; index < SCORES; index += 2) {
      const int row = first_row + lane_index() / 4 + 8 * row_half(index), key = Rows::column_of(index);
      char* to = const_cast<char*>(arguments.elementwise.dbias.at(work.query(row), 0)) + key * BYTES;
      if (row < work.rows && key < keys) write<FORMAT>(to, sums[index], sums[index + 1], key + 1 < keys);
      sums[index] = sums[index + 1] = 0;
    }
  }

 private:
  template <Format FORMAT>
  static DEVICE void write(char* to, float first, float second, bool both) {
    if constexpr (FORMAT != Format::float32) {
      const u32 pair = pack_pair<FORMAT>(first, second);
      u16* halves = reinterpret_cast<u16*>(to);
      if (both && reinterpret_cast<u64>(to) % 4 == 0) {
        *reinterpret_cast<u32*>(to) = pair;
      } else {
        halves[0] = pair;
        if (both) halves[1] = pair >> 16;
      }
    } else {
      const auto put = [](float* element, float term) {
        if constexpr (STORES_DBIAS) *element = term;
        if (!STORES_DBIAS && term != 0) atomicAdd(element, term);
      };
      put(reinterpret_cast<float*>(to), first);
      if (both) put(reinterpret_cast<float*>(to) + 1, second);
    }
  }
};

// Stores the dQ and delta of the warp's rows, and leaves their P and dS in shared memory.
DEVICE void differentiate_rows(const Arguments& arguments, const Work& work, Shared& shared, int warp, Rows& rows,
                               const RowInputs (&inputs)[2], BiasGradient& dbias) {
  // S = Q·Kᵀ and dP = dO·Vᵀ.
  float p[SCORES], ds[SCORES], derivatives[SCORES];
  multiply_by_keys(p, shared.q, 16 * warp, shared.k);
  rows.exponentiate<0>(p, derivatives);
  multiply_by_keys(ds, shared.dout, 16 * warp, shared.v);
  u64 dropped = 0;
  rows.for_dropped([&](int index) { ds[index] = 0, dropped |= u64{1} << index; });

  // dS = P * (dP - delta).
  const float rescale = DROPOUT ? arguments.elementwise.dropout.rescale : 1;
  Destination<GRADIENT_FORMAT, HEAD_DIM> dq{arguments.dq};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const auto [weight, factor] = inputs[half].weights(arguments.problem, rows.row_max[half], rows.row_sum[half]);
    float dot = 0;
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      if (row_half(index) != half) continue;
      p[index] *= weight, ds[index] *= rescale;
      dot = fmaf(p[index], ds[index], dot);
    }
    const float delta = inputs[half].delta + (WHOLE_ROWS ? row_total(dot) : 0);
    const float subtracted = weight == 0 ? 0 : delta;  // an empty row's output may hold anything
    store_if(rows.exists[half] && lane_index() % 4 == 0,
             arguments.elementwise.delta + work.lse_index(rows.queries[half]), delta * factor);
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      if (row_half(index) != half) continue;
      ds[index] = p[index] * (ds[index] - subtracted);
      if constexpr (WANTS_DBIAS) dbias.sums[index] += ds[index];
      ds[index] *= derivatives[index];
      if (dropped >> index & 1) p[index] = 0;
    }
    dq.rows[half] = work.out_row(rows.queries[half]);
    dq.exists[half] = rows.exists[half];
    dq.factors[half] = work.is_bad() ? not_a_number() : arguments.scale;
  }
  __syncwarp();
  stage_rows<INPUT_FORMAT, false>(shared.scores[warp].staged.p, 0, p, {P_SCALE, P_SCALE});
  stage_rows<INPUT_FORMAT, false>(shared.scores[warp].staged.ds, 0, ds, {1, 1});

  // dQ = dS·K, a few columns at a time, since dK and dV may hold half of the registers.
  u32 rounded[SCORES / 2];
  round_pairs<INPUT_FORMAT>(ds, rounded);
#pragma unroll
  for (int column = 0; column < HEAD_DIM; column += 16) {
    float sums[8] = {};
    add_over_keys(sums, rounded, shared.k, column);
    dq.store(sums, column);
  }
}

// dV or dK of the warp's 16 keys.
template <int WIDTH>
struct KeyGradient {
  using ByRow = PaddedTile<TILE_ROWS, WIDTH>;

  float sums[ByRow::COLUMNS / 2] = {};

  // Adds Pᵀ·dO or dSᵀ·Q over a tile's first `rows`. `weights(warp)` is the P or dS of that warp's rows.
  template <class Weights>
  DEVICE void add(int first_key, const Weights& weights, const ByRow& by_row, int rows) {
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row += 16) {
      if (row > 0 && row >= rows) break;
      u32 left[4], right[4];
      weights(row / 16).template load<false, true>(left, 0, first_key);
#pragma unroll
      for (int column = 0; column < ByRow::COLUMNS; column += 16) {
        by_row.template load<true, true>(right, row, column);
        mma_square(sums + column / 2, left, right);
      }
    }
  }

  // A key that is not live gets 0, even beside a NaN in dO.
  DEVICE void store(const Arguments& arguments, const Work& work, int keys, int first_key, void* tensor, float factor) {
    const i64 first_row = PACKED ? work.sequence.first_key : static_cast<i64>(work.index) * keys;
    Destination<GRADIENT_FORMAT, WIDTH> to{tensor};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int key = first_key + lane_index() / 4 + 8 * half;
      to.rows[half] = (first_row + key) * arguments.kv_heads.value + work.kv_head;
      to.exists[half] = key < keys;
      to.factors[half] = factor;
      if (key >= work.live_keys.start && key < work.live_keys.end) continue;
#pragma unroll
      for (int index = 2 * half; index < ByRow::COLUMNS / 2; index += 4) sums[index] = sums[index + 1] = 0;
    }
    to.store(sums);
  }
};

// `keys` counts the sequence's rows of k, whatever its key range.
DEVICE void differentiate(const Arguments& arguments, const Work& work, int keys, Shared& shared, int warp,
                          BiasGradient& dbias) {
  KeyGradient<HEAD_DIM> dk;
  KeyGradient<VALUE_DIM> dv;
  work.gather_keys(shared.k, arguments.k);
  work.gather_keys(shared.v, arguments.v);
#pragma unroll 1
  for (int first_row = 0;; first_row += TILE_ROWS) {
    const int own_row = first_row + 16 * warp, rows_left = work.rows - first_row;
    work.gather_rows(shared.q, arguments.q, first_row);
    work.gather_rows(shared.dout, arguments.dout, first_row);
    Rows rows(work, arguments.elementwise, own_row, shared.scores[warp].bias);
    rows.meet_keys(0);
    RowInputs inputs[2];
#pragma unroll
    for (int half = 0; half < 2; half++) inputs[half].load(arguments, work, rows.queries[half]);
    wait_gathers();
    __syncthreads();  // the tiles have landed

    if (own_row < work.rows) differentiate_rows(arguments, work, shared, warp, rows, inputs, dbias);
    if constexpr (WANTS_DBIAS && !SUMS_DBIAS) dbias.flush(arguments, work, own_row);
    __syncthreads();  // P and dS are whole

    const bool last = !MANY_TILES || rows_left <= TILE_ROWS;
    const float rescale = DROPOUT ? arguments.elementwise.dropout.rescale : 1;
    dv.add(16 * warp, [&](int other) -> auto& { return shared.scores[other].staged.p; }, shared.dout, rows_left);
    if (last) dv.store(arguments, work, keys, 16 * warp, arguments.dv, rescale / P_SCALE);
    dk.add(16 * warp, [&](int other) -> auto& { return shared.scores[other].staged.ds; }, shared.q, rows_left);
    if (last) return dk.store(arguments, work, keys, 16 * warp, arguments.dk, arguments.scale);
    __syncthreads();  // the tiles are free
  }
}

extern "C" __global__ __launch_bounds__(THREADS, MIN_CTAS) void headlong_short_backward(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = WARPS == 1 ? 0 : threadIdx.x / 32;
  const Batch& batch = arguments.problem.batch;
  BiasGradient dbias;
  if constexpr (PACKED) {
    return walk(arguments.list, batch, arguments.kv_heads, [&](const FoundTile& tile) {
      const Work work(arguments.problem, tile.index, tile.sequence, tile.kv_head);
      if (work.rows == 0) return;  // only if the offsets have changed
      differentiate(arguments, work, tile.key_rows, shared, warp, dbias);
      __syncthreads();  // the tiles are free
    });
  }
  const int first = arguments.kv_heads.divide(blockIdx.x), kv_head = blockIdx.x - first * arguments.kv_heads.value;
  pdl_wait();
#pragma unroll 1
  for (int sequence = first;; sequence += arguments.sequence_step) {
    const Work work(arguments.problem, sequence, batch.sequence<false>(sequence), kv_head);
    differentiate(arguments, work, batch.key_rows, shared, warp, dbias);
    if constexpr (!SUMS_DBIAS) return;
    if (sequence + arguments.sequence_step >= batch.sequences) return dbias.flush(arguments, work, 16 * warp);
    __syncthreads();  // the tiles are free
  }
}
