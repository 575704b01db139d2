// The backward epilogue. Consumers put an accumulator tile in a `StoreBuffer`, and a store warp takes it from there.
#pragma once
#include "sm90/backward/dq.cuh"
#include "sm90/backward/loaders.cuh"

// A work tile that has all the terms of its dK and dV only rounds them, so two of their panels share a buffer.
constexpr bool MAY_PAIR_PANELS = !FP32_GRADIENTS && DKV_COLUMNS == PANEL_COLUMNS;

DEVICE bool pairs_panels(const Problem& problem, const WorkTile& work) {
  return MAY_PAIR_PANELS && work.heads == problem.group.value && work.q_splits == 1;
}

class Epilogue {
 public:
  DEVICE Epilogue(const Arguments& arguments, Shared& shared, u32 warp)
      : arguments(arguments), problem(arguments.problem), shared(shared), warp(warp) {}

  // Whether this warpgroup has a part of the next dQ. If not, it calls `skip_dq` for `stage_dq`.
  DEVICE bool has_dq() const { return !ALTERNATES_DQ || number % 2 == warp / 4; }
  DEVICE void skip_dq() const { wait_for_arguments(); }

  DEVICE void stage_dq(Dq& dq) {
    const EpilogueArguments& epilogue = wait_for_arguments();
    const bool last = warp_uniform(epilogue.last);
    // The sign of the rows is 0. It stops the offsets from being held in registers through all the steps.
    const u32 thread = threadIdx.x + (epilogue.rows >> 31);
    const auto first = dq.first.place(warp, thread);
    const auto second = dq.second.place(warp, thread);
    const bool has_first = dq.first.is_live(warp), has_second = dq.second.is_live(warp);
    if (__builtin_expect(!last, true)) {
      if (has_first) stage_sums(buffer().dq_sums, first, dq.first.values);
      if (has_second) stage_sums(buffer().dq_sums, second, dq.second.values);
      return;
    }
    if (warp_uniform(epilogue.earlier != nullptr)) {
      if (has_first) add_sums<false>(buffer().dq_sums, first, dq.first.values);
      if (has_second) add_sums<false>(buffer().dq_sums, second, dq.second.values);
      if constexpr (!FP32_GRADIENTS) wait_for_other_readers();
    }
    if (has_first) finish_dq(epilogue, first, dq.first.values);
    if (has_second) finish_dq(epilogue, second, dq.second.values);
  }

  // Passes the buffer to its store warp, once this warp has fenced the async proxy.
  DEVICE void submit() { shared.staged[number++ % STORE_WARPS].arrive(); }

  // Stages the panels of dK or dV from PANEL on, where panel 0 is number FIRST of `dkv_tile`. `columns` is the head dim
  // without its padding.
  template <bool PAIRED, int FIRST, int PANEL = 0, int SIZE>
  DEVICE void stage_dkv(const float (&gradient)[SIZE], int columns, float factor) {
    constexpr int LEFT = SIZE - PANEL * PANEL_COLUMNS / 2, OWN = LEFT < 32 ? LEFT : 32;
    constexpr int SLOT = PAIRED ? (FIRST + PANEL - FIRST_PANEL) % 2 : 0;
    float part[OWN];
#pragma unroll
    for (int index = 0; index < OWN; index++) part[index] = gradient[PANEL * PANEL_COLUMNS / 2 + index];
    const EpilogueArguments& epilogue = SLOT == 0 ? wait_for_arguments() : next_arguments();
    const u32 group = threadIdx.x / 32 - 4;
    const RowsPlace place{group * KEY_GROUP_FLOATS / 4 + lane_index(), int(group * KEY_GROUP)};
    if (!PAIRED && !warp_uniform(epilogue.last)) {
      stage_sums(buffer().dkv_sums, place, part);
    } else {
      if (!PAIRED && epilogue.earlier != nullptr) add_sums<true>(epilogue.earlier, place, part);
#pragma unroll
      for (float& value : part) value *= factor;
      if constexpr (FP32_GRADIENTS) {
        place.store(epilogue.fp32_row + PANEL * PANEL_COLUMNS, i64{problem.group.divide(problem.heads)} * columns,
                    epilogue.rows, columns - PANEL * PANEL_COLUMNS, part);
      } else {
        place.round(buffer().panels[SLOT], part);
      }
    }
    if constexpr (!PAIRED || SLOT == 1 || FIRST + PANEL == END_PANEL - 1) {
      fence_async_proxy_as_warp();
      submit();
    }
    if constexpr (LEFT > OWN) stage_dkv<PAIRED, FIRST, PANEL + 1>(gradient, columns, factor);
  }

 private:
  const Arguments& arguments;
  const Problem& problem;
  Shared& shared;
  const u32 warp;  // among the consumers
  u32 number = 0;

  DEVICE StoreBuffer& buffer() const { return shared.store_buffers[number % STORE_BUFFERS]; }
  DEVICE const EpilogueArguments& next_arguments() const { return shared.epilogue_arguments[number % STORE_WARPS]; }

  DEVICE const EpilogueArguments& wait_for_arguments() const {
    shared.arguments_ready[number % STORE_WARPS].wait(number / STORE_WARPS % 2);
    return next_arguments();
  }

  // A rounded dQ is about to overwrite the fetched sums.
  DEVICE void wait_for_other_readers() const {
    if constexpr (ALTERNATES_DQ) {
      warp < 4 ? named_barrier_sync<1, 128>() : named_barrier_sync<2, 128>();
    } else {
      named_barrier_sync<1, 256>();
    }
  }

  template <class Place, int SIZE>
  static DEVICE void stage_sums(float4* tile, Place place, const float (&values)[SIZE]) {
    float4* first = tile + place.offset;
#pragma unroll
    for (int index = 0; index < SIZE; index += 4) {
      first[index / 4 * Place::STRIDE] =
          make_float4(values[index], values[index + 1], values[index + 2], values[index + 3]);
    }
  }

  // Past the tile's rows this reads what the buffer held before, a neighbour's sums or the scratch's padding, into rows
  // that are not stored.
  template <bool GLOBAL, class Place, int SIZE>
  static DEVICE void add_sums(const float4* tile, Place place, float (&values)[SIZE]) {
    const float4* first = tile + place.offset;
#pragma unroll
    for (int index = 0; index < SIZE; index += 4) {
      const float4* from = first + index / 4 * Place::STRIDE;
      const float4 sums = GLOBAL ? __ldcg(from) : *from;
      values[index] += sums.x, values[index + 1] += sums.y, values[index + 2] += sums.z, values[index + 3] += sums.w;
    }
  }

  template <class Place, int SIZE>
  DEVICE void finish_dq(const EpilogueArguments& epilogue, Place place, float (&values)[SIZE]) const {
#pragma unroll
    for (float& value : values) value *= arguments.scale;
    if constexpr (FP32_GRADIENTS) {
      place.store(epilogue.fp32_row, i64{problem.heads} * problem.head_dim, epilogue.rows, problem.head_dim, values);
    } else {
      place.round(buffer().dq, values);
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
  int panel;  // as in `dkv_tile`, and the first of any pair; or -1 for dQ

  DEVICE StoreDescriptor(const Arguments& arguments, const WorkTile& work, int index) {
    if (WANTS_DQ_DK && index < work.steps) {
      const Step step(work, index, Step::visit_of(work, index));
      const bool in_order = LISTED ? arguments.deterministic : arguments.schedule.stagger == 0;
      acc_tile = dq_tile(arguments.dq_accumulator, arguments.problem, arguments.elementwise->map, in_order, work, step);
      row = work.live.query_row + step.first_query, rows = step.queries, head = step.head;
      panel = -1;
    } else {
      panel = FIRST_PANEL + (index - WANTS_DQ_DK * work.steps) * (1 + pairs_panels(arguments.problem, work));
      acc_tile = dkv_tile(arguments.dkv_accumulator, arguments.problem, work, panel);
      row = work.live.key_row + work.first_key(), rows = work.keys, head = work.kv_head;
    }
  }

  DEVICE void store_rounded(const Arguments& arguments, const StoreBuffer& buffer, const WorkTile& work) const {
    if (WANTS_DQ_DK && panel < 0) {
      return arguments.dq.store(buffer.dq, bounded_rows(TILE_QUERIES, row, rows, head, work.batch));
    }
    const auto store_panel = [&](int slot) {
      const bool values = !WANTS_DQ_DK || panel + slot < VALUE_PANELS;
      const TensorMap& map = values ? arguments.dv : arguments.dk;
      map.store(buffer.panels[slot], bounded_rows(TILE_KEYS, row, rows, head, work.batch),
                panel + slot - (values ? 0 : VALUE_PANELS));
    };
    store_panel(0);
    if (pairs_panels(arguments.problem, work) && panel + 1 < END_PANEL) store_panel(MAY_PAIR_PANELS);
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
DEVICE void store_tile(const Arguments& arguments, Shared& shared, StoreDescriptor& descriptor, bool owns,
                       const WorkTile& work, u32 self, u32 number) {
  AccumulatorTile& acc_tile = descriptor.acc_tile;
  StoreBuffer& buffer = shared.store_buffers[self % STORE_BUFFERS];
  if (owns) {
    if (MAY_TAKE_PLACES && acc_tile.contributors > 0) {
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
        descriptor.rows, FP32_GRADIENTS ? descriptor.first_fp32_row(arguments, work.batch) : nullptr};
    if (WANTS_DQ_DK && descriptor.panel < 0 && acc_tile.last && acc_tile.before > 0) {
      acc_tile.fetch(&buffer, shared.arguments_ready[self]);
    } else {
      shared.arguments_ready[self].arrive();
    }
    if (!acc_tile.last) acc_tile.wait_to_send(arguments.deterministic);
  }
  __syncwarp();
  shared.staged[self].wait(number / STORE_WARPS % 2);
  if (owns) {
    if (!acc_tile.last) {
      acc_tile.send(&buffer);
    } else if (!FP32_GRADIENTS) {
      descriptor.store_rounded(arguments, buffer, work);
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
    constexpr int PANELS = END_PANEL - FIRST_PANEL;
    const int dkv_tiles = work.steps_left > 0                     ? 0
                          : pairs_panels(arguments.problem, work) ? divide_up(PANELS, 2)
                                                                  : PANELS;
    const int acc_tiles = WANTS_DQ_DK * work.steps + dkv_tiles;
#pragma unroll 1
    for (int index = (acc_tiles_before ^ self) % STORE_WARPS; index < acc_tiles;) {
      const int own = index + STORE_WARPS * lane_index();
      StoreDescriptor descriptor(arguments, work, own);
#pragma unroll 1
      for (const int end = min(index + 32 * STORE_WARPS, acc_tiles); index < end; index += STORE_WARPS) {
        store_tile(arguments, shared, descriptor, index == own, work, self, acc_tiles_before + index);
      }
    }
    acc_tiles_before += acc_tiles;
    shared.work_pipeline.release(tile);
  }
}
