// Attention for a few queries over many keys, at the memory's bandwidth: one launch, one block a multiprocessor.
//
//   warps 0...    CONSUMER_WARPS of them. Of each stage of keys, KEY_WARPS take 16 each; ROW_WARPS such sets take
//                 different rows. At the end of a piece all of them merge the results.
//   the last 4    LOADERS of them gather keys and values into a ring of stages. They run on into the next piece during
//   a merge.
//                 The first of them also works out the pieces.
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
constexpr int LOADER_KEYS = STAGE_KEYS / LOADERS, PIECE_STAGES = 4, LOOK_AHEAD = 2;

// Two stages at a time give a warp two independent chains of products, where the ring can spare them.
constexpr bool PAIRS = STAGES >= 6 && CONSUMER_WARPS == 8;

struct Stage {
  SharedTile<STAGE_KEYS, HEAD_DIM / (1 + Products::NARROW)> keys;
  SharedTile<STAGE_KEYS, VALUE_DIM / (1 + Products::NARROW)> values;
};

struct Shared {
  Stage stages[STAGES];
  // One fragment of each warp's result. The padding spreads its rows over the banks.
  alignas(16) float outputs[ROW_WARPS][KEY_WARPS][8][VALUE_DIM + 4];
  Weight weights[ROW_WARPS][KEY_WARPS][8];
  Piece pieces[PIECE_STAGES];
  Cut cuts[PIECE_STAGES];  // of the same pieces: the last consumer warp to the others, across `Merge`'s meetings
  Ring<PIECE_STAGES, true> piece_ring;  // an item a piece: the first loader to all the loaders and consumers
  Ring<STAGES, true> ring;              // an item a stage: the loaders to the warps that take keys
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One loader's rows of each stage of a piece. A multiprocessor's loads return in order, so a page looked up when it is
// needed would wait for all the gathers before it, and empty the queue. Pages are looked up LOOK_AHEAD stages early.
DEVICE void load_piece(const Arguments& arguments, Shared& shared, Piece& piece, int loader, u32& item) {
  const Cache& cache = arguments.problem.cache;
  const int lane = lane_index() % LOADER_KEYS, first_row = loader * LOADER_KEYS;
  const int index = piece.index, end_key = piece.end_key, head = arguments.row_tiles.divide(piece.slice);
  if (piece.first_key == end_key) return;
  const auto look_up = [&](int key) { return cache.look_up(index, min(key + lane, end_key - 1)); };
  int key = piece.first_key + first_row;
  IndexTable::Words entries[LOOK_AHEAD];
#pragma unroll
  for (int ahead = 0; ahead < LOOK_AHEAD; ahead++) entries[ahead] = look_up(key + ahead * STAGE_KEYS);
  for (;;) {
    Slot slots[LOOK_AHEAD];
#pragma unroll
    for (int ahead = 0; ahead < LOOK_AHEAD; ahead++) {
      const int own = key + ahead * STAGE_KEYS + lane;
      slots[ahead] = own < end_key ? cache.slot(entries[ahead], own) : NO_SLOT;
      if (own < end_key && !slots[ahead].exists()) atomicOr(&piece.strays, 1);
      entries[ahead] = look_up(key + (LOOK_AHEAD + ahead) * STAGE_KEYS);
    }
#pragma unroll
    for (const Slot& slot : slots) {
      Barrier& loaded = shared.ring.acquire(item);
      if (key < end_key) {
        Stage& stage = shared.stages[item % STAGES];
        pace_gathers<GATHERS_AHEAD>();
        cache.keys.gather<LOADER_KEYS, true>(stage.keys, first_row, slot, head);
        pace_gathers<GATHERS_AHEAD>();
        cache.values.gather<LOADER_KEYS, true>(stage.values, first_row, slot, head);
        loaded.expect_gathers();
      }
      __syncwarp();
      loaded.arrive_as_warp();
      item++, key += STAGE_KEYS;
      if (key - first_row >= end_key) return;
    }
  }
}

DEVICE void load_pieces(const Arguments& arguments, Shared& shared, int loader) {
  Share share(arguments.problem, arguments.sharing);
  for (u32 number = 0, item = 0;; number++) {
    Piece& piece = shared.pieces[number % PIECE_STAGES];
    if (number == 0) await_earlier_kernels();  // here, so that all that the loop can prepare comes before it
    if (loader == 0) {
      Barrier& described = shared.piece_ring.acquire(number);
      if (share.next(piece)) described.arrive();
      __syncwarp();
    }
    shared.piece_ring.wait(number);
    if (piece.index < 0) return wait_gathers();
    load_piece(arguments, shared, piece, loader, item);
    shared.piece_ring.release(number);
  }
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
    const int clear_start = problem.window.first_key(sequence.query_offset + sequence.queries - 1, 0);
    plain_start = problem.capped || problem.slopes.given() ? end_key : clear_start;
    clear_end = problem.window.end_key(sequence.query_offset, end_key);
    const float key_scale = problem.cache.keys.scale(piece.index, rows.kv_head);
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      // A lane loads one row of queries, and learns about the two rows of its scores from the lanes that load those.
      // Rows past the last repeat it.
      const int row = first_row + 8 * fragment + lane_index() / 4;
      const Place place = rows.place(problem, min(row, rows.count - 1));
      const u16* query = arguments.q + batch_index(piece) * arguments.q_batch_stride +
                         (sequence.first_query + place.token) * arguments.q_row_stride +
                         place.head * arguments.q_head_stride;
      const float slope = problem.slopes.given() ? LOG2_E * problem.slopes.at(piece.index, place.head) : 0;
      const float scale = Products::load_queries(queries[fragment], query, problem.head_dim) *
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

  // Takes COUNT stages from `item` on. In the first, the 16 rows from `row` on hold the keys from `key` on.
  template <int COUNT>
  DEVICE void visit(const Shared& shared, u32 item, int row, int key) {
    float scores[COUNT][FRAGMENTS][4] = {};
#pragma unroll
    for (int stage = 0; stage < COUNT; stage++) {
      Products::score(scores[stage], shared.stages[(item + stage) % STAGES].keys, row, queries);
    }
    // Rounded here, and not fused into the subtraction of a reference that is one of these products.
    for_each(scores, [](float& score, State& state, int) { score = __fmul_rn(score, state.scale); });
    if (__builtin_expect(key < plain_start || key + (COUNT - 1) * STAGE_KEYS + GRANULE_KEYS > clear_end, false)) {
      adjust(scores, key);
    }

    float growth = 0;
    for_each(scores, [&](float& score, State& state, int) { growth = fmaxf(growth, score - state.weight.reference); });
    if (__builtin_expect(__any_sync(ALL_LANES, growth > HEADROOM), false)) move_references(scores);
    for_each(scores, [](float& score, State& state, int) { score = fast_exp2(score - state.weight.reference); });

#pragma unroll
    for (int stage = 0; stage < COUNT; stage++) {
      u32 weights[FRAGMENTS][2];
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        const float (&own)[4] = scores[stage][fragment];
        Products::transpose(weights[fragment], own);
        states[fragment][0].weight.sum += own[0] + own[2];
        states[fragment][1].weight.sum += own[1] + own[3];
      }
      Products::accumulate(output, shared.stages[(item + stage) % STAGES].values, row, weights);
    }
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
  int end_key;
  int plain_start, clear_end;  // the scores of the keys between these need no mask, cap or bias
  u32 queries[FRAGMENTS][HEAD_DIM / 16][2];
  float output[FRAGMENTS][VALUE_DIM / 16][4] = {};
  State states[FRAGMENTS][2];

  // Gives `function` each score, its row's state, and how far its key is from the first.
  template <int COUNT, class Function>
  DEVICE void for_each(float (&scores)[COUNT][FRAGMENTS][4], Function function) {
#pragma unroll
    for (int index = 0; index < COUNT * FRAGMENTS * 4; index++) {
      const int stage = index / (FRAGMENTS * 4), fragment = index / 4 % FRAGMENTS;
      function(scores[stage][fragment][index % 4], states[fragment][index % 2],
               stage * STAGE_KEYS + lane_index() / 4 + index / 2 % 2 * 8);
    }
  }

  template <int COUNT>
  DEVICE void adjust(float (&scores)[COUNT][FRAGMENTS][4], int first_key) {
    if (problem.capped) {
      for_each(scores, [&](float& score, State&, int) { score = __fmul_rn(fast_tanh(score), problem.score_scale); });
    }
    if (problem.slopes.given()) {
      for_each(scores, [&](float& score, State& state, int ahead) {
        score = fmaf(-state.slope, static_cast<float>(abs(state.position - first_key - ahead)), score);
      });
    }
    for_each(scores, [&](float& score, State& state, int ahead) {
      const int key = first_key + ahead;
      if (key < problem.window.first_key(state.position, 0) || key >= problem.window.end_key(state.position, end_key)) {
        score = -infinity();
      }
    });
  }

  template <int COUNT>
  DEVICE void move_references(const float (&scores)[COUNT][FRAGMENTS][4]) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
#pragma unroll
      for (int side = 0; side < 2; side++) {
        Weight& weight = states[fragment][side].weight;
        float top = -infinity();
#pragma unroll
        for (const auto& stage : scores) top = fmaxf(top, fmaxf(stage[fragment][side], stage[fragment][2 + side]));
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
  // others. A slice's slots and counters are those of its first worker, which has two sets: one for the single slice
  // that runs on into later workers, and one for those that it does all by itself, one after another.
  DEVICE bool across_blocks(const Cut& cut) {
    const Workspace& workspace = arguments.workspace;
    const int lanes = arguments.sharing.lanes;
    const int set = 2 * cut.first_worker + (cut.own_first == 0 && cut.own_last == cut.count - 1);
    const int first_slot = set * workspace.slots_per_set * lanes + blockIdx.x;
    u32* counters = workspace.counters + (set * lanes + blockIdx.x) * (FAN_IN + 1);
#pragma unroll 1
    for (int number = cut.number, count = cut.count, stride = lanes; count > 1; stride *= FAN_IN) {
      const int group = number / FAN_IN, members = min(count - group * FAN_IN, FAN_IN);
      if (members > 1) {
        if (stride > lanes) Consumers::meet();  // this slot was one of those just read
        for_each([&](Cell own, Partial& partial) {
          workspace.save(first_slot + number * stride, own.row, own.quad, partial);
        });
        // A block counts in all its pieces of a group at once, with the last of them.
        if (stride == lanes && number < min(cut.own_last, (group + 1) * FAN_IN - 1)) return false;
        const int own = stride == lanes ? number + 1 - max(cut.own_first, group * FAN_IN) : 1;
        if (!Consumers::arrives_last(counters + (stride == lanes ? group : FAN_IN), own, members)) return false;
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
    // The piece's sign is 0. It stops the addresses of many cells from being held in registers through all pieces.
    const u32 thread = threadIdx.x + (CELLS > 4 ? piece.index >> 31 : 0);
    const u32 number = index % FRAGMENT_CELLS * CONSUMER_THREADS + thread, line = number / QUADS;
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
    constexpr int COUNT = CELLS - FIRST_CELL < 4 ? CELLS - FIRST_CELL
                          : CELLS > 8            ? 2
                                                 : 4,
                  BATCH = COUNT == 1 ? FAN_IN : 12 / COUNT;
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

DEVICE void consume_piece(const Arguments& arguments, Shared& shared, u32 number, int warp, u32& item) {
  const Problem& problem = arguments.problem;
  const Piece& piece = shared.pieces[number % PIECE_STAGES];
  const Rows rows(arguments, piece);
  if (piece.sequence.health == Health::bad) {
#pragma unroll 1
    for (int row = warp; rows.first == 0 && row < piece.sequence.queries * problem.group.value; row += CONSUMER_WARPS) {
      const Place place = rows.place(problem, row);
      fill_row(arguments, batch_index(piece), piece.sequence.first_query + place.token, place.head, not_a_number(),
               not_a_number());
    }
    return;
  }
  const int row_warp = warp / KEY_WARPS, key_warp = warp % KEY_WARPS, first_row = key_warp * GRANULE_KEYS;
  Attention attention(arguments, piece, rows, row_warp * WARP_ROWS);
  Cut& cut = shared.cuts[number % PIECE_STAGES];
  if (warp == CONSUMER_WARPS - 1) cut = Cut(piece, arguments.sharing);
  if (row_warp < ROW_WARPS) {
    const int end_key = warp_uniform(piece.end_key),
              own_end = row_warp * WARP_ROWS < warp_uniform(rows.count) ? end_key : 0;
    int key = warp_uniform(piece.first_key) + first_row;
#pragma unroll 1
    for (; PAIRS && key + STAGE_KEYS < own_end; key += 2 * STAGE_KEYS) {
      shared.ring.wait(item);
      shared.ring.wait(item + 1);
      attention.visit<2>(shared, item, first_row, key);
      shared.ring.release(item++);
      shared.ring.release(item++);
    }
#pragma unroll 1
    for (; key - first_row < end_key; key += STAGE_KEYS) {
      shared.ring.wait(item);
      if (key < own_end) attention.visit<1>(shared, item, first_row, key);
      shared.ring.release(item++);
    }
    if (piece.strays) attention.spoil();
  }
  if (rows.count <= 0) return;
  Merge merge(arguments, piece, rows);
  merge.across_warps(shared, attention, row_warp, key_warp);
  if (merge.across_blocks(cut)) merge.store();
}

DEVICE void consume_pieces(const Arguments& arguments, Shared& shared, int warp) {
  // The pieces end the loop. Without a bound too, ptxas takes this for a spin loop, and gives up its uniform registers.
  for (u32 number = 0, item = 0; number < 1u << 31; number++) {
    shared.piece_ring.wait(number);
    if (warp_uniform(shared.pieces[number % PIECE_STAGES].index) < 0) return;
    consume_piece(arguments, shared, number, warp, item);
    __syncwarp();  // shows ptxas that the warp is whole again, which its uniform registers also need
    shared.piece_ring.release(number);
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
  if (threadIdx.x == 32) shared.piece_ring.initialise(CONSUMER_WARPS + LOADERS);
  __syncthreads();

  if (loader < 0) {
    if constexpr (CONSUMER_WARPS == 8) grow_registers<216>();
    await_earlier_kernels();
    return consume_pieces(arguments, shared, warp);
  }
  if constexpr (CONSUMER_WARPS == 8) shrink_registers<72>();
  if (loader < LOADERS) load_pieces(arguments, shared, loader);
  await_earlier_kernels();
  if (PACKED && arguments.sharing.alone) fill_outside(arguments, loader);
}
