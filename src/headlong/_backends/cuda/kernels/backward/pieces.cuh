// The consumers' side of a piece: from the accumulators to a slot, as the courier's grant says.
#pragma once
#include "backward/layout.cuh"
#include "hardware/store.cuh"

// dq is worked out transposed, so its rows are head dims, which come in panels of 64, and its columns are queries. The
// warpgroups share the panels; of an odd number, the second's last is a dummy. They share the queries of a single one.
constexpr int OWN_PANELS = (HEAD_PANELS + 1) / 2, OWN_QUERIES = HEAD_PANELS == 1 ? BLOCK_QUERIES / 2 : BLOCK_QUERIES;
using QueryGradient = float[OWN_PANELS][OWN_QUERIES / 2];

DEVICE int first_own_panel(int warpgroup) { return HEAD_PANELS == 1 ? 0 : warpgroup * OWN_PANELS; }
DEVICE int first_own_query(int warpgroup) { return HEAD_PANELS == 1 ? warpgroup * OWN_QUERIES : 0; }

class Handover {
 public:
  DEVICE Handover(const Arguments& arguments, Shared& shared, int warpgroup)
      : arguments(arguments), problem(arguments.problem), shared(shared), warpgroup(warpgroup) {}

  DEVICE void stage_queries(QueryGradient& dq) {
    const Grant& grant = await_grant();
    const bool last = warp_uniform(grant.last);
    // The sign of the rows is 0. It stops the places from being held in registers through all the steps.
    const u32 thread = threadIdx.x + (grant.rows >> 31);
#pragma unroll
    for (int own = 0; own < OWN_PANELS; own++) {
      const int panel = first_own_panel(warpgroup) + own;
      if (HEAD_PANELS > 1 && HEAD_PANELS % 2 == 1 && panel == HEAD_PANELS) break;
      // Four numbers of each thread of each panel make a group of queries.
      constexpr int STRIDE = QUERY_GROUP_FLOATS / 4;
      const int place = first_own_query(warpgroup) / QUERY_GROUP * STRIDE + panel * 128 + thread % 128;
      if (__builtin_expect(!last, true)) {
        stage_sums<STRIDE>(slot().query_sums + place, dq[own]);
      } else {
        finish_sums<STRIDE>(grant, place, dq[own], arguments.scale);
        WIDE_GRADIENTS ? store_queries(grant, panel, dq[own]) : round_queries(panel, dq[own]);
      }
    }
  }

  // Once the warp has published what it staged.
  DEVICE void hand_over() { shared.staged[number++ % COURIERS].arrive(); }

  // All the panels of dk or dv from PANEL on. `columns` is the head dim without its padding.
  template <int PANEL = 0, int SIZE>
  DEVICE void give_keys(const float (&gradient)[SIZE], int columns, float factor) {
    constexpr int LEFT = SIZE - PANEL * PANEL_COLUMNS / 2, OWN = LEFT < 32 ? LEFT : 32;
    float part[OWN];
#pragma unroll
    for (int index = 0; index < OWN; index++) part[index] = gradient[PANEL * PANEL_COLUMNS / 2 + index];
    const Grant& grant = await_grant();
    const int warp = threadIdx.x / 32 - 4, place = warp * KEY_GROUP_FLOATS / 4 + lane_index();
    if (!warp_uniform(grant.last)) {
      stage_sums<32>(slot().key_sums + place, part);
    } else {
      finish_sums<32>(grant, place, part, factor);
      if constexpr (WIDE_GRADIENTS) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const i64 row = 16 * warp + 8 * half + lane_index() / 4;
          store_wide_row(grant.wide + row * problem.group.divide(problem.heads) * columns + PANEL * PANEL_COLUMNS,
                         row < grant.rows ? columns - PANEL * PANEL_COLUMNS : 0, part, half, 1);
        }
      } else {
        stage_rows<INPUT_FORMAT>(reinterpret_cast<SharedTile<TILE_KEYS, 2 * OWN>&>(slot().panel), 16 * warp, part,
                                 {1, 1});
      }
    }
    publish_as_warp();
    hand_over();
    if constexpr (LEFT > OWN) give_keys<PANEL + 1>(gradient, columns, factor);
  }

 private:
  const Arguments& arguments;
  const Problem& problem;
  Shared& shared;
  const int warpgroup;
  u32 number = 0;

  DEVICE PieceSlot& slot() const { return shared.slots[number % SLOTS]; }

  DEVICE const Grant& await_grant() const {
    shared.granted[number % COURIERS].wait(number / COURIERS % 2);
    return shared.grants[number % COURIERS];
  }

  template <int STRIDE, int SIZE>
  static DEVICE void stage_sums(float4* to, const float (&values)[SIZE]) {
#pragma unroll
    for (int index = 0; index < SIZE; index += 4) {
      to[index / 4 * STRIDE] = make_float4(values[index], values[index + 1], values[index + 2], values[index + 3]);
    }
  }

  // Past the piece's rows this reads a neighbour's sums, or the scratch's padding, into rows that are not stored.
  template <int STRIDE, int SIZE>
  static DEVICE void finish_sums(const Grant& grant, int place, float (&values)[SIZE], float factor) {
    const float4* earlier = grant.earlier;
#pragma unroll
    for (int index = 0; index < SIZE; index += 4) {
      const float4 sums = earlier == nullptr ? float4{} : __ldcg(earlier + place + index / 4 * STRIDE);
      values[index] = (values[index] + sums.x) * factor;
      values[index + 1] = (values[index + 1] + sums.y) * factor;
      values[index + 2] = (values[index + 2] + sums.z) * factor;
      values[index + 3] = (values[index + 3] + sums.w) * factor;
    }
  }

  DEVICE void round_queries(int panel, const float (&values)[OWN_QUERIES / 2]) const {
    u32 pairs[OWN_QUERIES / 4];
    round_pairs<INPUT_FORMAT>(values, pairs);
    stage_transposed(slot().dq, first_own_query(warpgroup), panel * PANEL_COLUMNS + threadIdx.x / 32 % 4 * 16, pairs);
  }

  // Eight lanes fill a 32-byte sector.
  DEVICE void store_queries(const Grant& grant, int panel, const float (&values)[OWN_QUERIES / 2]) const {
    const int first_query = first_own_query(warpgroup) + lane_index() % 4 * 2;
    const int first_column = panel * PANEL_COLUMNS + threadIdx.x / 32 % 4 * 16 + lane_index() / 4;
    const i64 stride = static_cast<i64>(problem.heads) * problem.head_dim;
    float* first = grant.wide + first_query * stride + first_column;
    const int queries = grant.rows - first_query, columns = problem.head_dim - first_column;
#pragma unroll
    for (int index = 0; index < OWN_QUERIES / 2; index++) {
      const int query = column_offset(index), column = 8 * row_half(index);
      store_if(query < queries && column < columns, first + query * stride + column, values[index]);
    }
  }
};
