// The backward kernel's first two warps, which find the work and fill shared memory.
#pragma once
#include "sm90/backward/layout.cuh"

// Past this size the rounding of a score less its LSE begins to show: see `Softmax`.
constexpr float LARGE_LSE = 1024;

// Describes the block's count'th work and loads its keys and values. Those have one buffer each, so they wait in the L2
// cache until the last work is done. Returns when the next is wanted.
DEVICE void hand_out(const Arguments& arguments, Shared& shared, const WorkTile& work, u32 count) {
  Barrier& described = shared.work_pipeline.acquire(count);
  if (lane_index() == 0) {
    const WorkTile& stored = shared.work[count % WORK_STAGES] = work;
    described.arrive();
    const int4 at = work.kv_tile().box(TILE_KEYS);
    if (count > 0) arguments.k.prefetch<KeyTile>(at);
    if constexpr (WANTS_DQ_DK) {
      if (count > 0) arguments.v.prefetch<ValueTile>(at);
      arguments.v.expect_and_load(shared.values, shared.value_pipeline.acquire(count), at);
    }
    arguments.k.expect_and_load(shared.keys, shared.key_pipeline.acquire(count), at);
    shared.work_wanted.wait(count % 2);
    // A block that must wait for its turn at dk and dv is not about to be free.
    if (stored.steps_left == 0) {
      dkv_tile(arguments.dkv_accumulator, arguments.problem, stored, FIRST_PANEL).await_semaphore(arguments.ordered);
    }
  }
  __syncwarp();
}

// Warp 0.
DEVICE void schedule_tiles(const Arguments& arguments, Shared& shared) {
  const Schedule& schedule = arguments.schedule;
  u32 count = 0;
  for (int work_tile = schedule.fetch(); work_tile < schedule.work_tiles; work_tile = schedule.fetch()) {
    WorkTile work;
    if (!schedule.find(arguments.problem, work_tile, work)) continue;
#pragma unroll 1
    for (;; work.take_rest()) {
      work.keep_first_segment();
      hand_out(arguments, shared, work, count);
      const WorkTile& stored = shared.work[count++ % WORK_STAGES];
      if (__builtin_expect(stored.steps_left == 0, true)) break;
      work = stored;
    }
  }
  Barrier& described = shared.work_pipeline.acquire(count);
  if (lane_index() == 0) {
    shared.work[count % WORK_STAGES].steps = 0;
    described.arrive();
  }
}

// Waits for a block's count'th ticket, which stays in shared memory until its reader releases it.
DEVICE const WorkTile& await_work(Shared& shared, u32 count) {
  shared.work_pipeline.wait(count);
  return shared.work[count % WORK_STAGES];
}

// A step's notes, as a warp holds them on their way from global to shared memory.
class StatsLoader {
 public:
  // Only starts the loads.
  DEVICE StatsLoader(const Arguments& arguments, const WorkTile& work, const Step& step) {
    const Problem& problem = arguments.problem;
    const float* first = problem.lse_at(work.batch, work.live.query_row + step.first_query, step.head);
#pragma unroll
    for (int index = 0; index < EACH; index++) {
      const int query = 32 * index + lane_index();
      lse[index] = query < step.queries ? first[query] : -infinity();
      delta[index] = WANTS_DQ_DK && query < step.queries ? arguments.delta[first - problem.lse + query] : 0;
    }
  }

  // Rows past the last query get weights of 0.
  DEVICE void write(Terms& terms, QueryStats& stats, const Arguments& arguments, const WorkTile& work,
                    const Step& step) const {
    const Problem& problem = arguments.problem;
    bool exact = !NONLINEAR && arguments.inverse_scale == 0;
#pragma unroll
    for (const float value : lse) exact |= !is_empty(value) && fabsf(value) > LARGE_LSE;
    exact = __any_sync(ALL_LANES, exact);
#pragma unroll
    for (int index = 0; index < EACH; index++) {
      const int query = 32 * index + lane_index();
      const bool empty = is_empty(lse[index]);
      const float term = empty ? 1e38f : lse[index] * arguments.inverse_scale;
      terms.set(query, NONLINEAR || exact ? 0 : -term, empty ? 0 : -delta[index]);
      if (NONLINEAR || exact) stats.lse[QueryStats::place_of_query(query)] = empty ? infinity() : lse[index] * LOG2_E;
    }
    if (lane_index() < 2) {
      const int first_key = work.first_key() + 64 * lane_index();
      const bool full = problem.mask.sees_all(work.live, step.first_query, step.queries, first_key, 64);
      stats.kind[lane_index()] = exact ? TileKind::exact : full ? TileKind::full : TileKind::partial;
      if (lane_index() == 0) stats.key_place = work.first_key() - (work.live.position + step.first_query);
      if (BIASED && lane_index() == 0) stats.bias = problem.score.bias(work.sequence, step.head);
    }
    fence_async_proxy();
  }

 private:
  static constexpr int EACH = TILE_QUERIES / 32;
  float lse[EACH], delta[EACH];
};

// Warp 1.
DEVICE void load_steps(const Arguments& arguments, Shared& shared) {
  for (u32 count = 0, stage = 0;; count++) {
    const WorkTile& work = await_work(shared, count);
    if (work.steps == 0) return;
#pragma unroll 1
    for (int index = 0; index < work.steps; index++, stage++) {
      // A ticket drawn late goes to a block that really is about to be free, so tickets start in their order. The steps
      // in the ring leave time to find the next tile and bring it to the L2 cache.
      if (index == work.steps - 1) shared.work_wanted.arrive_as_warp();
      const Step step(work, index);
      const StatsLoader loader(arguments, work, step);
      const int4 at =
          bounded_rows(TILE_QUERIES, work.live.query_row + step.first_query, step.queries, step.head, work.batch);
      Barrier& loaded = shared.query_pipeline.acquire(stage);
      if (elect_one()) {
        arguments.q.expect_and_load(shared.queries[stage % 2], loaded, at);
        if constexpr (DOUT_STAGES == 2) arguments.dout.expect_and_load(shared.douts[stage % 2], loaded, at);
      }
      __syncwarp();
      loader.write(shared.terms[stage % 2], shared.stats[stage % 2], arguments, work, step);
      loaded.arrive();
      if constexpr (DOUT_STAGES == 1) {
        Barrier& dout_loaded = shared.dout_pipeline.acquire(stage);
        if (elect_one()) arguments.dout.expect_and_load(shared.douts[0], dout_loaded, at);
        __syncwarp();
      }
    }
    shared.work_pipeline.release(count);
  }
}
