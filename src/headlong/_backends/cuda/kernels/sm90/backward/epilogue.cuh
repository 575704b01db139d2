// The consumers' side of a piece: from the accumulators to a slot, as the courier's grant says.
#pragma once
#include "sm90/backward/loaders.cuh"
#include "ptx/store.cuh"

// dq is worked out transposed, so its rows are head dims, which come in panels of 64, and its columns are queries. The
// warpgroups share the panels; of an odd number, the second's last is a dummy. They share the queries of a single one.
constexpr int OWN_PANELS = (HEAD_PANELS + 1) / 2, OWN_QUERIES = HEAD_PANELS == 1 ? TILE_QUERIES / 2 : TILE_QUERIES;
using QueryGradient = float[OWN_PANELS][OWN_QUERIES / 2];

DEVICE int first_own_panel(int warpgroup) { return HEAD_PANELS == 1 ? 0 : warpgroup * OWN_PANELS; }
DEVICE int first_own_query(int warpgroup) { return HEAD_PANELS == 1 ? warpgroup * OWN_QUERIES : 0; }

class Epilogue {
 public:
  DEVICE Epilogue(const Arguments& arguments, Shared& shared, int warpgroup)
      : arguments(arguments), problem(arguments.problem), shared(shared), warpgroup(warpgroup) {}

  DEVICE void stage_queries(QueryGradient& dq) {
    const EpilogueArguments& epilogue = await_arguments();
    const bool last = warp_uniform(epilogue.last);
    // The sign of the rows is 0. It stops the places from being held in registers through all the steps.
    const u32 thread = threadIdx.x + (epilogue.rows >> 31);
#pragma unroll
    for (int own = 0; own < OWN_PANELS; own++) {
      const int panel = first_own_panel(warpgroup) + own;
      if (HEAD_PANELS > 1 && HEAD_PANELS % 2 == 1 && panel == HEAD_PANELS) break;
      // Four numbers of each thread of each panel make a group of queries.
      constexpr int STRIDE = QUERY_GROUP_FLOATS / 4;
      const int place = first_own_query(warpgroup) / QUERY_GROUP * STRIDE + panel * 128 + thread % 128;
      if (__builtin_expect(!last, true)) {
        stage_sums<STRIDE>(buffer().query_sums + place, dq[own]);
      } else {
        finish_sums<STRIDE>(epilogue, place, dq[own], arguments.scale);
        WIDE_GRADIENTS ? store_queries(epilogue, panel, dq[own]) : round_queries(panel, dq[own]);
      }
    }
  }

  // Once the warp has published what it staged.
  DEVICE void hand_over() { shared.staged[number++ % STORE_WARPS].arrive(); }

  // All the panels of dk or dv from PANEL on. `columns` is the head dim without its padding.
  template <int PANEL = 0, int SIZE>
  DEVICE void store_keys(const float (&gradient)[SIZE], int columns, float factor) {
    constexpr int LEFT = SIZE - PANEL * PANEL_COLUMNS / 2, OWN = LEFT < 32 ? LEFT : 32;
    float part[OWN];
#pragma unroll
    for (int index = 0; index < OWN; index++) part[index] = gradient[PANEL * PANEL_COLUMNS / 2 + index];
    const EpilogueArguments& epilogue = await_arguments();
    const int warp = threadIdx.x / 32 - 4, place = warp * KEY_GROUP_FLOATS / 4 + lane_index();
    if (!warp_uniform(epilogue.last)) {
      stage_sums<32>(buffer().key_sums + place, part);
    } else {
      finish_sums<32>(epilogue, place, part, factor);
      if constexpr (WIDE_GRADIENTS) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const i64 row = 16 * warp + 8 * half + lane_index() / 4;
          store_wide_row(epilogue.wide + row * problem.group.divide(problem.heads) * columns + PANEL * PANEL_COLUMNS,
                         row < epilogue.rows ? columns - PANEL * PANEL_COLUMNS : 0, part, half, 1);
        }
      } else {
        stage_rows<INPUT_FORMAT>(reinterpret_cast<SharedTile<TILE_KEYS, 2 * OWN>&>(buffer().panel), 16 * warp, part,
                                 {1, 1});
      }
    }
    fence_async_proxy_as_warp();
    hand_over();
    if constexpr (LEFT > OWN) store_keys<PANEL + 1>(gradient, columns, factor);
  }

 private:
  const Arguments& arguments;
  const Problem& problem;
  Shared& shared;
  const int warpgroup;
  u32 number = 0;

  DEVICE StoreBuffer& buffer() const { return shared.store_buffers[number % STORE_BUFFERS]; }

  DEVICE const EpilogueArguments& await_arguments() const {
    shared.arguments_ready[number % STORE_WARPS].wait(number / STORE_WARPS % 2);
    return shared.epilogue_arguments[number % STORE_WARPS];
  }

  template <int STRIDE, int SIZE>
  static DEVICE void stage_sums(float4* to, const float (&values)[SIZE]) {
#pragma unroll
    for (int index = 0; index < SIZE; index += 4) {
      to[index / 4 * STRIDE] = make_float4(values[index], values[index + 1], values[index + 2], values[index + 3]);
    }
  }

  // Past the piece's rows this reads a neighbour's sums, or the scratch's padding, into rows that are not stored.
  template <int STRIDE, int SIZE>
  static DEVICE void finish_sums(const EpilogueArguments& epilogue, int place, float (&values)[SIZE], float factor) {
    const float4* earlier = epilogue.earlier;
#pragma unroll
    for (int index = 0; index < SIZE; index += 4) {
      const float4 sums = earlier == nullptr ? float4{} : __ldcg(earlier + place + index / 4 * STRIDE);
      values[index] = (values[index] + sums.x) * factor;
      values[index + 1] = (values[index + 1] + sums.y) * factor;
      values[index + 2] = (values[index + 2] + sums.z) * factor;
      values[index + 3] = (values[index + 3] + sums.w) * factor;
    }
  }

  DEVICE void round_queries(int panel, const float (&values)[OWN_QUERIES / 2]) const {
    u32 pairs[OWN_QUERIES / 4];
    round_pairs<INPUT_FORMAT>(values, pairs);
    stage_transposed(buffer().dq, first_own_query(warpgroup), panel * PANEL_COLUMNS + threadIdx.x / 32 % 4 * 16, pairs);
  }

  // Eight lanes fill a 32-byte sector.
  DEVICE void store_queries(const EpilogueArguments& epilogue, int panel,
                            const float (&values)[OWN_QUERIES / 2]) const {
    const int first_query = first_own_query(warpgroup) + lane_index() % 4 * 2;
    const int first_column = panel * PANEL_COLUMNS + threadIdx.x / 32 % 4 * 16 + lane_index() / 4;
    const i64 stride = static_cast<i64>(problem.heads) * problem.head_dim;
    float* first = epilogue.wide + first_query * stride + first_column;
    const int queries = epilogue.rows - first_query, columns = problem.head_dim - first_column;
#pragma unroll
    for (int index = 0; index < OWN_QUERIES / 2; index++) {
      const int query = column_offset(index), column = 8 * row_half(index);
      store_if(query < queries && column < columns, first + query * stride + column, values[index]);
    }
  }
};

// The backward kernel's couriers: two warps that take alternate pieces from the consumers to global memory. Waiting for
// a turn, sending a piece and passing the turn on take longer than a step, which is why one would not do.
//
// A ticket's pieces are dq for each step, then after its last segment the panels of dv and those of dk.

// A piece, and where it goes if this ticket is the last to add to it.
struct StoreDescriptor {
  AccumulatorTile acc_tile;
  int row, rows, head;
  int panel;  // as in `dkv_tile`, or -1 for dq

  DEVICE StoreDescriptor(const Arguments& arguments, const WorkTile& work, int index) {
    if (WANTS_DQ_DK && index < work.steps) {
      const Step step(work, index);
      acc_tile = dq_tile(arguments.dq_accumulator, arguments.problem, work, step);
      row = work.live.query_row + step.first_query, rows = step.queries, head = step.head;
      panel = -1;
    } else {
      panel = FIRST_PANEL + index - WANTS_DQ_DK * work.steps;
      acc_tile = dkv_tile(arguments.dkv_accumulator, arguments.problem, work, panel);
      row = work.live.key_row + work.first_key(), rows = work.keys, head = work.kv_head;
    }
  }

  DEVICE void store_rounded(const Arguments& arguments, const StoreBuffer& buffer, int batch) const {
    const bool values = panel < VALUE_PANELS;
    if (WANTS_DQ_DK && panel < 0) {
      arguments.dq.store(buffer.dq, bounded_rows(TILE_QUERIES, row, rows, head, batch));
    } else {
      const TensorMap& map = values ? arguments.dv : arguments.dk;
      map.store(buffer.panel, bounded_rows(TILE_KEYS, row, rows, head, batch), values ? panel : panel - VALUE_PANELS);
    }
  }

  DEVICE float* first_wide_row(const Arguments& arguments, i64 batch) const {
    const Problem& problem = arguments.problem;
    if (WANTS_DQ_DK && panel < 0) {
      return arguments.wide_dq + ((batch * problem.batch.query_rows + row) * problem.heads + head) * problem.head_dim;
    }
    const i64 line = (batch * problem.batch.key_rows + row) * problem.group.divide(problem.heads) + head;
    return panel < VALUE_PANELS ? arguments.wide_dv + line * problem.value_dim
                                : arguments.wide_dk + line * problem.head_dim;
  }
};

// The lane that `owns` the parcel takes the block's number'th piece all the way. All the lanes wait for the consumers:
// the next owner reuses the grant and the slot, and racecheck follows only a thread's own waits.
DEVICE void store_tile(const Arguments& arguments, Shared& shared, const StoreDescriptor& descriptor, bool owns,
                       int batch, u32 number) {
  const AccumulatorTile& acc_tile = descriptor.acc_tile;
  const u32 self = number % STORE_WARPS;
  if (owns) {
    if (acc_tile.last) acc_tile.await_semaphore(true);  // the consumers will read the sum
    if (STORE_BUFFERS == 1) shared.buffer_free.wait(number % 2 ^ 1);
    shared.epilogue_arguments[self] = {
        acc_tile.last && acc_tile.before > 0 ? reinterpret_cast<const float4*>(acc_tile.sums) : nullptr, acc_tile.last,
        descriptor.rows, WIDE_GRADIENTS ? descriptor.first_wide_row(arguments, batch) : nullptr};
    shared.arguments_ready[self].arrive();
    if (!acc_tile.last) acc_tile.await_semaphore_to_send(arguments.ordered);
  }
  __syncwarp();
  shared.staged[self].wait(number / STORE_WARPS % 2);
  if (owns) {
    const StoreBuffer& buffer = shared.store_buffers[number % STORE_BUFFERS];
    if (!acc_tile.last) {
      acc_tile.send(&buffer);
    } else if (!WIDE_GRADIENTS) {
      descriptor.store_rounded(arguments, buffer, batch);
    }
    if (STORE_BUFFERS == 1) shared.buffer_free.arrive();
    if (!acc_tile.last) acc_tile.release_semaphore();
  }
  __syncwarp();
}

// Warps 2 and 3. The lanes work out 32 parcels at once, which keeps that arithmetic out of the consumers' way, and then
// carry them one after another.
DEVICE void run_store_warp(const Arguments& arguments, Shared& shared, int self) {
  for (u32 count = 0, tiles_before = 0;; count++) {
    const WorkTile& work = await_work(shared, count);
    if (work.steps == 0) return;
    const int acc_tiles = WANTS_DQ_DK * work.steps + (work.steps_left == 0 ? END_PANEL - FIRST_PANEL : 0);
#pragma unroll 1
    for (int index = (tiles_before ^ self) % STORE_WARPS; index < acc_tiles;) {
      const int own = index + STORE_WARPS * lane_index();
      const StoreDescriptor descriptor(arguments, work, own);
#pragma unroll 1
      for (const int end = min(index + 32 * STORE_WARPS, acc_tiles); index < end; index += STORE_WARPS) {
        store_tile(arguments, shared, descriptor, index == own, work.batch, tiles_before + index);
      }
    }
    tiles_before += acc_tiles;
    shared.work_pipeline.release(count);
  }
}
