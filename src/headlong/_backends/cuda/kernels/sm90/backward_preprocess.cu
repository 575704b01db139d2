// All that comes before the backward kernel: each row's delta = dO·O, the gradients of the rows that it will not visit,
// its counters and semaphores, and its snapshot of the index tensors. Eight lanes take one token, of q in the first
// CTAs and of k and v in the others.
//
// With LEAVES_SHORT its first CTA also divides a packed batch's sequences, and the others skip the short ones' tokens.
#include "constants.cuh"
#include "attention/problem.cuh"
#include "sm90/backward/delta.cuh"
#include "sm90/short/list.cuh"

struct Arguments {
  Problem problem;
  Heads out, dout;
  const float* dlse;  // like the LSE, or null
  float* delta;
  uint4 *dq, *dk, *dv;
  u32* counters;  // the first SCHEDULER_COUNTERS are the tile schedulers'
  i64 counter_count;
  int* snapshot;  // [5, sequences + 1], if there are any index tensors
  int query_ctas;
  int dense_batch;  // 1 when the tensors are packed
  float4* rows;     // if UNBOUNDED, the `RowWeights` of attention/elementwise.cuh
  Optional<LEAVES_SHORT, BackwardLists> lists;
};

constexpr int LANES = THREADS / TOKENS, HEADS_AT_ONCE = 4;
constexpr int GRADIENTS_IN_16_BYTES = GRADIENT_FORMAT == Format::float32 ? 4 : 8;

// The token's lanes in all CTAs of the grid's second dimension share its row of a gradient.
DEVICE void fill_token(uint4* gradient, i64 token, int heads, int columns, u32 bits) {
  const i64 chunks = static_cast<i64>(heads) * columns / GRADIENTS_IN_16_BYTES;
  for (i64 chunk = blockIdx.y * LANES + threadIdx.x % LANES; chunk < chunks; chunk += gridDim.y * LANES) {
    gradient[token * chunks + chunk] = make_uint4(bits, bits, bits, bits);
  }
}

DEVICE void prepare_query(const Arguments& arguments, i64 token) {
  const Problem& problem = arguments.problem;
  const Batch& batch = problem.batch;
  const int batch_index = static_cast<u32>(token) / batch.query_rows, row = static_cast<u32>(token) % batch.query_rows;
  const Sequence sequence =
      batch.sequence<PACKED>(PACKED ? packed_sequence(batch.cu_seqlens_q, batch.sequences, row) : batch_index);
  const Live live = problem.mask.live(sequence);
  if (row < live.query_row || row >= live.query_row + live.queries) {
    fill_token(arguments.dq, token, problem.heads, problem.head_dim, sequence.validity == Validity::bad ? ~0u : 0);
  }

  const int lane = threadIdx.x % LANES, chunks = problem.value_dim / 8;
  const u32 own_lanes = (1u << LANES) - 1 << lane_index() - lane;
  for (int first = blockIdx.y * HEADS_AT_ONCE; first < problem.heads; first += gridDim.y * HEADS_AT_ONCE) {
    float sums[HEADS_AT_ONCE] = {};
    for (int chunk = lane; chunk < chunks; chunk += LANES) {
#pragma unroll
      for (int index = 0; index < HEADS_AT_ONCE; index++) {
        const int head = min(first + index, problem.heads - 1);
        sums[index] +=
            partial_dot(arguments.out.at(batch_index, row, head), arguments.dout.at(batch_index, row, head), chunk);
      }
    }
    float own = 0;  // lane n stores the nth head
#pragma unroll
    for (int index = 0; index < HEADS_AT_ONCE; index++) {
#pragma unroll
      for (int distance = 1; distance < LANES; distance *= 2) {
        sums[index] += __shfl_xor_sync(own_lanes, sums[index], distance);
      }
      if (lane == index) own = sums[index];
    }
    if (lane < min(HEADS_AT_ONCE, problem.heads - first)) {
      const i64 offset = problem.lse_at(batch_index, row, first + lane) - problem.lse;
      if (arguments.dlse != nullptr) own -= arguments.dlse[offset];
      arguments.delta[offset] = sequence.validity == Validity::outside ? 0 : own;
      if constexpr (UNBOUNDED) arguments.rows[offset] = {problem.lse[offset], 1, own};
    }
  }
}

DEVICE void prepare_key(const Arguments& arguments, i64 token) {
  const Problem& problem = arguments.problem;
  const Batch& batch = problem.batch;
  const int row = token % batch.key_rows;
  const int index = PACKED ? packed_sequence(batch.cu_seqlens_k, batch.sequences, row) : token / batch.key_rows;
  const Live live = problem.mask.live(batch.sequence<PACKED>(index));
  if (row >= live.key_row && row < live.key_row + live.keys) return;
  const int kv_heads = problem.group.divide(problem.heads);
  fill_token(arguments.dk, token, kv_heads, problem.head_dim, 0);
  fill_token(arguments.dv, token, kv_heads, problem.value_dim, 0);
}

// The backward kernel's CTAs wait for each other, and would do so for ever if they saw different lengths. So they read
// this copy, which no other stream can change under them. Returns the batch as they will see it.
DEVICE Batch take_snapshot(const Arguments& arguments) {
  Batch batch = arguments.problem.batch;
  int* row = arguments.snapshot;
  const auto copy = [&](IndexTable& table, int count) {
    if (table.given()) {
#pragma unroll 1
      for (int index = threadIdx.x; index < count; index += THREADS) row[index] = table[index];
      table = {reinterpret_cast<const char*>(row), sizeof(int), false};
    }
    row += batch.sequences + 1;
  };
  copy(batch.cu_seqlens_q, batch.sequences + 1);
  copy(batch.cu_seqlens_k, batch.sequences + 1);
  copy(batch.key_start, batch.sequences);
  copy(batch.key_end, batch.sequences);
  copy(batch.q_offsets, batch.sequences);
  __syncthreads();
  return batch;
}

// If the key offsets fall, some KV tiles would have no work tile, and others would wait for them for ever. So the
// scheduler starts exhausted, and the gradients are NaN. Falling query offsets only make shared semaphores overshoot,
// which holds up no one, unless sequences then share the rows of a tile map.
DEVICE void start_scheduler(const Arguments& arguments) {
  const Batch batch = take_snapshot(arguments);
  bool falls = false;
  for (int index = threadIdx.x; PACKED && index < batch.sequences; index += THREADS) {
    falls |= batch.packed_key_start(index + 1) < batch.packed_key_start(index);
    if constexpr (LISTED) falls |= batch.packed_start(index + 1) < batch.packed_start(index);
  }
  falls = __syncthreads_or(falls);
  if (threadIdx.x < SCHEDULER_COUNTERS) arguments.counters[threadIdx.x] = falls ? MAX_WORK_TILES : 0;
  if constexpr (LEAVES_SHORT) arguments.lists->fill(arguments.problem, batch, falls ? 0 : batch.sequences);
  if (!falls) return;
  const auto poison = [](uint4* gradient, i64 rows, i64 heads, int columns) {
    for (i64 chunk = threadIdx.x; chunk < rows * heads * columns / GRADIENTS_IN_16_BYTES; chunk += THREADS) {
      gradient[chunk] = make_uint4(~0u, ~0u, ~0u, ~0u);
    }
  };
  const Problem& problem = arguments.problem;
  poison(arguments.dq, batch.query_rows, problem.heads, problem.head_dim);
  poison(arguments.dk, batch.key_rows, problem.group.divide(problem.heads), problem.head_dim);
  poison(arguments.dv, batch.key_rows, problem.group.divide(problem.heads), problem.value_dim);
}

extern "C" __global__ __launch_bounds__(THREADS) void headlong_backward_preprocess(
    const __grid_constant__ Arguments arguments) {
  prefetch_parameters<sizeof(Arguments)>(&arguments);
  pdl_wait();
  if (blockIdx.y == 0) {
    if (blockIdx.x == 0) start_scheduler(arguments);
    const i64 first = SCHEDULER_COUNTERS + static_cast<i64>(blockIdx.x) * THREADS + threadIdx.x;
    for (i64 index = first; index < arguments.counter_count; index += static_cast<i64>(gridDim.x) * THREADS) {
      arguments.counters[index] = 0;
    }
  }
  const Batch& batch = arguments.problem.batch;
  if constexpr (LEAVES_SHORT) {
    if (blockIdx.x == 0) return;
    const BackwardLists& lists = *arguments.lists;
    lists.visit_rest<LANES>(arguments.problem, batch.cu_seqlens_q, batch.query_rows,
                            [&](i64 token) { prepare_query(arguments, token); });
    return lists.visit_rest<LANES>(arguments.problem, batch.cu_seqlens_k, batch.key_rows,
                                   [&](i64 token) { prepare_key(arguments, token); });
  }
  const bool queries = blockIdx.x < arguments.query_ctas;
  const i64 token = static_cast<i64>(blockIdx.x - (queries ? 0 : arguments.query_ctas)) * TOKENS + threadIdx.x / LANES;
  if (token >= static_cast<i64>(arguments.dense_batch) * (queries ? batch.query_rows : batch.key_rows)) return;
  queries ? prepare_query(arguments, token) : prepare_key(arguments, token);
}
