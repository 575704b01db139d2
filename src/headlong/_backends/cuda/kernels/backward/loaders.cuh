// The backward kernel's first two warps, which find the work and fill shared memory.
#pragma once
#include "backward/layout.cuh"

// Past this size the rounding of a score less its LSE begins to show: see `Weights`.
constexpr float LARGE_LSE = 1024;

template <class Tile>
DEVICE void load_tile(const TensorMap& map, int4 at, Tile& tile, Barrier& loaded) {
  loaded.expect(sizeof(Tile));
  map.load(tile, loaded, at);
}

// Describes the block's count'th work and loads its keys and values. Those have one buffer each, so they wait in the L2
// cache until the last work is done. Returns when the next is wanted.
DEVICE void hand_out(const Arguments& arguments, Shared& shared, const Work& work, u32 count) {
  Barrier& described = shared.work_ring.acquire(count);
  if (lane_index() == 0) {
    const Work& stored = shared.work[count % WORK_STAGES] = work;
    described.arrive();
    const int4 at = bounded_rows(TILE_KEYS, work.live.key_row + work.first_key(), work.keys, work.kv_head, work.batch);
    if (count > 0) arguments.k.prefetch<KeyTile>(at);
    if constexpr (WANTS_DQ_DK) {
      if (count > 0) arguments.v.prefetch<ValueTile>(at);
      load_tile(arguments.v, at, shared.values, shared.value_ring.acquire(count));
    }
    load_tile(arguments.k, at, shared.keys, shared.key_ring.acquire(count));
    shared.work_wanted.wait(count % 2);
    // A block that must wait for its turn at dk and dv is not about to be free.
    if (stored.steps_left == 0) {
      key_piece(arguments.key_ledger, arguments.problem, stored, FIRST_PANEL).await_turn(arguments.ordered);
    }
  }
  __syncwarp();
}

// Warp 0.
DEVICE void schedule_tickets(const Arguments& arguments, Shared& shared) {
  const Schedule& schedule = arguments.schedule;
  u32 count = 0;
  for (int ticket = schedule.draw(); ticket < schedule.tickets; ticket = schedule.draw()) {
    Work work;
    if (!schedule.find(arguments.problem, ticket, work)) continue;
#pragma unroll 1
    for (;; work.take_rest()) {
      work.keep_first_segment();
      hand_out(arguments, shared, work, count);
      const Work& stored = shared.work[count++ % WORK_STAGES];
      if (__builtin_expect(stored.steps_left == 0, true)) break;
      work = stored;
    }
  }
  Barrier& described = shared.work_ring.acquire(count);
  if (lane_index() == 0) {
    shared.work[count % WORK_STAGES].steps = 0;
    described.arrive();
  }
}

// Waits for a block's count'th ticket, which stays in shared memory until its reader releases it.
DEVICE const Work& await_work(Shared& shared, u32 count) {
  shared.work_ring.wait(count);
  return shared.work[count % WORK_STAGES];
}

// A step's notes, as a warp holds them on their way from global to shared memory.
class NoteTaker {
 public:
  // Only starts the loads.
  DEVICE NoteTaker(const Arguments& arguments, const Work& work, const Step& step) {
    const Problem& problem = arguments.problem;
    const float* first = problem.lse_at(work.batch, work.live.query_row + step.first_query, step.head);
#pragma unroll
    for (int index = 0; index < EACH; index++) {
      const int query = 32 * index + lane_index();
      lse[index] = query < step.queries ? first[query] : -infinity();
      row_dots[index] = WANTS_DQ_DK && query < step.queries ? arguments.row_dots[first - problem.lse + query] : 0;
    }
  }

  // Rows past the last query get weights of 0.
  DEVICE void write(Terms& terms, Notes& notes, const Arguments& arguments, const Work& work, const Step& step) const {
    const Problem& problem = arguments.problem;
    bool exact = !SOFTCAP && arguments.inverse_scale == 0;
#pragma unroll
    for (const float value : lse) exact |= !is_empty(value) && fabsf(value) > LARGE_LSE;
    exact = __any_sync(ALL_LANES, exact);
#pragma unroll
    for (int index = 0; index < EACH; index++) {
      const int query = 32 * index + lane_index();
      const bool empty = is_empty(lse[index]);
      const float term = empty ? 1e38f : lse[index] * arguments.inverse_scale;
      terms.set(query, SOFTCAP || exact ? 0 : -term, empty ? 0 : -row_dots[index]);
      if (SOFTCAP || exact) notes.lse[Notes::place_of_query(query)] = empty ? infinity() : lse[index] * LOG2_E;
    }
    if (lane_index() < 2) {
      const int position = work.live.position + step.first_query, first_key = work.first_key() + 64 * lane_index();
      const bool clear = problem.window.first_key(position + step.queries - 1, 0) <= first_key &&
                         problem.window.end_key(position, work.live.keys) >= first_key + 64;
      notes.care[lane_index()] = exact ? Care::exact : clear ? Care::none : Care::mask;
      if (lane_index() == 0) notes.key_place = work.first_key() - position;
      if (ALIBI && lane_index() == 0) notes.slope = LOG2_E * problem.slopes.at(work.sequence, step.head);
    }
    publish_to_copy_engine();
  }

 private:
  static constexpr int EACH = BLOCK_QUERIES / 32;
  float lse[EACH], row_dots[EACH];
};

// Warp 1.
DEVICE void load_steps(const Arguments& arguments, Shared& shared) {
  for (u32 count = 0, item = 0;; count++) {
    const Work& work = await_work(shared, count);
    if (work.steps == 0) return;
#pragma unroll 1
    for (int index = 0; index < work.steps; index++, item++) {
      // A ticket drawn late goes to a block that really is about to be free, so tickets start in their order. The steps
      // in the ring leave time to find the next tile and bring it to the L2 cache.
      if (index == work.steps - 1) shared.work_wanted.arrive_as_warp();
      const Step step(work, index);
      const NoteTaker taker(arguments, work, step);
      const int4 at =
          bounded_rows(BLOCK_QUERIES, work.live.query_row + step.first_query, step.queries, step.head, work.batch);
      Barrier& loaded = shared.query_ring.acquire(item);
      if (elect_one()) {
        load_tile(arguments.q, at, shared.queries[item % 2], loaded);
        if constexpr (DOUT_STAGES == 2) load_tile(arguments.dout, at, shared.douts[item % 2], loaded);
      }
      __syncwarp();
      taker.write(shared.terms[item % 2], shared.notes[item % 2], arguments, work, step);
      loaded.arrive();
      if constexpr (DOUT_STAGES == 1) {
        Barrier& dout_loaded = shared.dout_ring.acquire(item);
        if (elect_one()) load_tile(arguments.dout, at, shared.douts[0], dout_loaded);
        __syncwarp();
      }
    }
    shared.work_ring.release(count);
  }
}
