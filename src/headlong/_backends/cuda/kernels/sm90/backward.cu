// The attention backward pass for Hopper: one persistent block a multiprocessor, with a role for each warp. A block
// holds a tile of keys, sums their dk and dv in registers, and sends dq out step by step.
//
//   warp 0       draws tickets, describes each as `WorkTile`, and loads its keys and values
//   warp 1       loads each step's queries, dout and notes
//   warps 2, 3   carry pieces of the gradients to global memory
//   warps 4...   two consumer warpgroups of 64 keys each
//
// Heads too wide for both dk and dv to fit the registers take two launches: WANTS_DQ_DK, and WANTS_DV.
#include "sm90/backward/epilogue.cuh"
#include "sm90/backward/softmax.cuh"

// Scores are worked out transposed, a key a row, so that the weights and the scores' gradients stay in registers for
// dv and dk. Only dq needs both warpgroups' gradients, through shared memory. It runs a step late, so that neither
// warpgroup waits for the other.
//
// Shared memory is the bottleneck. A product with both operands there takes all its time, and holds up every other
// access, barriers included. So the arithmetic between the products makes none, and the stores go under dv and dk.
class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warpgroup)
      : arguments(arguments), shared(shared), warpgroup(warpgroup), epilogue(arguments, shared, warpgroup) {}

  DEVICE void run() {
    Outer outer;
    // As in the forward kernel, the bound is there to keep ptxas's uniform registers.
    for (; count < arguments.schedule.most_tiles; count++) {
      const int steps = warp_uniform(await_work(shared, count).steps);
      if (steps == 0) return;
      shared.key_pipeline.wait(count);
      if constexpr (WANTS_DQ_DK) shared.value_pipeline.wait(count);
      forget(dk);
      forget(dv);
      advance<true>();
#pragma unroll 1
      for (int step = 1; step < steps; step++) advance<false>();
      close_tile(promote(outer));
    }
  }

 private:
  // Normalised weights are mostly tiny, so dv takes them in the upper part of fp16's range.
  static constexpr float P_SCALE = INPUT_FORMAT == Format::float16 ? 0x1p14f : 1;
  static constexpr int DK_SUMS = WANTS_DQ_DK * HEAD_DIM / 2;
  using Outer = OuterSums<DK_SUMS + WANTS_DV * VALUE_DIM / 2>;

  const Arguments& arguments;
  Shared& shared;
  const int warpgroup;
  Epilogue epilogue;

  u32 count = 0;  // of tickets
  u32 stage = 0;  // of steps
  float dk[HEAD_DIM / 2], dv[VALUE_DIM / 2];

  // A step's accumulators, and the first operands that they are rounded to.
  using Scores = float[SCORES];
  using Rounded = u32[SCORES / 2];

  template <bool FIRST>
  DEVICE void advance() {
    shared.query_pipeline.wait(stage);
    const TileKind kind = TileKind(warp_uniform(int(shared.stats[stage % 2].kind[warpgroup])));
    Scores scores, gradients;
    Rounded p, rounded_gradients;
    start_scores(scores, gradients);
    finish_p(scores, gradients, kind);
    if constexpr (WANTS_DQ_DK) finish_gradients(scores, gradients, rounded_gradients);
    if constexpr (WANTS_DV) {
      if constexpr (P_SCALE != 1) {
#pragma unroll
        for (float& value : scores) value *= P_SCALE;
      }
      round_pairs<INPUT_FORMAT>(scores, p);
      fence_operand(p);
    }
    add_to_sums<FIRST>(p, rounded_gradients);
    shared.query_pipeline.release(stage++);
  }

  DEVICE Operand<QueryTile> queries() const { return fresh_operand(shared.queries[stage % 2]); }
  DEVICE Operand<DoutTile> dout() const { return fresh_operand(shared.douts[stage % DOUT_STAGES]); }

  // The scores less the LSE, and the weights' gradients less dout·out.
  DEVICE void start_scores(Scores& scores, Scores& gradients) {
    const Terms& terms = shared.terms[stage % 2];
    u32 pickers[2][4];
    Terms::make_picker(pickers[0], 0);
    Terms::make_picker(pickers[1], 1);
    wgmma_fence();
    issue_gemm_ss(scores, fresh_operand(shared.keys, 64 * warpgroup), queries());
    if constexpr (!NONLINEAR) terms.issue(scores, pickers[0]);
    wgmma_commit();
    if constexpr (WANTS_DQ_DK) {
      if constexpr (DOUT_STAGES == 1) shared.dout_pipeline.wait(stage);
      wgmma_fence();
      issue_gemm_ss(gradients, fresh_operand(shared.values, 64 * warpgroup), dout());
      terms.issue(gradients, pickers[1]);
      wgmma_commit();
    }
  }

  DEVICE void finish_p(Scores& scores, Scores& gradients, TileKind kind) {
    const Softmax softmax(arguments.problem, shared.stats[stage % 2], first_key() + lane_index() / 4,
                          shared.work[count % WORK_STAGES].keys);
    wgmma_wait<WANTS_DQ_DK && !NONLINEAR>();
    fence_operand(scores);
    if constexpr (NONLINEAR) {
      if constexpr (WANTS_DQ_DK) fence_operand(gradients);
      softmax.apply_function(scores, gradients);
    }
    softmax.weigh(scores, kind);
  }

  // From the weights' gradients to the scaled scores'.
  DEVICE void finish_gradients(const Scores& p, Scores& gradients, Rounded& rounded) {
    wgmma_wait<0>();
    fence_operand(gradients);
    if constexpr (DOUT_STAGES == 1) shared.dout_pipeline.release(stage);
#pragma unroll
    for (int index = 0; index < SCORES; index++) gradients[index] *= p[index];
    round_pairs<INPUT_FORMAT>(gradients, rounded);
    fence_operand(rounded);
  }

  // The last step's dq, and this step's dv and dk.
  template <bool FIRST>
  DEVICE void add_to_sums(Rounded& p, Rounded& gradients) {
    QueryGradient dq;
    if constexpr (WANTS_DQ_DK && !FIRST) start_dq(dq);
    if constexpr (WANTS_DV) gemm_rs(dv, p, dout(), !FIRST);
    if constexpr (WANTS_DQ_DK) {
      gemm_rs(dk, gradients, queries(), !FIRST);
      stage_transposed(shared.score_gradients[stage % 2], 0, first_key(), gradients);
      if constexpr (!FIRST) {
        finish_dq<1 + WANTS_DV>(dq);
        epilogue.stage_queries(dq);
      }
      fence_async_proxy_as_warp();
      shared.score_gradients_stored.arrive_as_warp();
      if constexpr (!FIRST) epilogue.hand_over();
    }
    wgmma_wait<0>();
    if constexpr (WANTS_DV) fence_operand(dv), fence_operand(p);
    if constexpr (WANTS_DQ_DK) fence_operand(dk), fence_operand(gradients);
  }

  // Adds any earlier segments to dk and dv. True if more follow, for which it keeps the sums.
  DEVICE bool promote(Outer& outer) {
    const WorkTile& work = shared.work[count % WORK_STAGES];
    if (__builtin_expect(warp_uniform(work.resumed), false)) {
      if constexpr (WANTS_DQ_DK) outer.add_to(dk, 0);
      if constexpr (WANTS_DV) outer.add_to(dv, DK_SUMS);
    }
    if (__builtin_expect(warp_uniform(work.steps_left) == 0, true)) return false;
    if constexpr (WANTS_DQ_DK) outer.store(0, dk);
    if constexpr (WANTS_DV) outer.store(DK_SUMS, dv);
    return true;
  }

  DEVICE void close_tile(bool more_follow) {
    shared.work_pipeline.release(count);
    if constexpr (WANTS_DQ_DK) {
      QueryGradient dq;
      start_dq(dq);
      shared.value_pipeline.release(count);
      finish_dq<0>(dq);
      shared.key_pipeline.release(count);
      epilogue.stage_queries(dq);
      fence_async_proxy_as_warp();
      epilogue.hand_over();
    } else {
      shared.key_pipeline.release(count);
    }
    if (more_follow) return;
    if constexpr (WANTS_DV) epilogue.store_keys(dv, arguments.problem.value_dim, 1 / P_SCALE);
    if constexpr (WANTS_DQ_DK) epilogue.store_keys(dk, arguments.problem.head_dim, arguments.scale);
  }

  // This warp's, in the tile.
  DEVICE int first_key() const { return (warp_uniform(threadIdx.x / 32) - 4) * 16; }

  // The last step's dqᵀ = keysᵀ · gradients. The wait also frees the other buffer of gradients for this step's, since
  // each warp arrives only after its product on that one.
  DEVICE void start_dq(QueryGradient& dq) {
    shared.score_gradients_stored.wait((stage - 1) % 2);
    const auto gradients = fresh_operand(shared.score_gradients[(stage - 1) % 2], first_own_query(warpgroup));
    const auto keys = fresh_operand(shared.keys, first_own_panel(warpgroup) * TILE_KEYS);
    using Product = Wgmma<OWN_QUERIES>;
    wgmma_fence();
#pragma unroll
    for (int panel = 0; panel < OWN_PANELS; panel++) {
      Product::start<false, true>(dq[panel], keys.rows(0, panel), gradients.columns(0));
#pragma unroll
      for (int step = 1; step < TILE_KEYS / 16; step++) {
        Product::add<false, true>(dq[panel], keys.rows(step, panel), gradients.columns(step), true);
      }
    }
    wgmma_commit();
  }

  template <int PENDING>
  static DEVICE void finish_dq(QueryGradient& dq) {
    wgmma_wait<PENDING>();
#pragma unroll
    for (auto& panel : dq) fence_operand(panel);
  }
};

extern "C" __global__ __launch_bounds__(384, 1) void headlong_backward(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.work_pipeline.initialise(CONSUMER_WARPS + STORE_WARPS + 1);
    shared.work_wanted.initialise(1);
    shared.key_pipeline.initialise(CONSUMER_WARPS);
    shared.value_pipeline.initialise(CONSUMER_WARPS);
    shared.query_pipeline.initialise(CONSUMER_WARPS, DOUT_STAGES + 32);  // q, perhaps dout, and each lane's notes
    shared.dout_pipeline.initialise(CONSUMER_WARPS);
    shared.score_gradients_stored.initialise(CONSUMER_WARPS);
    for (Barrier& barrier : shared.arguments_ready) barrier.initialise(1);
    for (Barrier& barrier : shared.staged) barrier.initialise(32 * CONSUMER_WARPS);
    shared.buffer_free.initialise(1);
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    arguments.k.prefetch_map();
    arguments.v.prefetch_map();
    arguments.dout.prefetch_map();
  }
  finish_set_up();

  if (warp < 4) {
    setmaxnreg_dec<40>();
    if (warp == 0) {
      schedule_tiles(arguments, shared);
    } else if (warp == 1) {
      load_steps(arguments, shared);
    } else {
      run_store_warp(arguments, shared, warp - 2);
    }
  } else {
    setmaxnreg_inc<232>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
