// Stream-K for the wide kernel, where it beats the equal splits of sm90/forward/splits.cuh: in a ragged batch of
// sequences with few Q tiles each, as when decoding.
//
// The workers stand in groups, `width` abreast, one for each Q tile of a sequence. The KV tiles of all sequences are
// linearised, and each group takes an equal range. The splits are listed as ever, so the same launch merges them.
#pragma once
#include "sm90/forward/scheduler.cuh"

// One worker's range. Only its first and last sequences can be split.
struct StreamKRange {
  struct Split {
    int index, queries;
    int first_tile, end_tile;
    SplitPlace place;  // that of the sequence's first row
  };

  int width;  // 0 if the launch does not use stream-K
  Split first, last;
  int index, q_tile;  // of its next work tile

  // Gives the next work tile, or false. A whole warp calls it.
  DEVICE bool next(const Scheduler& scheduler, WorkTile& work) {
    int own_index = index, own_tile = q_tile;
    for (; own_index <= last.index; own_index++, own_tile = worker() % width) {
      const Sequence sequence = scheduler.batch.sequence<PACKED>(own_index);
      const Split& split = own_index == first.index ? first : last;
      const bool is_split = own_index == split.index && split.place.count > 1;
      // The offsets may have changed under the launch, and the split says where the results have room.
      if ((is_split && sequence.queries != split.queries) || !scheduler.find(own_index, sequence, own_tile, work))
        continue;
      *work.split = {0, 1};
      if (is_split) {
        work.kv.keep_tiles(split.first_tile, split.end_tile);
        *work.split = split.place;
        (*work.split).first_result += (work.query_row - sequence.first_query) * scheduler.problem.heads + work.head;
      }
      break;
    }
    __syncwarp();
    if (lane_index() == 0) index = own_index, q_tile = own_tile + width;
    __syncwarp();
    return own_index <= last.index;
  }
};

class StreamKChooser : SplitChooser {
 public:
  using SplitChooser::SplitChooser;

  // Every thread calls this. Warp 0 writes `range`, and `list`, which is then for a launch without stream-K.
  DEVICE void choose(SplitList& list, StreamKRange& range, int warp) {
    if (threadIdx.x == 0) range.width = 0;
    SplitChooser::choose(list, warp);
    if (INDEXED || warp != 0 || splits.capacity == 0 || problem.batch.sequences == 1) return;
    if (find_ranges() && own.time > size + SNAP + SET_UP && own.time > lay_out<false>(range)) lay_out<true>(range);
    fence_async_proxy_as_warp();
  }

 private:
  static constexpr int SNAP = 2;  // a split of no more KV tiles is left with its neighbour
  static constexpr int MIN_RANGE = 4;

  int width;
  u32 size;  // of a range

  DEVICE Extent extent_of(int entry) const { return entry < entries ? storage.extents[entry] : Extent{}; }
  static DEVICE int cost(const Extent& extent) { return extent.queries > 0 ? extent.most_kv_tiles + int(SET_UP) : 0; }

  DEVICE bool find_ranges() {
    float all = 0;
    int exact = 0;
    width = 1;
#pragma unroll 1
    for (int entry = lane_index(); entry < entries; entry += 32) {
      const Extent extent = storage.extents[entry];
      all += cost(extent), exact += u32(cost(extent));
      if (extent.most_kv_tiles > 0) width = max(width, q_tiles(extent));
    }
    width = __reduce_max_sync(ALL_LANES, width);
    const u32 groups = workers() / width;
    if (groups < 2 || warp_sum(all) > MAX_LENGTH) return false;
    size = max((__reduce_add_sync(ALL_LANES, exact) + groups - 1) / groups, MIN_RANGE);
    return true;
  }

  // Returns the estimated time. Only with WRITES does it fill in the range, and the list that the merge reads.
  template <bool WRITES>
  DEVICE float lay_out(StreamKRange& range) const {
    const int lane = lane_index(), group = worker() / width;
    SplitHead head{0, 0, 0, 0, 0, own.tokens_per_tile};
    int scanned = 0, results = 0;
    bool started = false;
    if (WRITES && lane == 0) range.width = width, range.index = 0, range.last.index = -1;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < entries; first += 32) {
      const Extent extent = extent_of(first + lane);
      const int start = exclusive_scan(cost(extent), scanned), last_tile = max(extent.most_kv_tiles - 1, 0);
      const int snap = min(SNAP, last_tile / 2);
      const int first_group = (start + snap) / size, last_group = (start + last_tile - snap) / size;
      const int count = last_group - first_group + 1, rows = count > 1 ? extent.queries * problem.heads : 0;
      const SplitSequence sequence{first + lane - PACKED,
                                   extent.first_query,
                                   extent.queries,
                                   count,
                                   0,
                                   exclusive_scan(rows, head.rows),
                                   exclusive_scan(rows * count, results)};
      const u32 listed = __ballot_sync(ALL_LANES, count > 1);
      if constexpr (WRITES) {
        const int place = head.count + __popc(listed & low_bits(lane)), number = group - first_group;
        if (count > 1 && blockIdx.x == 0) splits.list->sequences[place] = sequence;
        head.most_splits = max(head.most_splits, __reduce_max_sync(ALL_LANES, count));
        const StreamKRange::Split split{sequence.index,
                                        extent.queries,
                                        number == 0 ? 0 : int(group * size) - start,
                                        group == last_group ? MAX_LENGTH / TILE_KEYS : int((group + 1) * size) - start,
                                        {number, count, sequence.first_result + number * rows}};
        const u32 owned = __ballot_sync(ALL_LANES, extent.queries > 0 && number >= 0 && number < count);
        if (!started && lane == __ffs(owned) - 1) range.first = split, range.index = split.index;
        if (lane == 31 - __clz(owned)) range.last = split;
        started |= owned != 0;
        __syncwarp();
      }
      head.count += __popc(listed);
    }
    if (WRITES && lane == 0) range.q_tile = worker() % width;
    if (WRITES && lane == 0 && blockIdx.x == 0) splits.list->head = head;
    if (results > splits.capacity) return infinity();
    return size + SNAP + (head.count > 0 ? SET_UP + MERGE + MERGE_ROW * results : 0);
  }
};
