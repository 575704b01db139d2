// The attention forward pass for Hopper: one persistent block a multiprocessor, with a role for each warp.
//
//   warp 0       draws tickets, describes each tile as `Work`, and loads its queries
//   warps 1, 2   load the tile's keys and values, last block first
//   warps 4...   CONSUMERS warpgroups of 64 rows each: scores, softmax, output
//
// forward.py sets the constants in capitals that are not defined here.
#include "constants.cuh"
#include "scheduler.cuh"
#include "softmax.cuh"
#include "store.cuh"

// Packed by forward.py, field for field.
struct Arguments {
  TensorMap q, k, v;
  Batch batch;
  Schedule schedule;
  HeadTable sinks, slopes;
  void* out;   // contiguous [batch, query_rows, heads, value_dim]
  float* lse;  // contiguous [batch, heads, query_rows], or null
  Window window;
  int heads, value_dim;
  int row_to_token;   // 2^16 / heads_per_tile, rounded up: divides a row's index by multiplying
  float cap_scale;    // multiplies q·k on its way into the softcap's tanh
  float score_scale;  // takes q·k, or that tanh, to powers of two
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

constexpr int CONSUMER_WARPS = 4 * CONSUMERS, WORK_STAGES = 4, NARROW_KEYS = (BLOCK_KEYS + 16) / 32 * 16;
using QueryTile = SharedTile<64 * CONSUMERS, HEAD_DIM>;
using KeyTile = SharedTile<BLOCK_KEYS, HEAD_DIM>;
using ValueTile = SharedTile<BLOCK_KEYS, VALUE_DIM>;

struct Shared {
  QueryTile queries[QUERY_STAGES];
  KeyTile keys[KEY_STAGES];
  ValueTile values[VALUE_STAGES];
  Staging<STAGED_MATRICES> staging[CONSUMER_WARPS];
  Work work[WORK_STAGES];
  Ring<WORK_STAGES> work_ring;    // an item a tile: warp 0 to the loaders and the consumers
  Ring<QUERY_STAGES> query_ring;  // an item a tile: warp 0 to the consumers
  Ring<KEY_STAGES> key_ring;      // an item a block: warp 1 to the consumers
  Ring<VALUE_STAGES> value_ring;  // an item a block: warp 2 to the consumers
  Barrier work_wanted;            // a phase a tile: warp 1 to warp 0
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A ticket drawn late goes to a block that really is about to be free, which evens out the finish. This many blocks
// of keys, and those in the ring, leave time to find the next tile and load its queries.
constexpr int BLOCKS_LEFT_AT_DRAW = 2;

DEVICE void schedule_tiles(const Arguments& arguments, Shared& shared) {
  const Schedule& schedule = arguments.schedule;
  const Scheduler<PACKED, BLOCK_KEYS> scheduler{schedule, arguments.batch, arguments.window};
  const int query_bytes = schedule.heads_per_tile * schedule.tokens_per_tile * QueryTile::PANELS * PANEL_ROW_BYTES;
  u32 tile = 0;
  for (int ticket = blockIdx.x; ticket < schedule.tickets; ticket = schedule.draw()) {
    Work work;
    if (!scheduler.find(ticket, work)) continue;
    if (lane_index() == 0) {
      Barrier& described = shared.work_ring.acquire(tile);
      shared.work[tile % WORK_STAGES] = work;
      described.arrive();

      const int4 at = make_int4(work.head, work.query_row, work.batch, 0);
      if (!QUERIES_COME_EARLY && tile > 0) arguments.q.prefetch<QueryTile>(at);
      Barrier& loaded = shared.query_ring.acquire(tile);
      loaded.expect(query_bytes);
      arguments.q.load(shared.queries[tile % QUERY_STAGES], loaded, at);
      shared.work_wanted.wait(tile % 2);
    }
    __syncwarp();
    tile++;
  }
  if (lane_index() == 0) {
    Barrier& described = shared.work_ring.acquire(tile);
    shared.work[tile % WORK_STAGES].blocks = 0;
    described.arrive();
  }
}

// One thread runs this for the keys, and one for the values, so that neither waits for the other's buffers.
template <class Tile, int STAGES>
DEVICE void load_blocks(const TensorMap& map, Tile (&tiles)[STAGES], Ring<STAGES>& ring, Shared& shared, bool asks) {
  for (u32 tile = 0, item = 0;; tile++) {
    shared.work_ring.wait(tile);
    const Work work = shared.work[tile % WORK_STAGES];
    if (work.blocks == 0) return;
    shared.work_ring.release(tile);
#pragma unroll 1
    for (int block = work.blocks - 1; block >= 0; block--, item++) {
      shared.work_wanted.arrive(asks && block == min(work.blocks - 1, BLOCKS_LEFT_AT_DRAW));
      const int column = block * BLOCK_KEYS, count = min(work.keys - column, BLOCK_KEYS);
      Barrier& loaded = ring.acquire(item);
      loaded.expect(sizeof(Tile));
      map.load(tiles[item % STAGES], loaded, bounded_rows<Tile>(work.key_row + column, count, work.kv_head, work.batch));
    }
  }
}

// One warpgroup's 64 rows. The scores of each block are multiplied, and their softmax taken, while the weights of the
// block before are multiplied by their values. Where the queries come early, that runs on from tile to tile.
class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warpgroup)
      : arguments(arguments), shared(shared), warpgroup(warpgroup), turns(warpgroup) {}

  DEVICE void run() {
    int blocks = await_work(tile);
    if (blocks == 0) return;
    open_tile<false>(blocks);
    // The bound is never reached. Without one ptxas takes this for a spin loop, and gives up its uniform registers.
    while (tile < arguments.schedule.tickets) {
      const int clear_start = warp_uniform(work(tile).clear_start), clear_end = warp_uniform(work(tile).clear_end);
#pragma unroll 1
      for (int block = blocks - 2; block >= 0; block--) advance(block, block < clear_start || block >= clear_end);
      blocks = await_work(++tile);
      if (QUERIES_COME_EARLY && blocks > 0) {
        open_tile<true>(blocks);
        continue;
      }
      close_tile();
      if (QUERIES_COME_EARLY || blocks == 0) return;
      open_tile<false>(blocks);
    }
  }

 private:
  const Arguments& arguments;
  Shared& shared;
  const int warpgroup;
  const Turns<CONSUMERS, TAKE_TURNS> turns;

  u32 tile = 0;
  u32 item = 0;      // in the rings: the block whose weights are, or are about to be, in `weights`
  bool has_output;   // whether `output` holds any of this tile yet
  bool narrow;
  u32 queries[HEAD_DIM / 4];
  float scores[BLOCK_KEYS / 2];
  u32 weights[BLOCK_KEYS / 4];
  float output[VALUE_DIM / 2];
  Softmax softmax;
  float slopes[2];   // ALiBi's, in powers of two
  float factors[2];  // that normalise the finished tile's rows

  // The first block of `tile`. If CLOSING, the tile before it ends underneath.
  template <bool CLOSING>
  DEVICE void open_tile(int blocks) {
    if constexpr (CLOSING && NARROW > 0) {
      const int last_token = (warpgroup * 64 + 63) * arguments.row_to_token >> 16;
      const int end = arguments.window.end_key(work(tile).position + last_token, work(tile).keys);
      if (warp_uniform(end - (blocks - 1) * BLOCK_KEYS <= NARROW_KEYS)) return open_tile<CLOSING, NARROW_KEYS>(blocks);
    }
    open_tile<CLOSING, BLOCK_KEYS>(blocks);
  }

  template <bool CLOSING, int WIDTH>
  DEVICE void open_tile(int blocks) {
    take_queries();
    shared.key_ring.wait(item + CLOSING);
    turns.take();
    start_scores<WIDTH>(item + CLOSING);
    if constexpr (CLOSING) start_output();
    turns.pass();
    if constexpr (CLOSING) close_rows(tile - 1);
    finish_scores<CLOSING>(item + CLOSING);
    shared.query_ring.release(tile, QUERIES_IN_REGISTERS || blocks == 1);
    adjust_scores<WIDTH>(blocks - 1, blocks - 1 < work(tile).clear_start || blocks > work(tile).clear_end);
    softmax.step<true, WIDTH>(scores, softmax_scale());
    if constexpr (CLOSING) finish_output();
    round_weights<WIDTH>();
    if constexpr (CLOSING) store_output(tile - 1);
    narrow = WIDTH < BLOCK_KEYS;
    has_output = false;
  }

  DEVICE void advance(int block, bool masked) {
    shared.key_ring.wait(item + 1);
    turns.take();
    start_scores<BLOCK_KEYS>(item + 1);
    start_output();
    turns.pass();
    finish_scores<true>(item + 1);
    if constexpr (!QUERIES_IN_REGISTERS) shared.query_ring.release(tile, block == 0);
    adjust_scores<BLOCK_KEYS>(block, masked);
    softmax.step<false, BLOCK_KEYS>(scores, softmax_scale());
    finish_output();
    round_weights<BLOCK_KEYS>();
    narrow = false;
    softmax.rescale(output);
    has_output = true;
  }

  // Ends the tile before `tile`, with nothing on top.
  DEVICE void close_tile() {
    start_output();
    close_rows(tile - 1);
    finish_output();
    store_output(tile - 1);
  }

  // ---- The tile's description, which stays in shared memory to spare registers.

  DEVICE const Work& work(u32 index) const { return shared.work[index % WORK_STAGES]; }

  DEVICE int await_work(u32 index) {
    shared.work_ring.wait(index);
    return warp_uniform(work(index).blocks);
  }

  DEVICE int warp() const { return threadIdx.x / 32 - 4; }

  // Which of the tile's tokens (x) and heads (y) one of this thread's two rows is.
  DEVICE int2 place(int half) const {
    const int row = warp() * 16 + half * 8 + lane_index() / 4, token = row * arguments.row_to_token >> 16;
    return make_int2(token, row - token * arguments.schedule.heads_per_tile);
  }

  // ---- Scores: queries · keysᵀ.

  DEVICE void take_queries() {
    if constexpr (BIASED) {
      const bool given = arguments.slopes.given() && work(tile).health == Health::good;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        slopes[half] = given ? LOG2_E * arguments.slopes.at(work(tile).sequence, work(tile).head + place(half).y) : 0;
      }
    }
    shared.query_ring.wait(tile);
    if constexpr (QUERIES_IN_REGISTERS) shared.queries[tile % QUERY_STAGES].load_fragments(queries, warp() * 16);
  }

  template <int WIDTH>
  DEVICE void start_scores(u32 index) {
    const Operand keys(shared.keys[index % KEY_STAGES]);
    if constexpr (QUERIES_IN_REGISTERS) {
      multiply_transposed<WIDTH>(scores, queries, keys);
    } else {
      multiply_transposed<WIDTH>(scores, Operand(shared.queries[tile % QUERY_STAGES], warpgroup * 64), keys);
    }
  }

  template <bool OUTPUT_PENDING>
  DEVICE void finish_scores(u32 index) {
    wait_products<OUTPUT_PENDING>();
    pin(scores);
    shared.key_ring.release(index);
  }

  // BIASED scores are scaled before the bias joins them. That also serves a scale that is zero or negative.
  DEVICE float softmax_scale() const { return BIASED ? 1 : arguments.score_scale; }

  template <int WIDTH>
  DEVICE void adjust_scores(int block, bool masked) {
    const int column = block * BLOCK_KEYS;
    if constexpr (SOFTCAP) {
#pragma unroll
      for (int index = 0; index < WIDTH / 2; index++) scores[index] = fast_tanh(scores[index] * arguments.cap_scale);
    }
    if constexpr (BIASED) {
      const int origin = work(tile).position - column - lane_index() % 4 * 2;
      const float distance[2] = {static_cast<float>(origin + place(0).x), static_cast<float>(origin + place(1).x)};
#pragma unroll
      for (int index = 0; index < WIDTH / 2; index++) {
        const int half = row_half(index);
        scores[index] =
            fmaf(-slopes[half], fabsf(distance[half] - column_offset(index)), scores[index] * arguments.score_scale);
      }
    }
    if (masked) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int position = work(tile).position + place(half).x;
        mask_row<WIDTH>(scores, half, arguments.window.first_key(position, 0) - column,
                             arguments.window.end_key(position, work(tile).keys) - column);
      }
    }
  }

  // ---- Output: weights · values.

  template <int WIDTH>
  DEVICE void round_weights() {
#pragma unroll
    for (int index = 0; index < WIDTH / 4; index++) {
      weights[index] = pack_pair<INPUT_FORMAT>(scores[2 * index], scores[2 * index + 1]);
    }
  }

  DEVICE void start_output() {
    shared.value_ring.wait(item);
    const Operand values(shared.values[item % VALUE_STAGES]);
    if (NARROW > 0 && narrow) {
      multiply<NARROW_KEYS>(output, weights, values, false);
    } else {
      multiply<BLOCK_KEYS>(output, weights, values, has_output);
    }
  }

  // ptxas would hoist the wait above the exponentials, and so undo the overlap, unless a branch comes between them.
  // A second wait for the values, which have long arrived, is one. Tying its parity to the sums, which are never
  // subnormal, keeps the exponentials from sinking below it.
  DEVICE void finish_output() {
    auto& ring = shared.value_ring;
    ring.full[ring.stage(item)].wait(ring.parity(item) ^ (__float_as_uint(softmax.sum[0] + softmax.sum[1]) == 1));
    wait_products<0>();
    pin(output);
    pin(weights);
    ring.release(item++);
  }

  // Works out `factors`, and stores the LSE.
  DEVICE void close_rows(u32 index) {
    const Work& done = work(index);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int2 own = place(half);
      const int head = done.head + own.y;
      const float total = softmax.total(half), exponent = softmax.reference[half] * softmax_scale();
      float denominator = total, lse = exponent + fast_log2(total);
      if (arguments.sinks.given() && done.health == Health::good) {
        const float sink = LOG2_E * arguments.sinks.at(0, head);
        denominator += fast_exp2(sink - exponent);
        lse = total == 0 ? sink : fmaxf(lse, sink) + fast_log2(1 + fast_exp2(-fabsf(lse - sink)));
      }
      factors[half] = total == 0 ? 0 : fast_reciprocal(denominator);
      if (done.health == Health::bad) factors[half] = lse = not_a_number();
      if (arguments.lse != nullptr) {
        const i64 row = static_cast<i64>(done.batch) * arguments.heads + head;
        store_if(own.x < done.tokens && lane_index() % 4 == 0,
                 arguments.lse + row * arguments.batch.query_rows + done.query_row + own.x, lse * LN_2);
      }
    }
  }

  DEVICE void store_output(u32 index) {
    const Work& done = work(index);
    const i64 first_token = static_cast<i64>(done.batch) * arguments.batch.query_rows + done.query_row;
    const int head = done.head, tokens = done.tokens;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int2 own = place(half);
      const i64 start = ((first_token + own.x) * arguments.heads + head + own.y) * arguments.value_dim;
      store_row<OUTPUT_FORMAT>(arguments.out, start, own.x < tokens ? arguments.value_dim : 0, output, half,
                               factors[half], shared.staging[warp()]);
    }
    __syncwarp();
    shared.work_ring.release(index);
  }
};

extern "C" __global__ __launch_bounds__(128 * (1 + CONSUMERS), 1) void headlong_forward(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.work_ring.initialise(CONSUMER_WARPS + 2);
    shared.query_ring.initialise(CONSUMER_WARPS);
    shared.key_ring.initialise(CONSUMER_WARPS);
    shared.value_ring.initialise(CONSUMER_WARPS);
    shared.work_wanted.initialise(1);
  } else if (threadIdx.x == 32) {
    arguments.q.prefetch_map();
    arguments.k.prefetch_map();
    arguments.v.prefetch_map();
  }
  publish_barriers();
  await_earlier_kernels();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      schedule_tiles(arguments, shared);
    } else if (threadIdx.x == 32) {
      load_blocks(arguments.k, shared.keys, shared.key_ring, shared, true);
    } else if (threadIdx.x == 64) {
      load_blocks(arguments.v, shared.values, shared.value_ring, shared, false);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
