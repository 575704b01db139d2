// The arguments and shared memory of the backward kernel for wide heads. sm90/backward_wide.py sets the constants in
// capitals that are not defined in a header.
#pragma once
#include "sm90/backward_wide/scheduler.cuh"

struct Arguments {
  TensorMap q, k, v, dout;              // a tile's rows at a time
  TensorMap q_step, k_step, dout_step;  // a step's rows at a time
  // The two buffers, by (key in a panel, query, panel, `Matrix`, slot). The boxes are a `Block` and a `Staged`.
  TensorMap buffer_loads, buffer_stores;
  Problem problem;
  Schedule schedule;
  const float* delta;  // like the LSE
  void *dq, *dk, *dv;
  float *dk_sums, *dv_sums;  // of the rounds so far, if there can be several; their rows are whole tiles wide
  float scale;
};

enum Matrix : int { P, DS };

constexpr int WORK_STAGES = 2, SCORE_STAGES = 6, GRADIENT_STAGES = 4;

// A step of Q·Kᵀ or of dO·Vᵀ.
struct ScoreStage {
  SharedTile<TILE, STEP> queries, keys;
};

// A step of dS·K, dSᵀ·Q or Pᵀ·dO. Each warpgroup has a block of P or dS, whose rows are queries.
using Block = SharedTile<STEP, STEP>;
struct GradientStage {
  Block blocks[2];
  SharedTile<STEP, 256> rows;
};

// A warp's rows of P or dS on their way out.
using Staged = SharedTile<16, TILE>;

struct Shared {
  union {
    ScoreStage scores[SCORE_STAGES];
    GradientStage gradients[GRADIENT_STAGES];
  };
  Staged staged[CONSUMER_WARPS];
  WorkTile work[WORK_STAGES];
  Pipeline<WORK_STAGES, true> work_pipeline;    // a stage per work tile: warp 0 to all the others
  Barrier work_wanted;                          // a phase per work tile: warp 1 to warp 0
  Pipeline<SCORE_STAGES> score_pipeline;        // a stage per step: warp 1 to the consumers
  Pipeline<GRADIENT_STAGES> gradient_pipeline;  // likewise
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
