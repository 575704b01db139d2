// Turns a BlockMask's lists into the state of every block. A warp takes one row of blocks.
#include "attention/sparse.cuh"

// One of the two lists, as `Blocks` in _core/flex.py defines them. Strides count bytes.
struct BlockList {
  IndexTable counts, indices;  // of the very first head and row
  i64 count_strides[2], index_strides[3];
  int most;
};

struct Arguments {
  BlockList partial, full;
  BlockStates states;
  int heads, rows, all_rows;
};

DEVICE void mark(const BlockList& list, int batch, int head, int row, BlockState* states, int columns,
                 BlockState state) {
  __syncwarp();
  if (!list.counts.given()) return;
  IndexTable counts = list.counts, indices = list.indices;
  counts.data += batch * list.count_strides[0] + head * list.count_strides[1];
  indices.data += batch * list.index_strides[0] + head * list.index_strides[1] + row * list.index_strides[2];
  const int count = min(counts[row], list.most);
  for (int entry = lane_index(); entry < count; entry += 32) {
    if (const u32 column = indices.as_unsigned(entry); column < columns) states[column] = state;
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void headlong_block_states(
    const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const int job = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, columns = arguments.states.columns;
  if (job >= arguments.all_rows) return;
  const int row = job % arguments.rows, head = job / arguments.rows % arguments.heads;
  const int batch = job / arguments.rows / arguments.heads;
  BlockState* states = arguments.states.data + static_cast<i64>(job) * columns;
  for (int column = lane_index(); column < columns; column += 32) states[column] = BlockState::hidden;
  mark(arguments.partial, batch, head, row, states, columns, BlockState::partial);
  mark(arguments.full, batch, head, row, states, columns, BlockState::full);
}
