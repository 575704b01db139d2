// The first launch of an attention step with many tokens: norm and RoPE of q and k, and the store of k and v.
//
// In the first blocks a squad takes a bundle of one token's query heads, or one head of its key or value. In the others
// a warp takes a sequence, and gives the attention kernels its length, or one that makes it bad if a position is out of
// range.
#include "rotation/new_tokens.cuh"
#include "rotation/heads.cuh"

// Packed by step.py, field for field.
struct Arguments {
  Problem problem;
  NewTokens new_tokens;
  Heads q;
  uint4* q_out;
  int* lengths;
  int tokens, token_blocks;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

DEVICE void admit_heads(const Arguments& arguments) {
  const Problem& problem = arguments.problem;
  const Batch& batch = problem.batch;
  const Rotation& rotation = arguments.new_tokens.rotation;
  const u32 bundles = divide_up(problem.heads, HEADS_AT_ONCE), kv_heads = problem.group.divide(problem.heads);
  const u32 jobs = bundles + 2 * kv_heads;
  const u32 job = squad_index() % jobs;
  if (squad_index() / jobs >= arguments.tokens) return;
  const Bundle bundle(squad_index() / jobs, batch.query_rows, job, problem.heads);
  const int index = PACKED ? packed_sequence(batch.query_offsets, batch.sequences, bundle.row) : bundle.batch;
  const Sequence sequence = batch.sequence<PACKED>(index);
  const int own = bundle.row - sequence.first_query;
  const bool placed = sequence.health == Health::good && own >= 0 && own < sequence.queries;
  const Token token{index, bundle.batch, bundle.row, placed ? sequence.query_offset + own : -1};
  if (job < bundles) {
    bundle.rotate(rotation, arguments.q, arguments.q_out, false, token.position(rotation), token.place >= 0);
  } else if (token.place >= 0 && job < bundles + kv_heads) {
    token.store_key(problem, arguments.new_tokens, job - bundles);
  } else if (token.place >= 0) {
    token.store_value(problem, arguments.new_tokens, job - bundles - kv_heads);
  }
}

DEVICE void check_sequence(const Arguments& arguments) {
  const Batch& batch = arguments.problem.batch;
  const int index = (blockIdx.x - arguments.token_blocks) * (THREADS / 32) + threadIdx.x / 32;
  if (index >= batch.sequences) return;
  const Sequence sequence = batch.sequence<PACKED>(index);
  bool lost = false;
  for (int own = lane_index(); ROPES && sequence.health == Health::good && own < sequence.queries; own += 32) {
    const Token token{index, PACKED ? 0 : index, sequence.first_query + own, sequence.query_offset + own};
    lost |= token.is_lost(arguments.new_tokens.rotation);
  }
  lost = __any_sync(ALL_LANES, lost);
  if (lane_index() == 0) arguments.lengths[index] = lost ? -1 : batch.key_ends[index];
}

extern "C" __global__ __launch_bounds__(THREADS) void headlong_admit(const __grid_constant__ Arguments arguments) {
  await_earlier_kernels();
  blockIdx.x < arguments.token_blocks ? admit_heads(arguments) : check_sequence(arguments);
}
