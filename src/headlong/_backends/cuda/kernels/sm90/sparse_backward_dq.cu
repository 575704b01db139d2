// The sparse backward pass's dQ, and the P and dS from which the next kernel makes dK and dV. A CTA takes HEADS heads
// of one list, holds their Q and dO, and walks the list's tiles. Keys are the rows of every GEMM, so few heads cost few
// columns.
//
//   warpgroup 0   gathers the keys, which are the values too
//   warpgroup 1   Sᵀ and Pᵀ, and the even panels of dQᵀ = Kᵀ·dSᵀ
//   warpgroup 2   dPᵀ and dSᵀ, and the other panels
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

constexpr int CONSUMER_WARPS = 8, SCORES = HEADS / 2;

// A part is two panels, and the last has any ninth too.
constexpr int PARTS = 4;
DEVICE constexpr int part_of(int panel) { return panel < 2 * PARTS ? panel / 2 : PARTS - 1; }
DEVICE constexpr bool starts_part(int panel) { return panel == 2 * part_of(panel); }

// Named barriers of both consumer warpgroups, with a phase per tile.
constexpr int P_STORED = 1, DS_STORED = 2;

struct Shared {
  QueryTile queries;  // and at the end dQ
  DoutTile douts;
  KeyTile keys[STAGES];
  union {                                       // a warp's rows of dS lie over the P that it alone reads
    float4 p[divide_up(SCORES, 16)][4][4][32];  // by 16 scores, warp, 4 scores and lane
    DsTile ds;
  };
  Pipeline<STAGES * PARTS> key_pipeline;  // a stage per part: warpgroup 0 to the consumers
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

template <Weights::Kind KIND>
class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, Work work)
      : arguments(arguments), shared(shared), work(work) {}

  DEVICE void run() {
    load_terms();
    shared.queries_loaded.wait(0);
#pragma unroll 1
    for (int tile = 0; tile < work.tiles(); tile++) {
      float scores[SCORES];
      u32 rounded[SCORES / 2];
      MAKES_P ? multiply(scores, shared.queries, tile) : multiply(scores, shared.douts, tile);
      MAKES_P ? finish_p(scores, rounded, tile) : finish_ds(scores, rounded);
      if constexpr (MAKES_P) save(rounded, tile);
      named_barrier_sync<DS_STORED, 32 * CONSUMER_WARPS>();
      accumulate_dq(rounded, tile);
    }
    store_dq();
  }

 private:
  static constexpr bool MAKES_P = KIND == Weights::p;
  static constexpr int OWN_PANELS = MAKES_P ? PARTS : KeyTile::PANELS - PARTS;
  static DEVICE constexpr int panel_of(int own) { return own < PARTS ? 2 * own + !MAKES_P : 2 * PARTS; }
  using Mma = Wgmma<HEADS>;

  const Arguments& arguments;
  Shared& shared;
  const Work work;
  const int warp = warp_uniform(threadIdx.x / 32 % 4);

  float dq[OWN_PANELS][SCORES] = {};
  float terms[SCORES / 2];  // of this thread's heads: the LSE to base two, or delta

  static DEVICE constexpr int term_of(int score) { return score / 4 * 2 + score % 2; }
  DEVICE float4& shared_p(int score) const { return shared.p[score / 16][warp][score / 4 % 4][lane_index()]; }

  // Heads past the group's last get P = 0, like those with no keys.
  DEVICE void load_terms() {
#pragma unroll
    for (int score = 0; score < SCORES; score++) {
      if (row_half(score) != 0) continue;
      const int head = work.first_head + lane_index() % 4 * 2 + column_offset(score), group = arguments.lists.group;
      const i64 index = arguments.lists.lse_index(work.list, min(head, group - 1));
      const float lse = arguments.lse[index], term = MAKES_P ? lse * LOG2_E : arguments.delta[index];
      terms[term_of(score)] = head >= group | is_empty(lse) ? (MAKES_P ? infinity() : 0) : term;
    }
  }

  // Sᵀ = K·Qᵀ, or dPᵀ = V·dOᵀ.
  template <class Right>
  DEVICE void multiply(float (&scores)[SCORES], const Right& held, int tile) {
    const auto keys = fresh_operand(shared.keys[tile % STAGES]);
    const auto right = fresh_operand(held);
#pragma unroll
    for (int step = 0; step < Right::COLUMNS / 16; step++) {
      if (step % 4 == 0 && starts_part(step / 4)) {
        shared.key_pipeline.wait(tile * PARTS + part_of(step / 4));
        fence_async_proxy();
        wgmma_fence();
      }
      if (step == 0) Mma::start<false>(scores, keys.columns(step), right.columns(step));
      if (step > 0) Mma::add<false>(scores, keys.columns(step), right.columns(step), true);
      if (step % 4 == 3 && (starts_part(step / 4 + 1) || step + 1 == Right::COLUMNS / 16)) wgmma_commit();
    }
    wgmma_wait<0>();
    fence_operand(scores);
  }

  DEVICE void finish_p(float (&scores)[SCORES], u32 (&rounded)[SCORES / 2], int tile) {
    const int keys_after = work.length - tile * TILE_KEYS - 16 * warp - lane_index() / 4;
    const float scale = arguments.scale * LOG2_E;
    // The last tile's dS must have been read. With one buffer, this tile's keys could not have come before that.
    if (STAGES > 1) shared.key_pipeline.acquire((tile + STAGES) * PARTS - 1);
#pragma unroll
    for (int index = 0; index < SCORES; index++) {
      // A score within the LSE's own rounding error of it gets P = 1, or that error alone could make P 0 or infinite.
      const float lse = terms[term_of(index)], exponent = scores[index] * scale - lse;
      const float p = fast_exp2(exponent > -0x1p-22f * fabsf(lse) ? 0 : exponent);
      scores[index] = 8 * row_half(index) < keys_after ? p : 0;
      if (index % 4 == 3) shared_p(index) = {scores[index - 3], scores[index - 2], scores[index - 1], scores[index]};
    }
    named_barrier_arrive<P_STORED, 32 * CONSUMER_WARPS>();
#pragma unroll
    for (float& p : scores) p *= P_SCALE;
    round_pairs<INPUT_FORMAT>(scores, rounded);
  }

  // dS = P * (dP - delta), where dS is the gradient of the scaled scores.
  DEVICE void finish_ds(float (&scores)[SCORES], u32 (&rounded)[SCORES / 2]) {
#pragma unroll
    for (int index = 0; index < SCORES; index++) scores[index] -= terms[term_of(index)];
    fence_operand(scores);
    named_barrier_sync<P_STORED, 32 * CONSUMER_WARPS>();
#pragma unroll
    for (int index = 0; index < SCORES; index += 4) {
      const float4 p = shared_p(index);
      scores[index] *= p.x, scores[index + 1] *= p.y, scores[index + 2] *= p.z, scores[index + 3] *= p.w;
    }
    __syncwarp();
    stage_rows<INPUT_FORMAT>(shared.ds, 16 * warp, scores, {1, 1});
    round_pairs<INPUT_FORMAT>(scores, rounded);
  }

  DEVICE void save(const u32 (&rounded)[SCORES / 2], int tile) const {
    uint4* to = arguments.weights.at(arguments.lists, work.list, tile, KIND, work.first_head / 16);
#pragma unroll
    for (int step = 0; step < HEADS / 16; step++) {
      const u32* words = rounded + 4 * step;
      __stcs(to + 128 * step, make_uint4(words[0], words[1], words[2], words[3]));
    }
  }

  DEVICE void accumulate_dq(const u32 (&rounded)[SCORES / 2], int tile) {
    const auto keys = fresh_operand(shared.keys[tile % STAGES]);
    const auto ds = fresh_operand(shared.ds);
#pragma unroll
    for (auto& panel : dq) fence_operand(panel);
    wgmma_fence();
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
#pragma unroll
      for (int own = 0; own < OWN_PANELS; own++) {
        if (part_of(panel_of(own)) != part) continue;
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 16; step++) {
          Mma::add<true, true>(dq[own], keys.rows(step, panel_of(own)), ds.rows(step), true);
        }
      }
      wgmma_commit();
      if (!MAKES_P && part == 0) save(rounded, tile);
      if (part > 0) {
        wgmma_wait<1>();
        shared.key_pipeline.release(tile * PARTS + part - 1);
      }
    }
    wgmma_wait<0>();
    shared.key_pipeline.release(tile * PARTS + PARTS - 1);
#pragma unroll
    for (auto& panel : dq) fence_operand(panel);
  }

  // The last S was done before its dS, so Q's memory is free.
  DEVICE void store_dq() {
    const float factor = work.length == BAD_LIST ? not_a_number() : arguments.scale;
#pragma unroll
    for (int own = 0; own < OWN_PANELS; own++) {
      u32 rounded[SCORES / 2];
#pragma unroll
      for (float& value : dq[own]) value *= factor;
      round_pairs<INPUT_FORMAT>(dq[own], rounded);
      stage_transposed(shared.queries, 0, panel_of(own) * PANEL_COLUMNS + 16 * warp, rounded);
    }
    fence_async_proxy();
    named_barrier_sync<DS_STORED, 32 * CONSUMER_WARPS>();
    if (MAKES_P && warp == 0 && elect_one()) {
      arguments.dq.store(shared.queries, arguments.lists.box(work.list, work.first_head));
    }
  }
};

extern "C" __global__ __launch_bounds__(384, 1) void headlong_sparse_backward_dq(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.key_pipeline.initialise(CONSUMER_WARPS, 128);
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
    Consumer<Weights::p>(arguments, shared, work).run();
  } else {
    setmaxnreg_inc<232>();
    Consumer<Weights::ds>(arguments, shared, work).run();
  }
}
