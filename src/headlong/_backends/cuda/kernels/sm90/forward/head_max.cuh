// Each head's largest score, if MAX_OF_HEADS. It takes no launch of its own, either to clear or to reduce.
//
// The consumers leave each row's in shared memory. One producer warp reduces a tile's rows, and then makes one atomic
// maximum for each of its heads. From every consumer warp, so many would queue at the result's few cache lines.
#pragma once
#include "ptx/pipeline.cuh"
#include "sm90/forward/work.cuh"

// It takes maxima with `real::max`, which unlike `fmaxf` keeps a NaN.
class HeadMax {
 public:
  DEVICE void initialise() { pipeline.initialise(1, 32 * CONSUMER_WARPS); }

  // Every consumer thread calls this for every work tile. `scores` are its lane's parts of its two rows' maxima.
  DEVICE void send(u32 tile, int first_row, const float (&scores)[2]) {
    const int half = lane_index() % 2;
    const float other = __shfl_xor_sync(ALL_LANES, half ? scores[0] : scores[1], 1);
    const float pair = real::max(half ? scores[1] : scores[0], other);
    const float whole = real::max(pair, __shfl_xor_sync(ALL_LANES, pair, 2));
    Barrier& sent = pipeline.acquire(tile);
    rows[tile % STAGES][first_row + half * 8 + lane_index() / 4] = whole;
    sent.arrive();
  }

  // The reducing warp starts with this. The first CTA to get here fills the result, and the others wait for that one,
  // which is sure to be running. They leave both of their counters at zero.
  static DEVICE void clear(const Problem& problem, const Schedule& schedule) {
    u32 *arrived = schedule.counter + 2, *waiting = schedule.counter + 3;
    if (warp_uniform(lane_index() == 0 ? atomicInc(arrived, gridDim.x - 1) : 0) == 0) {
#pragma unroll 1
      for (int head = lane_index(); head < problem.heads; head += 32) problem.largest[head] = -infinity();
      __syncwarp();
      if (lane_index() == 0) {
        asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(waiting), "r"(gridDim.x - 1) : "memory");
      }
    } else if (lane_index() == 0) {
      for (u32 left = 0; left == 0;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(left) : "l"(waiting) : "memory");
      }
      atomicSub(waiting, 1);
    }
    __syncwarp();
  }

  // And then takes every work tile in turn. A lane's rows lie a whole number of tokens apart, and so have one head.
  DEVICE void reduce(const Problem& problem, const Schedule& schedule, u32 tile, const WorkTile& work) {
    const int heads = schedule.heads_per_tile, stride = max(schedule.place(32).token, 1) * heads;
    const int count = work.tokens * heads;
    pipeline.wait(tile);
#pragma unroll 1
    for (int first = 0; first < heads; first += 32) {
      const int own = first + lane_index();
      float score = work.validity == Validity::bad ? not_a_number() : -infinity();
#pragma unroll 1
      for (int row = own; own < stride && row < count; row += stride) {
        score = real::max(score, rows[tile % STAGES][row]);
      }
#pragma unroll 1
      for (int distance = heads; distance < 32; distance *= 2) {
        score = real::max(score, __shfl_down_sync(ALL_LANES, score, distance));
      }
      if (own < heads) raise(problem.largest + work.head + own, score);
    }
    pipeline.release(tile);
  }

 private:
  static constexpr int STAGES = 2;

  float rows[STAGES][64 * CONSUMERS];
  Pipeline<STAGES, true> pipeline;  // a stage per work tile: the consumers to the reducing warp

  // There is no atomic maximum of floats. Those with no sign order as their bits do, with `real::max`'s NaN on top,
  // and the others against them.
  static DEVICE void raise(float* maximum, float score) {
    if (__float_as_int(score) >= 0) {
      atomicMax(reinterpret_cast<int*>(maximum), __float_as_int(score));
    } else {
      atomicMin(reinterpret_cast<u32*>(maximum), __float_as_uint(score));
    }
  }
};
