// The attention backward pass for Hopper: one persistent block a multiprocessor, with a role for each warp. A block
// holds a tile of keys, sums their dk and dv in registers, and sends dq out step by step.
//
//   warp 0       draws tickets, describes each as `Work`, and loads its keys and values
//   warp 1       loads each step's queries, dout and notes
//   warps 2, 3   carry pieces of the gradients to global memory
//   warps 4...   two consumer warpgroups of 64 keys each
//
// Heads too wide for both dk and dv to fit the registers take two launches: WANTS_DQ_DK, and WANTS_DV.
#include "backward/couriers.cuh"
#include "backward/pieces.cuh"
#include "backward/weights.cuh"

// Scores are worked out transposed, a key a row, so that the weights and the scores' gradients stay in registers for
// dv and dk. Only dq needs both warpgroups' gradients, through shared memory. It runs a step late, so that neither
// warpgroup waits for the other.
//
// Shared memory is the bottleneck. A product with both operands there takes all its time, and holds up every other
// access, barriers included. So the arithmetic between the products makes none, and the stores go under dv and dk.
class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warpgroup)
      : arguments(arguments), shared(shared), warpgroup(warpgroup), handover(arguments, shared, warpgroup) {}

  DEVICE void run() {
    Outer outer;
    // As in the forward kernel, the bound is there to keep ptxas's uniform registers.
    for (; count < arguments.schedule.most_works; count++) {
      const int steps = warp_uniform(await_work(shared, count).steps);
      if (steps == 0) return;
      shared.key_ring.wait(count);
      if constexpr (WANTS_DQ_DK) shared.value_ring.wait(count);
      forget(dk);
      forget(dv);
      advance<true>();
#pragma unroll 1
      for (int step = 1; step < steps; step++) advance<false>();
      close_tile(promote(outer));
    }
  }

 private:
  // Normalised weights are mostly tiny, so dv takes them in the upper part of fp16's range.
  static constexpr float WEIGHT_SCALE = INPUT_FORMAT == Format::float16 ? 0x1p14f : 1;
  static constexpr int DK_SUMS = WANTS_DQ_DK * HEAD_DIM / 2;
  using Outer = OuterSums<DK_SUMS + WANTS_DV * VALUE_DIM / 2>;

  const Arguments& arguments;
  Shared& shared;
  const int warpgroup;
  Handover handover;

  u32 count = 0;  // of tickets
  u32 item = 0;   // of steps
  float dk[HEAD_DIM / 2], dv[VALUE_DIM / 2];

  // A step's accumulators, and the first operands that they are rounded to.
  using Scores = float[SCORES];
  using Rounded = u32[SCORES / 2];

  template <bool FIRST>
  DEVICE void advance() {
    shared.query_ring.wait(item);
    const Care care = Care(warp_uniform(int(shared.notes[item % 2].care[warpgroup])));
    Scores scores, gradients;
    Rounded weights, rounded_gradients;
    start_scores(scores, gradients);
    finish_weights(scores, gradients, care);
    if constexpr (WANTS_DQ_DK) finish_gradients(scores, gradients, rounded_gradients);
    if constexpr (WANTS_DV) {
      if constexpr (WEIGHT_SCALE != 1) {
#pragma unroll
        for (float& weight : scores) weight *= WEIGHT_SCALE;
      }
      round_pairs<INPUT_FORMAT>(scores, weights);
      pin(weights);
    }
    add_to_sums<FIRST>(weights, rounded_gradients);
    shared.query_ring.release(item++);
  }

  DEVICE Operand<QueryTile> queries() const { return fresh_operand(shared.queries[item % 2]); }
  DEVICE Operand<DoutTile> dout() const { return fresh_operand(shared.douts[item % DOUT_STAGES]); }

  // The scores less the LSE, and the weights' gradients less dout·out.
  DEVICE void start_scores(Scores& scores, Scores& gradients) {
    const Terms& terms = shared.terms[item % 2];
    u32 pickers[2][4];
    Terms::make_picker(pickers[0], 0);
    Terms::make_picker(pickers[1], 1);
    begin_product();
    issue_transposed(scores, fresh_operand(shared.keys, 64 * warpgroup), queries());
    if constexpr (!SOFTCAP) terms.issue(scores, pickers[0]);
    commit_product();
    if constexpr (WANTS_DQ_DK) {
      if constexpr (DOUT_STAGES == 1) shared.dout_ring.wait(item);
      begin_product();
      issue_transposed(gradients, fresh_operand(shared.values, 64 * warpgroup), dout());
      terms.issue(gradients, pickers[1]);
      commit_product();
    }
  }

  DEVICE void finish_weights(Scores& scores, Scores& gradients, Care care) {
    const Weights arithmetic(arguments.problem, shared.notes[item % 2], first_key() + lane_index() / 4,
                             shared.work[count % WORK_STAGES].keys);
    wait_products<WANTS_DQ_DK && !SOFTCAP>();
    pin(scores);
    if constexpr (SOFTCAP) {
      if constexpr (WANTS_DQ_DK) pin(gradients);
      arithmetic.cap(scores, gradients);
    }
    arithmetic.weigh(scores, care);
  }

  // From the weights' gradients to the scaled scores'.
  DEVICE void finish_gradients(const Scores& weights, Scores& gradients, Rounded& rounded) {
    wait_products<0>();
    pin(gradients);
    if constexpr (DOUT_STAGES == 1) shared.dout_ring.release(item);
#pragma unroll
    for (int index = 0; index < SCORES; index++) gradients[index] *= weights[index];
    round_pairs<INPUT_FORMAT>(gradients, rounded);
    pin(rounded);
  }

  // The last step's dq, and this step's dv and dk.
  template <bool FIRST>
  DEVICE void add_to_sums(Rounded& weights, Rounded& gradients) {
    QueryGradient dq;
    if constexpr (WANTS_DQ_DK && !FIRST) start_dq(dq);
    if constexpr (WANTS_DV) multiply(dv, weights, dout(), !FIRST);
    if constexpr (WANTS_DQ_DK) {
      multiply(dk, gradients, queries(), !FIRST);
      stage_transposed(shared.score_gradients[item % 2], 0, first_key(), gradients);
      if constexpr (!FIRST) {
        finish_dq<1 + WANTS_DV>(dq);
        handover.stage_queries(dq);
      }
      publish_as_warp();
      shared.score_gradients_stored.arrive_as_warp();
      if constexpr (!FIRST) handover.hand_over();
    }
    wait_products<0>();
    if constexpr (WANTS_DV) pin(dv), pin(weights);
    if constexpr (WANTS_DQ_DK) pin(dk), pin(gradients);
  }

  // Adds any earlier segments to dk and dv. True if more follow, for which it keeps the sums.
  DEVICE bool promote(Outer& outer) {
    const Work& work = shared.work[count % WORK_STAGES];
    if (__builtin_expect(warp_uniform(work.resumed), false)) {
      if constexpr (WANTS_DQ_DK) outer.add_to(dk, 0);
      if constexpr (WANTS_DV) outer.add_to(dv, DK_SUMS);
    }
    if (__builtin_expect(warp_uniform(work.steps_left) == 0, true)) return false;
    if constexpr (WANTS_DQ_DK) outer.store(0, dk);
    if constexpr (WANTS_DV) outer.store(DK_SUMS, dv);
    return true;
  }

  DEVICE void close_tile(bool more_follow) {
    shared.work_ring.release(count);
    if constexpr (WANTS_DQ_DK) {
      QueryGradient dq;
      start_dq(dq);
      shared.value_ring.release(count);
      finish_dq<0>(dq);
      shared.key_ring.release(count);
      handover.stage_queries(dq);
      publish_as_warp();
      handover.hand_over();
    } else {
      shared.key_ring.release(count);
    }
    if (more_follow) return;
    if constexpr (WANTS_DV) handover.give_keys(dv, arguments.problem.value_dim, 1 / WEIGHT_SCALE);
    if constexpr (WANTS_DQ_DK) handover.give_keys(dk, arguments.problem.head_dim, arguments.scale);
  }

  // This warp's, in the tile.
  DEVICE int first_key() const { return (warp_uniform(threadIdx.x / 32) - 4) * 16; }

  // The last step's dqᵀ = keysᵀ · gradients. The wait also frees the other buffer of gradients for this step's, since
  // each warp arrives only after its product on that one.
  DEVICE void start_dq(QueryGradient& dq) {
    shared.score_gradients_stored.wait((item - 1) % 2);
    const auto gradients = fresh_operand(shared.score_gradients[(item - 1) % 2], first_own_query(warpgroup));
    const auto keys = fresh_operand(shared.keys, first_own_panel(warpgroup) * TILE_KEYS);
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
    shared.work_ring.initialise(CONSUMER_WARPS + COURIERS + 1);
    shared.work_wanted.initialise(1);
    shared.key_ring.initialise(CONSUMER_WARPS);
    shared.value_ring.initialise(CONSUMER_WARPS);
    shared.query_ring.initialise(CONSUMER_WARPS, DOUT_STAGES + 32);  // q, perhaps dout, and each lane's notes
    shared.dout_ring.initialise(CONSUMER_WARPS);
    shared.score_gradients_stored.initialise(CONSUMER_WARPS);
    for (Barrier& barrier : shared.granted) barrier.initialise(1);
    for (Barrier& barrier : shared.staged) barrier.initialise(32 * CONSUMER_WARPS);
    shared.slot_free.initialise(1);
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    arguments.k.prefetch_map();
    arguments.v.prefetch_map();
    arguments.dout.prefetch_map();
  }
  finish_set_up();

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
