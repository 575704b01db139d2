// Gradients that several work tiles add to: dQ across KV tiles, and dK and dV across slices of heads and Q splits.
//
// They leave the registers in accumulator tiles, each with a semaphore that counts the additions so far. The first CTA
// stores its tile to scratch in fp32, the next ones wait for that and reduce-add theirs by TMA, and the last waits for
// all, reads the sum back, adds its own, rounds and stores the gradient. So nothing is zeroed before or converted
// after. When `deterministic`, each waits for all before it, which makes the result deterministic.
//
// Under a sparse mask, a fixed order could keep a short work tile waiting for long ones. So unless `deterministic`,
// dQ's contributors get their places as they come, from the upper half of the semaphore. So do staggered ones.
//
// The scratch holds the numbers in the order of the threads' registers, one group of rows after another. A tile that
// ends early sends only the groups that it has.
#pragma once
#include "sm90/backward/scheduler.cuh"
#include "ptx/tma.cuh"

constexpr bool MAY_TAKE_PLACES = LISTED || MAY_STAGGER;
constexpr int HEAD_PANELS = (HEAD_DIM + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
constexpr int VALUE_PANELS = (VALUE_DIM + PANEL_COLUMNS - 1) / PANEL_COLUMNS;

// An accumulator tile is a step's dQ or a panel of a KV tile's dK or dV.
// Its groups are each a warp's 16 rows, or 8 columns of dQᵀ.
constexpr int QUERY_GROUP = TRANSPOSES_DQ ? 8 : 16, QUERY_GROUP_FLOATS = QUERY_GROUP * HEAD_DIM;
constexpr int KEY_GROUP = 16, KEY_GROUP_FLOATS = KEY_GROUP * DKV_COLUMNS;

// The scratch of dQ, with a plane for each head, or of dK and dV, with a plane for each panel of each KV head. But the
// KV heads of a dense batch follow each other in the same planes, as if they were its sequences.
struct Accumulator {
  float* sums;
  u32* counters;
  i64 groups, acc_tiles;  // in a plane
  int first_kv_head;      // counted through a dense batch: those before it have no sums of dK and dV
};

// One work tile's contribution to an accumulator tile.
struct AccumulatorTile {
  float* sums;
  u32* counter;
  int bytes;
  int before, increment;  // the count that the earlier work tiles add up to, and what this one adds
  bool last;
  int contributors;  // if the places go as they come, or else 0
  u16 seen;          // the count when this one took its place

  // The caller must need nothing more from any other CTA to send this tile, but the sums of those before it.
  DEVICE void take_place() {
    u32 halves;
    asm volatile("atom.acquire.gpu.global.add.u32 %0, [%1], 0x10000;" : "=r"(halves) : "l"(counter) : "memory");
    before = halves >> 16, seen = halves & 0xffff;
    last = before == contributors - 1;
  }

  // Waits until this contribution may join the sum.
  DEVICE void wait_for_semaphore(bool deterministic) const {
    const u32 needed = deterministic || last ? before : min(before, 1);
    if (needed <= seen) return;
    u32 count;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    } while ((MAY_TAKE_PLACES && contributors > 0 ? count & 0xffff : count) < needed);
  }

  // After `wait_for_semaphore`: starts copying the sum to shared memory, and arrives when it has landed.
  DEVICE void fetch(void* staged, Barrier& arrival) const {
    asm volatile("fence.proxy.async.global;" ::: "memory");
    arrival.expect(bytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(staged)),
                 "l"(sums), "r"(bytes), "r"(shared_address(&arrival))
                 : "memory");
  }

  DEVICE void wait_to_send(bool deterministic) const {
    wait_for_semaphore(deterministic);
    if (before > 0) asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  // Returns when `staged` may be written again.
  DEVICE void send(const void* staged) const {
    const u32 from = shared_address(staged);
    if (before == 0) {
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(sums), "r"(from), "r"(bytes)
                   : "memory");
    } else {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums), "r"(from),
                   "r"(bytes)
                   : "memory");
    }
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  }

  // The completion of a bulk copy implies a proxy fence between TMA and this thread.
  DEVICE void release_semaphore() const {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(increment) : "memory");
  }
};

// Numbers runs of RUN rows so that no two sequences share one: every earlier sequence counts as padded by a run less
// one row. `row` counts through the whole batch.
template <int RUN>
DEVICE u64 run_number(u64 row, u64 sequence) {
  return (row + sequence * (RUN - 1)) / RUN;
}

DEVICE AccumulatorTile dq_tile(const Accumulator& accumulator, const Problem& problem, const TileMap& map,
                               bool in_order, const WorkTile& work, const Step& step) {
  const u32 row = work.batch * problem.batch.query_rows + work.live.query_row + step.first_query;
  auto [before, last] = problem.mask.contribution<TILE_KEYS>(work.live, step.first_query, step.queries, work.tile);
  int contributors = 0;
  if constexpr (LISTED) {
    const int map_row = work.map_row(problem, map, step.first_query);
    const int2 counts = count_kv_tiles(map, step.head, map_row, work.tile, divide_up(work.live.keys, TILE_KEYS));
    before = counts.x, last = counts.x == counts.y - 1;
    contributors = counts.y;
  } else if constexpr (MAY_STAGGER) {
    const Span keys = problem.mask.keys_of(work.live.position + step.first_query + step.queries - 1, work.live.keys);
    contributors = divide_up(keys.end, TILE_KEYS) - (work.tile - before);
  }
  if (in_order || contributors == 1 || contributors > 0xffff) contributors = 0;
  return {
      accumulator.sums +
          (step.head * accumulator.groups + run_number<QUERY_GROUP>(row, work.sequence)) * QUERY_GROUP_FLOATS,
      accumulator.counters + step.head * accumulator.acc_tiles + run_number<TILE_QUERIES>(row, work.sequence),
      divide_up(step.queries, QUERY_GROUP) * QUERY_GROUP_FLOATS * 4,
      before,
      1,
      last,
      contributors,
  };
}

// The panels of dK are numbered after those of dV. These are the ones that this pass works out.
constexpr int FIRST_PANEL = WANTS_DV ? 0 : VALUE_PANELS, END_PANEL = VALUE_PANELS + WANTS_DQ_DK * HEAD_PANELS;

DEVICE AccumulatorTile dkv_tile(const Accumulator& accumulator, const Problem& problem, const WorkTile& work,
                                int panel) {
  const int kv_head = work.sequence * problem.group.divide(problem.heads) + work.kv_head;
  const u64 sequence = u32(PACKED ? work.sequence : kv_head - accumulator.first_kv_head);
  const u64 row = (PACKED ? 0 : sequence) * problem.batch.key_rows + work.live.key_row + work.first_key();
  const int plane = (PACKED ? work.kv_head : 0) * (VALUE_PANELS + HEAD_PANELS) + panel;
  const int heads_before = work.head - work.kv_head * problem.group.value;
  return {
      accumulator.sums + (plane * accumulator.groups + run_number<KEY_GROUP>(row, sequence)) * KEY_GROUP_FLOATS,
      accumulator.counters + plane * accumulator.acc_tiles + run_number<TILE_KEYS>(row, sequence),
      divide_up(work.keys, KEY_GROUP) * KEY_GROUP_FLOATS * 4,
      heads_before * work.q_splits + work.q_split * work.heads,
      work.heads,
      heads_before + work.heads == problem.group.value && work.q_split == work.q_splits - 1,
  };
}
