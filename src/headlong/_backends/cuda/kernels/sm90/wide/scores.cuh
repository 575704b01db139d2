// The wide kernel's softmax warpgroup: S = Q·Kᵀ for all 64 rows, and from that P, which it stores for the other two.
//
// A GEMM of this shape with both operands in shared memory would take all its bandwidth. So the first half of Q, and
// its last panel if ROPE, stay in registers, which also leaves room for more keys.
#pragma once
#include "ptx/mma.cuh"
#include "sm90/forward/softmax.cuh"
#include "sm90/wide/layout.cuh"

class ScoreWarpgroup : public ConsumerBase<Shared> {
 public:
  DEVICE ScoreWarpgroup(const Arguments& arguments, Shared& shared)
      : ConsumerBase(arguments, shared, 0), arguments(arguments) {}

  DEVICE void run() {
    for (u32 loaded_tiles = 0; tile < schedule.max_tiles; tile++) {  // bounded for the reason in forward.cu
      shared.work_pipeline.wait(tile);
      if (warp_uniform(work().tokens) == 0) return;
      const Visits visits = shared.visits[tile % WORK_STAGES].uniform();
      if constexpr (BIASED) load_biases();
      if constexpr (DRAFTS) load_branches();
      softmax.clear();
      has_invalid_entry = false;
      if (const int count = warp_uniform(work().kv.count); count > 0) {
        load_queries();
        Walk<Visits> walk(*this, visits);
#pragma unroll 1
        for (walk.tile = count - 1; walk.tile >= 0; walk.tile--) advance(walk, loaded_tiles, walk.tile == count - 1);
        loaded_tiles++;
      }
      finish_tile();
    }
  }

 private:
  static constexpr int HELD_STEPS = KeyHalf::COLUMNS / 16;
  using Mma = Wgmma<TILE_KEYS>;
  using Scores = float[TILE_KEYS / 2];

  const Arguments& arguments;
  u32 panel_stage = 0;
  u32 queries[HELD_STEPS + ROPE_STEPS][4];
  Softmax<SHIFT> softmax;
  bool has_invalid_entry;
  bool holds_back = false;  // whether a GEMM on the last P still waits

  DEVICE float softmax_scale() const { return BIASED ? 1 : problem.score.scale; }

  template <int STEPS, class Tile>
  DEVICE void hold_queries(int first_step, const Tile& from) {
    const u32 first = from.chunk_address(first_row() + lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int step = 0; step < STEPS; step++) ldmatrix<false>(queries[first_step + step], Tile::along(first, 2 * step));
  }

  DEVICE void load_queries() {
    shared.key_pipeline.wait(stage);
    hold_queries<HELD_STEPS>(0, shared.keys[stage % KEY_STAGES]);
    if constexpr (ROPE) hold_queries<ROPE_STEPS>(HELD_STEPS, shared.panels[panel_stage % PANEL_STAGES]);
    fence_async_proxy_as_warp();  // TMA may overwrite what these lanes have read
    release_in_cluster(shared.key_pipeline, stage++);
    if constexpr (ROPE) {
      shared.panel_pipeline.full[panel_stage % PANEL_STAGES].arrive();
      shared.softmax_begun[panel_stage++ % PANEL_STAGES].arrive_as_warp();
    }
  }

  DEVICE void let_output_go() {
    if (holds_back) shared.softmax_begun[(panel_stage - 1) % PANEL_STAGES].arrive_as_warp();
    holds_back = false;
  }

  DEVICE void advance(const Walk<Visits>& walk, u32 loaded_tiles, bool is_first) {
    Scores scores;
    if (!holds_back) shared.key_pipeline.wait(stage);
    const u64 absent = multiply(scores, loaded_tiles, is_first, walk.tile == 0);
    const float key_scale = SCALED ? work().key_scale : 1;
    if constexpr (SCALED && !BIASED && !NONLINEAR) {
#pragma unroll
      for (float& score : scores) score *= key_scale;
    }
    apply_score(scores, walk.tile, {key_scale, key_scale});
    if constexpr (INDEXED) {
      if (__builtin_expect(__any_sync(ALL_LANES, absent != 0), false)) hide(scores, absent);
    } else if (walk.is_partial()) {
      mask(scores, walk);
    }
    softmax.update(scores, softmax_scale());
    softmax.add_to_sums(scores);
    const bool has_next = shared.key_pipeline.is_full(stage);
    store_p(scores);
    // Some of P·V is kept for the next softmax, unless there is nothing else to do until then.
    holds_back = true;
    if (walk.tile == 0 || !__all_sync(ALL_LANES, has_next)) let_output_go();
  }

  // S, in a group of MMAs for the first half of the keys, and one for the rest. Returns the absent entries.
  DEVICE u64 multiply(Scores& scores, u32 loaded_tiles, bool is_first, bool is_last) {
    const auto first = fresh_operand(shared.keys[stage % KEY_STAGES]);
    const auto second = fresh_operand(shared.keys[(stage + 1) % KEY_STAGES]);
    const auto resident = fresh_operand(shared.queries);
    const auto rope = fresh_operand(shared.panels[panel_stage % PANEL_STAGES]);
    if constexpr (GATHERED) fence_async_proxy();
    wgmma_fence();
    Mma::start<false>(scores, queries[0], first.columns(0));
#pragma unroll
    for (int step = 1; step < HELD_STEPS; step++) Mma::add<false>(scores, queries[step], first.columns(step), true);
    wgmma_commit();
    shared.key_pipeline.wait(stage + 1);
    if (is_first) shared.q_pipeline.wait(loaded_tiles);
    if constexpr (GATHERED) fence_async_proxy();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < ResidentQueries::COLUMNS / 16; step++) {
      Mma::add<false>(scores, resident.columns(step), second.columns(step), true);
    }
#pragma unroll
    for (int step = 0; step < ROPE_STEPS; step++) {
      Mma::add<false>(scores, queries[HELD_STEPS + step], rope.columns(step), true);
    }
    wgmma_commit();
    let_output_go();
    const u64 absent = INDEXED ? read_holes(shared, stage, has_invalid_entry) : 0;
    if constexpr (!LATENT) wgmma_wait<1>(), release_in_cluster(shared.key_pipeline, stage);
    wgmma_wait<0>();
    fence_operand(scores);
    if constexpr (!LATENT) release_in_cluster(shared.key_pipeline, stage + 1);
    if (is_last) shared.q_pipeline.release(loaded_tiles);
    stage += 2;
    return absent;
  }

  static DEVICE void hide(Scores& scores, u64 absent) {
    const u64 own = absent >> lane_index() % 4 * 2;
#pragma unroll
    for (int index = 0; index < TILE_KEYS / 2; index++) {
      if (own >> column_offset(index) & 1) scores[index] = -infinity();
    }
  }

  // With no branch, which would keep the exponentials apart from the arithmetic around them.
  DEVICE void send(float (&all)[TILE_ROWS], const float (&own)[2]) const {
    all[row(lane_index() % 2)] = lane_index() % 2 ? own[1] : own[0];
  }

  DEVICE void store_p(const Scores& p) {
    const u32 index = panel_stage % PANEL_STAGES;
    if constexpr (ROPE) {
      named_barrier_sync<1, 128>();  // every warp has read the keys that P replaces
    } else {
      shared.panel_pipeline.acquire(panel_stage);
    }
    float corrections[2] = {1, 1};
    softmax.rescale_rows(corrections);
    send(shared.corrections[index], corrections);
    stage_rows<INPUT_FORMAT, false>(shared.panels[index], first_row(), p, {1, 1});
    shared.panel_pipeline.full[index].arrive();
    panel_stage++;
  }

  // Stores what is known of the rows, and sends the factors for their output.
  DEVICE void finish_tile() {
    float factors[2] = {1, 1};
    const float scale = softmax_scale();
    if constexpr (MAX_OF_ROWS) softmax.adopt_row_max(factors, scale);
    RowSum rows[2] = {softmax.finalise(0, scale, scale), softmax.finalise(1, scale, scale)};
    if constexpr (MAX_OF_HEADS) send_largest(softmax, scale * LN_2);
    bool bad = work().validity == Validity::bad;
    if constexpr (INDEXED) {
      bad |= has_invalid_entry && !arguments.row_results->flash_mla;
    } else if constexpr (PAGED) {
      shared.pages_checked[tile % WORK_STAGES].wait(shared.work_pipeline.parity(tile));
      bad |= *reinterpret_cast<const u64*>(shared.has_invalid_page[tile % WORK_STAGES]) != 0;
    }
    if (warp_uniform(work().is_split())) {
      store_split_softmaxes(arguments.splits, rows, bad);
    } else {
      normalise(rows, factors, bad);
    }
    send(shared.factors[tile % WORK_STAGES], factors);
    shared.finalised[tile % WORK_STAGES].arrive();
    shared.work_pipeline.release(tile);
  }

  DEVICE void normalise(RowSum (&rows)[2], float (&factors)[2], bool bad) {
    const RowSum without_sinks[2] = {rows[0], rows[1]};
    if constexpr (MAX_OF_ROWS && !INDEXED) store_largest(rows, bad);
    float own[2];
    finalise_rows(rows, own, bad ? Validity::bad : work().validity);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      factors[half] *= own[half] * power_of_two(-SHIFT);
      if (SCALED && rows[half].sum != 0) factors[half] *= work().value_scale;
      if (INDEXED && place(half).token == 0 && lane_index() % 4 == 0) {
        arguments.row_results->store(problem, work().query_row, work().head + place(half).head, without_sinks[half],
                                     rows[half].lse, bad);
      }
    }
    __syncwarp();
  }
};
