// The attention forward pass on the FP8 tensor cores: one persistent CTA per SM, as in forward.cu.
//
//   warp 0       fetches work tiles, publishes each as a `WorkTile`, and loads its Q tile
//   warp 0       also reduces the largest scores, if MAX_OF_HEADS
//   warps 1...3  transpose V, since an FP8 wgmma needs both operands K-major
//   warp 3       also loads its K and V tiles, last first
//   warps 4...   CONSUMERS warpgroups of 64 rows each: S = Q·Kᵀ, softmax, O += P·V
//
// These tensor cores keep only 14 bits of a sum. So they never add up more than one KV tile: each has its own scale for
// P and its own P·V, which then joins the output in fp32.
//
// sm90/forward.py sets the constants in capitals that are not defined here. Tiles count columns in pairs of bytes.
#include "sm90/forward/fp8_softmax.cuh"
#include "sm90/forward/consumer.cuh"
#include "sm90/forward/fp8_values.cuh"

struct Arguments {
  TensorMap q, k, v;
  Problem problem;
  Schedule schedule;
  HeadTable query_scales, output_scales;
  float query_factor, output_factor;
  Optional<ELEMENTWISE, Elementwise> elementwise;
};

constexpr int TRANSPOSING_WARPS = 3, PARTS = VALUE_DIM / PART_COLUMNS;

using KeyTile = SharedTile<TILE_KEYS, HEAD_DIM / 2>;
using ArrivedTile = SharedTile<TILE_KEYS, VALUE_DIM / 2>;
using ValueTile = SharedTile<VALUE_DIM, TILE_KEYS / 2>;

struct Shared {
  struct {
    SharedTile<64 * CONSUMERS, HEAD_DIM / 2> queries;
  } rows[Q_STAGES];
  KeyTile keys[KV_STAGES];
  ArrivedTile arrived[V_LOAD_STAGES];
  ValueTile values[KV_STAGES];
  WorkTile work[WORK_STAGES];
  OwnVisits visits[WORK_STAGES][CONSUMERS];
  Pipeline<WORK_STAGES, true> work_pipeline;  // a stage per Q tile: warp 0 to all the others
  Pipeline<Q_STAGES> q_pipeline;              // a stage per Q tile: warp 0 to the consumers
  Pipeline<KV_STAGES> key_pipeline;           // a stage per KV tile: warp 3 to the consumers
  Pipeline<V_LOAD_STAGES> arrival_pipeline;   // a stage per KV tile: warp 3 to warps 1 to 3
  Pipeline<KV_STAGES> value_pipeline;         // a stage per KV tile: warps 1 to 3 to the consumers
  Barrier work_wanted;                        // a phase per Q tile: warp 3 to warp 0
  Optional<MAX_OF_HEADS, HeadMax> head_max;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Each of these warps slows the consumer warps that share its warp scheduler, and the slowest sets the pace. So the
// loader does part of the transposing too, one KV tile behind its loads.
DEVICE void feed_kv_tiles(const Arguments& arguments, Shared& shared, int warp) {
  const bool loads = warp == TRANSPOSING_WARPS - 1;  // its part is the smallest
  const Transposer<TRANSPOSING_WARPS, ValueTile, ArrivedTile> transpose(warp);
  for (u32 tile = 0, stage = 0; tile < arguments.schedule.work_tiles; tile++) {  // bounded for the reason in forward.cu
    shared.work_pipeline.wait(tile);
    const WorkTile& work = shared.work[tile % WORK_STAGES];
    if (warp_uniform(work.tokens) == 0) return;
    const int kv_tiles = warp_uniform(work.kv.count);
    if (loads && kv_tiles == 0) shared.work_wanted.arrive_as_warp();
    // One more iteration loads nothing. The next Q tile may wait for the consumers, so no KV tile may wait for it.
#pragma unroll 1
    for (int kv_tile = kv_tiles - 1; kv_tile >= -1; kv_tile--) {
      if (loads && kv_tile >= 0) {
        if (kv_tile == min(kv_tiles - 1, KV_TILES_LEFT_AT_FETCH)) shared.work_wanted.arrive_as_warp();
        const KvTile at = work.kv_tile(kv_tile);
        const u32 next = stage + (kv_tile < kv_tiles - 1);
        const Cache& cache = arguments.problem.cache;
        load_kv_tile<PAGED>(cache, cache.values, arguments.v, at, shared.arrived, shared.arrival_pipeline, next);
        load_kv_tile<PAGED>(cache, cache.keys, arguments.k, at, shared.keys, shared.key_pipeline, next);
      }
      if (kv_tile == kv_tiles - 1) continue;
      shared.arrival_pipeline.wait(stage);
      Barrier& transposed = shared.value_pipeline.acquire(stage);
      transpose(shared.values[stage % KV_STAGES], shared.arrived[stage % V_LOAD_STAGES]);
      fence_async_proxy_as_warp();
      transposed.arrive_as_warp();
      shared.arrival_pipeline.release(stage++);
    }
    shared.work_pipeline.release(tile);
  }
}

// One warpgroup's 64 rows. A KV tile's S and its P·V use the same registers in turn, so a warpgroup does one thing at a
// time, and its softmax overlaps the other warpgroups' GEMMs.
class Consumer : public ConsumerBase<Shared> {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warpgroup)
      : ConsumerBase(arguments, shared, warpgroup), arguments(arguments) {}

  DEVICE void run() {
    for (; tile < schedule.work_tiles; tile++) {  // bounded for the reason in forward.cu
      shared.work_pipeline.wait(tile);
      if (warp_uniform(work().tokens) == 0) return;
      const OwnVisits visits = shared.visits[tile % WORK_STAGES][warpgroup].uniform();
      start_tile();
#pragma unroll 1
      for (int kv_tile = warp_uniform(work().kv.count) - 1; kv_tile > visits.last; kv_tile--) skip_kv_tile();
      shared.q_pipeline.wait(tile);
      if (visits.last < 0) shared.q_pipeline.release(tile);
      int kv_tile = visits.last;
      // The first KV tile holds the diagonal or the last keys, and often needs only half its width.
      Walk<OwnVisits> walk(*this, visits);
      if constexpr (!LISTED) {
        walk.enter(*this, kv_tile);
        if (kv_tile >= 0 && walk.last_keys() <= TILE_KEYS / 2) visit<TILE_KEYS / 2>(walk, true, true, kv_tile-- == 0);
      }
#pragma unroll 1
      for (; kv_tile >= visits.first; kv_tile--) {
        walk.enter(*this, kv_tile);
        visit<TILE_KEYS>(walk, walk.is_partial(), kv_tile == visits.last, kv_tile == visits.first);
      }
#pragma unroll 1
      for (int skipped = 0; skipped < visits.first; skipped++) skip_kv_tile();
      finish_tile();
    }
  }

 private:
  static constexpr bool SCALED_EARLY = NONLINEAR || BIASED;  // by `apply_score`, and not by the softmax
  // Whether the scales are loaded under the first GEMM. That spares registers, but puts a branch in every KV tile.
  static constexpr bool LOADS_LATE = HEAD_DIM > 128;

  const Arguments& arguments;
  float output[VALUE_DIM / 2];
  Fp8Softmax softmax;
  float scales[2];    // of each row's q·k; unless SCALED_EARLY, they take it to base 2
  bool flipped;       // whether a row of this warp has a negative one
  bool keys_arrived;  // whether the K tile of `stage` had already arrived during the P·V before

  DEVICE float head_scale(const HeadTable& table, int half) const {
    const bool given = table.given() && work().validity == Validity::valid;
    return given ? table.at(work().sequence, work().head + place(half).head) : 1;
  }

  DEVICE void start_tile() {
    keys_arrived = false;
    if constexpr (!LOADS_LATE) load_scales();
    softmax.clear();
#pragma unroll
    for (float& value : output) value = 0;
  }

  // Two neighbouring lanes have the same rows and take one each, so there is one load to wait for.
  DEVICE void load_scales() {
    if constexpr (BIASED) load_biases();
    const float common = work().validity == Validity::valid ? arguments.query_factor * work().key_scale : 1;
    float own = common * head_scale(arguments.query_scales, lane_index() % 2);
    if constexpr (!SCALED_EARLY) {
      own *= problem.score.scale;
      if (fabsf(own) < SMALLEST_SCALE) own = SMALLEST_SCALE;
    }
    flipped = !SCALED_EARLY && __any_sync(ALL_LANES, own < 0);
#pragma unroll
    for (int half = 0; half < 2; half++) scales[half] = __shfl_sync(ALL_LANES, own, half, 2);
  }

  template <int WIDTH>
  DEVICE void visit(const Walk<OwnVisits>& walk, bool masked, bool first, bool final) {
    float scores[WIDTH / 2];
    if (__builtin_expect(!keys_arrived, false)) shared.key_pipeline.wait(stage);
    gemm_ss(scores, Operand(shared.rows[tile % Q_STAGES].queries, warpgroup * 64),
            Operand(shared.keys[stage % KV_STAGES]));
    if (LOADS_LATE && __builtin_expect(first, false)) load_scales();
    const auto wait_for_scores = [&] { wgmma_wait<0>(), fence_operand(scores); };
    if constexpr (SCALED_EARLY) {
      wait_for_scores();
      shared.key_pipeline.release(stage);
      apply_score(scores, walk.tile, scales);
    }
    // Otherwise most tiles jump over this block while their GEMM still runs.
    if (__builtin_expect(masked | flipped | final, false)) {
      if constexpr (!SCALED_EARLY) wait_for_scores();
      if (final) shared.q_pipeline.release(tile);
      if (flipped) {
#pragma unroll
        for (int index = 0; index < WIDTH / 2; index++) scores[index] *= copysignf(1, scales[row_half(index)]);
      }
      if (masked) mask(scores, walk);
    }
    if constexpr (!SCALED_EARLY) wait_for_scores(), shared.key_pipeline.release(stage);

    u32 p[WIDTH / 8];
    const auto add_in_bf16 = [&](int step, const u32(&operand)[4]) {
      shared.value_pipeline.wait(stage);
      mma_in_bf16(output, operand, shared.values[stage % KV_STAGES], step);
    };
    softmax.compute_p(scores, {softmax_scale(0), softmax_scale(1)}, first, output, add_in_bf16);
    round_p(scores, p);
    accumulate_pv(p);
  }

  DEVICE float softmax_scale(int half) const {
    return BIASED ? 1 : NONLINEAR ? problem.score.scale : fabsf(scales[half]);
  }

  // O += P·V, PART_COLUMNS at a time. One part is added while the next is multiplied.
  template <int WORDS>
  DEVICE void accumulate_pv(u32 (&p)[WORDS]) {
    float partials[PARTS_AT_ONCE][PART_COLUMNS / 2];
    const Operand values(shared.values[stage % KV_STAGES]);
    shared.value_pipeline.wait(stage);
    fence_operand(p);
#pragma unroll
    for (int part = 0; part < PARTS_AT_ONCE; part++) {
      gemm_fp8_rs<false>(partials[part], p, values.from_row(part * PART_COLUMNS));
    }
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      if (part == PARTS - PARTS_AT_ONCE) keys_arrived = shared.key_pipeline.is_full(stage + 1);
      wgmma_wait_at_most<PARTS_AT_ONCE - 1>(PARTS - 1 - part);
      float (&partial)[PART_COLUMNS / 2] = partials[part % PARTS_AT_ONCE];
      fence_operand(partial);
      if (part == PARTS - 1) {
        fence_operand(p);
        shared.value_pipeline.release(stage++);
      }
#pragma unroll
      for (int index = 0; index < PART_COLUMNS / 2; index++) {
        float& sum = output[part * PART_COLUMNS / 2 + index];
        sum = fmaf(partial[index], softmax.factors[row_half(index)], sum);
      }
      // The old result is never kept. If ptxas knew that, it would start this one early in new registers, and spill.
      const int next = part + PARTS_AT_ONCE;
      const bool never = schedule.work_tiles < 0;
      if (next < PARTS) gemm_fp8_rs<true>(partial, p, values.from_row(next * PART_COLUMNS), never);
    }
  }

  DEVICE void finish_tile() {
    float factors[2];
    RowSum rows[2] = {softmax.finalise(0), softmax.finalise(1)};
    if constexpr (MAX_OF_HEADS) {
      send_largest(softmax, LN_2);
    } else if constexpr (MAX_OF_ROWS) {
      store_largest({{softmax.largest[0], rows[0].sum}, {softmax.largest[1], rows[1].sum}},
                    work().validity == Validity::bad);
    }
    finalise_rows(rows, factors, work().validity);
    float earlier[2];  // a row's factor, if its product with the scale would underflow, and otherwise 1
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float scale = work().value_scale;
      if (is_fp8(OUTPUT_FORMAT)) {
        scale = __fdividef(scale, arguments.output_factor * head_scale(arguments.output_scales, half));
      }
      if (rows[half].sum == 0) scale = 1;  // the row is 0 or NaN, whatever the scales hold
      const bool underflows = factors[half] != 0 && fabsf(factors[half] * scale) < 0x1p-126f;
      earlier[half] = underflows ? factors[half] : 1;
      factors[half] = underflows ? scale : factors[half] * scale;
    }
    if (__builtin_expect(__any_sync(ALL_LANES, earlier[0] != 1 || earlier[1] != 1), false)) {
#pragma unroll
      for (int index = 0; index < VALUE_DIM / 2; index++) output[index] *= earlier[row_half(index)];
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Place own = place(half);
      const i64 start = problem.out_index(work().batch, work().query_row + own.token, work().head + own.head);
      store_unpermuted_row<OUTPUT_FORMAT>(problem.out, start, own.token < work().tokens ? problem.value_dim : 0, output,
                                          half, factors[half]);
    }
    shared.work_pipeline.release(tile);
  }
};

extern "C" __global__ __launch_bounds__(128 * (1 + CONSUMERS),
                                        1) void headlong_forward_fp8(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.work_pipeline.initialise(CONSUMER_WARPS + TRANSPOSING_WARPS, CONSUMERS);
    shared.q_pipeline.initialise(CONSUMER_WARPS);
    shared.key_pipeline.initialise(CONSUMER_WARPS);
    shared.arrival_pipeline.initialise(TRANSPOSING_WARPS);
    shared.value_pipeline.initialise(CONSUMER_WARPS, TRANSPOSING_WARPS);
    shared.work_wanted.initialise(1);
    if constexpr (MAX_OF_HEADS) (*shared.head_max).initialise();
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    arguments.k.prefetch_map();
    arguments.v.prefetch_map();
  }
  finish_set_up();

  if (warp < 4) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 0) {
      schedule_tiles<false>(arguments, shared);
    } else {
      feed_kv_tiles(arguments, shared, warp - 1);
    }
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
