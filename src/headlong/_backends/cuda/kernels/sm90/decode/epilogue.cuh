// How the decode kernel's results reach the output.
#pragma once
#include "sm90/decode/mainloop.cuh"

DEVICE void store_quad(const Arguments& arguments, i64 index, float4 values) {
  void* out = arguments.problem.out;
  if (arguments.output_format == Format::float32) {
    static_cast<float4*>(out)[index / 4] = values;
  } else if (arguments.output_format == Format::float16) {
    static_cast<uint2*>(out)[index / 4] = {pack_pair<Format::float16>(values.x, values.y),
                                           pack_pair<Format::float16>(values.z, values.w)};
  } else {
    static_cast<uint2*>(out)[index / 4] = {pack_pair<Format::bfloat16>(values.x, values.y),
                                           pack_pair<Format::bfloat16>(values.z, values.w)};
  }
}

// Gives one head of one token a result that needs no keys. A whole warp calls it.
DEVICE void fill_row(const Arguments& arguments, int batch, int row, int head, float value, float lse) {
  const Problem& problem = arguments.problem;
#pragma unroll 1
  for (int column = 4 * lane_index(); column < problem.value_dim; column += 128) {
    store_quad(arguments, problem.out_index(batch, row, head) + column, {value, value, value, value});
  }
  if (problem.lse != nullptr && lane_index() == 0) *problem.lse_at(batch, row, head) = lse;
}

// The fewest quads for each thread that share a row out evenly among at most `threads`.
DEVICE constexpr int even_share(int quads, int threads) {
  int each = divide_up(quads, threads);
  while (quads % each != 0) each++;
  return each;
}

// Takes a piece's results from the warps' registers to the output. ROW_THREADS neighbours take the quads of a row in
// turn, so each thread works out the weights and the place of a single row.
class Merge {
 public:
  DEVICE Merge(const Arguments& arguments, const KvSplit& split, const Rows& rows)
      : arguments(arguments), split(split), rows(rows) {}

  DEVICE void across_warps(Shared& shared, const Attention& attention, int row_warp, int key_warp) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      if (8 * fragment >= rows.count) break;
      Consumers::sync();  // the buffers are free
      if (row_warp * WARP_ROWS < rows.count) {
        attention.hand_over(fragment, shared.outputs[row_warp][key_warp], shared.softmaxes[row_warp][key_warp]);
      }
      Consumers::sync();
      if (row >= rows.count || row / 8 % FRAGMENTS != fragment) continue;
      Own parts[KEY_WARPS];
#pragma unroll
      for (int warp = 0; warp < KEY_WARPS; warp++) {
        const float4* quads = reinterpret_cast<const float4*>(shared.outputs[row / WARP_ROWS][warp][row % 8]);
#pragma unroll
        for (int own = 0; own < OWN_QUADS; own++) parts[warp].values[own] = quads[quad(own)];
        parts[warp].softmax = shared.softmaxes[row / WARP_ROWS][warp][row % 8];
      }
      result = {};
      result.absorb(parts);
    }
  }

  // Pieces merge in groups of FAN_IN, and then the groups do, each time in whichever block finishes last. False in the
  // others.
  DEVICE bool across_ctas(const MergePlace& place_in_merge) {
    const int width = arguments.stream_k.width, first_slot = place_in_merge.first_slot;
    u32* counters = arguments.workspace.counters->banks + place_in_merge.first_counter;
#pragma unroll 1
    for (int number = place_in_merge.number, count = place_in_merge.count, stride = width; count > 1;
         stride *= FAN_IN) {
      const int group = number / FAN_IN, members = min(count - group * FAN_IN, FAN_IN);
      if (members > 1) {
        if (stride > width) Consumers::sync();  // this slot was one of those just read
        if (row < rows.count) save(first_slot + number * stride);
        // A block counts in all its pieces of a group at once, with the last of them.
        if (stride == width && number < min(place_in_merge.own_last, (group + 1) * FAN_IN - 1)) return false;
        const int own = stride == width ? number + 1 - max(place_in_merge.own_first, group * FAN_IN) : 1;
        if (!Consumers::arrives_last(counters + (stride == width ? group : MergeCounters::SET - 1), own, members))
          return false;
        if (row < rows.count) take_slots(first_slot + group * FAN_IN * stride, stride, members);
      }
      number = group;
      count = divide_up(count, FAN_IN);
    }
    return true;
  }

  DEVICE void store() const {
    if (row >= rows.count) return;
    const Problem& problem = arguments.problem;
    const float value_scale = problem.value_scale * problem.cache.values.scale(split.index, rows.kv_head);
    const Place place = rows.place(problem, row);
    const int batch = batch_index(split), token = split.sequence.first_query + place.token;
    RowSum total(result.softmax.row_max, result.softmax.sum);
    if (problem.score.has_sinks()) total.add_sink(problem.score.sink(place.head));
    // One after the other, since with a tiny scale the product of the two would underflow.
    const float factor = total.factor, scale = total.total == 0 ? 0 : value_scale;
    const auto finish = [&](float sum) { return Mma::NARROW ? sum * factor * scale : sum * factor; };
    const i64 start = problem.out_index(batch, token, place.head);
#pragma unroll
    for (int own = 0; own < OWN_QUADS; own++) {
      if (4 * quad(own) >= problem.value_dim) break;
      const float4 sums = result.values[own];
      store_quad(arguments, start + 4 * quad(own), {finish(sums.x), finish(sums.y), finish(sums.z), finish(sums.w)});
    }
    if (problem.lse != nullptr && quad(0) == 0) *problem.lse_at(batch, token, place.head) = total.lse * LN_2;
  }

 private:
  static constexpr int QUADS = VALUE_DIM / 4;
  static constexpr int OWN_QUADS = even_share(QUADS, CONSUMER_THREADS / TILE_ROWS), ROW_THREADS = QUADS / OWN_QUADS;
  using Consumers = NamedBarrier<CONSUMER_THREADS>;
  using Own = Partial<OWN_QUADS>;

  const Arguments& arguments;
  const KvSplit& split;
  const Rows& rows;
  // The piece's sign is 0. It stops the addresses of many quads from being held in registers through all pieces.
  const u32 thread = threadIdx.x + (OWN_QUADS > 4 ? split.index >> 31 : 0);
  const int row = thread / ROW_THREADS;
  Own result;

  DEVICE int quad(int own) const { return thread % ROW_THREADS + own * ROW_THREADS; }

  DEVICE void save(int slot) const {
    const Workspace& workspace = arguments.workspace;
    const int line = slot * workspace.rows + row;
    float4* first = workspace.values + (line * QUADS + quad(0));
#pragma unroll
    for (int own = 0; own < OWN_QUADS; own++) __stcg(first + own * ROW_THREADS, result.values[own]);
    if (quad(0) == 0) __stcg(workspace.softmaxes + line, make_float2(result.softmax.row_max, result.softmax.sum));
  }

  DEVICE Own load(int slot) const {
    const Workspace& workspace = arguments.workspace;
    const int line = slot * workspace.rows + row;
    const float2 softmax = __ldcg(workspace.softmaxes + line);
    const float4* first = workspace.values + (line * QUADS + quad(0));
    Own part{{}, {softmax.x, softmax.y}};
#pragma unroll
    for (int own = 0; own < OWN_QUADS; own++) part.values[own] = __ldcg(first + own * ROW_THREADS);
    return part;
  }

  // Has as many loads in flight at once as registers allow, since each round trip is a twentieth of a short call.
  DEVICE void take_slots(int first, int stride, int members) {
    constexpr int BATCH = FAN_IN / OWN_QUADS;
    result = {};
#pragma unroll 1
    for (int done = 0; done < members; done += BATCH) {
      Own parts[BATCH];
#pragma unroll
      for (int part = 0; part < BATCH; part++) {  // past the end, the last slot again with no weight
        parts[part] = load(first + min(done + part, members - 1) * stride);
        if (done + part >= members) parts[part].softmax.row_max = -infinity();
      }
      result.absorb(parts);
    }
  }
};
