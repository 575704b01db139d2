// Fills the map of attention/tile_map.cuh, for groups of GROUP queries and tiles of TILE_KEYS. A CTA takes one row, and
// a warp one word at a time.
//
// Windows, ranges and blocks settle most tiles with no look at their keys. The element test settles the others.
#include "attention/elementwise.cuh"
#include "attention/scheduler.cuh"

struct Arguments {
  Problem problem;
  Elementwise elementwise;
  int rows;  // of one head
};

// Bits for the tiles of one word.
struct Tiles {
  u32 seen, full;

  DEVICE void intersect(Tiles other) { seen &= other.seen, full &= other.full; }
};

// The tiles that meet a span of keys, and those that lie inside it. `first_key` is that of the word.
DEVICE Tiles tiles_of(Span span, int first_key) {
  const u32 start = clamp(span.start - first_key, 0, WORD_TILES * TILE_KEYS);
  const u32 end = clamp(span.end - first_key, 0, WORD_TILES * TILE_KEYS);
  if (start >= end) return {};
  return {low_bits(divide_up(end, TILE_KEYS)) & ~low_bits(start / TILE_KEYS),
          low_bits(end / TILE_KEYS) & ~low_bits(divide_up(start, TILE_KEYS))};
}

// Up to 16 queries of the group. Two lanes share each, and the last stands in for those that do not exist.
class Band {
 public:
  DEVICE Band(const Elementwise& elementwise, Query first, int queries)
      : elementwise(elementwise), first(first), last_offset(queries - 1) {}

  DEVICE Tiles find(int first_key, int end_key, u32 candidates) const {
    Tiles tiles{candidates, ~0u};
    if constexpr (RANGES) tiles.intersect(by_ranges(first_key));
    if constexpr (BLOCKS) tiles.intersect(by_blocks(first_key));
    u32 doubtful = DENSE_MASK ? tiles.seen : MASK_MOD ? tiles.seen & ~tiles.full : 0;
    if constexpr (DENSE_MASK) tiles.full = 0;
#pragma unroll 1
    for (; doubtful != 0; doubtful &= doubtful - 1) {
      const int tile = __ffs(doubtful) - 1, key = first_key + tile * TILE_KEYS;
      TileTest<TILE_KEYS> test;
      test.run(sparse, elementwise.captured, query(lane_index() / 2), key, lane_index() % 2,
               {key, min(key + TILE_KEYS, end_key)});
      u32 count = 0;
#pragma unroll
      for (const u32 word : test.words) count += __popc(word);
      count = __reduce_add_sync(ALL_LANES, count);
      if (count == 0) tiles.seen &= ~(1u << tile);
      if (count == 16 * TILE_KEYS) tiles.full |= 1u << tile;
    }
    return tiles;
  }

 private:
  const Elementwise& elementwise;
  const Sparse& sparse = elementwise.sparse;
  const Query first;
  const int last_offset;

  DEVICE Query query(int offset) const {
    offset = min(offset, last_offset);
    return {first.sequence, first.head, first.index + offset, first.row + offset};
  }

  // A tile that two ranges cover between them counts as partial.
  DEVICE Tiles by_ranges(int first_key) const {
    Tiles own{};
#pragma unroll 1
    for (int number = 0; number < sparse.ranges.count; number++) {
      const Tiles tiles = tiles_of(sparse.ranges.at(query(lane_index() / 2), number), first_key);
      own.seen |= tiles.seen, own.full |= tiles.full;
    }
    return {__reduce_or_sync(ALL_LANES, own.seen), __reduce_and_sync(ALL_LANES, own.full)};
  }

  // The queries lie in at most two rows of blocks, so half the lanes take the first query and half the last.
  DEVICE Tiles by_blocks(int first_key) const {
    const Query own = query(lane_index() < WORD_TILES ? 0 : last_offset);
    const int key = first_key + lane_index() % WORD_TILES * TILE_KEYS;
    bool seen = false, full = true;
#pragma unroll
    for (int ahead = 0; ahead < TILE_KEYS + BLOCK_MULTIPLE - 1; ahead += BLOCK_MULTIPLE) {
      const BlockState state = sparse.blocks.at(own, sparse.blocks.keys.divide(key + min(ahead, TILE_KEYS - 1)));
      seen |= state != BlockState::hidden;
      full &= state == BlockState::full || (!MASK_MOD && state == BlockState::partial);
    }
    const u32 any = __ballot_sync(ALL_LANES, seen), all = __ballot_sync(ALL_LANES, full);
    return {any | any >> WORD_TILES, all & all >> WORD_TILES};
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void headlong_tile_map(const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const Batch& batch = arguments.problem.batch;
  const Mask& mask = arguments.problem.mask;
  const TileMap& map = arguments.elementwise.map;
  const int row = blockIdx.x % arguments.rows, head = blockIdx.x / arguments.rows;
  const int index =
      PACKED ? last_that(0, batch.sequences, [&](int each) { return map.first_row<GROUP>(batch, each) <= row; })
      : map.sequence_rows == 0 ? 0
                               : row / map.sequence_rows;
  const Sequence sequence = batch.sequence<PACKED>(index);

  // Where the groups and tiles start, and the queries and keys that they cover.
  Span queries{0, sequence.queries}, keys{mask.first_live_key(sequence), mask.end_live_key(sequence)};
  int origin = first_group_start(sequence);
  if constexpr (BACKWARD) {
    const Live live = mask.live(sequence);
    if (live.queries == 0) return;
    origin = live.query_row - sequence.first_query;
    queries = {origin, origin + live.queries};
    keys = {live.key_row - sequence.first_key, live.key_row - sequence.first_key + live.keys};
  }
  const int group = row - map.first_row<GROUP>(batch, index);
  if (group < 0 || group >= divide_up(queries.end - origin, GROUP)) return;
  const Span own{max(origin + group * GROUP, queries.start), min(origin + (group + 1) * GROUP, queries.end)};
  const Span any = mask.keys_of_any<DRAFTS>(sequence, own), all = mask.keys_of_all<DRAFTS>(sequence, own);

  // The backward kernel writes a tile's gradient at its last visit, so it visits a diagonal that meets every tile.
  Span diagonal{};
  if constexpr (BACKWARD) {
    const i64 width = keys.end - keys.start, height = queries.end - origin;
    diagonal = {keys.start + int((own.start - origin) * width / height),
                keys.start + int(((own.end - origin) * width - 1) / height) + 1};
  }

#pragma unroll 1
  for (int word = threadIdx.x / 32; word * WORD_TILES * TILE_KEYS < keys.end - keys.start; word += blockDim.x / 32) {
    const int first_key = keys.start + word * WORD_TILES * TILE_KEYS;
    const u32 candidates = tiles_of(any, first_key).seen;
    Tiles tiles{tiles_of(diagonal, first_key).seen, tiles_of(all, first_key).full};
#pragma unroll 1
    for (int query = own.start; candidates != 0 && query < own.end; query += 16) {
      const Band band(arguments.elementwise, {index, head, query, sequence.first_query + query},
                      min(own.end - query, 16));
      // A tile that is known to be both seen and partial needs no more tests.
      const Tiles found = band.find(first_key, keys.end, candidates & (~tiles.seen | tiles.full));
      tiles.seen |= found.seen, tiles.full &= found.full;
    }
    if (lane_index() == 0) map.at(head, row, word) = tiles.seen | ~tiles.full << WORD_TILES;
  }
}
