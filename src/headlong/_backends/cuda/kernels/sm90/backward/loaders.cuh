// The backward kernel's first two warps, which find the work and fill shared memory.
#pragma once
#include "sm90/backward/layout.cuh"

// Publishes the CTA's tile'th `WorkTile` and loads its K and V. Those have one buffer each, so they wait in the L2
// cache until the previous work tile is done. Returns when the next is wanted.
DEVICE void publish_work(const Arguments& arguments, Shared& shared, const WorkTile& work, u32 tile) {
  Barrier& published = shared.work_pipeline.acquire(tile);
  if (lane_index() == 0) {
    const WorkTile& stored = shared.work[tile % WORK_STAGES] = work;
    published.arrive();
    const int4 at = work.kv_tile().box(TILE_KEYS);
    if (tile > 0) arguments.k.prefetch<KeyTile>(at);
    if constexpr (WANTS_DQ_DK) {
      if (tile > 0) arguments.v.prefetch<ValueTile>(at);
      arguments.v.expect_and_load(shared.values, shared.value_pipeline.acquire(tile), at);
    }
    arguments.k.expect_and_load(shared.keys, shared.key_pipeline.acquire(tile), at);
    shared.work_wanted.wait(tile % 2);
    // A CTA that must wait for the semaphore of dK and dV is not about to be free.
    if (stored.steps_left == 0) {
      dkv_tile(arguments.dkv_accumulator, arguments.problem, stored, FIRST_PANEL)
          .wait_for_semaphore(arguments.deterministic);
    }
  }
  __syncwarp();
}

// Warp 0.
DEVICE void schedule_tiles(const Arguments& arguments, Shared& shared) {
  const Schedule& schedule = arguments.schedule;
  u32 tile = 0, lists = 0;
  for (int work_tile = schedule.fetch(); work_tile < schedule.all_tiles(arguments.problem);
       work_tile = schedule.fetch()) {
    WorkTile work;
    if (!schedule.find(arguments.problem, arguments.elementwise->map, lists, work_tile, work)) continue;
    lists++;
#pragma unroll 1
    for (;; work.take_rest()) {
      work.keep_first_segment(schedule.stagger);
      publish_work(arguments, shared, work, tile);
      const WorkTile& stored = shared.work[tile++ % WORK_STAGES];
      if (__builtin_expect(stored.steps_left == 0, true)) break;
      work = stored;
    }
  }
  Barrier& published = shared.work_pipeline.acquire(tile);
  if (lane_index() == 0) {
    shared.work[tile % WORK_STAGES].steps = 0;
    published.arrive();
  }
}

// Waits for the CTA's tile'th `WorkTile`, which stays in shared memory until its reader releases it.
DEVICE const WorkTile& wait_for_work(Shared& shared, u32 tile) {
  shared.work_pipeline.wait(tile);
  return shared.work[tile % WORK_STAGES];
}

// A step's LSE and delta, as a warp holds them on their way from global to shared memory.
class StatsLoader {
 public:
  // Only starts the loads.
  DEVICE StatsLoader(const Arguments& arguments, const WorkTile& work, const Step& step) {
    const Problem& problem = arguments.problem;
    if (LISTED && step.partial) {
      const TileMap& map = arguments.elementwise->map;
      word = map.at(step.head, work.map_row(problem, map, step.first_query), work.tile / WORD_TILES);
    }
    const float* first = problem.lse_at(work.batch, work.live.query_row + step.first_query, step.head);
#pragma unroll
    for (int index = 0; index < EACH; index++) {
      const int query = 32 * index + lane_index();
      if constexpr (UNBOUNDED) {
        const RowWeights* rows = arguments.elementwise->rows + (first - problem.lse);
        const RowWeights row = query < step.queries ? rows[query] : RowWeights{-infinity(), 1, 0};
        lse[index] = row.shift, delta[index] = row.delta, weighted |= row.weight != 1;
      } else {
        lse[index] = query < step.queries ? first[query] : -infinity();
        delta[index] = WANTS_DQ_DK && query < step.queries ? arguments.delta[first - problem.lse + query] : 0;
      }
    }
  }

  // Rows past the last query get P = 0.
  DEVICE void write(Shared& shared, u32 stage, const Arguments& arguments, const WorkTile& work,
                    const Step& step) const {
    const Problem& problem = arguments.problem;
    Terms& terms = shared.terms[stage % 2];
    QueryStats& stats = shared.stats[stage % 2];
    bool exact = (LONG_SCORE_MOD && !MODIFIES_FIRST) || weighted || (FOLDS_LSE && arguments.inverse_scale == 0);
#pragma unroll
    for (const float value : lse) exact |= !is_empty(value) && fabsf(value) > LARGE_LSE;
    exact = __any_sync(ALL_LANES, exact);
#pragma unroll
    for (int index = 0; index < EACH; index++) {
      const int query = 32 * index + lane_index();
      const bool empty = is_empty(lse[index]);
      const float term = empty ? 1e38f : lse[index] * arguments.inverse_scale;
      if constexpr (!DROPOUT) terms.set(query, !FOLDS_LSE || exact ? 0 : -term, empty ? 0 : -delta[index]);
      const float unit = SCORE_BY_SCORE && exact ? 1 : LOG2_E;
      if (!FOLDS_LSE || exact) stats.lse[QueryStats::lse_index(query)] = empty ? infinity() : lse[index] * unit;
      if constexpr (DROPOUT) {
        const int own = work.origin->query + step.first_query + query;
        shared.dropout_rows[stage % 2][query] = {
            arguments.elementwise->dropout.row_words(work.sequence, step.head, own), empty ? 0 : delta[index]};
      }
    }
    if (lane_index() < 2) {
      const int first_key = work.first_key() + 64 * lane_index();
      bool full =
          LISTED ? !step.partial : problem.mask.sees_all(work.live, step.first_query, step.queries, first_key, 64);
      if constexpr (UNBOUNDED) full &= step.queries == TILE_QUERIES;  // the others have no bias, and may give NaN
      if (ELEMENTWISE && lane_index() == 0) {
        const bool kept = word.is_tested(work.tile) && word.slot(work.tile) < arguments.elementwise->map.slots;
        (*shared.steps)[stage % 2] = {step.head, step.first_query, step.queries, kept ? word.slot(work.tile) : -1};
      }
      stats.kind[lane_index()] = exact ? TileKind::exact : full ? TileKind::full : TileKind::partial;
      if (lane_index() == 0) stats.diagonal = work.first_key() - (work.live.position + step.first_query);
      if (BIASED && lane_index() == 0) stats.bias = problem.score.bias(work.sequence, step.head);
    }
    fence_async_proxy();
  }

 private:
  static constexpr int EACH = TILE_QUERIES / 32;
  float lse[EACH], delta[EACH];
  bool weighted = false;
  MapWord word{};
};

// Starts copying a step's bias, and arrives when it has landed.
DEVICE void stage_bias(const Arguments& arguments, Shared& shared, u32 stage, const WorkTile& work, const Step& step,
                       Barrier& loaded) {
  auto& tile = (*shared.bias)[stage % 2];
  const Query first = work.query(step.head, step.first_query);
  const int key = work.origin->key + work.first_key(), keys = work.keys;
  if (arguments.bias->given) {
    tile.load<TILE_QUERIES>(0, arguments.bias->map, loaded, first, key);
  } else {
    const ScoreTensor& bias = arguments.elementwise->bias;
    const char* from = bias.at(first.after(lane_index() / 8), key);
#pragma unroll 2
    for (int row = lane_index() / 8; row < step.queries; row += 4, from += 4 * bias.query_stride)
      tile.gather(row, from, keys);
  }
  __syncwarp();
  loaded.arrive_after_gathers();
}

// Warp 1.
DEVICE void load_steps(const Arguments& arguments, Shared& shared) {
  for (u32 tile = 0, stage = 0;; tile++) {
    const WorkTile& work = wait_for_work(shared, tile);
    if (work.steps == 0) return;
    Visit visit = Step::visit_of(work, 0);  // a step ahead, since two loads in a row would take longer than a step
#pragma unroll 1
    for (int index = 0; index < work.steps; index++, stage++) {
      // A work tile fetched late goes to a CTA that really is about to be free, so work tiles start in their order. The
      // steps in the pipeline leave time to find the next KV tile and prefetch it to L2. A list takes longer to make.
      if (index == (LISTED ? max(work.steps - 4, 0) : work.steps - 1)) shared.work_wanted.arrive_as_warp();
      const Step step(work, index, visit);
      visit = Step::visit_of(work, min(index + 1, work.steps - 1));
      const StatsLoader loader(arguments, work, step);
      const int4 at =
          bounded_rows(TILE_QUERIES, work.live.query_row + step.first_query, step.queries, step.head, work.batch);
      Barrier& loaded = shared.query_pipeline.acquire(stage);
      if (elect_one()) {
        arguments.q.expect_and_load(shared.queries[stage % QUERY_STAGES], loaded, at);
        if constexpr (DOUT_STAGES > 1) arguments.dout.expect_and_load(shared.douts[stage % DOUT_STAGES], loaded, at);
      }
      __syncwarp();
      if constexpr (QUERY_STAGES == 3) shared.query_pipeline.acquire(stage + 1);  // for what has only two buffers
      if constexpr (STAGES_BIAS) stage_bias(arguments, shared, stage, work, step, loaded);
      loader.write(shared, stage, arguments, work, step);
      loaded.arrive();
      if constexpr (DOUT_STAGES == 1) {
        Barrier& dout_loaded = shared.dout_pipeline.acquire(stage);
        if (elect_one()) arguments.dout.expect_and_load(shared.douts[0], dout_loaded, at);
        __syncwarp();
      }
    }
    shared.work_pipeline.release(tile);
  }
}
