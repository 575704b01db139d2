// How the decode kernel's results reach the output.
#pragma once
#include "decode/attention.cuh"
#include "totals.cuh"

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

// Takes a piece's results from the warps' registers to the output. They are dealt out to all the consumer threads as
// cells of one row and four columns.
class Merge {
 public:
  DEVICE Merge(const Arguments& arguments, const Piece& piece, const Rows& rows)
      : arguments(arguments), piece(piece), rows(rows) {}

  DEVICE void across_warps(Shared& shared, const Attention& attention, int row_warp, int key_warp) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      if (8 * fragment >= rows.count) break;
      Consumers::meet();  // the buffers are free
      if (row_warp * WARP_ROWS < rows.count) {
        attention.hand_over(fragment, shared.outputs[row_warp][key_warp], shared.weights[row_warp][key_warp]);
      }
      Consumers::meet();
#pragma unroll
      for (int index = fragment * FRAGMENT_CELLS; index < (fragment + 1) * FRAGMENT_CELLS; index++) {
        const Cell own = cell(index);
        if (!own.exists) continue;
        Partial parts[KEY_WARPS];
#pragma unroll
        for (int warp = 0; warp < KEY_WARPS; warp++) {
          const float* row = shared.outputs[own.row / WARP_ROWS][warp][own.row % 8];
          parts[warp] = {reinterpret_cast<const float4*>(row)[own.quad],
                         shared.weights[own.row / WARP_ROWS][warp][own.row % 8]};
        }
        cells[index].absorb(parts);
      }
    }
  }

  // Pieces merge in groups of FAN_IN, and then the groups do, each time in whichever block finishes last. False in the
  // others. A slice's slots and counters are those of its first worker, which has two sets: one for the single slice
  // that runs on into later workers, and one for those that it does all by itself, one after another.
  DEVICE bool across_blocks(const Cut& cut) {
    const Workspace& workspace = arguments.workspace;
    const int lanes = arguments.sharing.lanes;
    const int set = 2 * cut.first_worker + (cut.own_first == 0 && cut.own_last == cut.count - 1);
    const int first_slot = set * workspace.slots_per_set * lanes + blockIdx.x;
    u32* counters = workspace.counters + (set * lanes + blockIdx.x) * (FAN_IN + 1);
#pragma unroll 1
    for (int number = cut.number, count = cut.count, stride = lanes; count > 1; stride *= FAN_IN) {
      const int group = number / FAN_IN, members = min(count - group * FAN_IN, FAN_IN);
      if (members > 1) {
        if (stride > lanes) Consumers::meet();  // this slot was one of those just read
        for_each([&](Cell own, Partial& partial) {
          workspace.save(first_slot + number * stride, own.row, own.quad, partial);
        });
        // A block counts in all its pieces of a group at once, with the last of them.
        if (stride == lanes && number < min(cut.own_last, (group + 1) * FAN_IN - 1)) return false;
        const int own = stride == lanes ? number + 1 - max(cut.own_first, group * FAN_IN) : 1;
        if (!Consumers::arrives_last(counters + (stride == lanes ? group : FAN_IN), own, members)) return false;
        take_slots(first_slot + group * FAN_IN * stride, stride, members);
      }
      number = group;
      count = divide_up(count, FAN_IN);
    }
    return true;
  }

  DEVICE void store() {
    const Problem& problem = arguments.problem;
    const float value_scale = problem.value_scale * problem.cache.values.scale(piece.index, rows.kv_head);
    for_each([&](Cell own, Partial& partial) {
      const Place place = rows.place(problem, own.row);
      const int batch = batch_index(piece), row = piece.sequence.first_query + place.token;
      RowTotal total(partial.weight.reference, partial.weight.sum);
      if (problem.sinks.given()) total.add_sink(LOG2_E * problem.sinks.at(0, place.head));
      const float factor = total.total == 0 ? 0 : total.factor * value_scale;
      const float4 sums = partial.values;
      store_quad(arguments, problem.out_index(batch, row, place.head) + 4 * own.quad,
                 {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor});
      if (problem.lse != nullptr && own.quad == 0) *problem.lse_at(batch, row, place.head) = total.lse * LN_2;
    });
  }

 private:
  using Consumers = Team<CONSUMER_THREADS>;
  static constexpr int FAN_IN = 16, QUADS = VALUE_DIM / 4;
  static constexpr int FRAGMENT_CELLS = divide_up(ROW_WARPS * 8 * QUADS, CONSUMER_THREADS),
                       CELLS = FRAGMENTS * FRAGMENT_CELLS;

  struct Cell {
    int row, quad;
    bool exists;
  };

  const Arguments& arguments;
  const Piece& piece;
  const Rows& rows;
  Partial cells[CELLS];

  DEVICE Cell cell(int index) const {
    // The piece's sign is 0. It stops the addresses of many cells from being held in registers through all pieces.
    const u32 thread = threadIdx.x + (CELLS > 4 ? piece.index >> 31 : 0);
    const u32 number = index % FRAGMENT_CELLS * CONSUMER_THREADS + thread, line = number / QUADS;
    const int row = line / 8 * WARP_ROWS + index / FRAGMENT_CELLS * 8 + line % 8, quad = number % QUADS;
    return {row, quad, row < rows.count && quad < arguments.workspace.quads};
  }

  template <class Function>
  DEVICE void for_each(Function function) {
#pragma unroll
    for (int index = 0; index < CELLS; index++) {
      if (const Cell own = cell(index); own.exists) function(own, cells[index]);
    }
  }

  // Has as many loads in flight at once as registers allow, since each round trip is a twentieth of a short call.
  template <int FIRST_CELL = 0>
  DEVICE void take_slots(int first, int stride, int members) {
    constexpr int LEFT = CELLS - FIRST_CELL, COUNT = LEFT < 4 ? LEFT : CELLS > 8 ? 2 : 4;
    constexpr int BATCH = COUNT == 1 ? FAN_IN : 12 / COUNT;
    const Workspace& workspace = arguments.workspace;
    if (CELLS == 1 && !cell(0).exists) return;
    Workspace::Source sources[COUNT];
#pragma unroll
    for (int index = 0; index < COUNT; index++) {
      const Cell own = cell(FIRST_CELL + index);
      sources[index] = own.exists ? workspace.source(first, own.row, own.quad) : workspace.source(first, 0, 0);
      cells[FIRST_CELL + index] = {};
    }
#pragma unroll 1
    for (int done = 0; done < members; done += BATCH) {
      Partial parts[COUNT][BATCH];
#pragma unroll
      for (int part = 0; part < BATCH; part++) {
#pragma unroll
        for (int index = 0; index < COUNT; index++) {  // past the end, the last slot again with no weight
          parts[index][part] = workspace.load(sources[index], min(done + part, members - 1) * stride);
          if (done + part >= members) parts[index][part].weight.reference = -infinity();
        }
      }
#pragma unroll
      for (int index = 0; index < COUNT; index++) cells[FIRST_CELL + index].absorb(parts[index]);
    }
    if constexpr (FIRST_CELL + COUNT < CELLS) take_slots<FIRST_CELL + COUNT>(first, stride, members);
  }
};
