// How the forward kernel chooses the height of its Q tiles and their KV splits. Every CTA works out the same list from
// the lengths before it takes its first tile, so there is no host-side plan and no launch ahead of it.
//
// A candidate fills some of the consumers with rows. If the KV tiles that its Q tiles visit could be shared evenly,
// each CTA would have `share` of them. It cuts every sequence's keys into as many equal splits as leaves each `share /
// waves` or more, so it fills at most that many waves of CTAs. With 0 waves it splits nothing. A warp estimates each
// candidate's time, and the lowest wins. Times count KV tiles under a full Q tile.
#pragma once
#include "attention/kv_splits.cuh"
#include "sm90/forward/work.cuh"

class SplitChooser {
 public:
  struct Extent {
    int first_query, queries;     // there are none if the sequence is not this kernel's
    int kv_tiles, most_kv_tiles;  // that its middle Q tile visits, and its last
  };

  struct Candidate {
    int tokens_per_tile, waves;
    float share, time;
  };

  static constexpr int CANDIDATES = CONSUMERS * (MAX_WAVES + 1);
  static_assert(CANDIDATES <= 4 + CONSUMER_WARPS);

  // In shared memory that TMA fills later.
  struct Storage {
    Extent extents[MAX_MEASURED_SEQUENCES + 2];
    Candidate candidates[CANDIDATES];
  };

  DEVICE SplitChooser(const Problem& problem, const Schedule& schedule, const KvSplits& splits, Storage& storage)
      : problem(problem), schedule(schedule), splits(splits), storage(storage) {}

  // Every thread calls this. Warp 0 writes `list`.
  DEVICE void choose(SplitList& list, int warp) {
    if (splits.capacity == 0) return split_nothing(list);
    measure_all(warp, [](int, const Sequence&) {});
    if (warp < CANDIDATES) propose(warp);
    fence_async_proxy();
    __syncthreads();
    if (warp != 0) return;
    take_best();
    fill(list);
    fence_async_proxy_as_warp();
  }

 protected:
  static constexpr float SET_UP = 2;                            // starting and ending a work tile
  static constexpr float MERGE = 2;                             // a merge, beyond the launch that finds nothing to do
  static constexpr float MERGE_ROW = 0.05f / (64 * CONSUMERS);  // each row of each split
  static constexpr int MAX_SPLITS = 255;

  const Problem& problem;
  const Schedule& schedule;
  const KvSplits& splits;
  Storage& storage;
  const int entries = problem.batch.sequences + 2 * PACKED;  // with the rows outside the offsets
  Candidate own;

  DEVICE void split_nothing(SplitList& list) const {
    if (threadIdx.x == 0)
      list.head = {0, 0, 0, 0, count_whole_tiles(schedule.tokens_per_tile), schedule.tokens_per_tile};
    __syncwarp();
  }

  // Also shows each entry's sequence to `keep`.
  template <class Keep>
  DEVICE void measure_all(int warp, Keep keep) {
    const int filled = CONSUMERS - warp / (MAX_WAVES + 1);
    own = {CONSUMERS == 1 ? schedule.tokens_per_tile : max(schedule.place(64 * filled).token, 1),
           warp % (MAX_WAVES + 1)};
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
      const Sequence sequence = problem.batch.sequence<PACKED>(entry - PACKED);
      keep(entry, sequence);
      storage.extents[entry] = measure(sequence);
    }
    __syncthreads();
  }

  DEVICE void propose(int warp) {
    find_share();
    own.time = estimate();
    if (lane_index() == 0) storage.candidates[warp] = own;
  }

  // Positive floats order as their bits do. Among equals the first wins, which has the tallest tiles.
  DEVICE void take_best() {
    const int lane = min(lane_index(), CANDIDATES - 1);
    own =
        storage
            .candidates[__reduce_min_sync(ALL_LANES, __float_as_uint(storage.candidates[lane].time) & ~31 | lane) % 32];
  }

  static DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
  }

  DEVICE Extent measure(const Sequence& sequence) const {
    if (is_left_to_decode(problem, sequence)) return {};
    const int tokens = min(sequence.queries, schedule.tokens_per_tile);
    KvTiles<TILE_KEYS> middle, last;
    problem.mask.list<DRAFTS>(sequence, (sequence.queries - tokens) / 2, tokens, middle);
    problem.mask.list<DRAFTS>(sequence, sequence.queries - tokens, tokens, last);
    return {sequence.first_query, sequence.queries, divide_up(middle.keys, TILE_KEYS),
            divide_up(max(middle.keys, last.keys), TILE_KEYS)};
  }

  // The numbers that `Scheduler` takes for tiles that are not split. The host counts likewise, in `count_q_tiles`.
  DEVICE int count_whole_tiles(u32 tokens_per_tile) const {
    const Batch& batch = problem.batch;
    const int tiles = (batch.query_rows + (PACKED ? entries : 1) * (tokens_per_tile - 1)) / tokens_per_tile;
    return (PACKED ? 1 : batch.sequences) * tiles * schedule.slices;
  }

  // Of all slices.
  DEVICE int q_tiles(const Extent& extent) const {
    return (extent.queries + own.tokens_per_tile - 1) / u32(own.tokens_per_tile) * schedule.slices;
  }

  DEVICE void find_share() {
    float work = 0;
#pragma unroll 1
    for (int entry = lane_index(); entry < entries; entry += 32) {
      work += float(q_tiles(storage.extents[entry])) * storage.extents[entry].kv_tiles;
    }
    own.share = fmaxf(__fdividef(warp_sum(work), workers()), 1);
  }

  DEVICE int splits_of(const Extent& extent) const {
    // The addition keeps a whole number from rounding down. Never fused, it gives `estimate` and `fill` the same count.
    const int whole_shares = __fadd_rn(__fdividef(extent.kv_tiles * own.waves, own.share), 1e-3f);
    return extent.queries == 0 ? 1 : clamp(min(whole_shares, extent.kv_tiles), 1, MAX_SPLITS);
  }

  // The longest work tile sets the time, or the waves of the large ones do, or the sum of all.
  DEVICE float estimate() const {
    float longest = 0, all = 0, large_time = 0, rows = 0, work_tiles = 0;
    int large = 0, listed = 0;
#pragma unroll 1
    for (int entry = lane_index(); entry < entries; entry += 32) {
      const Extent extent = storage.extents[entry];
      const int count = splits_of(extent);
      const int busy = divide_up(min(extent.queries, own.tokens_per_tile) * schedule.heads_per_tile, 64 * CLUSTER);
      const float pace = (busy + float(IDLE_CONSUMER) * (CONSUMERS - busy)) * (1.0f / CONSUMERS);
      const float tiles = float(q_tiles(extent)) * count, size = __fdividef(extent.kv_tiles, count);
      const float time = tiles * (size * pace + SET_UP);
      if (tiles > 0) longest = fmaxf(longest, ceilf(__fdividef(extent.most_kv_tiles - 0.5f, count)) * pace + SET_UP);
      all += time, work_tiles += tiles;
      if (size * (MAX_WAVES + 1) > own.share) large += int(tiles), large_time += time;
      if (count > 1) listed++, rows += float(extent.queries) * problem.heads * count;
    }
    longest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(longest)));
    listed = __reduce_add_sync(ALL_LANES, listed), large = __reduce_add_sync(ALL_LANES, large);
    const int results = __reduce_add_sync(ALL_LANES, int(fminf(rows, splits.capacity + 1)));
    all = warp_sum(all), large_time = warp_sum(large_time);
    if (listed > MAX_SPLIT_SEQUENCES || results > splits.capacity) return infinity();
    const float in_waves = ceilf(__fdividef(large - 0.5f, workers())) * __fdividef(large_time, fmaxf(large, 1));
    float even = __fdividef(all, workers());
    // Work tiles come in no order, so a long one may come last. That matters where stream-K is the alternative.
    if (CONSUMERS == 1 && (work_tiles = warp_sum(work_tiles)) > workers())
      even += longest - __fdividef(all, work_tiles);
    return fmaxf(fmaxf(longest, in_waves), even) + (listed > 0 ? MERGE + MERGE_ROW * results : 0);
  }

  // The winner fits the scratch and the list, or `estimate` would have ruled it out.
  DEVICE void fill(SplitList& list) const {
    const int lane = lane_index();
    SplitList* const copy = blockIdx.x == 0 ? splits.list : nullptr;
    SplitHead head{0, 0, 0, 0, count_whole_tiles(own.tokens_per_tile), own.tokens_per_tile};
    int results = 0;
    bool others = false;
#pragma unroll 1
    for (int first = 0; first < entries; first += 32) {
      const Extent extent = first + lane < entries ? storage.extents[first + lane] : Extent{};
      const int count = splits_of(extent);
      others |= count == 1 && extent.queries > 0;
      const u32 listed = __ballot_sync(ALL_LANES, count > 1);
      if (listed == 0) continue;
      const int rows = count > 1 ? extent.queries * problem.heads : 0;
      const SplitSequence sequence{first + lane - PACKED,
                                   extent.first_query,
                                   extent.queries,
                                   count,
                                   exclusive_scan(count > 1 ? count * q_tiles(extent) : 0, head.split_tiles),
                                   exclusive_scan(rows, head.rows),
                                   exclusive_scan(rows * count, results)};
      const int place = head.count + __popc(listed & (1u << lane) - 1);
      if (count > 1) list.sequences[place] = sequence;
      if (count > 1 && copy != nullptr) copy->sequences[place] = sequence;
      head.count += __popc(listed);
      head.most_splits = max(head.most_splits, __reduce_max_sync(ALL_LANES, count));
    }
    if (!__any_sync(ALL_LANES, others)) head.whole_tiles = 0;
    if (lane == 0) list.head = head;
    if (lane == 0 && copy != nullptr) copy->head = head;
  }
};
