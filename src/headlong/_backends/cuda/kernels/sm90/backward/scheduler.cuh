// The backward kernel's dynamic persistent tile scheduler. A work tile is one KV tile and some of the query heads that
// read it. Its steps go through the Q tiles that see the KV tile, last first, and in each Q tile through the heads.
// Where the last work tiles would leave part of the GPU idle, their Q tiles are split among several.
//
// Several work tiles add to the same gradient, under a semaphore, in the order of their indices. So a CTA waits only
// for lower work tiles, and those have been fetched by CTAs that are running: nothing can deadlock, however few of the
// grid's CTAs are resident at once. Going last Q tile first puts the lower work tiles ahead at every Q tile.
// Under a sparse mask it does not, so there dQ's contributors may take turns as they come: see accumulators.cuh.
//
// Without a mask, a head's work tiles would all load the same Q tile and add to the same sums at once, and hold each
// other up. So they may be staggered: each starts at a later step than the one before and wraps around, and there too
// dQ's contributors take turns as they come.
#pragma once
#include "constants.cuh"
#include "attention/elementwise.cuh"
#include "attention/scheduler.cuh"
#include "attention/promotion.cuh"
#include "sm90/short/list.cuh"

constexpr int TILE_KEYS = 128, WORK_STAGES = 2;
// With one store buffer the store warps are on the critical path, where even unused code costs time.
constexpr bool MAY_STAGGER = !PACKED && !LISTED && WANTS_DQ_DK && WANTS_DV && STORE_BUFFERS == 2;
constexpr u32 STAGGERED_TILES = 64;  // then the starts repeat, so that the Q tiles in use fit the L2 cache

// The indices, within their sequence, of the first live query and key.
struct Origin {
  int query, key;
};

// A work tile's steps, or a segment of those: see attention/promotion.cuh.
struct alignas(16) WorkTile {
  int steps;  // 0 when the work has run out
  int keys;   // in the KV tile
  int head, heads, kv_head;
  int sequence, batch;  // the batch is 0 when the tensors are packed
  int tile;             // of K and V; KV and Q tiles count from the first live key and query
  Conditional<LISTED, ListedQTiles<TILE_QUERIES>, QTiles<TILE_QUERIES>>::Type q_tiles;
  int q_split, q_splits;
  Live live;
  int steps_left;  // for later segments
  int resumed;     // whether there were earlier ones
  int first_step;  // 0 unless staggered
  Optional<ELEMENTWISE, Origin> origin;

  DEVICE int first_key() const { return tile * TILE_KEYS; }
  DEVICE KvTile kv_tile() const { return {sequence, batch, kv_head, live.key_row + first_key(), keys}; }

  DEVICE Query query(int head, int number) const {
    return {sequence, head, origin->query + number, live.query_row + number};
  }

  DEVICE int map_row(const Problem& problem, const TileMap& map, u32 query) const {
    return map.first_row<TILE_QUERIES>(problem.batch, sequence) + query / TILE_QUERIES;
  }

  DEVICE void keep_first_segment(u32 stagger) {
    steps_left = max(steps - segment_tiles() * heads, 0);
    steps -= steps_left;
    if constexpr (MAY_STAGGER) first_step = stagger == 0 ? 0 : tile % STAGGERED_TILES * stagger % steps;
  }

  DEVICE void take_rest() {
    q_tiles.skip(segment_tiles());
    steps = steps_left;
    resumed = true;
  }

 private:
  // The heads are rounded up to a power of two, which spares a division.
  DEVICE int segment_tiles() const { return max(SEGMENT_TERMS / TILE_QUERIES >> 32 - __clz(heads - 1), 1); }
};

// One Q tile of one head.
struct Step {
  int head, first_query, queries;
  bool partial;  // if LISTED

  // If LISTED, starts loading what the step needs of the list.
  static DEVICE Visit visit_of(const WorkTile& work, u32 index) { return load(work.q_tiles, index / u32(work.heads)); }

  DEVICE Step(const WorkTile& work, int index, Visit visit) {
    if constexpr (MAY_STAGGER) {
      index += work.first_step;
      if (index >= work.steps) index -= work.steps;
    }
    const int tiles_done = static_cast<u32>(index) / static_cast<u32>(work.heads);
    head = work.head + index - tiles_done * work.heads;
    find(work.q_tiles, tiles_done, visit);
    queries = min(work.live.queries - first_query, TILE_QUERIES);
  }

 private:
  static DEVICE Visit load(const QTiles<TILE_QUERIES>&, int) { return {}; }
  static DEVICE Visit load(const ListedQTiles<TILE_QUERIES>& tiles, int number) { return tiles.visit(number); }

  DEVICE void find(const QTiles<TILE_QUERIES>& tiles, int number, Visit) { first_query = tiles.first_query(number); }
  DEVICE void find(const ListedQTiles<TILE_QUERIES>&, int, Visit visit) {
    first_query = visit.tile() * TILE_QUERIES, partial = visit.is_partial();
  }
};

struct Schedule {
  u32* counter;  // the preprocessing kernel sets that of a packed call; otherwise it is the stream's
  int work_tiles;
  int max_tiles;  // as in the forward kernel
  int heads_per_slice;
  int wide_slices;      // of a dense batch; each later head is a slice by itself, so that short work comes last
  int max_q_splits;     // of those later heads, which must then be whole groups, or of all packed ones
  int section_queries;  // of all heads together, in a section of `work_tile_coordinates`
  int stagger;          // the steps between the starts of neighbouring KV tiles
  TileList long_tiles;  // if LEAVES_SHORT

  DEVICE int all_tiles(const Problem& problem) const {
    return LEAVES_SHORT ? *long_tiles.count * (problem.heads / heads_per_slice) * max_q_splits : work_tiles;
  }

  // A whole warp calls these two. Each CTA fetches until it gets no work tile, which leaves the stream's counter at 0.
  DEVICE int fetch() const {
    int fetched = 0;
    if (lane_index() == 0) fetched = PACKED ? atomicAdd(counter, 1) : atomicInc(counter, work_tiles + gridDim.x - 1);
    return warp_uniform(fetched);
  }

  // False for an index that stands for no tile. If LISTED, its Q tiles go into the CTA's number'th list.
  DEVICE bool find(const Problem& problem, const TileMap& map, u32 number, int work_tile, WorkTile& work) const {
    const Batch& batch = problem.batch;
    work.heads = heads_per_slice;
    work.q_split = 0;
    u32 splits = 1;
    const auto take_split = [&] {
      splits = max_q_splits;
      work.q_split = work_tile % splits;
      work_tile /= splits;
    };
    int2 place;
    if constexpr (PACKED) {
      take_split();
      // As in the forward kernel, every earlier sequence counts as padded by a tile less one key.
      const auto tiles_before = [&](int index) {
        return (batch.packed_key_start(index) + index * (TILE_KEYS - 1)) / TILE_KEYS;
      };
      const int slices = problem.heads / heads_per_slice, tile = work_tile / slices;
      const auto is_before = [&](int index) { return tiles_before(index) <= tile; };
      const ListedTile listed = LEAVES_SHORT ? long_tiles.tiles[tile] : ListedTile{};
      work.sequence = LEAVES_SHORT ? listed.sequence : last_that(0, batch.sequences, is_before);
      work.batch = 0;
      locate(problem, work);
      const int tiles = divide_up(work.live.keys, TILE_KEYS);
      work_tile -= (LEAVES_SHORT ? tile - listed.number : tiles_before(work.sequence)) * slices;
      if (work_tile < 0 || work_tile >= tiles * slices) return false;
      place = order(work_tile, slices, tiles, work.heads * work.live.queries);
      work.head = place.x * work.heads;
    } else {
      const int tiles = divide_up(batch.key_rows, TILE_KEYS);
      int slices = wide_slices, heads_before = 0;
      if (work_tile >= wide_slices * tiles) {
        work_tile -= wide_slices * tiles;
        take_split();
        heads_before = wide_slices * heads_per_slice;
        slices = batch.sequences * problem.heads - heads_before;
        work.heads = 1;
      }
      place = order(work_tile, slices, tiles, work.heads * batch.query_rows);
      const u32 head = heads_before + place.x * work.heads;
      work.sequence = work.batch = head / problem.heads;
      work.head = head - work.sequence * problem.heads;
      locate(problem, work);
    }
    work.kv_head = problem.group.divide(work.head);
    work.tile = place.y;
    work.keys = min(work.live.keys - work.first_key(), TILE_KEYS);
    if (work.keys <= 0) return false;
    const u32 q_tiles = list(problem, map, number, work, work.q_tiles);
    const u32 length = (q_tiles + splits - 1) / splits;
    work.q_splits = (q_tiles + length - 1) / length;
    work.q_tiles.skip(work.q_split * length);
    work.steps = min(q_tiles - work.q_split * length, length) * work.heads;
    work.resumed = false;
    return work.q_split < work.q_splits;
  }

 private:
  static DEVICE void locate(const Problem& problem, WorkTile& work) {
    const Sequence sequence = problem.batch.sequence<PACKED>(work.sequence);
    work.live = problem.mask.live(sequence);
    if constexpr (ELEMENTWISE) {
      *work.origin = {work.live.query_row - sequence.first_query, work.live.key_row - sequence.first_key};
    }
  }

  // These list the Q tiles, of which there is at least one, and count them.
  static DEVICE u32 list(const Problem& problem, const TileMap&, u32, const WorkTile& work,
                         QTiles<TILE_QUERIES>& tiles) {
    return problem.mask.list(work.live, work.first_key(), work.keys, tiles);
  }
  static DEVICE u32 list(const Problem& problem, const TileMap& map, u32 number, const WorkTile& work,
                         ListedQTiles<TILE_QUERIES>& tiles) {
    u32* entries = map.list<WORK_STAGES>(number);
    tiles.list = entries;
    return list_q_tiles(map, work.head, work.map_row(problem, map, 0), divide_up(work.live.queries, TILE_QUERIES),
                        work.tile, entries);
  }

  DEVICE int2 order(u32 work_tile, u32 slices, u32 tiles, u32 rows_of_slice) const {
    return work_tile_coordinates(work_tile, slices, tiles, min(max(section_queries / rows_of_slice, 1u), slices));
  }
};
