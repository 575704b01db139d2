// Each entry's share of dK = dSᵀ·Q and dV = Pᵀ·dO, summed over all the heads of its list, and added to its row's sums.
//
// The additions in the L2 cache set the time. A CTA takes one list and a slice of SLICE_PANELS panels, and all lists
// have one slice before any has the next, so that only that slice of the sums need stay in the cache. Warpgroups take
// tiles in turn and never wait for each other, so the loads and GEMMs of some run under the additions of others.
//
// If DETERMINISTIC, each share is stored in a row of its own. Then a list's slices run side by side, and it is their P
// and dS that stay in the cache.
#include "ptx/wgmma.cuh"
#include "sm90/sparse_backward/sums.cuh"

struct Arguments {
  TensorMap q, dout;
  Lists lists;
  Weights weights;
  float4* sums;  // if DETERMINISTIC, the chunk's entries' own rows
  float scale;
};

using Panel = SharedTile<HEADS, PANEL_COLUMNS>;

struct Shared {
  Panel panels[SLICE_PANELS][1 + FOLDS_DV];  // of Q, of dO, or of both
  Barrier loaded;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Whether a panel of the sums, from this column on, has terms of each kind.
DEVICE bool has_dk(int column) { return FOLDS_DV || column < HEAD_DIM; }
DEVICE bool has_dv(int column) { return FOLDS_DV ? column < VALUE_DIM : column >= HEAD_DIM; }

DEVICE void load_operand(u32 (&words)[HEADS / 4], const uint4* from, bool wanted) {
#pragma unroll
  for (int step = 0; step < HEADS / 16; step++) {
    const uint4 four = !wanted ? uint4{} : DETERMINISTIC ? __ldcg(from + 128 * step) : __ldcs(from + 128 * step);
    words[4 * step] = four.x, words[4 * step + 1] = four.y, words[4 * step + 2] = four.z, words[4 * step + 3] = four.w;
  }
}

DEVICE void send(bool active, float4* to, const float (&four)[4]) {
  if constexpr (DETERMINISTIC) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.f32 [%1], {%2, %3, %4, %5};}" ::"r"(u32{active}),
                 "l"(to), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.v4.f32 [%1], {%2, %3, %4, %5};}" ::"r"(u32{active}),
        "l"(to), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  }
}

// Sends a panel's rows `rows.x` and `rows.y`, which eight lanes have in this half of their accumulators. Those trade
// numbers so that each instruction fills whole 128-byte lines, of which the L2 cache takes a fifth more than of halves.
DEVICE void send_rows(float4* panel, int2 rows, const float (&sums)[PANEL_COLUMNS / 2], int half) {
  const bool second = lane_index() / 4 % 2;
  panel += lane_index() % 8;
#pragma unroll
  for (int line = 0; line < PANEL_COLUMNS / 32; line++) {
    float of_first[4], of_second[4];
#pragma unroll
    for (int word = 0; word < 4; word++) {
      const int index = 16 * line + word / 2 * 4 + 2 * half + word % 2;
      const float left = sums[index], right = sums[index + 8];
      const float traded = __shfl_xor_sync(ALL_LANES, second ? left : right, 4);
      of_first[word] = second ? traded : left, of_second[word] = second ? right : traded;
    }
    send(rows.x != NO_ROW, sums_of(panel, rows.x) + 8 * line, of_first);
    send(rows.y != NO_ROW, sums_of(panel, rows.y) + 8 * line, of_second);
  }
}

// The rows to which an even entry of the list and the next one go.
DEVICE int2 find_rows(const Lists& lists, int list, int entry) {
  const int2 rows = __ldcg(reinterpret_cast<const int2*>(lists.rows_of(list) + entry));
  if constexpr (!DETERMINISTIC) return rows;
  const int own = (list - lists.first) * lists.tiles * TILE_KEYS + entry;
  return {rows.x == NO_ROW ? NO_ROW : own, rows.y == NO_ROW ? NO_ROW : own + 1};
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void headlong_sparse_backward_dkv(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) shared.loaded.initialise(1);
  finish_set_up();

  const Lists& lists = arguments.lists;
  const int list = lists.first + (DETERMINISTIC ? blockIdx.y : blockIdx.x);
  const int first_column = (DETERMINISTIC ? blockIdx.x : blockIdx.y) * SLICE_PANELS * PANEL_COLUMNS;
  const int panels = min(SLICE_PANELS, (SUM_COLUMNS - first_column) / PANEL_COLUMNS);
  const int tiles = divide_up(warp_uniform(lists.lengths[list]), TILE_KEYS);
  if (tiles == 0) return;
  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp == 0 && elect_one()) {
    for (int panel = 0; panel < panels; panel++) {
      const int column = first_column + panel * PANEL_COLUMNS;
      shared.loaded.hold((has_dk(column) + has_dv(column)) * sizeof(Panel));
      if (has_dk(column)) arguments.q.load_box(shared.panels[panel], shared.loaded, column, lists.box(list, 0));
      if (has_dv(column)) {
        arguments.dout.load_box(shared.panels[panel] + FOLDS_DV, shared.loaded, column - FIRST_DV_COLUMN,
                                lists.box(list, 0));
      }
    }
    shared.loaded.arrive();
  }
  __syncwarp();

  const int last_column = first_column + (panels - 1) * PANEL_COLUMNS;
#pragma unroll 1
  for (int tile = warp / 4; tile < tiles; tile += THREADS / 128) {
    u32 ds[HEADS / 4], p[HEADS / 4];
    load_operand(ds, arguments.weights.at(lists, list, tile, Weights::ds, 0), has_dk(first_column));
    load_operand(p, arguments.weights.at(lists, list, tile, Weights::p, 0), FOLDS_DV || has_dv(last_column));
    const int entry = tile * TILE_KEYS + warp % 4 * 16 + lane_index() / 8 * 2;
    const int2 rows[2] = {find_rows(lists, list, entry), find_rows(lists, list, entry + 8)};
    shared.loaded.wait(0);
#pragma unroll 1
    for (int panel = 0; panel < panels; panel++) {
      const int column = first_column + panel * PANEL_COLUMNS;
      float sums[PANEL_COLUMNS / 2];
      forget(sums);
      if (has_dk(column)) {
        gemm_rs(sums, ds, fresh_operand(shared.panels[panel][0]), false);
        wgmma_wait<0>();
        fence_operand(sums), fence_operand(ds);
#pragma unroll
        for (float& sum : sums) sum *= arguments.scale * P_SCALE;
      }
      if (has_dv(column)) {
        gemm_rs(sums, p, fresh_operand(shared.panels[panel][FOLDS_DV]), FOLDS_DV);
        wgmma_wait<0>();
        fence_operand(sums), fence_operand(p);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) send_rows(arguments.sums + column / 4, rows[half], sums, half);
    }
  }
}
