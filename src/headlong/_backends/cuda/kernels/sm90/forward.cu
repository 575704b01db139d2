// The attention forward pass for Hopper: one persistent CTA per SM, with specialised warps.
//
//   warp 0       fetches work tiles, publishes each as a `WorkTile`, and loads its Q tile
//   warps 1, 2   load its K and V tiles, last first
//   warp 3       checks its pages, and stores its output by TMA
//   warps 4...   CONSUMERS warpgroups of 64 rows each: S = Q·Kᵀ, softmax, O += P·V
//
// If GATHERED, warps 1 to 3 load K and V together, and warp 0 takes over the work of warp 3.
// With SPLITS, the keys of a Q tile may be shared out among several work tiles, which smxx/merge_splits.cu then merges.
// If LISTED, warp 0 also lists the KV tiles that a sparse mask leaves. RENORMALISE serves the backward pass.
// With TRACKS_MAX it stores each row's largest score, or with MAX_OF_HEADS warp 3 reduces those to each head's.
//
// sm90/forward.py sets the constants in capitals that are not defined here.
#include "sm90/forward/consumer.cuh"
#include "sm90/forward/dynamic_scales.cuh"
#include "sm90/forward/gather.cuh"
#include "sm90/forward/natural.cuh"
#include "sm90/forward/softmax.cuh"

struct Arguments {
  TensorMap q, k, v, out;
  Problem problem;
  Schedule schedule;
  KvSplits splits;
  WideKv wide;  // if it has runs, k and v are the maps of their rows
  Optional<ELEMENTWISE, Elementwise> elementwise;
  Optional<BIAS, BiasMap> bias;
};

constexpr bool FP32_OUTPUT = OUTPUT_FORMAT == Format::float32;
static_assert(SPLITS || !PAGED, "a split shares out the check of the pages");
static_assert(!QUANTISED || GATHERED);
static_assert(!SPLITS || !(UNBOUNDED || DROPOUT));
static_assert(!TRACKS_MAX || !(PAGED || RENORMALISE));

using QueryTile = SharedTile<64 * CONSUMERS, HEAD_DIM>;
using OutputTile = SharedTile<64 * CONSUMERS, VALUE_DIM>;
using KeyTile = SharedTile<TILE_KEYS, HEAD_DIM>;
using ValueTile = SharedTile<TILE_KEYS, VALUE_DIM>;

struct Shared {
  union {  // a warp's output takes the place of its own queries
    QueryTile queries;
    OutputTile output;
  } rows[Q_STAGES];
  KeyTile keys[KV_STAGES];
  ValueTile values[KV_STAGES];
  WorkTile work[WORK_STAGES];
  OwnVisits visits[WORK_STAGES][CONSUMERS];
  Pipeline<WORK_STAGES, true> work_pipeline;  // a stage per Q tile: warp 0 to all the others
  Pipeline<Q_STAGES> q_pipeline;           // a stage per Q tile: warp 0 fills, the consumers use, and warp 3 frees it
  Barrier finished[Q_STAGES];              // in step with `q_pipeline`: the consumers to warp 3
  Pipeline<KV_STAGES> key_pipeline;        // a stage per KV tile: warp 1 to the consumers
  Pipeline<KV_STAGES> value_pipeline;      // a stage per KV tile: warp 2 to the consumers
  Barrier work_wanted;                     // a phase per Q tile: warp 1 to warp 0
  Barrier pages_checked;                   // a phase per Q tile: warp 3 to the consumers
  int has_invalid_page;                    // with `pages_checked`; `finished` frees it
  Optional<SPLITS, SplitList> split_list;  // warp 0's own
  Optional<DRAFTS, Branch[64 * CONSUMERS]> branches;   // each consumer warp's own
  Optional<DROPOUT, uint2[64 * CONSUMERS]> row_words;  // likewise
  Optional<STAGES_BIAS, StagedBias> bias;              // likewise
  Optional<MAX_OF_HEADS, HeadMax> head_max;
  // Loaded with the keys. The consumers read these until they release the next keys, hence the extra stage.
  Optional<DYNAMIC_SCALES, KeyScales<TILE_KEYS>[KV_STAGES + 1]> scales;

  DEVICE KeyScales<TILE_KEYS>& scales_of(u32 stage) { return (*scales)[stage % (KV_STAGES + 1)]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(sizeof(SplitChooser::Storage) <= sizeof(Shared::rows));

// One warp runs this for the keys, and one for the values, so that neither waits for the other's buffers.
template <bool KEYS, class Tile>
DEVICE void load_kv_tiles(const Arguments& arguments, Shared& shared, Tile (&tiles)[KV_STAGES],
                          Pipeline<KV_STAGES>& pipeline) {
  const Cache& cache = arguments.problem.cache;
  const TensorMap& map = KEYS ? arguments.k : arguments.v;
  WorkTile work;
  for (u32 tile = 0, stage = 0; take_work(shared, tile, work); tile++) {
    if (STARTS_EARLY && tile == 0) pdl_wait();
    if (KEYS && work.kv.count == 0) shared.work_wanted.arrive_as_warp();
#pragma unroll 1
    for (int kv_tile = work.kv.count - 1; kv_tile >= 0; kv_tile--, stage++) {
      if (KEYS && kv_tile == min(work.kv.count - 1, KV_TILES_LEFT_AT_FETCH)) shared.work_wanted.arrive_as_warp();
      // At the start every SM asks for all that its buffers hold, which takes the L2 cache microseconds. So what the
      // first GEMM needs goes first.
      if (STARTS_EARLY && tile == 0 && stage == KEYS) shared.q_pipeline.wait(0);
      load_kv_tile<PAGED>(cache, KEYS ? cache.keys : cache.values, map, work.kv_tile(kv_tile), tiles, pipeline, stage);
    }
  }
}

// One bad page poisons its whole sequence with NaN, so pages that the Q tile does not visit count too. Its KV splits
// share them out. The check runs beside the main loop, whose loads give zeros for such a page.
DEVICE void check_pages(const Problem& problem, Shared& shared, const WorkTile& work) {
  if (!work.kv.resumed) {
    const Sequence sequence = problem.batch.sequence<PACKED>(work.sequence);
    const int first = problem.mask.first_live_key(sequence);
    const int each = divide_up(sequence.key_end - first, work.split->count), start = first + work.split->number * each;
    const bool found = problem.cache.has_invalid_page(work.sequence, start, min(start + each, sequence.key_end));
    if (lane_index() == 0) shared.has_invalid_page = found;
  }
  if (lane_index() == 0) shared.pages_checked.arrive();
}

DEVICE void store_tile(const Arguments& arguments, Shared& shared, const WorkTile& work, u32 tile) {
  const int4 at = work.box(arguments.schedule.tokens_per_tile);
  shared.finished[tile % Q_STAGES].wait(shared.q_pipeline.parity(tile));
  if (!FP32_OUTPUT && !RENORMALISE && lane_index() == 0 && work.kv.is_last_segment() && !work.is_split()) {
    arguments.out.store(shared.rows[tile % Q_STAGES].output, at);
  }
  __syncwarp();
  shared.q_pipeline.release(tile);
}

DEVICE void store_tiles(const Arguments& arguments, Shared& shared) {
  if constexpr (MAX_OF_HEADS) HeadMax::clear(arguments.problem, arguments.schedule);
  WorkTile work;
  for (u32 tile = 0; take_work(shared, tile, work); tile++) {
    if constexpr (PAGED) check_pages(arguments.problem, shared, work);
    store_tile(arguments, shared, work, tile);
    if constexpr (MAX_OF_HEADS) (*shared.head_max).reduce(arguments.problem, arguments.schedule, tile, work);
  }
}

// The same work, for warp 0. No other warp writes the `WorkTile`s.
struct Chores {
  const Arguments& arguments;
  Shared& shared;

  DEVICE void check_pages(u32 tile) const { ::check_pages(arguments.problem, shared, shared.work[tile % WORK_STAGES]); }
  DEVICE void store_before(u32 tile) const {
    if (tile > 0) store_tile(arguments, shared, shared.work[(tile - 1) % WORK_STAGES], tile - 1);
  }
};

// One warpgroup's 64 rows. Each KV tile's softmax overlaps the P·V of the tile before, and the other warpgroups' GEMMs.
class Consumer : public ConsumerBase<Shared> {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warpgroup)
      : ConsumerBase(arguments, shared, warpgroup),
        splits(arguments.splits),
        wide(arguments.wide),
        bias(*arguments.bias) {}

  DEVICE void run() {
    Outer outer;
    // The work ends the loop. Without a bound too, ptxas takes this for a spin loop, and gives up uniform registers.
    for (; tile < schedule.max_tiles; tile++) {
      shared.work_pipeline.wait(tile);
      if (warp_uniform(work().tokens) == 0) return;
      OwnVisits visits = shared.visits[tile % WORK_STAGES][warpgroup].uniform();
      if constexpr (BIASED) load_biases();
      if constexpr (DRAFTS) load_branches();
      if constexpr (DROPOUT) load_row_words();
      units = {};
      if constexpr (FOLDS_SCALE) fold_scale(visits);
#pragma unroll 1
      for (int kv_tile = warp_uniform(work().kv.count) - 1; kv_tile > visits.last; kv_tile--) skip_kv_tile();
      shared.q_pipeline.wait(tile);
      if (visits.last >= 0) {
        const int folded = MAY_BE_FOLDED && wide.folded ? warp_uniform(wide.count(work().sequence, work().kv)) : 0;
        Walk<OwnVisits> walk(*this, visits);
        if constexpr (STAGES_BIAS) stage_bias(*this, bias, work().kv.tile_of(visits.last));
        walk.enter(*this, visits.last);
        start_tile<WIDTH_STEP>(walk, visits.last < folded);
        forget(output);
        int kv_tile = visits.last - 1;
#pragma unroll 1
        for (; kv_tile >= (LISTED ? visits.first : folded); kv_tile--) advance<false>(walk, kv_tile);
#pragma unroll 1
        for (; MAY_BE_FOLDED && kv_tile >= 0; kv_tile--) advance<true>(walk, kv_tile);
        start_output<false>();
        finish_output();
#pragma unroll 1
        for (int skipped = 0; skipped < visits.first; skipped++) skip_kv_tile();
      } else {
        softmax.clear();
#pragma unroll
        for (float& value : output) value = 0;
      }
      if (__builtin_expect(warp_uniform(work().kv.is_one_of_many()), false)) {
        if constexpr (IN_UNITS) scale_rows(output, units.sizes), units = {{1, 1}};
        if (warp_uniform(work().kv.resumed)) softmax.add_promoted(output, outer, softmax_scale());
        softmax.promote(output, outer);
      }
      finish_tile();
    }
  }

 private:
  static constexpr int SHIFT = p_exponent(INPUT_FORMAT, DYNAMIC_SCALES ? INPUT_FORMAT : CACHE_FORMAT);
  static constexpr bool IN_UNITS = DYNAMIC_SCALES && INPUT_FORMAT == Format::float16;
  static constexpr bool MAY_BE_FOLDED = DYNAMIC_SCALES && !IN_UNITS && !LISTED;  // see attention/wide_kv.cuh
  // Whether the softmax takes the keys' scale with its own, at no cost for each score.
  static constexpr bool FOLDS_SCALE = QUANTISED && !DYNAMIC_SCALES && !BIASED && !NONLINEAR;
  using Outer = OuterSums<VALUE_DIM / 2 + Softmax<SHIFT>::PROMOTED>;

  const KvSplits& splits;
  const WideKv& wide;
  const BiasMap& bias;
  u32 bias_tiles = 0;    // that the warp has read
  bool has_output;       // whether `output` holds any of this tile yet
  u32 p[TILE_KEYS / 4];  // of the KV tile in `stage`
  float output[VALUE_DIM / 2];
  Softmax<SHIFT> softmax;
  float folded_scale;
  Units units;  // if IN_UNITS

  // The first KV tile holds the diagonal or the last keys, so it is cut to the narrowest width that covers them.
  template <int WIDTH>
  DEVICE void start_tile(const Walk<OwnVisits>& walk, bool folded) {
    if constexpr (WIDTH < TILE_KEYS) {
      if (walk.last_keys() > WIDTH) return start_tile<WIDTH + WIDTH_STEP>(walk, folded);
    }
    float scores[(WIDTH < TILE_KEYS ? WIDTH : TILE_KEYS) / 2];
    start_scores(scores, stage);
    finish_scores<0>(scores, stage);
    if constexpr (DYNAMIC_SCALES) ColumnScales(shared.scales_of(stage).keys).apply(scores);
    adjust_scores(scores, walk, WIDTH < TILE_KEYS || walk.is_partial());
    softmax.start(scores, softmax_scale());
    softmax.add_to_sums(scores);
    if constexpr (DYNAMIC_SCALES) ColumnScales(shared.scales_of(stage).values).apply(scores, !folded);
    if constexpr (DROPOUT) drop(scores, walk.tile);
    round_p(scores);
    has_output = false;
  }

  template <bool FOLDED>
  DEVICE void advance(Walk<OwnVisits>& walk, int visit) {
    constexpr bool FUSED = FOLDED && !NONLINEAR && !BIASED, WEIGHS_P = DYNAMIC_SCALES && !FOLDED;
    walk.enter(*this, visit);
    const bool masked = walk.is_partial();
    float scores[TILE_KEYS / 2];
    start_scores(scores, stage + 1);
    start_output<true>();
    const KeyScales<TILE_KEYS>& scales = shared.scales_of(stage + 1);
    const ColumnScales<DYNAMIC_SCALES ? 4 : 0> first_scales(FUSED ? scales.values : scales.keys);
    finish_scores<1>(scores, stage + 1);
    if constexpr (DYNAMIC_SCALES && !FUSED) first_scales.apply(scores);
    adjust_scores(scores, walk, masked);
    if (!FUSED || !softmax.try_update(scores, softmax_scale(), MAX_RESIDUAL, first_scales)) {
      if constexpr (FUSED) ColumnScales(scales.keys).apply(scores);
      softmax.update(scores, softmax_scale());
    }
    if constexpr (WEIGHS_P) softmax.add_to_sums(scores), ColumnScales(scales.values).apply(scores);
    if constexpr (DROPOUT) softmax.add_to_sums(scores), drop(scores, walk.tile);
    // The values have long arrived. This second wait is a branch, without which ptxas would hoist the wait for P·V
    // above the exponentials, and so undo the overlap.
    shared.value_pipeline.wait(stage);
    finish_output();
    if constexpr (IN_UNITS) softmax.rescale_rows(units.sizes);
    if constexpr (!WEIGHS_P && !DROPOUT) softmax.add_to_sums(scores);
    round_p(scores);
    IN_UNITS ? units.rescale(output) : softmax.rescale(output);
    has_output = true;
  }

  DEVICE uint2& row_words(int half) const { return (*shared.row_words)[row(half)]; }

  DEVICE void load_row_words() {
    const Query query = work().query(place(lane_index() % 2));
    const uint2 words = elementwise.dropout.row_words(query.sequence, query.head, query.index);
    __syncwarp();
    if (lane_index() % 4 < 2) row_words(lane_index() % 2) = words;
    __syncwarp();
  }

  template <int SIZE>
  DEVICE void drop(float (&scores)[SIZE], int kv_tile) const {
    const uint2 words[2] = {row_words(0), row_words(1)};
    const int first_key = work().first_key_of(kv_tile) + lane_index() % 4 * 2;
#pragma unroll
    for (int index = 0; index < SIZE; index++) {
      if (!elementwise.dropout.keeps(words[row_half(index)], first_key + column_offset(index))) scores[index] = 0;
    }
  }

  // The epilogue. What it stores for one segment, the next overwrites.
  DEVICE void finish_tile() {
    float factors[2], sizes[2] = {IN_UNITS ? units.sizes[0] : 1, IN_UNITS ? units.sizes[1] : 1};  // of `output`'s rows
    if constexpr (MAX_OF_ROWS) softmax.adopt_row_max(sizes, softmax_scale());
    const float scale = softmax_scale(), unit = UNBOUNDED ? 1 : scale;
    RowSum rows[2] = {softmax.finalise(0, scale, unit), softmax.finalise(1, scale, unit)};
    if constexpr (MAX_OF_HEADS) send_largest(softmax, UNBOUNDED ? 1 : scale * LN_2);
    if constexpr (PAGED) shared.pages_checked.wait(tile % 2);
    const Validity validity = PAGED && shared.has_invalid_page ? Validity::bad : work().validity;
    if (SPLITS && warp_uniform(work().is_split())) {
      store_split(rows, sizes, validity == Validity::bad);
    } else if constexpr (RENORMALISE) {
      if (warp_uniform(work().kv.is_last_segment())) renormalise_rows(*this, rows);
    } else {
      if constexpr (MAX_OF_ROWS) store_largest(rows, validity == Validity::bad, UNBOUNDED ? 1 : LN_2);
      UNBOUNDED ? finalise_natural_rows(*this, rows, factors) : finalise_rows(rows, factors, validity);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        factors[half] *= power_of_two(-SHIFT);
        if (QUANTISED && rows[half].sum != 0) factors[half] *= work().value_scale;
        factors[half] *= (DROPOUT ? elementwise.dropout.rescale : 1) * sizes[half];
      }
      store_output(factors);
    }
    shared.finished[tile % Q_STAGES].arrive();
    shared.work_pipeline.release(tile);
  }

  // ---- S = Q·Kᵀ.

  template <int SIZE>
  DEVICE void start_scores(float (&scores)[SIZE], u32 index) {
    shared.key_pipeline.wait(index);
    if constexpr (GATHERED) {  // a fence is slow, so the values of the P·V that follows share it
      if (index != stage) shared.value_pipeline.wait(stage);
      fence_async_proxy();
    }
    gemm_ss(scores, Operand(shared.rows[tile % Q_STAGES].queries, warpgroup * 64),
            Operand(shared.keys[index % KV_STAGES]));
  }

  template <int PENDING, int SIZE>
  DEVICE void finish_scores(float (&scores)[SIZE], u32 index) {
    wgmma_wait<PENDING>();
    fence_operand(scores);
    shared.key_pipeline.release(index);
  }

  // BIASED scores are scaled before the bias joins them. That also serves a scale that is zero or negative.
  DEVICE float softmax_scale() const {
    return UNBOUNDED ? LOG2_E : BIASED ? 1 : FOLDS_SCALE ? folded_scale : problem.score.scale;
  }

  // The softmax needs a positive scale, so under a negative one every tile counts as partial, and is negated there.
  DEVICE void fold_scale(OwnVisits& visits) {
    const float own = work().kv.count > 0 ? work().key_scale * problem.score.scale : 1;
    const float scale = __int_as_float(warp_uniform(__float_as_int(own)));
    folded_scale = fabsf(scale) < SMALLEST_SCALE ? SMALLEST_SCALE : fabsf(scale);
    if (scale < 0) visits.make_all_partial();
  }

  template <int SIZE>
  DEVICE void adjust_scores(float (&scores)[SIZE], const Walk<OwnVisits>& walk, bool masked) {
    const float key_scale = QUANTISED ? work().key_scale : 1;
    if constexpr (STAGES_BIAS) (*shared.bias).loaded[first_row() / 16].wait(bias_tiles++ % 2);
    UNBOUNDED ? apply_elementwise(*this, scores, walk.tile) : apply_score(scores, walk.tile, {key_scale, key_scale});
    if (STAGES_BIAS && walk.has_next()) stage_bias(*this, bias, walk.next_tile());
    if (!masked) return;
    if (FOLDS_SCALE && key_scale < 0) {
#pragma unroll
      for (float& score : scores) score = -score;
    }
    mask(scores, walk);
  }

  // ---- O += P·V.

  // Rounds P into the A operand, padded with zeros.
  template <int SIZE>
  DEVICE void round_p(float (&scores)[SIZE]) {
    if constexpr (IN_UNITS) units.adopt(scores);
#pragma unroll
    for (int pair = 0; pair < TILE_KEYS / 4; pair++) {
      p[pair] = 2 * pair < SIZE ? pack_pair<INPUT_FORMAT>(scores[2 * pair], scores[2 * pair + 1]) : 0;
    }
  }

  template <bool FOLLOWS_SCORES>
  DEVICE void start_output() {
    if constexpr (!GATHERED || !FOLLOWS_SCORES) shared.value_pipeline.wait(stage);
    if constexpr (GATHERED && !FOLLOWS_SCORES) fence_async_proxy();
    gemm_rs(output, p, Operand(shared.values[stage % KV_STAGES]), has_output);
  }

  DEVICE void finish_output() {
    wgmma_wait<0>();
    fence_operand(output);
    fence_operand(p);
    shared.value_pipeline.release(stage++);
  }

  DEVICE void store_split(const RowSum (&rows)[2], const float (&sizes)[2], bool bad) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int index = work().split_result(problem, place(half));
      const bool exists = place(half).token < work().tokens;
      store_fp32_row(splits.values + index * problem.value_dim, exists ? problem.value_dim : 0, output, half,
                     sizes[half]);
    }
    store_split_softmaxes(splits, rows, bad);
  }

  DEVICE void store_output(const float (&factors)[2]) {
    if constexpr (FP32_OUTPUT) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const Place own = place(half);
        const i64 start = problem.out_index(work().batch, work().query_row + own.token, work().head + own.head);
        store_fp32_row(static_cast<float*>(problem.out) + start, own.token < work().tokens ? problem.value_dim : 0,
                       output, half, factors[half]);
      }
    } else {
      stage_rows<OUTPUT_FORMAT>(shared.rows[tile % Q_STAGES].output, first_row(), output, factors);
    }
  }
};

extern "C" __global__ __launch_bounds__(128 * (1 + CONSUMERS),
                                        1) void headlong_forward(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.work_pipeline.initialise(CONSUMER_WARPS + 3, CONSUMERS);
    shared.q_pipeline.initialise(1);
    for (Barrier& barrier : shared.finished) barrier.initialise(32 * CONSUMER_WARPS);
    constexpr int ARRIVALS = GATHERED ? GATHER_ARRIVALS : 1;
    shared.key_pipeline.initialise(CONSUMER_WARPS, ARRIVALS);
    shared.value_pipeline.initialise(CONSUMER_WARPS, ARRIVALS);
    shared.work_wanted.initialise(GATHERED ? GATHER_WARPS : 1);
    if constexpr (PAGED) shared.pages_checked.initialise(1);
    if constexpr (MAX_OF_HEADS) (*shared.head_max).initialise();
    if constexpr (STAGES_BIAS) {
      for (Barrier& barrier : (*shared.bias).loaded) barrier.initialise(32);
    }
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    if constexpr (!GATHERED) arguments.k.prefetch_map(), arguments.v.prefetch_map();
    if constexpr (!RENORMALISE) arguments.out.prefetch_map();
  }
  if constexpr (SPLITS) fetch_parameters<sizeof(Arguments) - 4 * sizeof(TensorMap)>(&arguments.problem);
  if constexpr (STARTS_EARLY) prefetch_parameters<sizeof(Arguments) - 4 * sizeof(TensorMap)>(&arguments.problem);
  finish_set_up(!STARTS_EARLY || warp > 2);
  if constexpr (SPLITS) {
    auto& storage = *reinterpret_cast<SplitChooser::Storage*>(shared.rows);
    SplitChooser(arguments.problem, arguments.schedule, arguments.splits, storage).choose(*shared.split_list, warp);
  }

  if (warp < 4) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 0) {
      schedule_tiles<true>(arguments, shared, &*shared.split_list, Chores{arguments, shared});
    } else if constexpr (GATHERED) {
      Gatherer<Arguments, Shared>(arguments, shared, warp - 1).run();
    } else if (warp == 1) {
      load_kv_tiles<true>(arguments, shared, shared.keys, shared.key_pipeline);
    } else if (warp == 2) {
      load_kv_tiles<false>(arguments, shared, shared.values, shared.value_pipeline);
    } else {
      store_tiles(arguments, shared);
    }
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
