// The attention forward pass on the FP8 tensor cores: one persistent block a multiprocessor, as in forward.cu.
//
//   warp 0       draws tickets, describes each tile as `Work`, and loads its queries
//   warps 1...3  transpose the values, since an FP8 product reads both operands along the dimension that it sums
//   warp 3       also loads the tile's keys and values, last block first
//   warps 4...   CONSUMERS warpgroups of 64 rows each: scores, softmax, output
//
// These tensor cores keep only 14 bits of a sum. So they never add up more than one block of keys: each block has
// weights of its own scale and a product of its own, which then joins the output in fp32.
//
// launchers/forward.py sets the constants in capitals that are not defined here. Tiles count columns in pairs of bytes.
#include "forward/block_softmax.cuh"
#include "forward/rows.cuh"
#include "forward/transposed_values.cuh"

// Packed by launchers/forward.py, field for field.
struct Arguments {
  TensorMap q, k, v;
  Problem problem;
  Schedule schedule;
  HeadTable query_scales, output_scales;
  float query_factor, output_factor;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

constexpr int TRANSPOSING_WARPS = 3, PARTS = VALUE_DIM / PART_COLUMNS;

using KeyTile = SharedTile<BLOCK_KEYS, HEAD_DIM / 2>;
using ArrivedTile = SharedTile<BLOCK_KEYS, VALUE_DIM / 2>;
using ValueTile = SharedTile<VALUE_DIM, BLOCK_KEYS / 2>;

struct Shared {
  struct {
    SharedTile<64 * CONSUMERS, HEAD_DIM / 2> queries;
  } rows[ROW_STAGES];
  KeyTile keys[BLOCK_STAGES];
  ArrivedTile arrived[ARRIVAL_STAGES];
  ValueTile values[BLOCK_STAGES];
  Work work[WORK_STAGES];
  Span spans[WORK_STAGES][CONSUMERS];
  Ring<WORK_STAGES, true> work_ring;  // an item a tile: warp 0 to all the others
  Ring<ROW_STAGES> row_ring;          // an item a tile: warp 0 to the consumers
  Ring<BLOCK_STAGES> key_ring;        // an item a block: warp 3 to the consumers
  Ring<ARRIVAL_STAGES> arrival_ring;  // an item a block: warp 3 to warps 1 to 3
  Ring<BLOCK_STAGES> value_ring;      // an item a block: warps 1 to 3 to the consumers
  Barrier work_wanted;                // a phase a tile: warp 3 to warp 0
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <class Tile, int STAGES>
DEVICE void load_block(const TensorMap& map, int4 at, Tile (&tiles)[STAGES], Ring<STAGES>& ring, u32 item) {
  Barrier& loaded = ring.acquire(item);
  if (elect_one()) {
    loaded.expect(sizeof(Tile));
    map.load(tiles[item % STAGES], loaded, at);
  }
  __syncwarp();
}

// Each of these warps slows the consumer warps that share its scheduler, and the slowest sets the pace. So the loader
// takes a share of the transposing too, a block behind its loads.
DEVICE void feed_blocks(const Arguments& arguments, Shared& shared, int warp) {
  const bool loads = warp == TRANSPOSING_WARPS - 1;  // its share is the smallest
  const Transposer<TRANSPOSING_WARPS, ValueTile, ArrivedTile> transpose(warp);
  for (u32 tile = 0, item = 0; tile < arguments.schedule.tickets; tile++) {  // bounded for the reason in forward.cu
    shared.work_ring.wait(tile);
    const Work& work = shared.work[tile % WORK_STAGES];
    if (warp_uniform(work.tokens) == 0) return;
    const int blocks = warp_uniform(work.blocks);
    if (loads && blocks == 0) shared.work_wanted.arrive_as_warp();
    // One more turn loads nothing. The next tile may wait for the consumers, so no block may wait for the next tile.
#pragma unroll 1
    for (int block = blocks - 1; block >= -1; block--) {
      if (loads && block >= 0) {
        if (block == min(blocks - 1, BLOCKS_LEFT_AT_DRAW)) shared.work_wanted.arrive_as_warp();
        const int row = work.key_row + block * BLOCK_KEYS, count = min(work.keys - block * BLOCK_KEYS, BLOCK_KEYS);
        const int4 at = bounded_rows(BLOCK_KEYS, row, count, work.kv_head, work.batch);
        const u32 next = item + (block < blocks - 1);
        load_block(arguments.v, at, shared.arrived, shared.arrival_ring, next);
        load_block(arguments.k, at, shared.keys, shared.key_ring, next);
      }
      if (block == blocks - 1) continue;
      shared.arrival_ring.wait(item);
      Barrier& transposed = shared.value_ring.acquire(item);
      transpose(shared.values[item % BLOCK_STAGES], shared.arrived[item % ARRIVAL_STAGES]);
      publish_as_warp();
      transposed.arrive_as_warp();
      shared.arrival_ring.release(item++);
    }
    shared.work_ring.release(tile);
  }
}

// One warpgroup's 64 rows. A block's scores and its product take turns in the same registers, so a warpgroup does one
// thing at a time, and its softmax runs under the other warpgroups' products.
class Consumer : TileRows<Shared> {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warpgroup)
      : TileRows(arguments.problem, arguments.schedule, shared, warpgroup), arguments(arguments) {}

  DEVICE void run() {
    for (; tile < schedule.tickets; tile++) {  // bounded for the reason in forward.cu
      shared.work_ring.wait(tile);
      if (warp_uniform(work().tokens) == 0) return;
      const Span span = shared.spans[tile % WORK_STAGES][warpgroup].uniform();
      open_tile();
#pragma unroll 1
      for (int block = warp_uniform(work().blocks) - 1; block > span.last_block; block--) skip_block();
      shared.row_ring.wait(tile);
      if (span.last_block < 0) shared.row_ring.release(tile);
      int block = span.last_block;
      // The first block holds the diagonal or the last keys, and often needs only half its width.
      if (block >= 0 && span.last_keys <= BLOCK_KEYS / 2) visit<BLOCK_KEYS / 2>(block--, true);
#pragma unroll 1
      for (; block >= 0; block--) visit<BLOCK_KEYS>(block, span.needs_mask(block));
      close_tile();
    }
  }

 private:
  static constexpr bool SCALED_EARLY = SOFTCAP || BIASED;  // by `cap_and_bias`, and not by the softmax

  const Arguments& arguments;
  float output[VALUE_DIM / 2];
  BlockSoftmax softmax;
  float scales[2];    // of each row's q·k; unless SCALED_EARLY, they take it to powers of two
  bool flipped;       // whether a row of this warp has a negative one
  bool keys_arrived;  // whether the keys of block `item` were already there during the product before

  DEVICE float head_scale(const HeadTable& table, int half) const {
    const bool given = table.given() && work().health == Health::good;
    return given ? table.at(work().sequence, work().head + place(half).head) : 1;
  }

  DEVICE void open_tile() {
    if constexpr (BIASED) load_slopes();
    const float common = work().health == Health::good ? arguments.query_factor * work().key_scale : 1;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      scales[half] = common * head_scale(arguments.query_scales, half);
      if constexpr (!SCALED_EARLY) {
        scales[half] *= problem.score_scale;
        if (fabsf(scales[half]) < BlockSoftmax::SMALLEST_SCALE) scales[half] = BlockSoftmax::SMALLEST_SCALE;
      }
    }
    pin(scales);  // or they are kept both with and without the lower limit
    flipped = !SCALED_EARLY && __any_sync(ALL_LANES, scales[0] < 0 || scales[1] < 0);
    keys_arrived = false;
    softmax.clear();
#pragma unroll
    for (float& value : output) value = 0;
  }

  template <int WIDTH>
  DEVICE void visit(int block, bool masked) {
    float scores[WIDTH / 2];
    const bool unusual = masked | flipped | block == 0;
    if (__builtin_expect(!keys_arrived, false)) shared.key_ring.wait(item);
    multiply_transposed(scores, Operand(shared.rows[tile % ROW_STAGES].queries, warpgroup * 64),
                        Operand(shared.keys[item % BLOCK_STAGES]));
    wait_products<0>();
    pin(scores);
    shared.key_ring.release(item);

    cap_and_bias(scores, block, scales);
    if (__builtin_expect(unusual, false)) {
      if (block == 0) shared.row_ring.release(tile);
      if (flipped) {
#pragma unroll
        for (int index = 0; index < WIDTH / 2; index++) scores[index] *= copysignf(1, scales[row_half(index)]);
      }
      if (masked) mask(scores, block);
    }
    u32 weights[WIDTH / 8];
    softmax.weigh(scores, {softmax_scale(0), softmax_scale(1)}, output, [&](int step, const u32(&operand)[4]) {
      shared.value_ring.wait(item);
      multiply_in_bf16(output, operand, shared.values[item % BLOCK_STAGES], step);
    });
    round_weights(scores, weights);
    add_product(weights);
  }

  DEVICE float softmax_scale(int half) const {
    return BIASED ? 1 : SOFTCAP ? problem.score_scale : fabsf(scales[half]);
  }

  // Output += weights · values, PART_COLUMNS at a time. One part is added while the next is multiplied.
  template <int WORDS>
  DEVICE void add_product(u32 (&weights)[WORDS]) {
    float products[PARTS_AT_ONCE][PART_COLUMNS / 2];
    const Operand values(shared.values[item % BLOCK_STAGES]);
    shared.value_ring.wait(item);
    pin(weights);
#pragma unroll
    for (int part = 0; part < PARTS_AT_ONCE; part++) {
      multiply_fp8<false>(products[part], weights, values.from_row(part * PART_COLUMNS));
    }
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      if (part == PARTS - PARTS_AT_ONCE) keys_arrived = shared.key_ring.holds(item + 1);
      wait_products_up_to<PARTS_AT_ONCE - 1>(PARTS - 1 - part);
      float (&product)[PART_COLUMNS / 2] = products[part % PARTS_AT_ONCE];
      pin(product);
      if (part == PARTS - 1) {
        pin(weights);
        shared.value_ring.release(item++);
      }
#pragma unroll
      for (int index = 0; index < PART_COLUMNS / 2; index++) {
        float& sum = output[part * PART_COLUMNS / 2 + index];
        sum = fmaf(product[index], softmax.factors[row_half(index)], sum);
      }
      // The old product is never kept. If ptxas knew that, it would start this one early in new registers, and spill.
      const int next = part + PARTS_AT_ONCE;
      const bool never = schedule.tickets < 0;
      if (next < PARTS) multiply_fp8<true>(product, weights, values.from_row(next * PART_COLUMNS), never);
    }
  }

  DEVICE void close_tile() {
    float factors[2];
    RowTotal rows[2] = {softmax.close(0), softmax.close(1)};
    close_rows(rows, factors);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float scale = work().value_scale;
      if (is_fp8(OUTPUT_FORMAT)) {
        scale = __fdividef(scale, arguments.output_factor * head_scale(arguments.output_scales, half));
      }
      if (rows[half].total == 0) scale = 1;  // the row is 0 or NaN, whatever the scales hold
      const Place own = place(half);
      const i64 start = problem.out_index(work().batch, work().query_row + own.token, work().head + own.head);
      store_untangled_row<OUTPUT_FORMAT>(problem.out, start, own.token < work().tokens ? problem.value_dim : 0, output,
                                         half, factors[half], scale);
    }
    shared.work_ring.release(tile);
  }
};

extern "C" __global__ __launch_bounds__(128 * (1 + CONSUMERS),
                                        1) void headlong_forward_fp8(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.work_ring.initialise(CONSUMER_WARPS + TRANSPOSING_WARPS, CONSUMERS);
    shared.row_ring.initialise(CONSUMER_WARPS);
    shared.key_ring.initialise(CONSUMER_WARPS);
    shared.arrival_ring.initialise(TRANSPOSING_WARPS);
    shared.value_ring.initialise(CONSUMER_WARPS, TRANSPOSING_WARPS);
    shared.work_wanted.initialise(1);
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    arguments.k.prefetch_map();
    arguments.v.prefetch_map();
  }
  finish_set_up();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      schedule_tiles<false>(arguments, shared);
    } else {
      feed_blocks(arguments, shared, warp - 1);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
