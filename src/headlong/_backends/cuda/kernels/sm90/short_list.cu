// Divides a packed batch's sequences between the short forward kernel and the persistent one: see sm90/short/list.cuh.
#include "constants.cuh"
#include "sm90/short/list.cuh"

struct Arguments {
  Problem problem;
  TileList short_tiles, long_tiles;
  u32* counter;         // of the persistent kernel's scheduler
  Divisor long_tokens;  // in a Q tile of that kernel
  int most_steps;       // that take no longer than such a tile. A step is a tile of rows with one of keys
};

extern "C" __global__ __launch_bounds__(THREADS) void headlong_short_list(const __grid_constant__ Arguments arguments) {
  __shared__ u32 short_total, long_total;
  const Problem& problem = arguments.problem;
  if (threadIdx.x == 0) short_total = long_total = 0;
  __syncthreads();
  pdl_wait();

  for (int first = -1; first <= problem.batch.sequences; first += THREADS) {
    const int index = first + threadIdx.x;
    const Sequence sequence = problem.batch.sequence<true>(index);  // past the last, it has no queries
    const int keys = max(sequence.key_end - sequence.key_start, 0), rows = sequence.queries * problem.group.value;
    const int row_tiles = divide_up(rows, TILE_ROWS);
    const int q_tiles = arguments.long_tokens.divide(sequence.queries + arguments.long_tokens.value - 1);
    const i64 steps = static_cast<i64>(row_tiles) * divide_up(keys, TILE_KEYS);
    const bool is_long = rows > MAX_ROWS || steps > static_cast<i64>(q_tiles) * arguments.most_steps;
    arguments.short_tiles.append(short_total, index, is_long ? 0 : row_tiles);
    arguments.long_tiles.append(long_total, index, is_long ? q_tiles : 0);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  arguments.short_tiles.close(short_total);
  arguments.long_tiles.close(long_total);
  *arguments.counter = 0;
}
