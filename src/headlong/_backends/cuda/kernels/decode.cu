// Attention for a few queries over many keys, at the memory's bandwidth: one launch, one block a multiprocessor.
//
//   warps 0...    CONSUMER_WARPS of them. Of each stage of keys, KEY_WARPS take 16 each; ROW_WARPS such sets take
//                 different rows. At the end of a piece all of them merge the results.
//   the last 4    LOADERS of them gather keys and values into a ring of stages, and run on into the next piece during
//                 a merge. The first also works out the pieces.
//
// In a STEP the consumers first normalise and rotate the queries and new keys, and store those and the new values.
#include "decode/merge.cuh"
#include "decode/step.cuh"

// One loader's rows of each stage of a piece. A multiprocessor's loads return in order, so a page looked up when it is
// needed would wait for all the gathers before it, and empty the queue. Pages are looked up LOOK_AHEAD stages early.
DEVICE void load_piece(const Arguments& arguments, Shared& shared, u32 number, int loader, u32& item) {
  Piece& piece = shared.pieces[number % PIECE_STAGES];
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
      }
      loaded.arrive_after_gathers();
      __syncwarp();
      loaded.arrive_as_warp();  // for `strays`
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
    load_piece(arguments, shared, number, loader, item);
    shared.piece_ring.release(number);
  }
}

DEVICE void consume_piece(const Arguments& arguments, Shared& shared, u32 number, int warp, u32& item) {
  const Problem& problem = arguments.problem;
  Piece& piece = shared.pieces[number % PIECE_STAGES];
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
  if constexpr (STEP) {
    if (rows.count > 0) admit_piece(arguments, shared, piece, rows);
  }
  const int row_warp = warp / KEY_WARPS, key_warp = warp % KEY_WARPS, first_row = key_warp * GRANULE_KEYS;
  Attention attention(arguments, shared, piece, rows, row_warp * WARP_ROWS);
  Cut& cut = shared.cuts[number % PIECE_STAGES];
  if (warp == CONSUMER_WARPS - 1) cut = Cut(piece, arguments.sharing, arguments.workspace, shared.bank);
  if (row_warp < ROW_WARPS) {
    const int end_key = warp_uniform(piece.end_key),
              own_end = row_warp * WARP_ROWS < warp_uniform(rows.count) ? end_key : 0;
    int key = warp_uniform(piece.first_key) + first_row;
    const int first_new = STEP && rows.count > 0 ? warp_uniform(piece.sequence.query_offset) : end_key;
    const auto await_stages = [&](int count) {
      for (int ahead = 0; ahead < count; ahead++) shared.ring.wait(item + ahead);
      const int first = key - first_row - first_new;
      if (STEP && __builtin_expect(first + count * STAGE_KEYS > 0, false)) {
        insert_new_rows(problem, shared, item, first, min(first + count * STAGE_KEYS, end_key - first_new));
      }
    };
    constexpr int SEGMENT_KEYS = SEGMENT_TERMS * KEY_WARPS;
    const bool segmented = end_key - (key - first_row) > SEGMENT_KEYS;
    Attention::Outer outer;
#pragma unroll 1
    for (;;) {
      const int stop = min(key - first_row + SEGMENT_KEYS, end_key), own_stop = min(own_end, stop);
#pragma unroll 1
      for (; PAIRS && key + STAGE_KEYS < own_stop; key += 2 * STAGE_KEYS) {
        await_stages(2);
        attention.visit<2>(shared, item, first_row, key);
        item += 2;
      }
#pragma unroll 1
      for (; key - first_row < stop; key += STAGE_KEYS) {
        await_stages(1);
        key < own_stop ? attention.visit<1>(shared, item, first_row, key) : shared.ring.release(item);
        item++;
      }
      if (__builtin_expect(!segmented, true)) break;
      if (stop - warp_uniform(piece.first_key) > SEGMENT_KEYS) attention.add_promoted(outer);
      if (stop == end_key) break;
      attention.promote(outer);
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
  if (threadIdx.x == 0) shared.ring.initialise(ROW_WARPS * KEY_WARPS, (32 + 1) * LOADERS);
  if (threadIdx.x == 32) shared.piece_ring.initialise(CONSUMER_WARPS + LOADERS);
  __syncthreads();

  if (loader < 0) {
    if constexpr (CONSUMER_WARPS == 8) grow_registers<216>();
    prefetch_parameters<sizeof(Arguments) - !STEP * sizeof(NewTokens)>(&arguments);
    await_earlier_kernels();
    if (warp == CONSUMER_WARPS - 1) {
      shared.piece_ring.wait(0);  // so as not to hold up the loads of the lengths
      arguments.workspace.counters->choose_bank(shared.bank);
    }
    return consume_pieces(arguments, shared, warp);
  }
  if constexpr (CONSUMER_WARPS == 8) shrink_registers<72>();
  if (loader < LOADERS) load_pieces(arguments, shared, loader);
  await_earlier_kernels();
  if (PACKED && arguments.sharing.alone) fill_outside(arguments, loader);
}
