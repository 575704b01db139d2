// How a forward kernel's first warp hands tiles to the others. The kernel's `Shared` says who uses each barrier.
#pragma once
#include "constants.cuh"
#include "forward/scheduler.cuh"
#include "promotion.cuh"

constexpr int CONSUMER_WARPS = 4 * CONSUMERS, WORK_STAGES = 4;
constexpr bool QUANTISED = is_fp8(CACHE_FORMAT);

// A ticket drawn late goes to a block that really is about to be free, which evens out the finish. This many blocks
// of keys, and those in the ring, leave time to find the next tile and load its queries.
constexpr int BLOCKS_LEFT_AT_DRAW = 3;

// Describes the block's tile'th work and loads its queries. Returns when the next is wanted.
template <class Arguments, class Shared, class Scheduler>
DEVICE void hand_out(const Arguments& arguments, Shared& shared, const Scheduler& scheduler, const Work& work,
                     u32 tile) {
  using QueryTile = decltype(shared.rows[0].queries);
  const Schedule& schedule = arguments.schedule;
  const int lane = lane_index();
  Barrier& described = shared.work_ring.acquire(tile);
  if (lane < CONSUMERS) shared.spans[tile % WORK_STAGES][lane] = scheduler.span(work, 64 * lane, 64 * lane + 63);
  if (lane == 0) {
    Work& stored = shared.work[tile % WORK_STAGES] = work;
    if (QUANTISED && work.health == Health::good) {
      const Problem& problem = arguments.problem;
      stored.key_scale = problem.cache.keys.scale(work.sequence, work.kv_head);
      stored.value_scale = problem.value_scale * problem.cache.values.scale(work.sequence, work.kv_head);
    }
  }
  if (lane < CONSUMERS) described.arrive();
  if (lane == 0) {
    const int4 at = make_int4(work.head, work.query_row, work.batch, 0);
    if (ROW_STAGES == 1 && tile > 0) arguments.q.template prefetch<QueryTile>(at);
    Barrier& loaded = shared.row_ring.acquire(tile);
    loaded.expect(schedule.heads_per_tile * schedule.tokens_per_tile * QueryTile::PANELS * PANEL_ROW_BYTES);
    arguments.q.load(shared.rows[tile % ROW_STAGES].queries, loaded, at);
    shared.work_wanted.wait(tile % 2);
  }
  __syncwarp();
}

// If SEGMENTED, a tile with very many keys becomes several works in a row, as promotion.cuh explains. Cut here, they
// cost the consumers' loop no register.
template <bool SEGMENTED, class Arguments, class Shared>
DEVICE void schedule_tiles(const Arguments& arguments, Shared& shared) {
  const Schedule& schedule = arguments.schedule;
  const Scheduler<PACKED, PAGED, BLOCK_KEYS> scheduler{schedule, arguments.problem};
  const int lane = lane_index();
  u32 tile = 0;
  for (int ticket = blockIdx.x; ticket < schedule.tickets; ticket = schedule.draw()) {
    Work work;
    if (!scheduler.find(ticket, work)) continue;
#pragma unroll 1
    for (;; work.take_rest()) {
      if constexpr (SEGMENTED) work.keep_first(divide_up(SEGMENT_TERMS, BLOCK_KEYS) * BLOCK_KEYS);
      work.blocks = divide_up(work.keys, BLOCK_KEYS);
      hand_out(arguments, shared, scheduler, work, tile);
      const Work& stored = shared.work[tile++ % WORK_STAGES];
      if (!SEGMENTED || __builtin_expect(stored.keys_left == 0, true)) break;
      work = stored;
    }
  }
  Barrier& described = shared.work_ring.acquire(tile);
  if (lane == 0) shared.work[tile % WORK_STAGES].tokens = 0;
  if (lane < CONSUMERS) described.arrive();
}

// False when the work has run out.
template <class Shared>
DEVICE bool take_work(Shared& shared, u32 tile, Work& work) {
  shared.work_ring.wait(tile);
  work = shared.work[tile % WORK_STAGES];
  shared.work_ring.release(tile);
  return work.tokens > 0;
}
