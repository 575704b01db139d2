// The attention forward pass for Hopper: one persistent block a multiprocessor, with a role for each warp.
//
//   warp 0       draws tickets, describes each tile as `Work`, and loads its queries
//   warps 1, 2   load the tile's keys and values, last block first
//   warp 3       stores the tile's output
//   warps 4...   CONSUMERS warpgroups of 64 rows each: scores, softmax, output
//
// launchers/forward.py sets the constants in capitals that are not defined here.
#include "forward/rows.cuh"
#include "forward/paged_tiles.cuh"
#include "forward/softmax.cuh"

// Packed by launchers/forward.py, field for field.
struct Arguments {
  TensorMap q, k, v, out;
  Problem problem;
  Schedule schedule;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

constexpr bool WIDE_OUTPUT = OUTPUT_FORMAT == Format::float32;
static_assert(!QUANTISED || (PAGED && BIASED), "a cache's scale may be zero or negative");

using QueryTile = SharedTile<64 * CONSUMERS, HEAD_DIM>;
using OutputTile = SharedTile<64 * CONSUMERS, VALUE_DIM>;
using KeyTile = SharedTile<BLOCK_KEYS, HEAD_DIM>;
using ValueTile = SharedTile<BLOCK_KEYS, VALUE_DIM>;

struct Shared {
  union {  // a warp's output takes the place of its own queries
    QueryTile queries;
    OutputTile output;
  } rows[ROW_STAGES];
  KeyTile keys[BLOCK_STAGES];
  ValueTile values[BLOCK_STAGES];
  Work work[WORK_STAGES];
  Span spans[WORK_STAGES][CONSUMERS];
  Ring<WORK_STAGES, true> work_ring;  // an item a tile: warp 0 to all the others
  Ring<ROW_STAGES> row_ring;          // an item a tile: warp 0 fills it, the consumers use it, and warp 3 frees it
  Barrier finished[ROW_STAGES];       // in step with `row_ring`: the consumers to warp 3
  Ring<BLOCK_STAGES> key_ring;        // an item a block: warp 1 to the consumers
  Ring<BLOCK_STAGES> value_ring;      // an item a block: warp 2 to the consumers
  Barrier work_wanted;                // a phase a tile: warp 1 to warp 0
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One warp runs this for the keys, and one for the values, so that neither waits for the other's buffers.
template <bool KEYS, class Tile>
DEVICE void load_blocks(const Arguments& arguments, Shared& shared, Tile (&tiles)[BLOCK_STAGES],
                        Ring<BLOCK_STAGES>& ring) {
  const TensorMap& map = KEYS ? arguments.k : arguments.v;
  Work work;
  for (u32 tile = 0, item = 0; take_work(shared, tile, work); tile++) {
    if (KEYS && work.blocks == 0) shared.work_wanted.arrive_as_warp();
#pragma unroll 1
    for (int block = work.blocks - 1; block >= 0; block--, item++) {
      if (KEYS && block == min(work.blocks - 1, BLOCKS_LEFT_AT_DRAW)) shared.work_wanted.arrive_as_warp();
      const int row = work.key_row + block * BLOCK_KEYS, count = min(work.keys - block * BLOCK_KEYS, BLOCK_KEYS);
      if constexpr (PAGED) {
        const Cache& cache = arguments.problem.cache;
        load_paged_tile<CACHE_FORMAT, INPUT_FORMAT>(cache, KEYS ? cache.keys : cache.values, map,
                                                    {work.sequence, work.kv_head, row, count},
                                                    tiles[item % BLOCK_STAGES], ring, item);
      } else {
        Barrier& loaded = ring.acquire(item);
        if (elect_one()) {
          loaded.expect(sizeof(Tile));
          map.load(tiles[item % BLOCK_STAGES], loaded, bounded_rows(BLOCK_KEYS, row, count, work.kv_head, work.batch));
        }
        __syncwarp();
      }
    }
  }
}

DEVICE void store_tiles(const Arguments& arguments, Shared& shared) {
  Work work;
  for (u32 tile = 0; take_work(shared, tile, work); tile++) {
    const int row = work.batch * arguments.problem.batch.query_rows + work.query_row;
    const int4 at = bounded_groups(arguments.schedule.tokens_per_tile, row, work.tokens, work.head);
    shared.finished[tile % ROW_STAGES].wait(shared.row_ring.parity(tile));
    if (!WIDE_OUTPUT && lane_index() == 0 && work.keys_left == 0) {
      arguments.out.store(shared.rows[tile % ROW_STAGES].output, at);
    }
    __syncwarp();
    shared.row_ring.release(tile);
  }
}

// One warpgroup's 64 rows. The softmax of each block is taken while the weights of the block before are multiplied by
// their values, and while the other warpgroups' products run.
class Consumer : TileRows<Shared> {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warpgroup)
      : TileRows(arguments.problem, arguments.schedule, shared, warpgroup) {}

  DEVICE void run() {
    Outer outer;
    // The work ends the loop. Without a bound too, ptxas takes this for a spin loop, and gives up its uniform
    // registers.
    for (; tile < schedule.most_works; tile++) {
      shared.work_ring.wait(tile);
      if (warp_uniform(work().tokens) == 0) return;
      const Span span = shared.spans[tile % WORK_STAGES][warpgroup].uniform();
      if constexpr (BIASED) load_slopes();
#pragma unroll 1
      for (int block = warp_uniform(work().blocks) - 1; block > span.last_block; block--) skip_block();
      shared.row_ring.wait(tile);
      if (span.last_block >= 0) {
        open_tile<WIDTH_STEP>(span);
        forget(output);
#pragma unroll 1
        for (int block = span.last_block - 1; block >= 0; block--) advance(block, span.needs_mask(block));
        start_output();
        finish_output();
      } else {
        softmax.clear();
#pragma unroll
        for (float& value : output) value = 0;
      }
      if (__builtin_expect(warp_uniform(work().resumed | work().keys_left), false)) {
        if (warp_uniform(work().resumed)) softmax.add_promoted(output, outer, softmax_scale());
        softmax.promote(output, outer);
      }
      close_tile();
    }
  }

 private:
  static constexpr int SHIFT = weight_exponent(INPUT_FORMAT, CACHE_FORMAT);
  using Outer = OuterSums<VALUE_DIM / 2 + 4>;

  bool has_output;              // whether `output` holds any of this tile yet
  u32 weights[BLOCK_KEYS / 4];  // of the block `item`
  float output[VALUE_DIM / 2];
  Softmax<SHIFT> softmax;

  // The first block holds the diagonal or the last keys, so it is cut to the narrowest width that covers them.
  template <int WIDTH>
  DEVICE void open_tile(const Span& span) {
    if constexpr (WIDTH < BLOCK_KEYS) {
      if (span.last_keys > WIDTH) return open_tile<WIDTH + WIDTH_STEP>(span);
    }
    float scores[(WIDTH < BLOCK_KEYS ? WIDTH : BLOCK_KEYS) / 2];
    start_scores(scores, item);
    finish_scores<0>(scores, item);
    adjust_scores(scores, span.last_block, WIDTH < BLOCK_KEYS || span.needs_mask(span.last_block));
    softmax.start(scores, softmax_scale());
    softmax.collect<INPUT_FORMAT>(scores, weights);
    has_output = false;
  }

  DEVICE void advance(int block, bool masked) {
    float scores[BLOCK_KEYS / 2];
    start_scores(scores, item + 1);
    start_output();
    finish_scores<1>(scores, item + 1);
    adjust_scores(scores, block, masked);
    softmax.proceed(scores, softmax_scale());
    // The values have long arrived. This second wait is a branch, without which ptxas would hoist the wait for the
    // product above the exponentials, and so undo the overlap.
    shared.value_ring.wait(item);
    finish_output();
    softmax.collect<INPUT_FORMAT>(scores, weights);
    softmax.rescale(output);
    has_output = true;
  }

  // What this stores for a segment, the next one stores over.
  DEVICE void close_tile() {
    float factors[2];
    RowTotal rows[2] = {softmax.close(0, softmax_scale()), softmax.close(1, softmax_scale())};
    close_rows(rows, factors);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      factors[half] *= power_of_two(-SHIFT);
      if (QUANTISED && rows[half].total != 0) factors[half] *= work().value_scale;
    }
    store_output(factors);
    shared.finished[tile % ROW_STAGES].arrive();
    shared.work_ring.release(tile);
  }

  // ---- Scores: queries · keysᵀ.

  template <int SIZE>
  DEVICE void start_scores(float (&scores)[SIZE], u32 index) {
    shared.key_ring.wait(index);
    multiply_transposed(scores, Operand(shared.rows[tile % ROW_STAGES].queries, warpgroup * 64),
                        Operand(shared.keys[index % BLOCK_STAGES]));
  }

  template <int PENDING, int SIZE>
  DEVICE void finish_scores(float (&scores)[SIZE], u32 index) {
    wait_products<PENDING>();
    pin(scores);
    shared.key_ring.release(index);
  }

  // BIASED scores are scaled before the bias joins them. That also serves a scale that is zero or negative.
  DEVICE float softmax_scale() const { return BIASED ? 1 : problem.score_scale; }

  template <int SIZE>
  DEVICE void adjust_scores(float (&scores)[SIZE], int block, bool masked) {
    const float key_scale = QUANTISED ? work().key_scale : 1;
    cap_and_bias(scores, block, {key_scale, key_scale});
    if (masked) mask(scores, block);
  }

  // ---- Output: weights · values.

  DEVICE void start_output() {
    shared.value_ring.wait(item);
    multiply(output, weights, Operand(shared.values[item % BLOCK_STAGES]), has_output);
  }

  DEVICE void finish_output() {
    wait_products<0>();
    pin(output);
    pin(weights);
    shared.value_ring.release(item++);
  }

  DEVICE void store_output(const float (&factors)[2]) {
    if constexpr (WIDE_OUTPUT) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const Place own = place(half);
        const i64 start = problem.out_index(work().batch, work().query_row + own.token, work().head + own.head);
        store_wide_row(static_cast<float*>(problem.out) + start, own.token < work().tokens ? problem.value_dim : 0,
                       output, half, factors[half]);
      }
    } else {
      stage_rows<OUTPUT_FORMAT>(shared.rows[tile % ROW_STAGES].output, first_row(), output, factors);
    }
  }
};

extern "C" __global__ __launch_bounds__(128 * (1 + CONSUMERS),
                                        1) void headlong_forward(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.work_ring.initialise(CONSUMER_WARPS + 3, CONSUMERS);
    shared.row_ring.initialise(1);
    for (Barrier& barrier : shared.finished) barrier.initialise(32 * CONSUMER_WARPS);
    shared.key_ring.initialise(CONSUMER_WARPS);
    shared.value_ring.initialise(CONSUMER_WARPS);
    shared.work_wanted.initialise(1);
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    arguments.k.prefetch_map();
    arguments.v.prefetch_map();
    arguments.out.prefetch_map();
  }
  finish_set_up();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      schedule_tiles<true>(arguments, shared);
    } else if (warp == 1) {
      load_blocks<true>(arguments, shared, shared.keys, shared.key_ring);
    } else if (warp == 2) {
      load_blocks<false>(arguments, shared, shared.values, shared.value_ring);
    } else {
      store_tiles(arguments, shared);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
