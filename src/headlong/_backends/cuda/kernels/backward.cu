// The attention backward pass for Hopper: one persistent block a multiprocessor, with a role for each warp. A block
// holds a tile of keys, sums their dk and dv in registers, and sends dq out step by step.
//
//   warp 0       draws tickets, describes each as `Work`, and loads its keys and values
//   warp 1       loads each step's queries, dout and notes
//   warps 2, 3   carry pieces of the gradients to global memory
//   warps 4...   two consumer warpgroups of 64 keys each
//
// Heads too wide for both dk and dv to fit the registers take two launches: WANTS_DQ_DK, and WANTS_DV.
#include "backward_couriers.cuh"
#include "backward_pieces.cuh"
#include "backward_weights.cuh"

// Scores are worked out transposed, a key a row, so that the weights and the scores' gradients stay in registers for
// dv and dk. Only dq needs both warpgroups' gradients, through shared memory. It runs a step late, so that neither
// warpgroup waits for the other, and each stretch of arithmetic has a product to run under.
class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warpgroup)
      : arguments(arguments), shared(shared), warpgroup(warpgroup), handover(arguments, shared, warpgroup) {}

  DEVICE void run() {
    // As in the forward kernel, the bound is there to keep ptxas's uniform registers.
    for (; count < arguments.schedule.tickets; count++) {
      const int steps = warp_uniform(await_work(shared, count).steps);
      if (steps == 0) return;
      shared.key_ring.wait(count);
      if constexpr (WANTS_DQ_DK) shared.value_ring.wait(count);
      forget(dk);
      forget(dv);
      advance<true>();
#pragma unroll 1
      for (int step = 1; step < steps; step++) advance<false>();
      close_tile();
    }
  }

 private:
  const Arguments& arguments;
  Shared& shared;
  const int warpgroup;
  Handover handover;

  u32 count = 0;  // of tickets
  u32 item = 0;   // of steps
  float dk[HEAD_DIM / 2], dv[VALUE_DIM / 2];

  template <bool FIRST>
  DEVICE void advance() {
    const Operand queries(shared.queries[item % 2]);
    const Operand dout(shared.douts[item % DOUT_STAGES]);
    const Notes& notes = shared.notes[item % 2];
    const Weights arithmetic(arguments.problem, notes, first_key() + lane_index() / 4,
                             shared.work[count % WORK_STAGES].keys);
    float scores[SCORES], gradients[SCORES];
    u32 weights[SCORES / 2], rounded[SCORES / 2];

    // The scores, while the last step's dq is handed over.
    QueryGradient dq;
    if constexpr (WANTS_DQ_DK && !FIRST) start_dq(dq);
    shared.query_ring.wait(item);
    multiply_transposed(scores, Operand(shared.keys, 64 * warpgroup), queries);
    const Care care = Care(warp_uniform(int(notes.care[warpgroup])));
    if constexpr (WANTS_DQ_DK && !FIRST) {
      finish_dq<1>(dq);
      handover.give_queries(dq);
    }

    // The weights' gradients, while the weights are worked out.
    shared.dout_ring.wait(item);
    if constexpr (WANTS_DQ_DK) multiply_transposed(gradients, Operand(shared.values, 64 * warpgroup), dout);
    wait_products<WANTS_DQ_DK>();
    pin(scores);
    arithmetic.weigh(scores, weights, care);

    // dv, while the scores' gradients are worked out. Then dk.
    if constexpr (WANTS_DV) multiply(dv, weights, dout, !FIRST);
    if constexpr (WANTS_DQ_DK) {
      wait_products<WANTS_DV>();
      pin(gradients);
      if (!WANTS_DV) shared.dout_ring.release(item);
      arithmetic.differentiate(scores, gradients, rounded);
      stage_transposed(shared.score_gradients[item % 2], 0, first_key(), rounded);
      multiply(dk, rounded, queries, !FIRST);
      publish_to_copy_engine();
      __syncwarp();
      shared.score_gradients_stored.arrive_as_warp();
    }
    wait_products<0>();
    if constexpr (WANTS_DV) pin(dv), pin(weights), shared.dout_ring.release(item);
    if constexpr (WANTS_DQ_DK) pin(dk), pin(rounded);
    shared.query_ring.release(item++);
  }

  DEVICE void close_tile() {
    shared.work_ring.release(count);
    if constexpr (WANTS_DQ_DK) {
      QueryGradient dq;
      start_dq(dq);
      shared.value_ring.release(count);
      finish_dq<0>(dq);
      shared.key_ring.release(count);
      handover.give_queries(dq);
    } else {
      shared.key_ring.release(count);
    }
    if constexpr (WANTS_DV) handover.give_keys(dv, arguments.problem.value_dim, 1);
    if constexpr (WANTS_DQ_DK) handover.give_keys(dk, arguments.problem.head_dim, arguments.scale);
  }

  // This warp's, in the tile.
  DEVICE int first_key() const { return (threadIdx.x / 32 - 4) * 16; }

  // The last step's dqᵀ = keysᵀ · gradients. The wait also frees the other buffer of gradients for this step's, since
  // each warp arrives only after its product on that one.
  DEVICE void start_dq(QueryGradient& dq) {
    shared.score_gradients_stored.wait((item - 1) % 2);
    const Operand gradients(shared.score_gradients[(item - 1) % 2], first_own_query(warpgroup));
    const Operand keys(shared.keys, first_own_panel(warpgroup) * TILE_KEYS);
    using Product = Wgmma<OWN_QUERIES>;
    begin_product();
#pragma unroll
    for (int panel = 0; panel < OWN_PANELS; panel++) {
      Product::start<false, true>(dq[panel], keys.rows(0, panel), gradients.columns(0));
#pragma unroll
      for (int step = 1; step < TILE_KEYS / 16; step++) {
        Product::add<false, true>(dq[panel], keys.rows(step, panel), gradients.columns(step), true);
      }
    }
    commit_product();
  }

  template <int PENDING>
  static DEVICE void finish_dq(QueryGradient& dq) {
    wait_products<PENDING>();
#pragma unroll
    for (auto& panel : dq) pin(panel);
  }
};

extern "C" __global__ __launch_bounds__(384, 1) void headlong_backward(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.work_ring.initialise(CONSUMER_WARPS + 3);
    shared.work_wanted.initialise(1);
    shared.key_ring.initialise(CONSUMER_WARPS);
    shared.value_ring.initialise(CONSUMER_WARPS);
    shared.query_ring.initialise(CONSUMER_WARPS, 2);
    shared.dout_ring.initialise(CONSUMER_WARPS);
    shared.score_gradients_stored.initialise(CONSUMER_WARPS);
    for (Barrier& barrier : shared.granted) barrier.initialise(1);
    for (Barrier& barrier : shared.staged) barrier.initialise(CONSUMER_WARPS);
    shared.slot_free.initialise(1);
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    arguments.k.prefetch_map();
    arguments.v.prefetch_map();
    arguments.dout.prefetch_map();
  }
  publish_to_copy_engine();
  __syncthreads();
  await_earlier_kernels();

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) {
      schedule_tickets(arguments, shared);
    } else if (warp == 1) {
      load_steps(arguments, shared);
    } else {
      carry_pieces(arguments, shared, warp - 2);
    }
  } else {
    grow_registers<232>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
