// The backward epilogue. Consumers put an accumulator tile in a `StoreBuffer`, and a store warp takes it from there.
#pragma once
#include "sm90/backward/loaders.cuh"
#include "ptx/store.cuh"

// dQ is computed transposed, so its rows are head dims, which come in panels of 64, and its columns are queries. The
// warpgroups share the panels; of an odd number, the second's last is a dummy. They share the queries of a single one.
constexpr int OWN_PANELS = (HEAD_PANELS + 1) / 2, OWN_QUERIES = HEAD_PANELS == 1 ? TILE_QUERIES / 2 : TILE_QUERIES;
using DqFragment = float[OWN_PANELS][OWN_QUERIES / 2];

DEVICE int first_own_panel(int warpgroup) { return HEAD_PANELS == 1 ? 0 : warpgroup * OWN_PANELS; }
DEVICE int first_own_query(int warpgroup) { return HEAD_PANELS == 1 ? warpgroup * OWN_QUERIES : 0; }

class Epilogue {
 public:
  DEVICE Epilogue(const Arguments& arguments, Shared& shared, int warpgroup)
      : arguments(arguments), problem(arguments.problem), shared(shared), warpgroup(warpgroup) {}

  DEVICE void stage_dq(DqFragment& dq) {
    const EpilogueArguments& epilogue = wait_for_arguments();
    const bool last = warp_uniform(epilogue.last);
    // The sign of the rows is 0. It stops the offsets from being held in registers through all the steps.
    const u32 thread = threadIdx.x + (epilogue.rows >> 31);
#pragma unroll
    for (int own = 0; own < OWN_PANELS; own++) {
      const int panel = first_own_panel(warpgroup) + own;
      if (HEAD_PANELS > 1 && HEAD_PANELS % 2 == 1 && panel == HEAD_PANELS) break;
      // Four numbers of each thread of each panel make a group of queries.
      constexpr int STRIDE = QUERY_GROUP_FLOATS / 4;
      const int offset = first_own_query(warpgroup) / QUERY_GROUP * STRIDE + panel * 128 + thread % 128;
      if (__builtin_expect(!last, true)) {
        stage_sums<STRIDE>(buffer().dq_sums + offset, dq[own]);
      } else {
        finish_sums<STRIDE>(epilogue, offset, dq[own], arguments.scale);
        FP32_GRADIENTS ? store_dq(epilogue, panel, dq[own]) : round_dq(panel, dq[own]);
      }
    }
  }

  // Passes the buffer to its store warp, once this warp has fenced the async proxy.
  DEVICE void submit() { shared.staged[number++ % STORE_WARPS].arrive(); }

  // Stages all the panels of dK or dV from PANEL on. `columns` is the head dim without its padding.
  template <int PANEL = 0, int SIZE>
  DEVICE void stage_dkv(const float (&gradient)[SIZE], int columns, float factor) {
    constexpr int LEFT = SIZE - PANEL * PANEL_COLUMNS / 2, OWN = LEFT < 32 ? LEFT : 32;
    float part[OWN];
#pragma unroll
    for (int index = 0; index < OWN; index++) part[index] = gradient[PANEL * PANEL_COLUMNS / 2 + index];
    const EpilogueArguments& epilogue = wait_for_arguments();
    const int warp = threadIdx.x / 32 - 4, offset = warp * KEY_GROUP_FLOATS / 4 + lane_index();
    if (!warp_uniform(epilogue.last)) {
      stage_sums<32>(buffer().dkv_sums + offset, part);
    } else {
      finish_sums<32>(epilogue, offset, part, factor);
      if constexpr (FP32_GRADIENTS) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const i64 row = 16 * warp + 8 * half + lane_index() / 4;
          store_fp32_row(
              epilogue.fp32_row + row * problem.group.divide(problem.heads) * columns + PANEL * PANEL_COLUMNS,
              row < epilogue.rows ? columns - PANEL * PANEL_COLUMNS : 0, part, half, 1);
        }
      } else {
        stage_rows<INPUT_FORMAT>(reinterpret_cast<SharedTile<TILE_KEYS, 2 * OWN>&>(buffer().panel), 16 * warp, part,
                                 {1, 1});
      }
    }
    fence_async_proxy_as_warp();
    submit();
    if constexpr (LEFT > OWN) stage_dkv<PANEL + 1>(gradient, columns, factor);
  }

 private:
  const Arguments& arguments;
  const Problem& problem;
  Shared& shared;
  const int warpgroup;
  u32 number = 0;

  DEVICE StoreBuffer& buffer() const { return shared.store_buffers[number % STORE_BUFFERS]; }

  DEVICE const EpilogueArguments& wait_for_arguments() const {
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

  // Past the tile's rows this reads a neighbour's sums, or the scratch's padding, into rows that are not stored.
  template <int STRIDE, int SIZE>
  static DEVICE void finish_sums(const EpilogueArguments& epilogue, int offset, float (&values)[SIZE], float factor) {
    const float4* earlier = epilogue.earlier;
#pragma unroll
    for (int index = 0; index < SIZE; index += 4) {
      const float4 sums = earlier == nullptr ? float4{} : __ldcg(earlier + offset + index / 4 * STRIDE);
      values[index] = (values[index] + sums.x) * factor;
      values[index + 1] = (values[index + 1] + sums.y) * factor;
      values[index + 2] = (values[index + 2] + sums.z) * factor;
      values[index + 3] = (values[index + 3] + sums.w) * factor;
    }
  }

  DEVICE void round_dq(int panel, const float (&values)[OWN_QUERIES / 2]) const {
    u32 pairs[OWN_QUERIES / 4];
    round_pairs<INPUT_FORMAT>(values, pairs);
    stage_transposed(buffer().dq, first_own_query(warpgroup), panel * PANEL_COLUMNS + threadIdx.x / 32 % 4 * 16, pairs);
  }

  // Eight lanes fill a 32-byte sector.
  DEVICE void store_dq(const EpilogueArguments& epilogue, int panel, const float (&values)[OWN_QUERIES / 2]) const {
    const int first_query = first_own_query(warpgroup) + lane_index() % 4 * 2;
    const int first_column = panel * PANEL_COLUMNS + threadIdx.x / 32 % 4 * 16 + lane_index() / 4;
    const i64 stride = static_cast<i64>(problem.heads) * problem.head_dim;
    float* first = epilogue.fp32_row + first_query * stride + first_column;
    const int queries = epilogue.rows - first_query, columns = problem.head_dim - first_column;
#pragma unroll
    for (int index = 0; index < OWN_QUERIES / 2; index++) {
      const int query = column_offset(index), column = 8 * row_half(index);
      store_if(query < queries && column < columns, first + query * stride + column, values[index]);
    }
  }
};

// The two store warps take alternate accumulator tiles to global memory. Waiting for a semaphore, sending a tile and
// releasing the semaphore take longer than a step, which is why one warp would not do.
//
// A work tile's accumulator tiles are dQ for each step, then after its last segment the panels of dV and those of dK.

// An accumulator tile, and where its gradient goes if this work tile is the last to add to it.
struct StoreDescriptor {
  AccumulatorTile acc_tile;
  int row, rows, head;
  int panel;  // as in `dkv_tile`, or -1 for dQ

  DEVICE StoreDescriptor(const Arguments& arguments, const WorkTile& work, int index) {
    if (WANTS_DQ_DK && index < work.steps) {
      const Step step(work, index, Step::visit_of(work, index));
      acc_tile = dq_tile(arguments.dq_accumulator, arguments.problem, arguments.elementwise->map,
                         arguments.deterministic, work, step);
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

  DEVICE float* first_fp32_row(const Arguments& arguments, i64 batch) const {
    const Problem& problem = arguments.problem;
    if (WANTS_DQ_DK && panel < 0) {
      return arguments.fp32_dq + ((batch * problem.batch.query_rows + row) * problem.heads + head) * problem.head_dim;
    }
    const i64 head_row = (batch * problem.batch.key_rows + row) * problem.group.divide(problem.heads) + head;
    return panel < VALUE_PANELS ? arguments.fp32_dv + head_row * problem.value_dim
                                : arguments.fp32_dk + head_row * problem.head_dim;
  }
};

// The lane that `owns` the descriptor stores the CTA's number'th accumulator tile. All lanes wait for the consumers:
// the next owner reuses the `EpilogueArguments` and the buffer, and racecheck follows only a thread's own waits.
DEVICE void store_tile(const Arguments& arguments, Shared& shared, StoreDescriptor& descriptor, bool owns, int batch,
                       u32 number) {
  AccumulatorTile& acc_tile = descriptor.acc_tile;
  const u32 self = number % STORE_WARPS;
  if (owns) {
    if (LISTED && acc_tile.contributors > 0) {
      // Only once the tile before has left the consumers, and any shared buffer. A place taken sooner would also keep
      // the last contributor waiting longer.
      shared.staged[(number - 1) % STORE_WARPS].wait((number - 1) / STORE_WARPS % 2);
      if (STORE_BUFFERS == 1) shared.buffer_free.wait(number % 2 ^ 1);
      acc_tile.take_place();
    }
    if (acc_tile.last) acc_tile.wait_for_semaphore(true);  // the consumers will read the sum
    if (STORE_BUFFERS == 1) shared.buffer_free.wait(number % 2 ^ 1);
    shared.epilogue_arguments[self] = {
        acc_tile.last && acc_tile.before > 0 ? reinterpret_cast<const float4*>(acc_tile.sums) : nullptr, acc_tile.last,
        descriptor.rows, FP32_GRADIENTS ? descriptor.first_fp32_row(arguments, batch) : nullptr};
    shared.arguments_ready[self].arrive();
    if (!acc_tile.last) acc_tile.wait_to_send(arguments.deterministic);
  }
  __syncwarp();
  shared.staged[self].wait(number / STORE_WARPS % 2);
  if (owns) {
    const StoreBuffer& buffer = shared.store_buffers[number % STORE_BUFFERS];
    if (!acc_tile.last) {
      acc_tile.send(&buffer);
    } else if (!FP32_GRADIENTS) {
      descriptor.store_rounded(arguments, buffer, batch);
    }
    if (STORE_BUFFERS == 1) shared.buffer_free.arrive();
    if (!acc_tile.last) acc_tile.release_semaphore();
  }
  __syncwarp();
}

// Warps 2 and 3. The lanes work out 32 descriptors at once, which keeps that arithmetic out of the consumers' way, and
// then store their tiles one after another.
DEVICE void run_store_warp(const Arguments& arguments, Shared& shared, int self) {
  for (u32 tile = 0, acc_tiles_before = 0;; tile++) {
    const WorkTile& work = wait_for_work(shared, tile);
    if (work.steps == 0) return;
    const int acc_tiles = WANTS_DQ_DK * work.steps + (work.steps_left == 0 ? END_PANEL - FIRST_PANEL : 0);
#pragma unroll 1
    for (int index = (acc_tiles_before ^ self) % STORE_WARPS; index < acc_tiles;) {
      const int own = index + STORE_WARPS * lane_index();
      StoreDescriptor descriptor(arguments, work, own);
#pragma unroll 1
      for (const int end = min(index + 32 * STORE_WARPS, acc_tiles); index < end; index += STORE_WARPS) {
        store_tile(arguments, shared, descriptor, index == own, work.batch, acc_tiles_before + index);
      }
    }
    acc_tiles_before += acc_tiles;
    shared.work_pipeline.release(tile);
  }
}
