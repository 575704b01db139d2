// The attention backward pass for head dims over 256, on Hopper. The registers cannot hold a KV tile's dK and dV there,
// but P and dS are small beside the arithmetic. So some work tiles write those to global memory in 16 bits, and others
// are plain GEMMs that make a tile of dQ, dK or dV from them. One persistent CTA runs on each SM.
//
//   warp 0      fetches work tiles, and publishes each as a `WorkTile`
//   warp 1      loads each step's operands
//   warps 4...  two consumer warpgroups, each with 64 of a work tile's rows
#include "attention/softmax.cuh"
#include "attention/promotion.cuh"
#include "sm90/backward_wide/epilogue.cuh"
#include "sm90/backward_wide/loaders.cuh"
#include "sm90/backward_wide/softmax.cuh"

class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warp)
      : arguments(arguments), shared(shared), warp(warp), epilogue(arguments, shared, warp) {}

  DEVICE void run() {
    Outer outer;
    for (u32 tile = 0, reported = 0, after = 0;; tile++) {
      shared.work_pipeline.wait(tile);
      const WorkTile& work = shared.work[tile % WORK_STAGES];
      const Kind kind = Kind(warp_uniform(int(work.kind)));
      // A report waits for the stores, so it is put off until a work tile needs it.
      if (kind == Kind::none || warp_uniform(work.after) != after) {
        epilogue.report(tile - reported);
        if (kind == Kind::none) return;
        reported = tile, after = warp_uniform(work.after);
      }
      if (kind == Kind::scores) {
        run_scores(work);
      } else if (kind == Kind::dq) {
        run_dq(work, outer);
      } else if (kind == Kind::dk || (kind == Kind::dv && HEAD_COLUMNS == VALUE_COLUMNS)) {
        run_dkv<HEAD_COLUMNS>(work);
      } else if (kind == Kind::dv) {
        run_dkv<VALUE_COLUMNS>(work);
      }
      shared.work_pipeline.release(tile);
    }
  }

 private:
  static constexpr float P_SCALE = backward_p_scale(INPUT_FORMAT);
  using Outer = OuterSums<HEAD_COLUMNS / 2>;

  const Arguments& arguments;
  Shared& shared;
  const int warp;
  const Epilogue epilogue;
  u32 score_stage = 0, gradient_stage = 0;

  // P is made and stored in pieces, each under a step of dP.
  DEVICE void run_scores(const WorkTile& work) {
    const Softmax softmax(arguments, work, 16 * warp);
    const int slot = work.chunk.slot(arguments.problem.mask, work.head, work.query, work.key);
    Scores scores, dp;
    add_score_steps<0, HEAD_STEPS>(scores, false);
    add_score_steps<0, NONLINEAR ? VALUE_STEPS : 1>(dp, true);
    fence_operand(scores);
    if constexpr (NONLINEAR) {
      finish_score_steps(dp);
      softmax.apply_function(scores, dp);
    }
    softmax.compute_exponents(scores);
    add_dp_steps<1, 2>(dp, scores);
    Softmax::exponentiate<0, TILE / 4>(scores);
    add_dp_steps<2, 3>(dp, scores);
    Softmax::exponentiate<TILE / 4, TILE / 2>(scores);
    add_dp_steps<3, 4>(dp, scores);
    epilogue.store_scores(scores, P_SCALE, P, slot);
    add_dp_steps<4, VALUE_STEPS>(dp, scores);
    if constexpr (!NONLINEAR) finish_score_steps(dp);
    softmax.compute_ds(scores, dp);
    epilogue.store_scores(dp, 1, DS, slot);
  }

  // Starts those of the steps that are left, after the arithmetic on `scores` so far.
  template <int FIRST, int END>
  DEVICE void add_dp_steps(Scores& dp, Scores& scores) {
    fence_operand(scores);
    if constexpr (!NONLINEAR) add_score_steps<FIRST, (END < VALUE_STEPS ? END : VALUE_STEPS)>(dp, true);
    fence_operand(scores);
  }

  // Leaves the last of the steps under way. Step 0 `follows` another that is, or does not.
  template <int FIRST, int END>
  DEVICE void add_score_steps(Scores& result, bool follows) {
#pragma unroll
    for (int step = FIRST; step < END; step++, score_stage++) {
      const ScoreStage& stage = shared.scores[score_stage % SCORE_STAGES];
      const Operand left(stage.queries, warp / 4 * 64), right(stage.keys);
      shared.score_pipeline.wait(score_stage);
      wgmma_fence();
#pragma unroll
      for (int part = 0; part < STEP / 16; part++) {
        step + part == 0 ? Wgmma<TILE>::start<false>(result, left.columns(0), right.columns(0))
                         : Wgmma<TILE>::add<false>(result, left.columns(part), right.columns(part), true);
      }
      wgmma_commit();
      if (step == 0 && !follows) continue;
      wgmma_wait<1>();
      shared.score_pipeline.release(score_stage - 1);
    }
  }

  DEVICE void finish_score_steps(Scores& result) {
    wgmma_wait<0>();
    fence_operand(result);
    shared.score_pipeline.release(score_stage - 1);
  }

  DEVICE void run_dq(const WorkTile& work, Outer& outer) {
    constexpr int SEGMENT_STEPS = SEGMENT_TERMS / STEP;
    const int steps = warp_uniform(work.steps);
    float dq[HEAD_COLUMNS / 2];
#pragma unroll 1
    for (int done = 0;; done += SEGMENT_STEPS) {
      multiply<false>(dq, min(steps - done, SEGMENT_STEPS));
      if (__builtin_expect(done > 0, false)) outer.add_to(dq, 0);
      if (__builtin_expect(done + SEGMENT_STEPS >= steps, true)) break;
      outer.store(0, dq);
    }
    epilogue.store_gradient<true>(work, dq, arguments.scale);
  }

  // A round's sums are shorter than a segment of attention/promotion.cuh.
  template <int COLUMNS>
  DEVICE void run_dkv(const WorkTile& work) {
    float gradient[COLUMNS / 2];
    multiply<true>(gradient, warp_uniform(work.steps));
    epilogue.store_gradient<false>(work, gradient, work.kind == Kind::dv ? 1 / P_SCALE : arguments.scale);
  }

  // result = blocks · rows, or blocksᵀ · rows, over at least one step.
  template <bool TRANSPOSED, int SIZE>
  DEVICE void multiply(float (&result)[SIZE], int steps) {
    start_gradient_step<TRANSPOSED, true>(result);
#pragma unroll 1
    for (int step = 1; step < steps; step++) {
      start_gradient_step<TRANSPOSED, false>(result);
      wgmma_wait<1>();
      shared.gradient_pipeline.release(gradient_stage - 2);
    }
    wgmma_wait<0>();
    fence_operand(result);
    shared.gradient_pipeline.release(gradient_stage - 1);
  }

  template <bool TRANSPOSED, bool FIRST, int SIZE>
  DEVICE void start_gradient_step(float (&result)[SIZE]) {
    using Mma = Wgmma<2 * SIZE>;
    const GradientStage& stage = shared.gradients[gradient_stage % GRADIENT_STAGES];
    const Operand block(stage.blocks[warp / 4]);
    const Operand rows(stage.rows);
    shared.gradient_pipeline.wait(gradient_stage++);
    wgmma_fence();
#pragma unroll
    for (int part = 0; part < STEP / 16; part++) {
      const u64 left = TRANSPOSED ? block.rows(part) : block.columns(part);
      FIRST&& part == 0 ? Mma::template start<true, TRANSPOSED>(result, left, rows.rows(part))
                        : Mma::template add<true, TRANSPOSED>(result, left, rows.rows(part), true);
    }
    wgmma_commit();
  }
};

extern "C" __global__ __launch_bounds__(384,
                                        1) void headlong_backward_wide(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.work_pipeline.initialise(CONSUMER_WARPS + 1);
    shared.work_wanted.initialise(1);
    shared.score_pipeline.initialise(CONSUMER_WARPS);
    shared.gradient_pipeline.initialise(CONSUMER_WARPS);
  }
  finish_set_up();

  if (warp < 4) {
    setmaxnreg_dec<88>();
    if (warp == 0) {
      schedule_tiles(arguments, shared);
    } else if (warp == 1) {
      Loader(arguments, shared).run();
    }
  } else {
    setmaxnreg_inc<208>();
    Consumer(arguments, shared, warp - 4).run();
  }
}
