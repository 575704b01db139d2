// The forward kernels' work tiles, and the counter from which CTAs fetch their indices as they run out of work.
//
// A Q tile's rows are `heads_per_tile` query heads of one KV head for each of `tokens_per_tile` tokens, so all of them
// read the same keys.
#pragma once
#include "constants.cuh"
#include "attention/elementwise.cuh"
#include "attention/scheduler.cuh"
#include "sm90/short/list.cuh"

constexpr int CONSUMER_WARPS = 4 * CONSUMERS, WORK_STAGES = 4;
constexpr bool MAX_OF_ROWS = TRACKS_MAX && !MAX_OF_HEADS;
constexpr bool QUANTISED = is_fp8(CACHE_FORMAT);

// Whether a CTA finds its first work tile while the kernel before it still runs. Each warp then has its own `pdl_wait`.
constexpr bool STARTS_EARLY = !(PACKED || SPLITS || ELEMENTWISE || QUANTISED);

// A work tile fetched late goes to a CTA that really is about to be free, which evens out the finish. This many KV
// tiles, and those in the pipeline, leave time to find the next Q tile and load it.
constexpr int KV_TILES_LEFT_AT_FETCH = 3;

// A worker takes one work tile at a time: it is a CTA, or a CLUSTER of them.
DEVICE u32 worker() { return blockIdx.x / CLUSTER; }
DEVICE u32 workers() { return gridDim.x / CLUSTER; }

// Which KV split of its Q tile a work tile is. One that is not split is number 0 of 1.
struct SplitPlace {
  int number, count;
  int first_result;  // that of its first token and head
};

// What turns a work tile's rows of q and k into indices within their sequence.
struct SequenceStart {
  int first_query, first_key;
};

using VisitedTiles = Conditional<LISTED, ListedKvTiles<TILE_KEYS>, KvTiles<TILE_KEYS>>::Type;
using OwnVisits = Conditional<LISTED, ListedVisits, Visits>::Type;

// One Q tile, and the KV tiles that it visits or a segment of those.
struct alignas(16) WorkTile {
  int batch;            // in all tensors but a cache; 0 when they are packed
  int query_row, head;  // in q: the tile's first token and head
  int tokens;           // 0 when the work has run out
  int kv_head;
  VisitedTiles kv;
  int sequence;
  Validity validity;
  float key_scale, value_scale;  // of an FP8 cache
  Optional<SPLITS, SplitPlace> split;
  Optional<ELEMENTWISE, SequenceStart> start;

  DEVICE bool is_split() const { return SPLITS && split->count > 1; }
  DEVICE int split_result(const Problem& problem, Place place) const {
    return split->first_result + place.token * problem.heads + place.head;
  }
  DEVICE int4 box(int tile_tokens) const { return bounded_groups(tile_tokens, query_row, tokens, head, batch); }
  DEVICE KvTile kv_tile(int visit) const {
    const int tile = kv.tile_of(visit);
    return {sequence, batch, kv_head, kv.row_of(tile), kv.keys_of(tile)};
  }

  // The last token stands in for those past it.
  DEVICE Query query(Place place) const {
    const int row = query_row + min(place.token, tokens - 1);
    return {sequence, head + place.head, row - start->first_query, row};
  }
  DEVICE int first_key_of(int tile) const { return kv.row_of(tile) - start->first_key; }
};

// The last `lower` Q tiles of each dense sequence have `step` tokens fewer than the others, and the last `lowest` of
// those twice as many fewer. Like all Q tiles, they are numbered from the end.
struct LowTiles {
  int step, lower, lowest;

  DEVICE int left_out_before(int tile) const { return step * (min(tile, lower) + min(tile, lowest)); }
};

struct Schedule {
  u32* counter;    // two of them, and two for `HeadMax`, which are zero before and after each launch
  int work_tiles;  // without SPLITS
  int is_static;   // likewise
  int max_tiles;   // more than any CTA gets; a constant would not do for the consumers' loop
  int heads_per_tile, tokens_per_tile;
  LowTiles low_tiles;      // without SPLITS
  int slices;              // of heads, one tile wide: heads / heads_per_tile
  int slices_per_kv_head;  // group / heads_per_tile
  int cached_keys;         // how many rows of K and V stay in the L2 cache together
  int row_to_token;        // 2^16 / heads_per_tile, rounded up: divides a row's index by multiplying
  TileList long_tiles;     // if LEAVES_SHORT, and then their lister clears the counter

  // Counts from the tile's first token and head.
  DEVICE Place place(int row) const {
    const int token = row * row_to_token >> 16;
    return {token, row - token * heads_per_tile};
  }

  // CTA b starts with work tile b. Every work tile leads to one fetch, so the last fetch wraps the counter to zero.
  DEVICE int fetch() const {
    int fetched = 0;
    if (lane_index() == 0) fetched = gridDim.x + atomicInc(counter, work_tiles - 1);
    return warp_uniform(fetched);
  }

  // If `is_static`, this follows a CTA's work tile instead: each wave goes to the CTAs in the reverse order of the
  // last.
  DEVICE int in_next_wave(u32 work_tile) const { return (work_tile / gridDim.x + 1) * 2 * gridDim.x - 1 - work_tile; }

  // With SPLITS the number of work tiles follows from the lengths, on which the CTAs disagree if those change under the
  // launch. So the counter does not wrap, and the last CTA to `leave` clears it.
  DEVICE int fetch(int all_tiles) const {
    if (all_tiles <= workers()) return all_tiles;
    int fetched = 0;
    if (lane_index() == 0) fetched = workers() + atomicAdd(counter, 1);
    return warp_uniform(fetched);
  }

  DEVICE void leave() const {
    if (lane_index() != 0) return;
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter + 1), "r"(workers() - 1)
                 : "memory");
    if (earlier == workers() - 1) __stcg(counter, 0);
  }
};

DEVICE bool is_left_to_decode(const Problem& problem, const Sequence& sequence) {
  return PACKED && PAGED && sequence.validity != Validity::outside && sequence.queries <= problem.short_queries;
}
