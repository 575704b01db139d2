// How the forward kernel chooses its KV splits. Every CTA works out the same list from the lengths before it takes its
// first tile, so there is no host-side plan and no launch ahead of it.
//
// Times count KV tiles. If the work could be shared evenly, each CTA would have `share` of it. A candidate cuts every
// sequence's keys into as many equal splits as leaves each `share / waves` or more, so it fills at most that many waves
// of CTAs, and as many slots. The candidate with the lowest estimated time wins, and one of them splits nothing.
#pragma once
#include "attention/kv_splits.cuh"
#include "sm90/forward/work.cuh"

class SplitChooser {
 public:
  struct Extent {
    int first_query, queries;  // there are none if the sequence is not this kernel's
    int q_tiles, kv_tiles;     // of all slices; that the middle one visits
  };

  // In shared memory that TMA fills later.
  struct Storage {
    Extent extents[MAX_MEASURED_SEQUENCES + 2];
    float times[MAX_WAVES + 1];
  };

  DEVICE SplitChooser(const Problem& problem, const Schedule& schedule, const KvSplits& splits, Storage& storage)
      : problem(problem), schedule(schedule), splits(splits), storage(storage) {}

  // Every thread calls this. Only warp 0 may read `list` afterwards.
  DEVICE void choose(SplitList& list, int warp) {
    if (splits.slots == 0) {
      if (threadIdx.x == 0) list.count = list.slots = 0, list.others = true;
      return __syncwarp();
    }
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x)
      storage.extents[entry] = measure(entry - PACKED);
    __syncthreads();
    if (warp <= MAX_WAVES) {
      find_share();
      const float time = estimate(warp);
      if (lane_index() == 0) storage.times[warp] = time;
    }
    fence_async_proxy();
    __syncthreads();
    if (warp != 0) return;
    int best = 0;
#pragma unroll
    for (int waves = 1; waves <= MAX_WAVES; waves++) best = storage.times[waves] < storage.times[best] ? waves : best;
    fill(list, best);
    fence_async_proxy_as_warp();
  }

 private:
  static constexpr float SET_UP = 2;                            // starting and ending a work tile
  static constexpr float MERGE = 2;                             // a merge, beyond the launch that finds nothing to do
  static constexpr float MERGE_ROW = 0.05f / (64 * CONSUMERS);  // each row of each split
  static constexpr int MIN_KV_TILES = 2, MAX_SPLITS = 255;

  const Problem& problem;
  const Schedule& schedule;
  const KvSplits& splits;
  Storage& storage;
  const int entries = problem.batch.sequences + 2 * PACKED;  // with the rows outside the offsets
  float share;

  static DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
  }

  DEVICE Extent measure(int index) const {
    const Sequence sequence = problem.batch.sequence<PACKED>(index);
    if (is_left_to_decode(problem, sequence)) return {};
    const int tokens = min(sequence.queries, schedule.tokens_per_tile);
    KvTiles<TILE_KEYS> kv;
    problem.mask.list<DRAFTS>(sequence, (sequence.queries - tokens) / 2, tokens, kv);
    return {sequence.first_query, sequence.queries,
            divide_up(sequence.queries, schedule.tokens_per_tile) * schedule.slices, divide_up(kv.keys, TILE_KEYS)};
  }

  DEVICE void find_share() {
    float work = 0;
#pragma unroll 1
    for (int entry = lane_index(); entry < entries; entry += 32) {
      work += float(storage.extents[entry].q_tiles) * storage.extents[entry].kv_tiles;
    }
    share = fmaxf(__fdividef(warp_sum(work), gridDim.x), 1);
  }

  DEVICE int splits_of(const Extent& extent, int waves) const {
    // The addition keeps a whole number from rounding down. Never fused, it gives `estimate` and `fill` the same count.
    const int whole_shares = __fadd_rn(__fdividef(extent.kv_tiles * waves, share), 1e-3f);
    return extent.q_tiles == 0 ? 1 : clamp(min(whole_shares, extent.kv_tiles / MIN_KV_TILES), 1, MAX_SPLITS);
  }

  // The longest work tile sets the time, or the waves of the large ones do, or the sum of all.
  DEVICE float estimate(int waves) const {
    float longest = 0, all = 0, large = 0, large_time = 0, slots = 0, rows = 0;
    int listed = 0;
#pragma unroll 1
    for (int entry = lane_index(); entry < entries; entry += 32) {
      const Extent extent = storage.extents[entry];
      const int count = splits_of(extent, waves);
      const float tiles = float(extent.q_tiles) * count, size = __fdividef(extent.kv_tiles, count);
      if (extent.q_tiles > 0) longest = fmaxf(longest, size + SET_UP);
      all += tiles * (size + SET_UP);
      if (size * (MAX_WAVES + 1) > share) large += tiles, large_time += tiles * (size + SET_UP);
      if (count > 1) listed++, slots += tiles, rows += float(extent.queries) * problem.heads * count;
    }
    longest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(longest)));
    listed = __reduce_add_sync(ALL_LANES, listed);
    all = warp_sum(all), large = warp_sum(large), large_time = warp_sum(large_time);
    slots = warp_sum(slots), rows = warp_sum(rows);
    if (listed > MAX_SPLIT_SEQUENCES || slots > splits.slots) return infinity();
    const float in_waves = ceilf(__fdividef(large - 0.5f, gridDim.x)) * __fdividef(large_time, fmaxf(large, 1));
    return fmaxf(fmaxf(longest, in_waves), __fdividef(all, gridDim.x)) + (listed > 0 ? MERGE + MERGE_ROW * rows : 0);
  }

  // The winner fits the slots and the list, or `estimate` would have ruled it out.
  DEVICE void fill(SplitList& list, int waves) const {
    const int lane = lane_index();
    SplitList* const copy = blockIdx.x == 0 ? splits.list : nullptr;
    int count = 0, slots = 0, tokens = 0;
    bool others = false;
#pragma unroll 1
    for (int first = 0; first < entries; first += 32) {
      const Extent extent = first + lane < entries ? storage.extents[first + lane] : Extent{};
      const int own = splits_of(extent, waves);
      others |= own == 1 && extent.q_tiles > 0;
      const u32 listed = __ballot_sync(ALL_LANES, own > 1);
      if (listed == 0) continue;
      const SplitSequence sequence{first + lane - PACKED,
                                   extent.first_query,
                                   extent.queries,
                                   own,
                                   exclusive_scan(own > 1 ? own * extent.q_tiles : 0, slots),
                                   exclusive_scan(own > 1 ? extent.queries : 0, tokens)};
      const int place = count + __popc(listed & (1u << lane) - 1);
      if (own > 1) list.sequences[place] = sequence;
      if (own > 1 && copy != nullptr) copy->sequences[place] = sequence;
      count += __popc(listed);
    }
    others = __any_sync(ALL_LANES, others);
    if (lane == 0) list.count = count, list.slots = slots, list.others = others;
    if (lane == 0 && copy != nullptr) copy->count = count, copy->tokens = tokens;
  }
};
