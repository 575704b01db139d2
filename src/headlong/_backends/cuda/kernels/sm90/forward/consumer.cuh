// What a consumer warpgroup of either forward kernel knows of its 64 rows, and does to them whatever their format.
#pragma once
#include "sm90/forward/scheduler.cuh"
#include "ptx/store.cuh"
#include "attention/softmax.cuh"

template <class Shared>
struct ConsumerBase {
  const Problem& problem;
  const Schedule& schedule;
  Shared& shared;
  const int warpgroup;

  u32 tile = 0;
  u32 stage = 0;  // in the K and V pipelines
  Bias biases[2];

  DEVICE ConsumerBase(const Problem& problem, const Schedule& schedule, Shared& shared, int warpgroup)
      : problem(problem), schedule(schedule), shared(shared), warpgroup(warpgroup) {}

  // The `WorkTile` stays in shared memory, to spare registers.
  DEVICE const WorkTile& work() const { return shared.work[tile % WORK_STAGES]; }

  DEVICE int first_row() const { return (threadIdx.x / 32 - 4) * 16; }

  // Which of the tile's tokens and heads one of this thread's two rows is.
  DEVICE Place place(int half) const { return schedule.place(first_row() + half * 8 + lane_index() / 4); }

  // Passes over a KV tile that only other warpgroups see.
  DEVICE void skip_kv_tile() {
    shared.key_pipeline.wait(stage);
    shared.key_pipeline.release(stage);
    shared.value_pipeline.wait(stage);
    shared.value_pipeline.release(stage++);
  }

  DEVICE void load_biases() {
    const bool given = problem.score.biased() && work().validity == Validity::valid;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      biases[half] = given ? problem.score.bias(work().sequence, work().head + place(half).head) : Bias{};
    }
  }

  // The branches of the warp's rows stay in shared memory too.
  DEVICE Branch& branch(int half) const { return (*shared.branches)[first_row() + half * 8 + lane_index() / 4]; }

  DEVICE void load_branches() {
    const WorkTile& tile = work();
    const int first_query = PACKED ? problem.batch.packed_start(tile.sequence) : 0;
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
      const int row = tile.query_row + min(place(half).token, tile.tokens - 1);
      const Branch own = problem.drafts.template branch<4>(tile.batch, row, row - first_query);
      if (lane_index() % 4 == 0) branch(half) = own;
    }
    __syncwarp();
  }

  // A row's position, counted from the Q tile's first token.
  DEVICE int position(int half) const {
    if constexpr (DRAFTS) return place(half).token - branch(half).token() + branch(half).depth();
    return place(half).token;
  }

  // `scales` multiply each row's q·k. BIASED scores come out in base 2, and others still need a scale.
  template <int SIZE>
  DEVICE void apply_score(float (&scores)[SIZE], int kv_tile, const float (&scales)[2]) const {
    if constexpr (NONLINEAR) {
#pragma unroll
      for (int index = 0; index < SIZE; index++) {
        scores[index] = Score::function(scores[index] * (scales[row_half(index)] * problem.score.input_scale));
      }
    }
    if constexpr (BIASED) {
      const int origin = work().kv.distance_of(kv_tile) - lane_index() % 4 * 2;
      const float distance[2] = {float(origin + position(0)), float(origin + position(1))};
#pragma unroll
      for (int index = 0; index < SIZE; index++) {
        const int half = row_half(index);
        const float scale = NONLINEAR ? problem.score.scale : scales[half] * problem.score.scale;
        scores[index] = biases[half].add(scores[index] * scale, distance[half] - column_offset(index));
      }
    }
  }

  template <int SIZE>
  DEVICE void mask(float (&scores)[SIZE], int kv_tile) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if constexpr (DRAFTS) {
        if (BIASED && problem.score.biased()) move_drafts(scores, half, kv_tile);
        problem.mask.apply(scores, half, work().kv, kv_tile, place(half).token, branch(half));
      } else {
        problem.mask.apply(scores, half, work().kv, kv_tile, place(half).token);
      }
    }
  }

  // `apply_score` took each key to lie where it is stored. This gives the drafts the bias of their place in the branch.
  template <int SIZE>
  DEVICE void move_drafts(float (&scores)[SIZE], int half, int kv_tile) const {
    const Branch own = branch(half);
    const int first = own.token() - place(half).token - work().kv.distance_of(kv_tile) + lane_index() % 4 * 2;
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      const int token = first + column_offset(index);
      if (row_half(index) != half || token < 0) continue;
      scores[index] = biases[half].move(scores[index], own.depth() - token, own.distance_to(token));
    }
  }

  // Works out what normalises each row, and stores the LSE. Each step treats both rows, so their latencies overlap.
  DEVICE void finalise_rows(RowSum (&rows)[2], float (&factors)[2], Validity validity) {
    if (__builtin_expect(problem.score.has_sinks() && validity == Validity::valid, false)) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        rows[half].add_sink(problem.score.sink(work().head + place(half).head));
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) factors[half] = validity == Validity::bad ? not_a_number() : rows[half].factor;
    if (problem.lse == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Place own = place(half);
      store_if(own.token < work().tokens && lane_index() % 4 == 0,
               problem.lse_at(work().batch, work().query_row + own.token, work().head + own.head),
               validity == Validity::bad ? not_a_number() : rows[half].lse * LN_2);
    }
  }
};
