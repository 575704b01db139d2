// Adds a chunk's entries' own rows to the sums in a fixed order: that of a stable sort by row. A warp looks at 32
// places of that order, and takes each run of one row that starts there, to its end.
#include "sm90/sparse_backward/sums.cuh"

struct Arguments {
  const int* rows;     // sorted
  const i64* entries;  // from which those came
  float4 *terms, *sums;
  int count;
};

constexpr int OWN_VEC4S = divide_up(SUM_COLUMNS / 4, 32);

// Calls `visit` with the number of each of this lane's vec4s, and its place in a row.
template <class Visit>
DEVICE void for_own_vec4s(Visit visit) {
#pragma unroll
  for (int own = 0; own < OWN_VEC4S; own++) {
    if (32 * own + lane_index() < SUM_COLUMNS / 4) visit(own, 32 * own + lane_index());
  }
}

DEVICE void add_run(const Arguments& arguments, int place) {
  const int row = arguments.rows[place];
  float4 *to = sums_of(arguments.sums, row), sums[OWN_VEC4S];
  for_own_vec4s([&](int own, int vec4) { sums[own] = to[vec4]; });
  do {
    const float4* from = sums_of(arguments.terms, arguments.entries[place]);
    float4 terms[OWN_VEC4S] = {};
    for_own_vec4s([&](int own, int vec4) { terms[own] = __ldcs(from + vec4); });
    for_own_vec4s([&](int own, int) {
      sums[own].x += terms[own].x, sums[own].y += terms[own].y, sums[own].z += terms[own].z,
          sums[own].w += terms[own].w;
    });
  } while (++place < arguments.count && arguments.rows[place] == row);
  for_own_vec4s([&](int own, int vec4) { to[vec4] = sums[own]; });
}

extern "C" __global__ __launch_bounds__(THREADS) void headlong_sparse_backward_sum(
    const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const int place = blockIdx.x * THREADS + threadIdx.x;
  const bool starts = place < arguments.count && arguments.rows[place] != (place ? arguments.rows[place - 1] : NO_ROW);
  for (u32 runs = __ballot_sync(ALL_LANES, starts); runs != 0; runs &= runs - 1) {
    add_run(arguments, place - lane_index() + __ffs(runs) - 1);
  }
}
