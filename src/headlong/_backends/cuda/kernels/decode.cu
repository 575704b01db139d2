// Attention for a few queries over many keys, at the memory's bandwidth: one launch, one block a multiprocessor.
//
//   warps 0...    CONSUMER_WARPS of them. Of each stage of keys, KEY_WARPS take 16 each; ROW_WARPS such sets take
//                 different rows. At the end of a piece all of them merge the results.
//   the last 4    gather keys and values into a ring of stages. They run on into the next piece during a merge.
//
// launchers/decode.py sets the constants in capitals that are not defined here.
#include "constants.cuh"
#include "fragments.cuh"
#include "partials.cuh"
#include "shares.cuh"
#include "totals.cuh"

// Packed by launchers/decode.py, field for field.
struct Arguments {
  Problem problem;
  Sharing sharing;
  Divisor row_tiles;  // slices a KV head
  Workspace workspace;
  const u16* q;
  i64 q_batch_stride, q_row_stride, q_head_stride;
  Format output_format;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

using Products = Fragments<INPUT_FORMAT, CACHE_FORMAT>;

constexpr int CONSUMER_THREADS = 32 * CONSUMER_WARPS, WARP_ROWS = 8 * FRAGMENTS, TILE_ROWS = ROW_WARPS * WARP_ROWS;
constexpr int STAGE_KEYS = KEY_WARPS * GRANULE_KEYS, LOADERS = KEY_WARPS < 4 ? KEY_WARPS : 4;
constexpr int LOADER_KEYS = STAGE_KEYS / LOADERS;

struct Stage {
  SharedTile<STAGE_KEYS, HEAD_DIM / (1 + Products::NARROW)> keys;
  SharedTile<STAGE_KEYS, VALUE_DIM / (1 + Products::NARROW)> values;
};

struct Shared {
  Stage stages[STAGES];
  // One fragment of each warp's result. The padding spreads its rows over the banks.
  alignas(16) float outputs[ROW_WARPS][KEY_WARPS][8][VALUE_DIM + 4];
  Weight weights[ROW_WARPS][KEY_WARPS][8];
  Ring<STAGES> ring;             // an item a stage: the loaders to the warps that take keys
  bool strays[STAGES][LOADERS];  // in step with the ring: whether a page of these keys is not in the pool
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void load_pieces(const Arguments& arguments, Shared& shared, Share& share, int loader) {
  const Cache& cache = arguments.problem.cache;
  const int lane = lane_index() % LOADER_KEYS, first_row = loader * LOADER_KEYS;
  u32 item = 0;
  for (Piece piece; share.next(piece);) {
    const int head = arguments.row_tiles.divide(piece.slice);
    const auto locate = [&](int key) { return key < piece.end_key ? cache.locate(piece.index, key) : NO_SLOT; };
    Slot slot = locate(piece.first_key + first_row + lane);
#pragma unroll 1
    for (int key = piece.first_key + first_row; key - first_row < piece.end_key; key += STAGE_KEYS, item++) {
      Barrier& loaded = shared.ring.acquire(item);
      if (key < piece.end_key) {
        Stage& stage = shared.stages[item % STAGES];
        cache.keys.gather<LOADER_KEYS>(stage.keys, first_row, slot, head);
        cache.values.gather<LOADER_KEYS>(stage.values, first_row, slot, head);
        const bool strays = __any_sync(ALL_LANES, key + lane < piece.end_key && !slot.exists());
        if (lane_index() == 0) shared.strays[item % STAGES][loader] = strays;
        loaded.expect_gathers();
      }
      __syncwarp();
      loaded.arrive_as_warp();
      slot = locate(key + STAGE_KEYS + lane);
    }
  }
  wait_gathers();
}

// A slice's rows are the heads of a group for one token, then for the next.
struct Rows {
  int kv_head, first, count;

  DEVICE Rows(const Arguments& arguments, const Piece& piece)
      : kv_head(arguments.row_tiles.divide(piece.slice)),
        first((piece.slice - kv_head * arguments.row_tiles.value) * TILE_ROWS),
        count(min(piece.sequence.queries * arguments.problem.group.value - first, TILE_ROWS)) {}

  // Counts tokens from the sequence's first, and heads from q's.
  DEVICE Place place(const Problem& problem, int row) const {
    const int token = problem.group.divide(first + row);
    return {token, (kv_head - token) * problem.group.value + first + row};
  }
};

DEVICE int batch_index(const Piece& piece) { return PACKED ? 0 : piece.index; }

// One warp's attention over its 16 keys of each stage of one piece. The softmax is that of softmax.cuh, with its
// references as lazy, but on scores that are already scaled: there are too few of them for that to cost anything.
class Attention {
 public:
  static constexpr float HEADROOM = 8;

  DEVICE Attention(const Arguments& arguments, const Piece& piece, const Rows& rows, int first_row)
      : problem(arguments.problem), end_key(piece.end_key) {
    const Sequence& sequence = piece.sequence;
    clear_start = problem.window.first_key(sequence.query_offset + sequence.queries - 1, 0);
    clear_end = problem.window.end_key(sequence.query_offset, end_key);
    const float key_scale = problem.cache.keys.scale(piece.index, rows.kv_head);
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      // A lane loads one row of queries, and learns about the two rows of its scores from the lanes that load those.
      const int row = first_row + 8 * fragment + lane_index() / 4;
      const Place place = rows.place(problem, min(row, rows.count - 1));
      const u16* query = arguments.q + batch_index(piece) * arguments.q_batch_stride +
                         (sequence.first_query + place.token) * arguments.q_row_stride +
                         place.head * arguments.q_head_stride;
      const float slope = problem.slopes.given() ? LOG2_E * problem.slopes.at(piece.index, place.head) : 0;
      const float scale = Products::load_queries(queries[fragment], query, row < rows.count ? problem.head_dim : 0) *
                          (key_scale * (problem.capped ? problem.cap_scale : problem.score_scale));
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const int owner = (lane_index() % 4 * 2 + side) * 4;
        states[fragment][side] = {{NO_REFERENCE, 0},
                                  __shfl_sync(ALL_LANES, scale, owner),
                                  __shfl_sync(ALL_LANES, slope, owner),
                                  sequence.query_offset + __shfl_sync(ALL_LANES, place.token, owner)};
      }
    }
  }

  // The stage's 16 rows from `row` on hold the keys from `key` on.
  DEVICE void visit(const Stage& stage, int row, int key) {
    float scores[FRAGMENTS][4] = {};
    Products::score(scores, stage.keys, row, queries);
    adjust(scores, key);

    bool steady = true;
    for_each(scores, [&](float& score, State& state, int) { steady &= !(score - state.weight.reference > HEADROOM); });
    if (__builtin_expect(!__all_sync(ALL_LANES, steady), false)) move_references(scores);
    for_each(scores, [](float& score, State& state, int) { score = fast_exp2(score - state.weight.reference); });

    u32 weights[FRAGMENTS][2];
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      Products::transpose(weights[fragment], scores[fragment]);
      states[fragment][0].weight.sum += scores[fragment][0] + scores[fragment][2];
      states[fragment][1].weight.sum += scores[fragment][1] + scores[fragment][3];
    }
    Products::accumulate(output, stage.values, row, weights);
  }

  // The NaN reaches the output and the LSE through every merge.
  DEVICE void spoil() {
#pragma unroll
    for (auto& sides : states) sides[0].weight.sum = sides[1].weight.sum = not_a_number();
  }

  DEVICE void hand_over(int fragment, float (&outputs)[8][VALUE_DIM + 4], Weight (&weights)[8]) const {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int row = lane_index() % 4 * 2 + side;
      Weight weight = states[fragment][side].weight;
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        weight.sum += __shfl_xor_sync(ALL_LANES, weight.sum, distance);
      if (lane_index() < 4) weights[row] = weight;
#pragma unroll
      for (int step = 0; step < VALUE_DIM / 16; step++) {
#pragma unroll
        for (int index = side; index < 4; index += 2) {
          outputs[row][16 * step + Products::output_column(index)] = output[fragment][step][index];
        }
      }
    }
  }

 private:
  struct State {
    Weight weight;  // the sum is this lane's share
    float scale, slope;
    int position;
  };

  const Problem& problem;
  int end_key, clear_start, clear_end;  // every row sees the keys between the last two
  u32 queries[FRAGMENTS][HEAD_DIM / 16][2];
  float output[FRAGMENTS][VALUE_DIM / 16][4] = {};
  State states[FRAGMENTS][2];

  // Gives `function` each score, its row's state, and which of the 16 keys it is for.
  template <class Function>
  DEVICE void for_each(float (&scores)[FRAGMENTS][4], Function function) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
#pragma unroll
      for (int index = 0; index < 4; index++) {
        function(scores[fragment][index], states[fragment][index % 2], lane_index() / 4 + index / 2 * 8);
      }
    }
  }

  // Products are rounded here, and not fused into the subtraction of a reference that is one of them.
  DEVICE void adjust(float (&scores)[FRAGMENTS][4], int key) {
    for_each(scores, [](float& score, State& state, int) { score = __fmul_rn(score, state.scale); });
    if (problem.capped) {
      for_each(scores, [&](float& score, State&, int) { score = __fmul_rn(fast_tanh(score), problem.score_scale); });
    }
    if (problem.slopes.given()) {
      for_each(scores, [&](float& score, State& state, int own) {
        score = fmaf(-state.slope, static_cast<float>(abs(state.position - key - own)), score);
      });
    }
    if (key < clear_start || key + GRANULE_KEYS > clear_end) {
      for_each(scores, [&](float& score, State& state, int own) {
        const bool seen = key + own >= problem.window.first_key(state.position, 0) &&
                          key + own < problem.window.end_key(state.position, end_key);
        if (!seen) score = -infinity();
      });
    }
  }

  DEVICE void move_references(const float (&scores)[FRAGMENTS][4]) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
#pragma unroll
      for (int side = 0; side < 2; side++) {
        Weight& weight = states[fragment][side].weight;
        float top = fmaxf(scores[fragment][side], scores[fragment][2 + side]);
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2)
          top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
        const float reference = top - weight.reference > HEADROOM ? top : weight.reference;
        const float correction = fast_exp2(weight.reference - reference);
        weight = {reference, __fmul_rn(weight.sum, correction)};
#pragma unroll
        for (auto& numbers : output[fragment]) numbers[side] *= correction, numbers[2 + side] *= correction;
      }
    }
  }
};

DEVICE void store_quad(const Arguments& arguments, i64 index, float4 values) {
  void* out = arguments.problem.out;
  if (arguments.output_format == Format::float32) {
    static_cast<float4*>(out)[index / 4] = values;
  } else if (arguments.output_format == Format::float16) {
    static_cast<uint2*>(out)[index / 4] = {pack_pair<Format::float16>(values.x, values.y),
                                           pack_pair<Format::float16>(values.z, values.w)};
  } else {
    static_cast<uint2*>(out)[index / 4] = {pack_pair<Format::bfloat16>(values.x, values.y),
                                           pack_pair<Format::bfloat16>(values.z, values.w)};
  }
}

// Gives one head of one token a result that needs no keys. A whole warp calls it.
DEVICE void fill_row(const Arguments& arguments, int batch, int row, int head, float value, float lse) {
  const Problem& problem = arguments.problem;
#pragma unroll 1
  for (int column = 4 * lane_index(); column < problem.value_dim; column += 128) {
    store_quad(arguments, problem.out_index(batch, row, head) + column, {value, value, value, value});
  }
  if (problem.lse != nullptr && lane_index() == 0) *problem.lse_at(batch, row, head) = lse;
}

// Takes a piece's results from the warps' registers to the output. They are dealt out to all the consumer threads as
// cells of one row and four columns.
class Merge {
 public:
  DEVICE Merge(const Arguments& arguments, const Piece& piece, const Rows& rows)
      : arguments(arguments), piece(piece), rows(rows) {}

  DEVICE void across_warps(Shared& shared, const Attention& attention, int row_warp, int key_warp) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      if (8 * fragment >= rows.count) break;
      Consumers::meet();  // the buffers are free
      if (row_warp * WARP_ROWS < rows.count) {
        attention.hand_over(fragment, shared.outputs[row_warp][key_warp], shared.weights[row_warp][key_warp]);
      }
      Consumers::meet();
#pragma unroll
      for (int index = fragment * FRAGMENT_CELLS; index < (fragment + 1) * FRAGMENT_CELLS; index++) {
        const Cell own = cell(index);
        if (!own.exists) continue;
        Partial parts[KEY_WARPS];
#pragma unroll
        for (int warp = 0; warp < KEY_WARPS; warp++) {
          const float* row = shared.outputs[own.row / WARP_ROWS][warp][own.row % 8];
          parts[warp] = {reinterpret_cast<const float4*>(row)[own.quad],
                         shared.weights[own.row / WARP_ROWS][warp][own.row % 8]};
        }
        cells[index].absorb(parts);
      }
    }
  }

  // Pieces merge in groups of FAN_IN, and then the groups do, each time in whichever block finishes last. False in the
  // others. No two unfinished slices of a lane start in the same worker, so that worker names their slots and counters.
  DEVICE bool across_blocks() {
    const Workspace& workspace = arguments.workspace;
    const int lanes = arguments.sharing.lanes;
    const int first_slot = piece.first_worker * workspace.slots_per_worker * lanes + blockIdx.x;
    u32* counters = workspace.counters + (piece.first_worker * lanes + blockIdx.x) * (FAN_IN + 1);
#pragma unroll 1
    for (int number = piece.number, count = piece.count, stride = lanes; count > 1; stride *= FAN_IN) {
      const int group = number / FAN_IN, members = min(count - group * FAN_IN, FAN_IN);
      if (members > 1) {
        if (stride > lanes) Consumers::meet();  // this slot was one of those just read
        for_each([&](Cell own, Partial& partial) {
          workspace.save(first_slot + number * stride, own.row, own.quad, partial);
        });
        if (!Consumers::arrives_last(counters + (stride > lanes ? FAN_IN : group), members)) return false;
        take_slots(first_slot + group * FAN_IN * stride, stride, members);
      }
      number = group;
      count = divide_up(count, FAN_IN);
    }
    return true;
  }

  DEVICE void store() {
    const Problem& problem = arguments.problem;
    const float value_scale = problem.value_scale * problem.cache.values.scale(piece.index, rows.kv_head);
    for_each([&](Cell own, Partial& partial) {
      const Place place = rows.place(problem, own.row);
      const int batch = batch_index(piece), row = piece.sequence.first_query + place.token;
      RowTotal total(partial.weight.reference, partial.weight.sum);
      if (problem.sinks.given()) total.add_sink(LOG2_E * problem.sinks.at(0, place.head));
      const float factor = total.total == 0 ? 0 : total.factor * value_scale;
      const float4 sums = partial.values;
      store_quad(arguments, problem.out_index(batch, row, place.head) + 4 * own.quad,
                 {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor});
      if (problem.lse != nullptr && own.quad == 0) *problem.lse_at(batch, row, place.head) = total.lse * LN_2;
    });
  }

 private:
  using Consumers = Team<CONSUMER_THREADS>;
  static constexpr int FAN_IN = 16, QUADS = VALUE_DIM / 4;
  static constexpr int FRAGMENT_CELLS = divide_up(ROW_WARPS * 8 * QUADS, CONSUMER_THREADS),
                       CELLS = FRAGMENTS * FRAGMENT_CELLS;

  struct Cell {
    int row, quad;
    bool exists;
  };

  const Arguments& arguments;
  const Piece& piece;
  const Rows& rows;
  Partial cells[CELLS];

  DEVICE Cell cell(int index) const {
    const int number = index % FRAGMENT_CELLS * CONSUMER_THREADS + threadIdx.x, line = number / QUADS;
    const int row = line / 8 * WARP_ROWS + index / FRAGMENT_CELLS * 8 + line % 8, quad = number % QUADS;
    return {row, quad, row < rows.count && quad < arguments.workspace.quads};
  }

  template <class Function>
  DEVICE void for_each(Function function) {
#pragma unroll
    for (int index = 0; index < CELLS; index++) {
      if (const Cell own = cell(index); own.exists) function(own, cells[index]);
    }
  }

  // Has as many loads in flight at once as registers allow, since each round trip is a twentieth of a short call.
  template <int FIRST_CELL = 0>
  DEVICE void take_slots(int first, int stride, int members) {
    constexpr int COUNT = CELLS - FIRST_CELL < 4 ? CELLS - FIRST_CELL : 4, BATCH = COUNT == 1 ? FAN_IN : 12 / COUNT;
    const Workspace& workspace = arguments.workspace;
    if (CELLS == 1 && !cell(0).exists) return;
    Workspace::Source sources[COUNT];
#pragma unroll
    for (int index = 0; index < COUNT; index++) {
      const Cell own = cell(FIRST_CELL + index);
      sources[index] = own.exists ? workspace.source(first, own.row, own.quad) : workspace.source(first, 0, 0);
      cells[FIRST_CELL + index] = {};
    }
#pragma unroll 1
    for (int done = 0; done < members; done += BATCH) {
      Partial parts[COUNT][BATCH];
#pragma unroll
      for (int part = 0; part < BATCH; part++) {
#pragma unroll
        for (int index = 0; index < COUNT; index++) {  // past the end, the last slot again with no weight
          parts[index][part] = workspace.load(sources[index], min(done + part, members - 1) * stride);
          if (done + part >= members) parts[index][part].weight.reference = -infinity();
        }
      }
#pragma unroll
      for (int index = 0; index < COUNT; index++) cells[FIRST_CELL + index].absorb(parts[index]);
    }
    if constexpr (FIRST_CELL + COUNT < CELLS) take_slots<FIRST_CELL + COUNT>(first, stride, members);
  }
};

DEVICE void consume_pieces(const Arguments& arguments, Shared& shared, Share& share, int warp) {
  const Problem& problem = arguments.problem;
  const int row_warp = warp / KEY_WARPS, key_warp = warp % KEY_WARPS, first_row = key_warp * GRANULE_KEYS;
  u32 item = 0;
  for (Piece piece; share.next(piece);) {
    const Rows rows(arguments, piece);
    if (piece.sequence.health == Health::bad) {
#pragma unroll 1
      for (int row = warp; rows.first == 0 && row < piece.sequence.queries * problem.group.value;
           row += CONSUMER_WARPS) {
        const Place place = rows.place(problem, row);
        fill_row(arguments, batch_index(piece), piece.sequence.first_query + place.token, place.head, not_a_number(),
                 not_a_number());
      }
      continue;
    }
    Attention attention(arguments, piece, rows, row_warp * WARP_ROWS);
#pragma unroll 1
    for (int key = piece.first_key; row_warp < ROW_WARPS && key < piece.end_key; key += STAGE_KEYS, item++) {
      shared.ring.wait(item);
      if (row_warp * WARP_ROWS < rows.count && key + first_row < piece.end_key) {
        if (shared.strays[item % STAGES][first_row / LOADER_KEYS]) attention.spoil();
        attention.visit(shared.stages[item % STAGES], first_row, key + first_row);
      }
      shared.ring.release(item);
    }
    if (rows.count <= 0) continue;
    Merge merge(arguments, piece, rows);
    merge.across_warps(shared, attention, row_warp, key_warp);
    if (merge.across_blocks()) merge.store();
  }
}

// The packed rows before the first offset and after the last, a warp to each head of each.
DEVICE void fill_outside(const Arguments& arguments, int warp) {
  const Problem& problem = arguments.problem;
  const Batch& batch = problem.batch;
  const int start = batch.packed_start(0), inside = max(batch.packed_start(batch.sequences) - start, 0);
  const int first = (blockIdx.y * gridDim.x + blockIdx.x) * 4 + warp,
            count = (batch.query_rows - inside) * problem.heads;
#pragma unroll 1
  for (int index = first; index < count; index += gridDim.x * gridDim.y * 4) {
    const int row = index / problem.heads;
    fill_row(arguments, 0, row < start ? row : row + inside, index % problem.heads, 0, -infinity());
  }
}

extern "C" __global__ __launch_bounds__(CONSUMER_THREADS + 128,
                                        1) void headlong_decode(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / 32), loader = warp - CONSUMER_WARPS;
  if (threadIdx.x == 0) shared.ring.initialise(ROW_WARPS * KEY_WARPS, LOADERS);
  __syncthreads();
  await_earlier_kernels();

  Share share(arguments.problem, arguments.sharing);
  if (loader < 0) {
    if constexpr (CONSUMER_WARPS == 8) grow_registers<216>();
    return consume_pieces(arguments, shared, share, warp);
  }
  if constexpr (CONSUMER_WARPS == 8) shrink_registers<72>();
  if (loader < LOADERS) load_pieces(arguments, shared, share, loader);
  if (PACKED && arguments.sharing.alone) fill_outside(arguments, loader);
}
