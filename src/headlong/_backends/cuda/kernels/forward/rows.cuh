// What a consumer warpgroup of either forward kernel knows of its 64 rows, and does to them whatever their format.
#pragma once
#include "forward/work.cuh"
#include "hardware/store.cuh"
#include "totals.cuh"

template <class Shared>
struct TileRows {
  const Problem& problem;
  const Schedule& schedule;
  Shared& shared;
  const int warpgroup;

  u32 tile = 0;
  u32 item = 0;     // in the rings of keys and values
  float slopes[2];  // ALiBi's, in powers of two

  DEVICE TileRows(const Problem& problem, const Schedule& schedule, Shared& shared, int warpgroup)
      : problem(problem), schedule(schedule), shared(shared), warpgroup(warpgroup) {}

  // The tile's description stays in shared memory, to spare registers.
  DEVICE const Work& work() const { return shared.work[tile % WORK_STAGES]; }

  DEVICE int first_row() const { return (threadIdx.x / 32 - 4) * 16; }

  // Which of the tile's tokens and heads one of this thread's two rows is.
  DEVICE Place place(int half) const { return schedule.place(first_row() + half * 8 + lane_index() / 4); }

  // A block that only other warpgroups see.
  DEVICE void skip_block() {
    shared.key_ring.wait(item);
    shared.key_ring.release(item);
    shared.value_ring.wait(item);
    shared.value_ring.release(item++);
  }

  DEVICE void load_slopes() {
    const bool given = problem.slopes.given() && work().health == Health::good;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      slopes[half] = given ? LOG2_E * problem.slopes.at(work().sequence, work().head + place(half).head) : 0;
    }
  }

  // `scales` multiply each row's q·k. BIASED scores come out in powers of two, and others still need a scale.
  template <int SIZE>
  DEVICE void cap_and_bias(float (&scores)[SIZE], int block, const float (&scales)[2]) const {
    if constexpr (SOFTCAP) {
#pragma unroll
      for (int index = 0; index < SIZE; index++) {
        scores[index] = fast_tanh(scores[index] * (scales[row_half(index)] * problem.cap_scale));
      }
    }
    if constexpr (BIASED) {
      const int origin = work().position - block * BLOCK_KEYS - lane_index() % 4 * 2;
      const float distance[2] = {float(origin + place(0).token), float(origin + place(1).token)};
#pragma unroll
      for (int index = 0; index < SIZE; index++) {
        const int half = row_half(index);
        const float scale = SOFTCAP ? problem.score_scale : scales[half] * problem.score_scale;
        scores[index] = fmaf(-slopes[half], fabsf(distance[half] - column_offset(index)), scores[index] * scale);
      }
    }
  }

  template <int SIZE>
  DEVICE void mask(float (&scores)[SIZE], int block) const {
    const int column = block * BLOCK_KEYS;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int position = work().position + place(half).token;
      mask_row(scores, half, problem.window.first_key(position, 0) - column,
               problem.window.end_key(position, work().keys) - column);
    }
  }

  // Works out what normalises each row, and stores the LSE. Each step treats both rows, so their latencies overlap.
  DEVICE void close_rows(RowTotal (&rows)[2], float (&factors)[2]) {
    const Health health = work().health;
    if (__builtin_expect(problem.sinks.given() && health == Health::good, false)) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        rows[half].add_sink(LOG2_E * problem.sinks.at(0, work().head + place(half).head));
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) factors[half] = health == Health::bad ? not_a_number() : rows[half].factor;
    if (problem.lse == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Place own = place(half);
      store_if(own.token < work().tokens && lane_index() % 4 == 0,
               problem.lse_at(work().batch, work().query_row + own.token, work().head + own.head),
               health == Health::bad ? not_a_number() : rows[half].lse * LN_2);
    }
  }
};
