// Ends the sparse backward pass: rounds the sums to dk and dv. A thread takes 16 columns.
#include "sm90/sparse_backward/sums.cuh"

struct Arguments {
  float4* sums;
  uint4 *dk, *dv;
  i64 rows;
};

extern "C" __global__ __launch_bounds__(THREADS) void headlong_sparse_backward_postprocess(
    const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const i64 index = i64{blockIdx.x} * THREADS + threadIdx.x, row = index / (SUM_COLUMNS / 16);
  const int column = index % (SUM_COLUMNS / 16) * 16;
  if (row >= arguments.rows) return;
  const auto round = [](float low, float high) { return pack_pair<INPUT_FORMAT>(low / P_SCALE, high / P_SCALE); };
  const float4* from = sums_of(arguments.sums, row) + column / 4;
  const float4 a = from[0], b = from[1], c = from[2], d = from[3];
  uint4* to = column < HEAD_DIM ? arguments.dk + (row * HEAD_DIM + column) / 8
                                : arguments.dv + (row * VALUE_DIM + column - HEAD_DIM) / 8;
  to[0] = {round(a.x, a.y), round(b.x, b.y), round(c.x, c.y), round(d.x, d.y)};
  to[1] = {round(a.z, a.w), round(b.z, b.w), round(c.z, c.w), round(d.z, d.w)};
}
