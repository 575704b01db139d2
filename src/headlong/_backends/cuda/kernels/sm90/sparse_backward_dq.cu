// The sparse backward pass's dQ, and the P and dS from which the next kernel makes dK and dV. A CTA takes HEADS heads
// of one list, holds their Q and dO, and walks the list's tiles. Keys are the rows of every GEMM, so few heads cost few
// columns.
//
//   warpgroup 0   gathers the keys, which are the values too
//   warpgroup 1   Sᵀ, dPᵀ, Pᵀ and dSᵀ, and the last panels of dQᵀ
//   warpgroup 2   the other panels
//
// Beside the Q and dO of 64 heads there is room for one tile of keys. So a tile comes and goes in PARTS: each is filled
// again once its panels of dQ are done, and S and dP start on the first while the others are on their way.
#include "attention/kv.cuh"
#include "ptx/store.cuh"
#include "sm90/sparse_backward/lists.cuh"

struct Arguments {
  TensorMap q, dout, dq;
  Lists lists;
  Weights weights;
  Heads keys;  // a page is a batch entry
  Divisor page_size;
  const float *lse, *delta;
  float scale;
  int head_blocks;  // the CTAs of a list
};

using KeyTile = SharedTile<TILE_KEYS, HEAD_DIM>;
using QueryTile = SharedTile<HEADS, HEAD_DIM>;
using DoutTile = SharedTile<HEADS, VALUE_DIM>;
using DsTile = SharedTile<TILE_KEYS, HEADS>;
using Mma = Wgmma<HEADS>;

constexpr int CONSUMER_THREADS = 256, SCORES = HEADS / 2;

// A part is two panels, and the last has any ninth too. That one is the dQ of warpgroup 1.
constexpr int PARTS = 4, LAST_PART = PARTS - 1;
DEVICE constexpr int part_of(int panel) { return panel < 2 * PARTS ? panel / 2 : PARTS - 1; }

// Named barriers. For each tile, warpgroup 1 tells warpgroup 2 and itself of dS. At the end both meet.
constexpr int DS_STORED = 1, OWN_DS_STORED = 2, DQ_STAGED = 3;

constexpr float LARGE_LSE = 1024;  // as in attention/elementwise.cuh

struct Shared {
  QueryTile queries;  // and at the end dQ
  DoutTile douts;
  KeyTile keys[STAGES];
  DsTile ds;
  Pipeline<STAGES * PARTS> key_pipeline;  // a stage per part: warpgroup 0 to the one with its dQ
  Barrier queries_loaded;                 // with dO
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Work {
  int list, first_head, length;

  DEVICE int tiles() const { return divide_up(length, TILE_KEYS); }
};

// Eight lanes copy each 128-byte line of four rows. They need no shuffle, which would wait behind the GEMMs.
class Gatherer {
 public:
  DEVICE Gatherer(const Arguments& arguments, Shared& shared, Work work)
      : arguments(arguments), shared(shared), work(work) {}

  DEVICE void run() {
    int4 next = fetch(0);
#pragma unroll 1
    for (int tile = 0; tile < work.tiles(); tile++) {
      const int rows[4] = {next.x, next.y, next.z, next.w};
      next = fetch(tile + 1);
      const char* from[4];
#pragma unroll
      for (int row = 0; row < 4; row++) from[row] = locate(rows[row]) + chunk * 16;
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        Barrier& loaded = shared.key_pipeline.acquire(tile * PARTS + part);
#pragma unroll
        for (int row = 0; row < 4; row++) {
          const u32 to = shared.keys[tile % STAGES].chunk_address(first_row + row, chunk);
#pragma unroll
          for (int panel = 0; panel < KeyTile::PANELS; panel++) {
            if (part_of(panel) != part) continue;
            copy_chunk<false>(to + panel * KeyTile::PANEL_BYTES, from[row] + panel * PANEL_ROW_BYTES, rows[row] < 0);
          }
        }
        loaded.arrive_after_gathers();
      }
      if (STAGES == 1 && tile + 1 < work.tiles()) prefetch(next);
    }
    wait_gathers();
  }

 private:
  const Arguments& arguments;
  Shared& shared;
  const Work work;
  const int first_row = threadIdx.x / 8 * 4, chunk = threadIdx.x % 8;

  DEVICE int4 fetch(int tile) const {
    const int* rows = arguments.lists.rows_of(work.list) + min(tile, arguments.lists.tiles - 1) * TILE_KEYS;
    return __ldcg(reinterpret_cast<const int4*>(rows + first_row));
  }

  DEVICE const char* locate(int row) const {
    const int slot = arguments.lists.kv_heads.divide(max(row, 0)), page = arguments.page_size.divide(slot);
    const int head = arguments.lists.kv_head(work.list);
    return reinterpret_cast<const char*>(arguments.keys.at(page, slot - page * arguments.page_size.value, head));
  }

  // With one buffer, the consumers would wait out every miss in the L2 cache.
  DEVICE void prefetch(int4 rows) const {
    const int row = chunk == 0 ? rows.x : chunk == 1 ? rows.y : chunk == 2 ? rows.z : rows.w;
    if (chunk < 4 && row >= 0) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(locate(row)), "n"(2 * HEAD_DIM));
    }
  }
};

// A warpgroup's panels of dQᵀ = Kᵀ·dSᵀ: those of the parts from FIRST_PART up to END_PART.
template <int FIRST_PART, int END_PART>
class DqPanels {
 public:
  DEVICE DqPanels(const Arguments& arguments, Shared& shared) : arguments(arguments), shared(shared) {}

  // After DS_STORED, and so after S and dP, nothing else reads these parts of the tile. Releases them.
  DEVICE void accumulate(int tile) {
    const auto keys = fresh_operand(shared.keys[tile % STAGES]);
    const auto ds = fresh_operand(shared.ds);
#pragma unroll
    for (auto& panel : dq) fence_operand(panel);
    wgmma_fence();
#pragma unroll
    for (int panel = FIRST_PANEL; panel < END_PANEL; panel++) {
#pragma unroll
      for (int step = 0; step < TILE_KEYS / 16; step++) {
        Mma::add<true, true>(dq[panel - FIRST_PANEL], keys.rows(step, panel), ds.rows(step), true);
      }
      wgmma_commit();
      if (panel == FIRST_PANEL || part_of(panel) == part_of(panel - 1)) continue;
      wgmma_wait<1>();
      shared.key_pipeline.release(tile * PARTS + part_of(panel - 1));
    }
    wgmma_wait<0>();
    shared.key_pipeline.release(tile * PARTS + END_PART - 1);
#pragma unroll
    for (auto& panel : dq) fence_operand(panel);
  }

  // The last S was done before its dS, so Q's memory is free.
  DEVICE void store(Work work) {
    const float factor = work.length == BAD_LIST ? not_a_number() : arguments.scale;
    const int warp = warp_uniform(threadIdx.x / 32 % 4);
#pragma unroll
    for (int own = 0; own < END_PANEL - FIRST_PANEL; own++) {
      u32 rounded[SCORES / 2];
#pragma unroll
      for (float& value : dq[own]) value *= factor;
      round_pairs<INPUT_FORMAT>(dq[own], rounded);
      stage_transposed(shared.queries, 0, (FIRST_PANEL + own) * PANEL_COLUMNS + 16 * warp, rounded);
    }
    fence_async_proxy();
    named_barrier_sync<DQ_STAGED, CONSUMER_THREADS>();
    if (FIRST_PART == 0 && warp == 0 && elect_one()) {
      arguments.dq.store(shared.queries, arguments.lists.box(work.list, work.first_head));
    }
  }

 private:
  static constexpr int FIRST_PANEL = 2 * FIRST_PART, END_PANEL = END_PART < PARTS ? 2 * END_PART : KeyTile::PANELS;

  const Arguments& arguments;
  Shared& shared;
  float dq[END_PANEL - FIRST_PANEL][SCORES] = {};
};

// Warpgroup 1.
class Scorer {
 public:
  DEVICE Scorer(const Arguments& arguments, Shared& shared, Work work)
      : arguments(arguments), shared(shared), work(work) {}

  DEVICE void run() {
    DqPanels<LAST_PART, PARTS> dq(arguments, shared);
    load_statistics();
    shared.queries_loaded.wait(0);
#pragma unroll 1
    for (int tile = 0; tile < work.tiles(); tile++) {
      Scores p, ds;
      find_p(p, ds, tile);
      finish_ds(p, ds, tile);
      named_barrier_arrive<DS_STORED, CONSUMER_THREADS>();
      // These stores take as long as the other warpgroup's panels.
      save(p, P_SCALE, tile, Weights::p);
      save(ds, 1, tile, Weights::ds);
      named_barrier_sync<OWN_DS_STORED, 128>();
      dq.accumulate(tile);
    }
    dq.store(work);
  }

 private:
  // The panels of dP that follow S, and hide the exponentials. The others give the last keys time to land.
  static constexpr int LATE_PANELS = 4, EARLY_PANELS = DoutTile::PANELS - LATE_PANELS;
  using Scores = float[SCORES];

  const Arguments& arguments;
  Shared& shared;
  const Work work;
  const int first_key = 16 * warp_uniform(threadIdx.x / 32 % 4);  // of this warp, in a tile
  float lse[SCORES / 2], delta[SCORES / 2];                       // of this thread's heads; the LSE to base two
  int plain_tiles;  // the first ones, which are full, unless an LSE is large

  static DEVICE constexpr int own_head(int score) { return score / 4 * 2 + score % 2; }

  // Heads past the group's last get P = 0, like those with no keys.
  DEVICE void load_statistics() {
    bool large = false;
#pragma unroll
    for (int score = 0; score < SCORES; score++) {
      if (row_half(score) != 0) continue;
      const int head = work.first_head + lane_index() % 4 * 2 + column_offset(score), group = arguments.lists.group;
      const i64 index = arguments.lists.lse_index(work.list, min(head, group - 1));
      const float own_lse = arguments.lse[index], own_delta = arguments.delta[index];
      const bool empty = head >= group | is_empty(own_lse);
      lse[own_head(score)] = empty ? infinity() : own_lse * LOG2_E;
      delta[own_head(score)] = empty ? 0 : own_delta;
      large |= !empty & fabsf(own_lse) > LARGE_LSE;
    }
    plain_tiles = warp_uniform(__any_sync(ALL_LANES, large) ? 0 : work.length / TILE_KEYS);
  }

  // One panel's instructions of result = keys · rightᵀ.
  template <class Right>
  static DEVICE void issue(Scores& result, Operand<KeyTile> keys, Operand<Right> right, int panel) {
#pragma unroll
    for (int step = 4 * panel; step < 4 * panel + 4; step++) {
      if (step == 0) Mma::start<false>(result, keys.columns(step), right.columns(step));
      if (step > 0) Mma::add<false>(result, keys.columns(step), right.columns(step), true);
    }
  }

  // Finds Pᵀ from Sᵀ = K·Qᵀ, and starts dPᵀ = V·dOᵀ.
  DEVICE void find_p(Scores& p, Scores& dp, int tile) {
    const auto keys = fresh_operand(shared.keys[tile % STAGES]);
    const auto queries = fresh_operand(shared.queries);
    const auto douts = fresh_operand(shared.douts);
#pragma unroll
    for (int panel = 0; panel < KeyTile::PANELS; panel++) {
      if (panel == 2 * part_of(panel)) {
        shared.key_pipeline.wait(tile * PARTS + part_of(panel));
        fence_async_proxy();
      }
      wgmma_fence();
      issue(p, keys, queries, panel);
      if (panel < EARLY_PANELS) issue(dp, keys, douts, panel);
      wgmma_commit();
    }
    // A warp can run only a few instructions ahead of the tensor cores, so the arithmetic must lie between those.
#pragma unroll
    for (int late = 0; late < LATE_PANELS; late++) {
      wgmma_fence();
      issue(dp, keys, douts, EARLY_PANELS + late);
      wgmma_commit();
      if (late == 0) wgmma_wait<1>();
      fence_operand(p);
      __builtin_expect(tile < plain_tiles, true) ? exponentiate<false>(p, late, tile)
                                                 : exponentiate<true>(p, late, tile);
      fence_operand(p);
    }
  }

  // Turns a share of S into P. If CAREFUL, it hides the rows past the list's end, and a score within the LSE's own
  // rounding error of it gets P = 1, or that error alone could make P 0 or infinite.
  template <bool CAREFUL>
  DEVICE void exponentiate(Scores& scores, int share, int tile) const {
    const int keys_after = work.length - tile * TILE_KEYS - first_key - lane_index() / 4;
#pragma unroll
    for (int count = 0; count < SCORES / LATE_PANELS; count++) {
      const int index = share * (SCORES / LATE_PANELS) + count;
      const float own_lse = lse[own_head(index)];
      float exponent = scores[index] * (arguments.scale * LOG2_E) - own_lse;
      if (CAREFUL && exponent * 0x1p22f > -fabsf(own_lse)) exponent = 0;
      if (CAREFUL && 8 * row_half(index) >= keys_after) exponent = -infinity();
      scores[index] = fast_exp2(exponent);
    }
  }

  // dS = P * (dP - delta), where dS is the gradient of the scaled scores.
  DEVICE void finish_ds(const Scores& p, Scores& ds, int tile) const {
    // Until both warpgroups have read the last tile's dS. With one buffer, these keys could not have come before.
#pragma unroll
    for (int part = LAST_PART - 1; STAGES > 1 && part < PARTS; part++) {
      shared.key_pipeline.acquire((tile + STAGES - 1) * PARTS + part);
    }
    wgmma_wait<0>();
    fence_operand(ds);
#pragma unroll
    for (int index = 0; index < SCORES; index++) ds[index] = p[index] * (ds[index] - delta[own_head(index)]);
    stage_rows<INPUT_FORMAT>(shared.ds, first_key, ds, {1, 1});
  }

  DEVICE void save(const Scores& values, float factor, int tile, Weights::Kind kind) const {
    uint4* to = arguments.weights.at(arguments.lists, work.list, tile, kind, work.first_head / 16);
#pragma unroll
    for (int step = 0; step < HEADS / 16; step++) {
      const auto pair = [&](int word) {
        return pack_pair<INPUT_FORMAT>(values[8 * step + 2 * word] * factor, values[8 * step + 2 * word + 1] * factor);
      };
      __stcs(to + 128 * step, make_uint4(pair(0), pair(1), pair(2), pair(3)));
    }
  }
};

// Warpgroup 2.
DEVICE void accumulate_dq(const Arguments& arguments, Shared& shared, Work work) {
  DqPanels<0, LAST_PART> dq(arguments, shared);
  shared.queries_loaded.wait(0);
#pragma unroll 1
  for (int tile = 0; tile < work.tiles(); tile++) {
    named_barrier_sync<DS_STORED, CONSUMER_THREADS>();
    dq.accumulate(tile);
  }
  dq.store(work);
}

extern "C" __global__ __launch_bounds__(384, 1) void headlong_sparse_backward_dq(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.key_pipeline.initialise(4, 128);
    shared.queries_loaded.initialise(2);
  }
  finish_set_up();

  const int list = arguments.lists.first + blockIdx.x / arguments.head_blocks;
  const int first_head = blockIdx.x % arguments.head_blocks * HEADS;
  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp == 0 && elect_one()) {
    arguments.q.expect_and_load(shared.queries, shared.queries_loaded, arguments.lists.box(list, first_head));
    arguments.dout.expect_and_load(shared.douts, shared.queries_loaded, arguments.lists.box(list, first_head));
  }
  const Work work{list, first_head, warp_uniform(arguments.lists.lengths[list])};
  if (warp < 4) {
    setmaxnreg_dec<40>();
    Gatherer(arguments, shared, work).run();
  } else if (warp < 8) {
    setmaxnreg_inc<232>();
    Scorer(arguments, shared, work).run();
  } else {
    setmaxnreg_inc<232>();
    accumulate_dq(arguments, shared, work);
  }
}
