// How a forward kernel's first warp hands tiles to the others. The kernel's `Shared` says who uses each barrier.
#pragma once
#include "constants.cuh"
#include "forward/scheduler.cuh"

constexpr int CONSUMER_WARPS = 4 * CONSUMERS, WORK_STAGES = 4;
constexpr bool QUANTISED = is_fp8(CACHE_FORMAT);

// A ticket drawn late goes to a block that really is about to be free, which evens out the finish. This many blocks
// of keys, and those in the ring, leave time to find the next tile and load its queries.
constexpr int BLOCKS_LEFT_AT_DRAW = 3;

template <class Arguments, class Shared>
DEVICE void schedule_tiles(const Arguments& arguments, Shared& shared) {
  using QueryTile = decltype(shared.rows[0].queries);
  const Schedule& schedule = arguments.schedule;
  const Scheduler<PACKED, PAGED, BLOCK_KEYS> scheduler{schedule, arguments.problem};
  const int query_bytes = schedule.heads_per_tile * schedule.tokens_per_tile * QueryTile::PANELS * PANEL_ROW_BYTES;
  const int lane = lane_index();
  u32 tile = 0;
  for (int ticket = blockIdx.x; ticket < schedule.tickets; ticket = schedule.draw()) {
    Work work;
    if (!scheduler.find(ticket, work)) continue;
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
      loaded.expect(query_bytes);
      arguments.q.load(shared.rows[tile % ROW_STAGES].queries, loaded, at);
      shared.work_wanted.wait(tile % 2);
    }
    __syncwarp();
    tile++;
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
