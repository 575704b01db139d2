// The gradients of QK-norm and RoPE. The grid's first row takes q and its second k. Each block sums the weight's
// gradient over its own bundles in a fixed order, and the host's side adds the blocks up.
#include "rotation/heads.cuh"

// Packed by rotate_backward.py, field for field.
struct Side {
  Heads heads, gradients;
  uint4* out;
  int count;  // of heads
};

struct Arguments {
  Rotation rotation;
  Side sides[2];
  float* weight_sums;  // [2, blocks, head dim]
  int tokens, rows;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void headlong_rotate_backward(
    const __grid_constant__ Arguments arguments) {
  await_earlier_kernels();
  const Rotation& rotation = arguments.rotation;
  const Side& side = arguments.sides[blockIdx.y];
  const Columns columns(rotation);
  const u32 bundles = divide_up(side.count, HEADS_AT_ONCE);
  float weight_gradients[16] = {};
  for (u32 index = squad_index(); index < arguments.tokens * bundles; index += gridDim.x * SQUADS) {
    const Bundle bundle(index / bundles, arguments.rows, index % bundles, side.count);
    Octets heads[HEADS_AT_ONCE], gradients[HEADS_AT_ONCE];
    if constexpr (NORMS) bundle.load(heads, columns, side.heads);
    bundle.load(gradients, columns, side.gradients);
    const Rotator rotator(rotation, columns, blockIdx.y, rotation.position(bundle.batch, bundle.row, bundle.row));
#pragma unroll
    for (int head = 0; head < HEADS_AT_ONCE; head++) {
      if (!bundle.has(head)) break;
      columns.store(bundle.in(side.out, rotation, head),
                    rotator.differentiate(heads[head], gradients[head], weight_gradients));
    }
  }

  if constexpr (NORMS) {
    __shared__ float sums[SQUADS][16 * ROTATION_LANES];
#pragma unroll
    for (int index = 0; index < 16; index++) {
      if (!columns.exists[index / 8]) continue;
      sums[threadIdx.x / ROTATION_LANES][8 * columns.octet[index / 8] + index % 8] = weight_gradients[index];
    }
    __syncthreads();
    const int head_dim = 8 * rotation.octets;
    for (int column = threadIdx.x; column < head_dim; column += THREADS) {
      float sum = 0;
      for (const auto& squad : sums) sum += squad[column];
      arguments.weight_sums[(blockIdx.y * gridDim.x + blockIdx.x) * head_dim + column] = sum;
    }
  }
}
