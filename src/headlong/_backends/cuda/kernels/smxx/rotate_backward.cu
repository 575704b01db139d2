// The gradients of QK-norm and RoPE. The grid's first row takes q and its second k. Each CTA sums the norm weight's
// gradient over its own head groups in a fixed order, and the launcher adds up the CTAs' sums.
#include "smxx/head_groups.cuh"

struct Side {
  Heads heads, gradients;
  uint4* out;
  int count;  // of heads
};

struct Arguments {
  Rotation rotation;
  Side sides[2];
  float* weight_sums;  // [2, CTAs, head dim]
  int tokens, rows;
};

extern "C" __global__ __launch_bounds__(THREADS) void headlong_rotate_backward(
    const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const Rotation& rotation = arguments.rotation;
  const Side& side = arguments.sides[blockIdx.y];
  const Columns columns(rotation);
  const u32 head_groups = divide_up(side.count, HEADS_AT_ONCE);
  float weight_gradients[16] = {};
  for (u32 index = lane_group_index(); index < arguments.tokens * head_groups; index += gridDim.x * LANE_GROUPS) {
    const HeadGroup head_group(index / head_groups, arguments.rows, index % head_groups, side.count);
    Vec8Pair heads[HEADS_AT_ONCE], gradients[HEADS_AT_ONCE];
    if constexpr (NORMS) head_group.load(heads, columns, side.heads);
    head_group.load(gradients, columns, side.gradients);
    const Rotator rotator(rotation, columns, blockIdx.y,
                          rotation.position(head_group.batch, head_group.row, head_group.row));
#pragma unroll
    for (int head = 0; head < HEADS_AT_ONCE; head++) {
      if (!head_group.has(head)) break;
      columns.store(head_group.in(side.out, rotation, head),
                    rotator.differentiate(heads[head], gradients[head], weight_gradients));
    }
  }

  if constexpr (NORMS) {
    __shared__ float sums[LANE_GROUPS][16 * ROTATION_LANES];
#pragma unroll
    for (int index = 0; index < 16; index++) {
      if (!columns.exists[index / 8]) continue;
      sums[threadIdx.x / ROTATION_LANES][8 * columns.vec8[index / 8] + index % 8] = weight_gradients[index];
    }
    __syncthreads();
    const int head_dim = 8 * rotation.vec8s;
    for (int column = threadIdx.x; column < head_dim; column += THREADS) {
      float sum = 0;
      for (const auto& lane_group : sums) sum += lane_group[column];
      arguments.weight_sums[(blockIdx.y * gridDim.x + blockIdx.x) * head_dim + column] = sum;
    }
  }
}
