// The sparse backward pass's dQ, and the P and dS from which the next kernel makes dK and dV. A CTA takes HEADS heads
// of one list, holds their Q and dO, and walks the list's tiles. Keys are the rows of every GEMM, so few heads cost few
// columns.
//
//   warpgroup 0   gathers the keys, which are the values too
//   warpgroup 1   Sᵀ, dPᵀ, Pᵀ and dSᵀ, and three panels of dQᵀ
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

constexpr int CONSUMER_WARPS = 8, SCORES = HEADS / 2;

// A part is two panels, and the last has any ninth too.
constexpr int PARTS = 4;
DEVICE constexpr int part_of(int panel) { return panel < 2 * PARTS ? panel / 2 : PARTS - 1; }

struct Shared {
  QueryTile queries;  // and at the end dQ
  DoutTile douts;
  KeyTile keys[STAGES];
  DsTile ds;
  Pipeline<STAGES * PARTS> key_pipeline;  // a stage per part: warpgroup 0 to the consumers
  Barrier queries_loaded;                 // with dO
  Barrier ds_stored;                      // a phase per tile: warpgroup 1 to both
  Barrier dq_staged;                      // both to the thread that stores it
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

// A warpgroup's panels of dQᵀ = Kᵀ·dSᵀ. The two take panels in turn, and the second has the rest.
template <bool FIRST>
class DqPanels {
 public:
  DEVICE DqPanels(const Arguments& arguments, Shared& shared) : arguments(arguments), shared(shared) {}

  // Waits for the tile's dS, and releases its keys.
  DEVICE void accumulate(int tile) {
    const auto keys = fresh_operand(shared.keys[tile % STAGES]);
    const auto ds = fresh_operand(shared.ds);
    shared.ds_stored.wait(tile % 2);
#pragma unroll
    for (auto& panel : dq) fence_operand(panel);
    wgmma_fence();
#pragma unroll
    for (int part = 0; part < OWN_PARTS; part++) {
#pragma unroll
      for (int own = 0; own < OWN_PANELS; own++) {
        if (part_of(panel_of(own)) != part) continue;
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 16; step++) {
          Mma::add<true, true>(dq[own], keys.rows(step, panel_of(own)), ds.rows(step), true);
        }
      }
      wgmma_commit();
      if (part == 0) continue;
      wgmma_wait<1>();
      shared.key_pipeline.release(tile * PARTS + part - 1);
    }
    wgmma_wait<0>();
#pragma unroll
    for (int part = OWN_PARTS - 1; part < PARTS; part++) shared.key_pipeline.release(tile * PARTS + part);
#pragma unroll
    for (auto& panel : dq) fence_operand(panel);
  }

  // The last S was done before its dS, so Q's memory is free.
  DEVICE void store(Work work) {
    const float factor = work.length == BAD_LIST ? not_a_number() : arguments.scale;
    const int warp = warp_uniform(threadIdx.x / 32 % 4);
#pragma unroll
    for (int own = 0; own < OWN_PANELS; own++) {
      u32 rounded[SCORES / 2];
#pragma unroll
      for (float& value : dq[own]) value *= factor;
      round_pairs<INPUT_FORMAT>(dq[own], rounded);
      stage_transposed(shared.queries, 0, panel_of(own) * PANEL_COLUMNS + 16 * warp, rounded);
    }
    fence_async_proxy();
    shared.dq_staged.arrive();
    if (FIRST && warp == 0 && elect_one()) {
      shared.dq_staged.wait(0);
      arguments.dq.store(shared.queries, arguments.lists.box(work.list, work.first_head));
    }
  }

 private:
  static constexpr int TURNS = 3;
  static constexpr int OWN_PANELS = FIRST ? TURNS : KeyTile::PANELS - TURNS, OWN_PARTS = FIRST ? TURNS : PARTS;
  static DEVICE constexpr int panel_of(int own) { return own < TURNS ? 2 * own + !FIRST : own + TURNS; }

  const Arguments& arguments;
  Shared& shared;
  float dq[OWN_PANELS][SCORES] = {};
};

// Warpgroup 1.
class Scorer {
 public:
  DEVICE Scorer(const Arguments& arguments, Shared& shared, Work work)
      : arguments(arguments), shared(shared), work(work) {}

  DEVICE void run() {
    DqPanels<true> dq(arguments, shared);
    load_statistics();
    shared.queries_loaded.wait(0);
#pragma unroll 1
    for (int tile = 0; tile < work.tiles(); tile++) {
      Scores p, ds;
      start_scores(p, ds, tile);
      finish_p(p, tile);
      finish_ds(p, ds, tile);
      dq.accumulate(tile);
      save(p, P_SCALE, tile, Weights::p);  // under the other warpgroup's last panels
      save(ds, 1, tile, Weights::ds);
    }
    dq.store(work);
  }

 private:
  // The parts of dP that come before the end of S, and so give the last keys time to land.
  static constexpr int EARLY_PARTS = 2;
  using Scores = float[SCORES];

  const Arguments& arguments;
  Shared& shared;
  const Work work;
  const int first_key = 16 * warp_uniform(threadIdx.x / 32 % 4);  // of this warp, in a tile
  float lse[SCORES / 2], delta[SCORES / 2];                       // of this thread's heads; the LSE to base two

  // Heads past the group's last get P = 0, like those with no keys.
  DEVICE void load_statistics() {
#pragma unroll
    for (int score = 0; score < SCORES; score++) {
      if (row_half(score) != 0) continue;
      const int head = work.first_head + lane_index() % 4 * 2 + column_offset(score), group = arguments.lists.group;
      const i64 index = arguments.lists.lse_index(work.list, min(head, group - 1));
      const float own_lse = arguments.lse[index], own_delta = arguments.delta[index];
      const bool empty = head >= group | is_empty(own_lse);
      lse[own_column(score)] = empty ? infinity() : own_lse * LOG2_E;
      delta[own_column(score)] = empty ? 0 : own_delta;
    }
  }

  // One part's instructions of result = keys · rightᵀ.
  template <class Right>
  static DEVICE void issue(Scores& result, Operand<KeyTile> keys, Operand<Right> right, int part) {
    if (part == 0) Mma::start<false>(result, keys.columns(0), right.columns(0));
#pragma unroll
    for (int step = 1; step < Right::COLUMNS / 16; step++) {
      if (part_of(step / 4) == part) Mma::add<false>(result, keys.columns(step), right.columns(step), true);
    }
  }

  // Starts Sᵀ = K·Qᵀ, and in `ds` dPᵀ = V·dOᵀ.
  DEVICE void start_scores(Scores& scores, Scores& ds, int tile) {
    const auto keys = fresh_operand(shared.keys[tile % STAGES]);
    const auto queries = fresh_operand(shared.queries);
    const auto douts = fresh_operand(shared.douts);
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      shared.key_pipeline.wait(tile * PARTS + part);
      fence_async_proxy();
      wgmma_fence();
      issue(scores, keys, queries, part);
      if (part < EARLY_PARTS) issue(ds, keys, douts, part);
      wgmma_commit();
    }
#pragma unroll
    for (int part = EARLY_PARTS; part < PARTS; part++) issue(ds, keys, douts, part);
    wgmma_commit();
  }

  DEVICE void finish_p(Scores& scores, int tile) const {
    const int keys_after = work.length - tile * TILE_KEYS - first_key - lane_index() / 4;
    const float scale = arguments.scale * LOG2_E;
    wgmma_wait<1>();
    fence_operand(scores);
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      // A score within the LSE's own rounding error of it gets P = 1, or that error alone could make P 0 or infinite.
      const float own_lse = lse[own_column(index)], exponent = scores[index] * scale - own_lse;
      const float p = fast_exp2(exponent * 0x1p22f > -fabsf(own_lse) ? 0 : exponent);
      scores[index] = 8 * row_half(index) < keys_after ? p : 0;
    }
    fence_operand(scores);
  }

  // dS = P * (dP - delta), where dS is the gradient of the scaled scores.
  DEVICE void finish_ds(const Scores& p, Scores& ds, int tile) const {
    // Until the last tile's dS has been read. With one buffer that is long past, but without this loop ptxas would put
    // the exponentials after the wait for dP.
    shared.key_pipeline.acquire((tile + STAGES) * PARTS - 1);
    wgmma_wait<0>();
    fence_operand(ds);
#pragma unroll
    for (int index = 0; index < SCORES; index++) ds[index] = p[index] * (ds[index] - delta[own_column(index)]);
    stage_rows<INPUT_FORMAT>(shared.ds, first_key, ds, {1, 1});
    shared.ds_stored.arrive();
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
  DqPanels<false> dq(arguments, shared);
  shared.queries_loaded.wait(0);
#pragma unroll 1
  for (int tile = 0; tile < work.tiles(); tile++) dq.accumulate(tile);
  dq.store(work);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void headlong_sparse_backward_dq(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.key_pipeline.initialise(CONSUMER_WARPS, 128);
    shared.queries_loaded.initialise(2);
    shared.ds_stored.initialise(128);
    shared.dq_staged.initialise(32 * CONSUMER_WARPS);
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
