// Attention for a few queries over many keys, at the memory's bandwidth: one launch, one CTA per SM.
//
//   warps 0...    CONSUMER_WARPS of them. Of each stage of keys, KEY_WARPS take 16 each; ROW_WARPS such sets take
//                 different rows. At the end of a KV split all of them merge the results.
//   the last 4    LOADERS of them gather keys and values into a pipeline, and run on into the next KV split during
//                 a merge. The first also works out the splits.
//
// In a STEP the consumers first normalise and rotate the queries and new keys, and store those and the new values.
#include "smxx/decode/epilogue.cuh"
#include "smxx/decode/append_kv.cuh"

// One loader's rows of each stage of a KV split. An SM's loads return in order, so a page looked up when it is needed
// would wait for all the gathers before it, and empty the queue. Pages are looked up LOOK_AHEAD stages early.
DEVICE void load_split(const Arguments& arguments, Shared& shared, u32 number, int loader, u32& stage) {
  KvSplit& split = shared.splits[number % SPLIT_STAGES];
  const Cache& cache = arguments.problem.cache;
  const int lane = lane_index() % LOADER_KEYS, first_row = loader * LOADER_KEYS;
  const int index = split.index, end_key = split.end_key, head = arguments.row_tiles.divide(split.slice);
  if (split.first_key == end_key) return;
  const auto look_up = [&](int key) { return cache.look_up(index, min(key + lane, end_key - 1)); };
  int key = split.first_key + first_row;
  IndexTable::Words entries[LOOK_AHEAD];
#pragma unroll
  for (int ahead = 0; ahead < LOOK_AHEAD; ahead++) entries[ahead] = look_up(key + ahead * STAGE_KEYS);
  for (;;) {
    Slot slots[LOOK_AHEAD];
#pragma unroll
    for (int ahead = 0; ahead < LOOK_AHEAD; ahead++) {
      const int own = key + ahead * STAGE_KEYS + lane;
      slots[ahead] = own < end_key ? cache.slot(entries[ahead], own) : NO_SLOT;
      if (own < end_key && !slots[ahead].exists()) atomicOr(&split.out_of_range, 1);
      entries[ahead] = look_up(key + (LOOK_AHEAD + ahead) * STAGE_KEYS);
    }
#pragma unroll
    for (const Slot& slot : slots) {
      Barrier& loaded = shared.pipeline.acquire(stage);
      if (key < end_key) {
        Stage& buffer = shared.stages[stage % STAGES];
        commit_gathers(), wait_gathers_but<GATHERS_AHEAD>();
        cache.keys.gather<LOADER_KEYS, true>(buffer.keys, first_row, slot, head);
        commit_gathers(), wait_gathers_but<GATHERS_AHEAD>();
        cache.values.gather<LOADER_KEYS, true>(buffer.values, first_row, slot, head);
        if constexpr (DYNAMIC_SCALES) {
          cache.gather_scales(shared.scales_of(stage), first_row + lane, slot, head, lane_index() < LOADER_KEYS);
        }
      }
      loaded.arrive_after_gathers();
      __syncwarp();
      loaded.arrive_as_warp();  // orders the write to `out_of_range`
      stage++, key += STAGE_KEYS;
      if (key - first_row >= end_key) return;
    }
  }
}

DEVICE void load_splits(const Arguments& arguments, Shared& shared, int loader) {
  StreamKRange range(arguments.problem, arguments.stream_k);
  for (u32 number = 0, stage = 0;; number++) {
    KvSplit& split = shared.splits[number % SPLIT_STAGES];
    if (number == 0) pdl_wait();  // here, so that all that the loop can prepare comes before it
    if (loader == 0) {
      Barrier& described = shared.split_pipeline.acquire(number);
      if (range.next(split)) described.arrive();
      __syncwarp();
    }
    shared.split_pipeline.wait(number);
    if (split.index < 0) return wait_gathers();
    load_split(arguments, shared, number, loader, stage);
    shared.split_pipeline.release(number);
  }
}

DEVICE void consume_split(const Arguments& arguments, Shared& shared, u32 number, int warp, u32& stage) {
  const Problem& problem = arguments.problem;
  KvSplit& split = shared.splits[number % SPLIT_STAGES];
  const Rows rows(arguments, split);
  if (split.sequence.validity == Validity::bad) {
#pragma unroll 1
    for (int row = warp; rows.first == 0 && row < split.sequence.queries * problem.group.value; row += CONSUMER_WARPS) {
      const Place place = rows.place(problem, row);
      fill_row(arguments, batch_index(split), split.sequence.first_query + place.token, place.head, not_a_number(),
               not_a_number());
    }
    return;
  }
  if constexpr (STEP) {
    if (rows.count > 0) append_kv(arguments, shared, split, rows);
  }
  const int row_warp = warp / KEY_WARPS, key_warp = warp % KEY_WARPS, first_row = key_warp * UNIT_KEYS;
  Attention attention(arguments, shared, split, rows, row_warp * WARP_ROWS);
  MergeInfo& merge_info = shared.merge_infos[number % SPLIT_STAGES];
  if (warp == CONSUMER_WARPS - 1) merge_info = MergeInfo(split, arguments.stream_k, arguments.workspace, shared.bank);
  if (row_warp < ROW_WARPS) {
    const int end_key = warp_uniform(split.end_key),
              own_end = row_warp * WARP_ROWS < warp_uniform(rows.count) ? end_key : 0;
    int key = warp_uniform(split.first_key) + first_row;
    const int first_new = STEP && rows.count > 0 ? warp_uniform(split.sequence.query_offset) : end_key;
    const auto wait_for_stages = [&](int count) {
      for (int ahead = 0; ahead < count; ahead++) shared.pipeline.wait(stage + ahead);
      const int first = key - first_row - first_new;
      if (STEP && __builtin_expect(first + count * STAGE_KEYS > 0, false)) {
        insert_new_rows(problem, shared, stage, first, min(first + count * STAGE_KEYS, end_key - first_new));
      }
    };
    constexpr int SEGMENT_KEYS = SEGMENT_TERMS * KEY_WARPS;
    const bool segmented = end_key - (key - first_row) > SEGMENT_KEYS;
    Attention::Outer outer;
#pragma unroll 1
    for (;;) {
      const int stop = min(key - first_row + SEGMENT_KEYS, end_key), own_stop = min(own_end, stop);
#pragma unroll 1
      for (; TAKES_PAIRS && key + STAGE_KEYS < own_stop; key += 2 * STAGE_KEYS) {
        wait_for_stages(2);
        attention.visit<2>(shared, stage, first_row, key);
        stage += 2;
      }
#pragma unroll 1
      for (; key - first_row < stop; key += STAGE_KEYS) {
        wait_for_stages(1);
        key < own_stop ? attention.visit<1>(shared, stage, first_row, key) : shared.pipeline.release(stage);
        stage++;
      }
      if constexpr (DYNAMIC_SCALES) attention.leave_units();
      if (__builtin_expect(!segmented, true)) break;
      if (stop - warp_uniform(split.first_key) > SEGMENT_KEYS) attention.add_promoted(outer);
      if (stop == end_key) break;
      attention.promote(outer);
    }
    if (split.out_of_range) attention.poison();
  }
  if (rows.count <= 0) return;
  Merge merge(arguments, split, rows);
  merge.across_warps(shared, attention, row_warp, key_warp);
  if (merge.across_ctas(merge_info)) merge.store();
}

DEVICE void consume_splits(const Arguments& arguments, Shared& shared, int warp) {
  // The splits end the loop. Without a bound too, ptxas takes this for a spin loop, and gives up its uniform registers.
  for (u32 number = 0, stage = 0; number < 1u << 31; number++) {
    shared.split_pipeline.wait(number);
    if (warp_uniform(shared.splits[number % SPLIT_STAGES].index) < 0) return;
    consume_split(arguments, shared, number, warp, stage);
    __syncwarp();  // shows ptxas that the warp is whole again, which its uniform registers also need
    shared.split_pipeline.release(number);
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
  if (threadIdx.x == 0) shared.pipeline.initialise(ROW_WARPS * KEY_WARPS, (32 + 1) * LOADERS);
  if (threadIdx.x == 32) shared.split_pipeline.initialise(CONSUMER_WARPS + LOADERS);
  __syncthreads();

  if (loader < 0) {
    if constexpr (TAKES_REGISTERS) setmaxnreg_inc<216>();
    constexpr int USED = sizeof(Arguments) - !STEP * sizeof(NewTokens);
    fetch_parameters<USED>(&arguments);
    prefetch_parameters<USED>(&arguments);
    pdl_wait();
    MergeCounters& counters = *arguments.workspace.counters;
    if (warp == CONSUMER_WARPS - 1) counters.find_bank(shared.bank);  // while the first loader waits for the lengths
    consume_splits(arguments, shared, warp);
    if (warp == CONSUMER_WARPS - 1) counters.clear_other(shared.bank);
    return;
  }
  if constexpr (TAKES_REGISTERS) setmaxnreg_dec<72>();
  if (loader < LOADERS) load_splits(arguments, shared, loader);
  pdl_wait();
  if (PACKED && arguments.stream_k.alone) fill_outside(arguments, loader);
}
