// QK-norm and RoPE of q and k, at the memory's bandwidth: a lane group for each head group.
#include "smxx/head_groups.cuh"

struct Arguments {
  Rotation rotation;
  Heads q, k;
  uint4 *q_out, *k_out;
  int tokens, rows, heads, kv_heads;
};

extern "C" __global__ __launch_bounds__(THREADS) void headlong_rotate(const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const u32 query_head_groups = divide_up(arguments.heads, HEADS_AT_ONCE);
  const u32 head_groups = query_head_groups + divide_up(arguments.kv_heads, HEADS_AT_ONCE);
  const u32 token = lane_group_index() / head_groups, index = lane_group_index() % head_groups;
  if (token >= arguments.tokens) return;
  const bool keys = index >= query_head_groups;
  const HeadGroup head_group(token, arguments.rows, keys ? index - query_head_groups : index,
                             keys ? arguments.kv_heads : arguments.heads);
  head_group.rotate(arguments.rotation, keys ? arguments.k : arguments.q, keys ? arguments.k_out : arguments.q_out,
                    keys, arguments.rotation.position(head_group.batch, head_group.row, head_group.row));
}
