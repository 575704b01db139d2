// Merges the KV splits of the forward kernel that ran before it, in a fixed order. It ends at once if there were none.
//
// A warp takes some vec4s of one row. If there are few rows, it takes fewer vec4s, and its lanes share out the splits.
#include "attention/kv_splits.cuh"
#include "attention/partials.cuh"
#include "attention/problem.cuh"
#include "attention/scheduler.cuh"
#include "attention/softmax.cuh"

struct Arguments {
  Problem problem;
  KvSplits splits;
  int heads_per_tile, tokens_per_tile, slices;  // as in the forward kernel's `Schedule`
  Format input_format, value_format;            // that chose P's shift
  Format output_format;
  int packed;
};

using Own = Partial<1>;

// Of `count` results that lie `stride` rows apart from row `first` on, merges number `part` and each `parts`'th after.
DEVICE Own merge_slots(const Arguments& arguments, int first, int stride, int count, int vec4, int part, int parts) {
  constexpr int BATCH = 6;  // loads in flight
  const float4* values = reinterpret_cast<const float4*>(arguments.splits.values) + vec4;
  Own result;
#pragma unroll 1
  for (int done = part; done < count; done += BATCH * parts) {
    Own batch[BATCH];
#pragma unroll
    for (int ahead = 0; ahead < BATCH; ahead++) {
      if (done + ahead * parts >= count) continue;
      const int row = first + (done + ahead * parts) * stride;
      const float2 softmax = __ldcg(arguments.splits.softmaxes + row);
      batch[ahead] = {{__ldcg(values + row * (arguments.problem.value_dim / 4))}, {softmax.x, softmax.y}};
    }
    result.merge(batch);
  }
  return result;
}

DEVICE Own of_lane_across(const Own& own, int distance) {
  const auto across = [&](float value) { return __shfl_xor_sync(ALL_LANES, value, distance); };
  const float4 values = own.values[0];
  return {{{across(values.x), across(values.y), across(values.z), across(values.w)}},
          {across(own.softmax.row_max), across(own.softmax.sum)}};
}

DEVICE void store(const Arguments& arguments, const SplitSequence& sequence, Place place, int vec4, const Own& result) {
  const Problem& problem = arguments.problem;
  const int batch = arguments.packed ? 0 : sequence.index, token = sequence.first_query + place.token;
  RowSum row_sum(result.softmax.row_max, result.softmax.sum);
  if (problem.score.has_sinks()) row_sum.add_sink(problem.score.sink(place.head));
  const float factor = row_sum.factor * power_of_two(-p_exponent(arguments.input_format, arguments.value_format));
  const float value_scale =
      problem.value_scale * problem.cache.values.scale(sequence.index, problem.group.divide(place.head));
  const auto finish = [&](float sum) { return sum * factor * (row_sum.sum == 0 ? 0 : value_scale); };
  const float4 sums = result.values[0];
  store_vec4(problem.out, arguments.output_format, problem.out_index(batch, token, place.head) + 4 * vec4,
             {finish(sums.x), finish(sums.y), finish(sums.z), finish(sums.w)});
  if (problem.lse != nullptr && vec4 == 0) *problem.lse_at(batch, token, place.head) = row_sum.lse * LN_2;
}

extern "C" __global__ __launch_bounds__(THREADS, CTAS_PER_SM) void headlong_merge_splits(
    const __grid_constant__ Arguments arguments) {
  const Problem& problem = arguments.problem;
  const SplitList& list = *arguments.splits.list;
  prefetch_parameters<sizeof(Arguments)>(&arguments);
  pdl_wait();
  const u32 rows = list.tokens * problem.heads, warps = gridDim.x * (THREADS / 32);
  const int listed = list.count, vec4s = problem.value_dim / 4;
  int shift = 5;  // a warp takes 2^shift vec4s, and a row has `panels` of those
  const auto panels_at = [&](int shift) -> u32 { return (vec4s - 1 >> shift) + 1; };
  while (shift > 2 && (panels_at(shift - 1) == 1 || rows * panels_at(shift - 1) <= warps)) shift--;
  const u32 panels = panels_at(shift);

  // Neighbouring warps go to different SMs, in case there is little to do.
#pragma unroll 1
  for (u32 job = threadIdx.x / 32 * gridDim.x + blockIdx.x; job < rows * panels; job += warps) {
    const int number = job / panels / problem.heads, head = job / panels % problem.heads;
    const auto is_before = [&](int entry) { return list.sequences[entry].first_token <= number; };
    const SplitSequence sequence = list.sequences[last_that(0, listed, is_before)];
    const int token = number - sequence.first_token, vec4 = (job % panels << shift) + (lane_index() & (1 << shift) - 1);

    // Q tiles count back from the last token.
    const u32 slice = u32(head) / arguments.heads_per_tile;
    const int tiles = sequence.tiles(arguments.tokens_per_tile), tokens_per_tile = sequence.tokens_per_tile(tiles);
    const int tile = u32(sequence.queries - 1 - token) / tokens_per_tile;
    const int first_token = max(sequence.queries - (tile + 1) * tokens_per_tile, 0);
    const int row = (token - first_token - slice) * arguments.heads_per_tile + head;
    Own result = merge_slots(arguments, (sequence.first_slot + slice * tiles + tile) * arguments.splits.rows + row,
                             arguments.slices * tiles * arguments.splits.rows, sequence.splits, min(vec4, vec4s - 1),
                             lane_index() >> shift, 32 >> shift);
#pragma unroll 1
    for (int distance = 1 << shift; distance < 32; distance *= 2) {
      const Own other[1] = {of_lane_across(result, distance)};
      result.merge(other);
    }
    if (lane_index() >> shift == 0 && vec4 < vec4s) store(arguments, sequence, {token, head}, vec4, result);
  }
}
