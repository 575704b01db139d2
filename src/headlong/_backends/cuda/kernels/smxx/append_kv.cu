// The first launch of an attention step with many tokens: norm and RoPE of q and k, and the store of k and v.
//
// In the first CTAs a lane group takes one token's group of query heads, or one head of its key or value. In the others
// a warp takes a sequence, and gives the attention kernels its length, or an invalid one if a position is out of range.
#include "attention/new_tokens.cuh"
#include "smxx/head_groups.cuh"

struct Arguments {
  Problem problem;
  NewTokens new_tokens;
  Heads q;
  uint4* q_out;
  int* lengths;
};

DEVICE void append_heads(const Arguments& arguments) {
  const Problem& problem = arguments.problem;
  const Batch& batch = problem.batch;
  const Rotation& rotation = arguments.new_tokens.rotation;
  const u32 head_groups = divide_up(problem.heads, HEADS_AT_ONCE), kv_heads = problem.group.divide(problem.heads);
  const u32 jobs = head_groups + 2 * kv_heads;
  const u32 job = lane_group_index() % jobs;
  if (lane_group_index() / jobs >= (PACKED ? 1 : batch.sequences) * batch.query_rows) return;
  const HeadGroup head_group(lane_group_index() / jobs, batch.query_rows, job, problem.heads);
  const int index = PACKED ? packed_sequence(batch.cu_seqlens_q, batch.sequences, head_group.row) : head_group.batch;
  const Sequence sequence = batch.sequence<PACKED>(index);
  const int own = head_group.row - sequence.first_query;
  const bool valid = sequence.validity == Validity::valid && own >= 0 && own < sequence.queries;
  const Token token(problem, index, head_group.row, own, valid ? sequence.query_offset + own : -1);
  if (job < head_groups) {
    head_group.rotate(rotation, arguments.q, arguments.q_out, false, token.position(rotation), token.key_index >= 0);
  } else if (token.key_index >= 0 && job < head_groups + kv_heads) {
    token.store_key(problem, arguments.new_tokens, job - head_groups);
  } else if (token.key_index >= 0) {
    token.store_value(problem, arguments.new_tokens, job - head_groups - kv_heads);
  }
}

DEVICE void check_sequence(const Arguments& arguments, int cta) {
  const Batch& batch = arguments.problem.batch;
  const int index = cta * (THREADS / 32) + threadIdx.x / 32;
  if (index >= batch.sequences) return;
  const Sequence sequence = batch.sequence<PACKED>(index);
  bool out_of_range = false;
  for (int own = lane_index(); ROPES && sequence.validity == Validity::valid && own < sequence.queries; own += 32) {
    const Token token(arguments.problem, index, sequence.first_query + own, own, sequence.query_offset + own);
    out_of_range |= token.is_out_of_range(arguments.new_tokens.rotation);
  }
  out_of_range = __any_sync(ALL_LANES, out_of_range);
  if (lane_index() == 0) arguments.lengths[index] = out_of_range ? -1 : batch.key_end[index];
}

extern "C" __global__ __launch_bounds__(THREADS) void headlong_append_kv(const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const int token_ctas = gridDim.x - divide_up(arguments.problem.batch.sequences, THREADS / 32);
  blockIdx.x < token_ctas ? append_heads(arguments) : check_sequence(arguments, blockIdx.x - token_ctas);
}
