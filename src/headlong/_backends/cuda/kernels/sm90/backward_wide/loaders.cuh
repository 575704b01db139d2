// The first two warps of the backward kernel for wide heads, which find the work and fill shared memory.
#pragma once
#include "sm90/backward_wide/layout.cuh"

// Warp 0.
DEVICE void schedule_tiles(const Arguments& arguments, Shared& shared) {
  u32 tile = 0;
  const auto publish = [&](const WorkTile& work, bool own) {
    Barrier& published = shared.work_pipeline.acquire(tile);
    if (own) {
      shared.work[tile % WORK_STAGES] = work;
      published.arrive();
    }
    __syncwarp();
    shared.work_wanted.wait(tile++ % 2);
  };
  Scheduler(arguments.problem, arguments.schedule, publish).run();
  Barrier& published = shared.work_pipeline.acquire(tile);
  if (lane_index() == 0) {
    shared.work[tile % WORK_STAGES].kind = Kind::none;
    published.arrive();
  }
}

// Warp 1, of which one lane loads.
class Loader {
 public:
  DEVICE Loader(const Arguments& arguments, Shared& shared)
      : arguments(arguments), mask(arguments.problem.mask), shared(shared) {}

  DEVICE void run() {
    for (u32 tile = 0, after = 0;; tile++) {
      shared.work_pipeline.wait(tile);
      const WorkTile work = shared.work[tile % WORK_STAGES];
      shared.work_pipeline.release(tile);
      if (work.kind == Kind::none) return;
      if (elect_one()) {
        if (work.after != after) wait_for_finished(work.after);
        if (work.kind == Kind::hidden) shared.work_wanted.arrive();
        if (work.kind == Kind::scores) load_scores(work);
        if (work.kind == Kind::dq) load_dq(work);
        if (work.kind == Kind::dk || work.kind == Kind::dv) load_dkv(work);
      }
      __syncwarp();
      after = work.after;
      (work.kind == Kind::scores ? score_stage : gradient_stage) += work.steps;
    }
  }

 private:
  // A work tile fetched late goes to a CTA that really is about to be free. These many steps leave time to find it.
  static constexpr int SCORE_NOTICE = 12, GRADIENT_NOTICE = 4;

  const Arguments& arguments;
  const Mask& mask;
  Shared& shared;
  u32 score_stage = 0, gradient_stage = 0;  // of the work tile's first step

  DEVICE void wait_for_finished(u32 work_tiles) const {
    u32 count;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(arguments.schedule.finished) : "memory");
    } while (static_cast<int>(count - work_tiles * CONSUMER_WARPS) < 0);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  template <int ROWS>
  static DEVICE int4 queries_at(const Chunk& chunk, int query, int head) {
    return bounded_rows(ROWS, chunk.live.query_row + query, min(chunk.live.queries - query, ROWS), head, chunk.batch());
  }

  template <int ROWS>
  static DEVICE int4 keys_at(const Chunk& chunk, int key, int head) {
    return bounded_rows(ROWS, chunk.live.key_row + key, min(chunk.live.keys - key, ROWS), head, chunk.batch());
  }

  DEVICE void load_scores(const WorkTile& work) const {
    // The two pipelines share their memory. The other way round, `wait_for_finished` has seen to it.
    shared.gradient_pipeline.acquire(gradient_stage + GRADIENT_STAGES - 1);
    const int4 queries = queries_at<TILE>(work.chunk, work.query, work.head);
    const int4 keys = keys_at<TILE>(work.chunk, work.key, work.kv_head);
#pragma unroll 1
    for (int step = 0; step < HEAD_STEPS + VALUE_STEPS; step++) {
      if (step == max(HEAD_STEPS + VALUE_STEPS - SCORE_NOTICE, 0)) shared.work_wanted.arrive();
      const bool values = step >= HEAD_STEPS;
      const int column = (step - values * HEAD_STEPS) * STEP;
      ScoreStage& stage = shared.scores[(score_stage + step) % SCORE_STAGES];
      Barrier& loaded = shared.score_pipeline.acquire(score_stage + step);
      loaded.expect(sizeof(ScoreStage));
      (values ? arguments.dout : arguments.q).load_box(&stage.queries, loaded, column, queries);
      (values ? arguments.v : arguments.k).load_box(&stage.keys, loaded, column, keys);
    }
  }

  DEVICE void load_dq(const WorkTile& work) const {
#pragma unroll 1
    for (int step = 0; step < work.steps; step++) {
      const u32 key = work.key + step * STEP;
      const int panel = key / STEP % 2, slot = work.chunk.slot(mask, work.head, work.query, key);
      load_gradient_step(work, step, {0, panel, DS, slot}, {STEP, panel, DS, slot}, arguments.k_step,
                         keys_at<STEP>(work.chunk, key, work.kv_head));
    }
  }

  DEVICE void load_dkv(const WorkTile& work) const {
    const Chunk& chunk = work.chunk;
    const Matrix matrix = work.kind == Kind::dv ? P : DS;
    const TensorMap& rows = work.kind == Kind::dv ? arguments.dout_step : arguments.q_step;
#pragma unroll 1
    for (int step = 0, query = work.query; step < work.steps; query -= STEP) {
      int slot = chunk.slot(mask, work.head, query, work.key);
#pragma unroll 1
      for (int head = work.head; head < work.head + work.heads; head++, step++, slot += chunk.q_tiles * chunk.width) {
        load_gradient_step(work, step, {query % TILE, 0, matrix, slot}, {query % TILE, 1, matrix, slot}, rows,
                           queries_at<STEP>(chunk, query, head));
      }
    }
  }

  DEVICE void load_gradient_step(const WorkTile& work, int step, int4 first_block, int4 second_block,
                                 const TensorMap& rows, int4 rows_at) const {
    if (step == max(work.steps - GRADIENT_NOTICE, 0)) shared.work_wanted.arrive();
    const bool values = work.kind == Kind::dv;
    const int panels = values ? divide_up(VALUE_COLUMNS, PANEL_COLUMNS) : divide_up(HEAD_COLUMNS, PANEL_COLUMNS);
    GradientStage& stage = shared.gradients[(gradient_stage + step) % GRADIENT_STAGES];
    Barrier& loaded = shared.gradient_pipeline.acquire(gradient_stage + step);
    loaded.expect((2 + panels) * sizeof(Block));
    arguments.buffer_loads.load_box(&stage.blocks[0], loaded, 0, first_block);
    arguments.buffer_loads.load_box(&stage.blocks[1], loaded, 0, second_block);
#pragma unroll
    for (int panel = 0; panel < stage.rows.PANELS; panel++) {
      // No box may lie wholly outside a `bounded_rows` map. What comes in its place adds to columns that are not
      // stored.
      const int column = min(work.column + panel * PANEL_COLUMNS, (values ? VALUE_DIM : HEAD_DIM) - 8);
      if (panel < panels) rows.load_box(stage.rows.panels[panel], loaded, column, rows_at);
    }
  }
};
