// The attention backward pass for Hopper: one persistent CTA per SM, with specialised warps. A CTA holds a KV tile,
// accumulates its dK and dV in registers, and sends dQ out at each step, which is a Q tile of one head.
//
//   warp 0       fetches work tiles, publishes each as a `WorkTile`, and loads its K and V
//   warp 1       loads each step's Q, dO, LSE and delta
//   warps 2, 3   the store warps, which take accumulator tiles of the gradients to global memory
//   warps 4...   two consumer warpgroups of 64 keys each
//
// Heads too wide for both dK and dV to fit the registers take two launches: WANTS_DQ_DK, and WANTS_DV.
#include "attention/softmax.cuh"
#include "sm90/backward/epilogue.cuh"
#include "sm90/backward/softmax.cuh"

// S is computed transposed, a key a row, so that P and dS stay in registers for dV and dK. Only dQ needs both
// warpgroups' dS, through shared memory. It runs a step late, so that neither warpgroup waits for the other.
//
// Shared memory is the bottleneck. A GEMM with both operands there takes all its bandwidth, and holds up every other
// access, barriers included. So the arithmetic between the GEMMs makes none, and the stores overlap dV and dK.
class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, u32 warp)
      : arguments(arguments), shared(shared), warp(warp), warpgroup(warp / 4), epilogue(arguments, shared, warp) {}

  DEVICE void run() {
    Outer outer;
    // As in the forward kernel, the bound is there to keep ptxas's uniform registers.
    for (; tile < arguments.schedule.max_tiles; tile++) {
      const int steps = warp_uniform(wait_for_work(shared, tile).steps);
      if (steps == 0) return;
      shared.key_pipeline.wait(tile);
      if constexpr (WANTS_DQ_DK) shared.value_pipeline.wait(tile);
      forget(dk);
      forget(dv);
      const u32 end = stage + steps;
      advance<true>();
#pragma unroll 1
      while (stage != end) advance<false>();
      finish_tile(promote(outer));
    }
  }

 private:
  static constexpr float P_SCALE = backward_p_scale(INPUT_FORMAT);
  static constexpr int DK_SUMS = WANTS_DQ_DK * HEAD_DIM / 2, SUMS = DK_SUMS + WANTS_DV * VALUE_DIM / 2;
  static constexpr bool ONE_PASS = WANTS_DQ_DK && WANTS_DV;
  // Whether a step tests the next one's barrier ahead of its stores, behind which the answer would wait in line.
  static constexpr bool LOOKS_AHEAD = ONE_PASS && HEAD_PANELS > 1 && !ELEMENTWISE;
  // Whether P and dS are rounded before the branches for the kinds of tile meet. Otherwise ptxas spreads that among
  // the next MMAs, for which the fullest kernels have no registers.
  static constexpr bool ROUNDS_IN_BRANCH = ONE_PASS && !SCORE_BY_SCORE && SUMS + LISTED > 128;
  // Whether the second warpgroup starts S only after the first has started dP, so that its GEMMs cover the other's
  // arithmetic. Waiting for dS keeps the first less than two steps ahead, so named barriers 3 and 4 serve in turn.
  static constexpr bool PING_PONG = ONE_PASS && HEAD_PANELS > 1 && !ELEMENTWISE && !NONLINEAR;
  using Outer = OuterSums<SUMS>;

  const Arguments& arguments;
  Shared& shared;
  const u32 warp, warpgroup;  // among the consumers
  Epilogue epilogue;

  u32 tile = 0;                // counts this CTA's work tiles
  u32 stage = 0;               // counts its steps
  bool stage_is_full = false;  // if LOOKS_AHEAD
  float dk[HEAD_DIM / 2], dv[VALUE_DIM / 2];

  // A step's accumulators, and the A operands that they are rounded to.
  using Scores = float[SCORES];
  using Rounded = u32[SCORES / 2];

  template <bool FIRST>
  DEVICE void advance() {
    if (FIRST || !stage_is_full) shared.query_pipeline.wait(stage);
    const TileKind kind = TileKind(warp_uniform(int(shared.stats[stage % 2].kind[warpgroup])));
    Scores scores, ds;
    Rounded p, rounded_ds;
    Visible visible;
    if (ELEMENTWISE && kind != TileKind::full) {
      visible.find(arguments.problem, *arguments.elementwise, shared.work[tile % WORK_STAGES],
                   (*shared.steps)[stage % 2], first_key());
    }
    if (PING_PONG && warpgroup == 1) asm volatile("bar.sync %0, 256;" ::"r"(3 + stage % 2) : "memory");
    start_scores(scores, ds);
    if (PING_PONG && warpgroup == 0) asm volatile("bar.arrive %0, 256;" ::"r"(3 + stage % 2) : "memory");
    if (ROUNDS_IN_BRANCH && __builtin_expect(kind == TileKind::full, true)) {
      finish_scores(scores, ds, TileKind::full, visible, p, rounded_ds);
    } else {
      if constexpr (ROUNDS_IN_BRANCH) __builtin_assume(kind != TileKind::full);
      finish_scores(scores, ds, kind, visible, p, rounded_ds);
    }
    if constexpr (WANTS_DQ_DK && !FIRST) {
      wait_for_ds();
      epilogue.has_dq() ? accumulate<FIRST, true>(p, rounded_ds) : accumulate<FIRST, false>(p, rounded_ds);
    } else {
      accumulate<FIRST, false>(p, rounded_ds);
    }
    shared.query_pipeline.release(stage++);
  }

  DEVICE Operand<QueryTile> queries() const { return fresh_operand(shared.queries[stage % QUERY_STAGES]); }
  DEVICE Operand<DoutTile> dout() const { return fresh_operand(shared.douts[stage % DOUT_STAGES]); }

  // Starts S - LSE, and in `ds` dP - delta.
  DEVICE void start_scores(Scores& scores, Scores& ds) {
    const Terms& terms = shared.terms[stage % 2];
    u32 selectors[2][4];
    Terms::make_selector(selectors[0], 0);
    Terms::make_selector(selectors[1], 1);
    wgmma_fence();
    issue_gemm_ss(scores, fresh_operand(shared.keys, 64 * warpgroup), queries());
    if constexpr (FOLDS_LSE) terms.issue(scores, selectors[0]);
    wgmma_commit();
    if constexpr (WANTS_DQ_DK) {
      if constexpr (DOUT_STAGES == 1) shared.dout_pipeline.wait(stage);
      wgmma_fence();
      issue_gemm_ss(ds, fresh_operand(shared.values, 64 * warpgroup), dout());
      if constexpr (!DROPOUT) terms.issue(ds, selectors[1]);
      wgmma_commit();
    }
  }

  // From S and dP to the rounded P and dS.
  DEVICE void finish_scores(Scores& scores, Scores& ds, TileKind kind, const Visible& visible, Rounded& p,
                            Rounded& rounded_ds) {
    SCORE_BY_SCORE ? finish_each_score(scores, ds, kind, visible) : finish_p(scores, ds, kind, visible);
    if constexpr (WANTS_DQ_DK) finish_ds(scores, ds, rounded_ds);
    if constexpr (WANTS_DV) {
      if constexpr (P_SCALE != 1) {
#pragma unroll
        for (float& value : scores) value *= P_SCALE;
      }
      round_pairs<INPUT_FORMAT>(scores, p);
      fence_operand(p);
    }
  }

  DEVICE void finish_p(Scores& scores, Scores& ds, TileKind kind, const Visible& visible) {
    const Softmax softmax(arguments.problem, shared.stats[stage % 2], first_key() + lane_index() / 4,
                          shared.work[tile % WORK_STAGES].keys);
    wgmma_wait<WANTS_DQ_DK && !NONLINEAR>();
    fence_operand(scores);
    if constexpr (NONLINEAR) {
      if constexpr (WANTS_DQ_DK) fence_operand(ds);
      softmax.apply_function(scores, ds);
    }
    softmax.compute_p(scores, kind, visible);
  }

  // Gives dS too, unless MODIFIES_FIRST.
  DEVICE void finish_each_score(Scores& scores, Scores& ds, TileKind kind, const Visible& visible) {
    const ScoreByScore arithmetic(arguments.problem, *arguments.elementwise, shared.work[tile % WORK_STAGES], shared,
                                  stage, first_key() + lane_index() / 4);
    wgmma_wait<WANTS_DQ_DK && FOLDS_LSE>();
    fence_operand(scores);
    if constexpr (WANTS_DQ_DK && !FOLDS_LSE) fence_operand(ds);
    if constexpr (MODIFIES_FIRST) arithmetic.modify(scores, ds);
    if constexpr (MODIFIES_FIRST || !LONG_SCORE_MOD) {
      if (__builtin_expect(kind == TileKind::full, true)) return arithmetic.run<TileKind::full>(scores, ds, visible);
      if (kind == TileKind::partial) return arithmetic.run<TileKind::partial>(scores, ds, visible);
    }
    arithmetic.run<TileKind::exact>(scores, ds, visible);
  }

  // dS = P * (dP - delta), where dS is the gradient of the scaled scores.
  DEVICE void finish_ds(const Scores& p, Scores& ds, Rounded& rounded) {
    wgmma_wait<0>();
    fence_operand(ds);
    if constexpr (DOUT_STAGES == 1) shared.dout_pipeline.release(stage);
#pragma unroll
    for (int index = 0; (!SCORE_BY_SCORE || MODIFIES_FIRST) && index < SCORES; index++) ds[index] *= p[index];
    round_pairs<INPUT_FORMAT>(ds, rounded);
    fence_operand(rounded);
  }

  // This step's dV and dK, and if HAS_DQ the previous step's dQ.
  template <bool FIRST, bool HAS_DQ>
  DEVICE void accumulate(Rounded& p, Rounded& ds) {
    Dq dq;
    if constexpr (HAS_DQ) dq.start(shared.ds[(stage - 1) % 2], shared.keys, warp);
    if constexpr (WANTS_DV) gemm_rs(dv, p, dout(), !FIRST);
    if constexpr (WANTS_DQ_DK) {
      gemm_rs(dk, ds, queries(), !FIRST);
      if constexpr (LOOKS_AHEAD) stage_is_full = shared.query_pipeline.is_full(stage + 1);
      stage_transposed(shared.ds[stage % 2], 0, first_key(), ds);
      if constexpr (HAS_DQ) {
        dq.finish<1 + WANTS_DV>();
        epilogue.stage_dq(dq);
      }
      fence_async_proxy_as_warp();
      shared.ds_stored.arrive_as_warp();
      if constexpr (!FIRST && !HAS_DQ) epilogue.skip_dq();
      if constexpr (!FIRST) epilogue.submit();
    }
    wgmma_wait<0>();
    if constexpr (WANTS_DV) fence_operand(dv), fence_operand(p);
    if constexpr (WANTS_DQ_DK) fence_operand(dk), fence_operand(ds);
  }

  // Adds any earlier segments to dK and dV. True if more follow, for which it keeps the sums.
  DEVICE bool promote(Outer& outer) {
    const WorkTile& work = shared.work[tile % WORK_STAGES];
    if (__builtin_expect(warp_uniform(work.resumed), false)) {
      if constexpr (WANTS_DQ_DK) outer.add_to(dk, 0);
      if constexpr (WANTS_DV) outer.add_to(dv, DK_SUMS);
    }
    if (__builtin_expect(warp_uniform(work.steps_left) == 0, true)) return false;
    if constexpr (WANTS_DQ_DK) outer.store(0, dk);
    if constexpr (WANTS_DV) outer.store(DK_SUMS, dv);
    return true;
  }

  DEVICE void finish_tile(bool more_follow) {
    const bool paired =
        MAY_PAIR_PANELS && warp_uniform(pairs_panels(arguments.problem, shared.work[tile % WORK_STAGES]));
    shared.work_pipeline.release(tile);
    if constexpr (WANTS_DQ_DK) {
      shared.value_pipeline.release(tile);
      wait_for_ds();
      if (epilogue.has_dq()) {
        Dq dq;
        dq.start(shared.ds[(stage - 1) % 2], shared.keys, warp);
        dq.finish<0>();
        shared.key_pipeline.release(tile);
        epilogue.stage_dq(dq);
        fence_async_proxy_as_warp();
      } else {
        shared.key_pipeline.release(tile);
        epilogue.skip_dq();
      }
      epilogue.submit();
    } else {
      shared.key_pipeline.release(tile);
    }
    if (!more_follow) paired ? stage_dkv<MAY_PAIR_PANELS>() : stage_dkv<false>();
  }

  template <bool PAIRED>
  DEVICE void stage_dkv() {
    const Problem& problem = arguments.problem;
    const float rescale = DROPOUT ? arguments.elementwise->dropout.rescale : 1;
    if constexpr (WANTS_DV) epilogue.stage_dkv<PAIRED, 0>(dv, problem.value_dim, rescale / P_SCALE);
    if constexpr (WANTS_DQ_DK) epilogue.stage_dkv<PAIRED, VALUE_PANELS>(dk, problem.head_dim, arguments.scale);
  }

  // This warp's first key in the tile. Made from `warp`, what depends on it would be held in registers, and spill.
  DEVICE int first_key() const { return (warp_uniform(threadIdx.x / 32) - 4) * 16; }

  // Waits for both warpgroups' dS of the previous step. That also frees the other buffer of dS for this step's, since
  // each warp arrives only after its GEMMs on that one.
  DEVICE void wait_for_ds() { shared.ds_stored.wait((stage - 1) % 2); }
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
    // Q, perhaps dO, and each lane's statistics and bias.
    shared.query_pipeline.initialise(CONSUMER_WARPS, 1 + (DOUT_STAGES > 1) + 32 * (1 + STAGES_BIAS));
    shared.dout_pipeline.initialise(CONSUMER_WARPS);
    shared.ds_stored.initialise(CONSUMER_WARPS);
    for (Barrier& barrier : shared.arguments_ready) barrier.initialise(1);
    for (Barrier& barrier : shared.staged) barrier.initialise(32 * CONSUMER_WARPS);
    shared.buffer_free.initialise(1);
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    arguments.k.prefetch_map();
    arguments.v.prefetch_map();
    arguments.dout.prefetch_map();
  }
  finish_set_up(LEAVES_SHORT);  // the short kernels run beside this one
  // The preprocessing kernel has waited for all before it, so a first work tile that needs nothing of that kernel's can
  // be found, and its K and V loaded, while it runs. The rest of warp 0's work comes after a signal from warp 1.
  const Batch& batch = arguments.problem.batch;
  const bool has_snapshot = PACKED || batch.key_start.given() || batch.key_end.given() || batch.q_offsets.given();
  if (warp > 0 || has_snapshot || ELEMENTWISE) asm volatile("griddepcontrol.wait;" ::: "memory");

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
    Consumer(arguments, shared, warp - 4).run();
    // A CTA fills its SM. Any sooner, the next kernel's CTAs would all crowd onto the first few SMs that are free.
    asm volatile("griddepcontrol.launch_dependents;");
  }
}
