// QK-norm and RoPE of q and k, at the memory's bandwidth: a squad for each bundle of heads.
#include "rotation/heads.cuh"

// Packed by rotate.py, field for field.
struct Arguments {
  Rotation rotation;
  Heads q, k;
  uint4 *q_out, *k_out;
  int tokens, rows, heads, kv_heads;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void headlong_rotate(const __grid_constant__ Arguments arguments) {
  await_earlier_kernels();
  const u32 query_bundles = divide_up(arguments.heads, HEADS_AT_ONCE);
  const u32 bundles = query_bundles + divide_up(arguments.kv_heads, HEADS_AT_ONCE);
  const u32 token = squad_index() / bundles, index = squad_index() % bundles;
  if (token >= arguments.tokens) return;
  const bool keys = index >= query_bundles;
  const Bundle bundle(token, arguments.rows, keys ? index - query_bundles : index,
                      keys ? arguments.kv_heads : arguments.heads);
  bundle.rotate(arguments.rotation, keys ? arguments.k : arguments.q, keys ? arguments.k_out : arguments.q_out, keys,
                arguments.rotation.position(bundle.batch, bundle.row, bundle.row));
}
