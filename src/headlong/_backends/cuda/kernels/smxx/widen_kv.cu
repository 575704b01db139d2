// Widens the FP8 keys and values of the sequences with many queries into scratch, once for all their Q tiles. Unless
// dynamic scales are folded in, the numbers are those that the forward kernel gets by itself for the rows that find no
// room here.
//
// A thread takes eight columns of one head's key, and of its value.
#include "constants.cuh"
#include "attention/problem.cuh"
#include "attention/scheduler.cuh"
#include "attention/wide_kv.cuh"

struct Arguments {
  Problem problem;
  WideKv wide;
  uint4 *keys, *values;  // [capacity, kv_heads, columns]
  int min_queries;
  Divisor kv_heads, vec8s;  // of the wider side's row
};

// Every CTA works out the same rows for each sequence, in order, until the room runs out.
DEVICE void share_out_rows(const Arguments& arguments, int* first_keys, int* end_rows) {
  const Problem& problem = arguments.problem;
  const int sequences = problem.batch.sequences;
#pragma unroll 1
  for (int index = threadIdx.x; index < sequences; index += THREADS) {
    const Sequence sequence = problem.batch.sequence<PACKED>(index);
    const int first = first_keys[index] = problem.mask.first_live_key(sequence);
    const int keys = clamp(problem.mask.end_live_key(sequence) - first, 0, arguments.wide.capacity);
    end_rows[index] = sequence.queries >= arguments.min_queries ? keys : 0;
  }
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x, rows = 0; threadIdx.x < 32 && index - lane_index() < sequences; index += 32) {
    const int keys = index < sequences ? end_rows[index] : 0;
    const int start = min(exclusive_scan(keys, rows), arguments.wide.capacity),
              end = min(start + keys, arguments.wide.capacity);
    rows = min(rows, arguments.wide.capacity);
    if (index < sequences) end_rows[index] = end;
    if (index < sequences && blockIdx.x == 0) arguments.wide.runs[index] = {first_keys[index], end - start, start};
  }
  __syncthreads();
}

// Zeros where the page is not in the pool.
DEVICE uint2 load(const Pool& pool, Slot slot, int head, int vec8) {
  const bool exists = slot.exists() && 8 * vec8 < pool.row_bytes;
  return exists ? __ldcs(reinterpret_cast<const uint2*>(pool.at(slot, head)) + vec8) : uint2{};
}

DEVICE void store(uint4* to, const Pool& pool, int row, int vec8, uint2 bytes, float factor) {
  const uint2 early = widen_four<CACHE_FORMAT>(bytes.x), late = widen_four<CACHE_FORMAT>(bytes.y);
  const auto scaled = [&](u32 pair) {
    return pack_pair<INPUT_FORMAT>(factor * widen(pair, Format::float16), factor * widen(pair >> 16, Format::float16));
  };
  if (8 * vec8 >= pool.row_bytes) return;
  to[row * (pool.row_bytes / 8) + vec8] = {scaled(early.x), scaled(early.y), scaled(late.x), scaled(late.y)};
}

// Returns the factors for a key and its value, and leaves in `scales` what attention/wide_kv.cuh says.
DEVICE float2 fold(float2& scales, float score_scale) {
  const float2 factors{__uint_as_float(__float_as_uint(scales.x) & 0xfff00000), scales.y};
  const float residual = fabsf(factors.x) < 0x1p-126f ? 1 : scales.x / factors.x;
  scales = {residual, residual * score_scale};
  return factors;
}

extern "C" __global__ __launch_bounds__(THREADS, CTAS_PER_SM) void headlong_widen_kv(
    const __grid_constant__ Arguments arguments) {
  __shared__ int first_keys[MAX_SEQUENCES], end_rows[MAX_SEQUENCES];
  const Cache& cache = arguments.problem.cache;
  const int last = arguments.problem.batch.sequences - 1;
  pdl_wait();
  share_out_rows(arguments, first_keys, end_rows);

  const int jobs = end_rows[last] * arguments.kv_heads.value * arguments.vec8s.value;
#pragma unroll 1
  for (int job = blockIdx.x * THREADS + threadIdx.x, index = 0; job < jobs; job += gridDim.x * THREADS) {
    const int head_row = arguments.vec8s.divide(job), vec8 = job - head_row * arguments.vec8s.value;
    const int row = arguments.kv_heads.divide(head_row), head = head_row - row * arguments.kv_heads.value;
#pragma unroll 1
    for (int high = last; end_rows[index] <= row;) {  // a binary search, once the row has left the sequence
      const int middle = (++index + high) / 2;
      end_rows[middle] <= row ? index = middle : high = middle;
    }
    const Slot slot = cache.locate(index, first_keys[index] + row - (index > 0 ? end_rows[index - 1] : 0));
    const uint2 key = load(cache.keys, slot, head, vec8), value = load(cache.values, slot, head, vec8);
    float2 scales{}, factors{1, 1};
    if (arguments.wide.scales != nullptr) {
      if (slot.exists())
        scales = {*cache.keys.dynamic_scales.at(slot, head), *cache.values.dynamic_scales.at(slot, head)};
      if (arguments.wide.folded) factors = fold(scales, arguments.problem.score.scale);
      if (vec8 == 0) arguments.wide.scales[head * arguments.wide.capacity + row] = scales;
    }
    store(arguments.keys, cache.keys, head_row, vec8, key, factors.x);
    store(arguments.values, cache.values, head_row, vec8, value, factors.y);
  }
}
