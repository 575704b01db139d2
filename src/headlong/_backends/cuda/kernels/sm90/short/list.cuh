// How the sequences of a packed batch are divided between the short kernels and a persistent one, since the host knows
// none of their lengths. One CTA lists the tiles of each kernel: in sm90/short_list.cu for the forward pass, and in
// sm90/backward_preprocess.cu for the backward one. The persistent kernel comes next, with LEAVES_SHORT, and then the
// short ones. They write different rows, so they run side by side. For that, a persistent kernel must not let the
// next one start before its own `pdl_wait`.
#pragma once
#include "attention/problem.cuh"
#include "attention/scheduler.cuh"

// A tile of all heads.
struct alignas(8) ListedTile {
  int sequence;
  int number;  // among that sequence's tiles, which the list holds in order
};

// One kernel's work: Q tiles for the persistent forward kernel, KV tiles for the persistent backward one, tiles of rows
// for the short forward one, and whole sequences for the short backward one.
struct TileList {
  int* count;
  ListedTile* tiles;
  u32 capacity;  // which only offsets that fall can exceed

  // Each lane of a warp adds its `own` tiles of a sequence. `total` counts all in shared memory, for `close`.
  DEVICE void append(u32& total, int sequence, int own) const {
    if (!__any_sync(ALL_LANES, own != 0)) return;
    int of_warp = 0;
    const int before = exclusive_scan(own, of_warp);
    const u32 start = warp_uniform(lane_index() == 0 ? atomicAdd(&total, of_warp) : 0) + before;
#pragma unroll 1
    for (int number = 0; number < own && start + number < capacity; number++) {
      tiles[start + number] = {sequence, number};
    }
  }
  DEVICE void close(u32 total) const { *count = min(total, capacity); }
};

// A packed sequence's rows of k, whatever its key range. One that is not valid has none.
DEVICE int count_key_rows(const Batch& batch, int index, const Sequence& sequence) {
  return sequence.validity == Validity::valid ? batch.packed_key_start(index + 1) - sequence.first_key : 0;
}

// A listed tile, as a short kernel's CTA takes it.
struct alignas(16) FoundTile {
  Sequence sequence;
  int index, number, kv_head, key_rows;
};

// Calls `visit(tile)` for the CTA's share of a list, in place of `pdl_wait`. The kernel before this one lets it start
// only once the list is written, and so need not have ended. The next must find both ended, so one CTA waits last.
template <class Visit>
DEVICE void walk(const TileList& list, const Batch& batch, const Divisor& kv_heads, const Visit& visit) {
  constexpr int AHEAD = 16;  // tiles that are found at once, since each takes three loads in a row
  __shared__ FoundTile found[AHEAD];
  int count;
  asm volatile("griddepcontrol.launch_dependents; ld.acquire.gpu.global.s32 %0, [%1];"
               : "=r"(count)
               : "l"(list.count)
               : "memory");
  count *= kv_heads.value;
#pragma unroll 1
  for (int index = blockIdx.x, turn = 0; index < count; index += gridDim.x, turn = (turn + 1) % AHEAD) {
    if (turn == 0) {
      __syncthreads();  // the last ones have been read
      if (const int own = index + threadIdx.x * gridDim.x; threadIdx.x < AHEAD && own < count) {
        const int place = kv_heads.divide(own);
        const ListedTile tile = list.tiles[place];
        const Sequence sequence = batch.sequence<true>(tile.sequence);
        found[threadIdx.x] = {sequence, tile.sequence, tile.number, own - place * kv_heads.value,
                              count_key_rows(batch, tile.sequence, sequence)};
      }
      __syncthreads();  // these are whole
    }
    visit(FoundTile(found[turn]));
  }
  if (blockIdx.x == gridDim.x - 1) pdl_wait();
}

// The work of the short backward kernel with one size of tile.
struct SizeClass {
  TileList list;
  int most_keys, most_rows;  // of a sequence and KV head; 0 if there is no such kernel
};

struct BackwardLists {
  SizeClass classes[4];  // smallest first
  TileList long_tiles;
  int long_keys;  // in one of those

  // The whole of CTA 0 lists the first `sequences` of the batch, which is a snapshot of the problem's.
  DEVICE void fill(const Problem& problem, const Batch& batch, int sequences) const {
    __shared__ u32 totals[CLASSES + 1];
    if (threadIdx.x <= CLASSES) totals[threadIdx.x] = 0;
    __syncthreads();
    for (int first = 0; first < sequences; first += blockDim.x) {
      const int index = first + threadIdx.x;
      const Sequence sequence = batch.sequence<true>(index);  // past the last, it is outside the offsets
      const int own = class_of(problem, batch, index, sequence);
#pragma unroll
      for (int each = 0; each < CLASSES; each++) classes[each].list.append(totals[each], index, own == each);
      long_tiles.append(totals[LONG], index, own == LONG ? divide_up(problem.mask.live(sequence).keys, long_keys) : 0);
    }
    __syncthreads();
    const u32 own = threadIdx.x;
    if (own == LONG) long_tiles.close(totals[LONG]);
    if (own < CLASSES && classes[own].most_rows > 0) classes[own].list.close(totals[own]);
  }

  // Meanwhile the other CTAs call `visit(row)` in LANES neighbouring lanes, for each of the `rows` of q or k that no
  // short kernel takes. Most are taken, so each of those lanes first tests a row of its own.
  template <int LANES, class Visit>
  DEVICE void visit_rest(const Problem& problem, const IndexTable& offsets, int rows, const Visit& visit) const {
    const Batch& batch = problem.batch;
    const int ctas = gridDim.x - 1, step = ctas * blockDim.x / LANES, lane = lane_index() % LANES;
    // Neighbouring rows go to different SMs.
    for (i64 start = (threadIdx.x / 32 * ctas + blockIdx.x - 1) * (32 / LANES); start < rows; start += LANES * step) {
      const i64 first = start + lane_index() / LANES, tested = first + lane * step;
      bool is_left = false;
      if (tested < rows) {
        const int index = packed_sequence(offsets, batch.sequences, tested);
        is_left = class_of(problem, batch, index, batch.sequence<true>(index)) == LONG;
      }
      u32 left = __ballot_sync(ALL_LANES, is_left) >> lane_index() - lane & low_bits(LANES);
#pragma unroll 1
      for (; left != 0; left &= left - 1) visit(first + (__ffs(left) - 1) * step);
    }
  }

 private:
  static constexpr int CLASSES = sizeof(classes) / sizeof(SizeClass), LONG = CLASSES;

  // The first that has room. A sequence that is not valid, or has no queries, needs only the preprocessing kernel.
  DEVICE int class_of(const Problem& problem, const Batch& batch, int index, const Sequence& sequence) const {
    const int keys = count_key_rows(batch, index, sequence), rows = sequence.queries * problem.group.value;
    int found = LONG;
#pragma unroll
    for (int each = CLASSES - 1; each >= 0; each--) {
      if (keys <= classes[each].most_keys && rows <= classes[each].most_rows) found = each;
    }
    return sequence.validity == Validity::valid && rows > 0 ? found : LONG;
  }
};
