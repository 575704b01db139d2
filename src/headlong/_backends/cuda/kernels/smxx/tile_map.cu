// Fills the map of attention/tile_map.cuh, for groups of GROUP queries and tiles of TILE_KEYS. A CTA takes one row.
//
// Windows, ranges and blocks settle most tiles with no look at their keys, a word for each warp at a time. Then the
// element test settles the others, a tile for each warp.
#include "attention/elementwise.cuh"
#include "attention/scheduler.cuh"

struct Arguments {
  Problem problem;
  Elementwise elementwise;
  int rows;  // of one head
};

constexpr int WARPS = THREADS / 32, WORD_KEYS = WORD_TILES * TILE_KEYS;
static_assert(WORD_TILES % WARPS == 0);

// Bits for the tiles of one word.
struct Tiles {
  u32 seen, full;

  DEVICE void intersect(Tiles other) { seen &= other.seen, full &= other.full; }
};

// The tiles that meet a span of keys, and those that lie inside it. `first_key` is that of the word.
DEVICE Tiles tiles_of(Span span, int first_key) {
  const u32 start = clamp(span.start - first_key, 0, WORD_KEYS), end = clamp(span.end - first_key, 0, WORD_KEYS);
  if (start >= end) return {};
  return {low_bits(divide_up(end, TILE_KEYS)) & ~low_bits(start / TILE_KEYS),
          low_bits(end / TILE_KEYS) & ~low_bits(divide_up(start, TILE_KEYS))};
}

// A whole warp calls the functions of one row.
struct Row {
  const Mask& mask;
  const Elementwise& elementwise;
  const Sequence& sequence;
  int index, head, row;
  int origin;     // the group's first query, which may not exist
  Span own;       // its queries that do
  Span keys;      // that the tiles cover
  Span diagonal;  // keys whose tiles count as seen

  const Sparse& sparse = elementwise.sparse;
  const TileMap& map = elementwise.map;

  DEVICE Tiles find_without_tests(int word) const {
    const int first_key = keys.start + word * WORD_KEYS;
    Tiles tiles{tiles_of(mask.keys_of_any<DRAFTS>(sequence, own), first_key).seen,
                DENSE_MASK ? 0 : tiles_of(mask.keys_of_all<DRAFTS>(sequence, own), first_key).full};
    if constexpr (RANGES) tiles.intersect(by_ranges(first_key));
    if constexpr (BLOCKS) tiles.intersect(by_blocks(first_key));
    tiles.seen |= tiles_of(diagonal, first_key).seen;
    return tiles;
  }

  DEVICE void test(int tile, int slot) const {
    const int key = keys.start + tile * TILE_KEYS;
    const u32 own_count = BACKWARD ? test_transposed(key, slot) : test_rows(key, slot);
    const u32 count = __reduce_add_sync(ALL_LANES, own_count), bit = 1u << tile % WORD_TILES;
    const bool hidden = count == 0 && !(tiles_of(diagonal, key).seen & 1);
    const bool full = count == GROUP * TILE_KEYS && !DRAFTS;
    if (lane_index() == 0 && (hidden || full)) {
      atomicAnd(&map.at(head, row, tile / WORD_TILES).states, ~(hidden ? bit : bit << WORD_TILES));
    }
  }

 private:
  // The nearest query stands in for one that does not exist.
  DEVICE Query query(int number) const {
    number = clamp(number, own.start, own.end - 1);
    return {index, head, number, sequence.first_query + number};
  }

  // A draft's window follows its branch, and is left to the mask policy.
  DEVICE Span window(int number) const {
    return DRAFTS ? keys : mask.keys_of_any<false>(sequence, {number, number + 1});
  }

  // A tile that two ranges cover between them needs a test.
  DEVICE Tiles by_ranges(int first_key) const {
    Tiles all{0, ~0u};
#pragma unroll
    for (int offset = 0; offset < GROUP; offset += 32) {
      Tiles one{};
#pragma unroll 1
      for (int number = 0; number < sparse.ranges.count; number++) {
        const Tiles tiles = tiles_of(sparse.ranges.at(query(own.start + offset + lane_index()), number), first_key);
        one.seen |= tiles.seen, one.full |= tiles.full;
      }
      all.seen |= one.seen, all.full &= one.full;
    }
    return {__reduce_or_sync(ALL_LANES, all.seen), __reduce_and_sync(ALL_LANES, all.full)};
  }

  // A lane looks at one tile, for one of two queries at a time. Steps of the smallest block miss none.
  DEVICE Tiles by_blocks(int first_key) const {
    const int key = first_key + lane_index() % WORD_TILES * TILE_KEYS;
    bool seen = false, full = true;
#pragma unroll
    for (int down = 0; down < GROUP + BLOCK_MULTIPLE - 1; down += 2 * BLOCK_MULTIPLE) {
      const Query one = query(own.start + down + lane_index() / WORD_TILES * BLOCK_MULTIPLE);
#pragma unroll
      for (int ahead = 0; ahead < TILE_KEYS + BLOCK_MULTIPLE - 1; ahead += BLOCK_MULTIPLE) {
        const BlockState state = sparse.blocks.at(one, sparse.blocks.keys.divide(key + min(ahead, TILE_KEYS - 1)));
        seen |= state != BlockState::hidden;
        full &= state == BlockState::full || (!MASK_MOD && state == BlockState::partial);
      }
    }
    const u32 any = __ballot_sync(ALL_LANES, seen), all = __ballot_sync(ALL_LANES, full);
    return {any | any >> WORD_TILES, all & all >> WORD_TILES};
  }

  // These two keep the results if there is such a slot, and return the lane's count of visible scores.
  DEVICE u32 test_rows(int key, int slot) const {
    TileTest<TILE_KEYS> test;
    const Query one = query(origin + 8 * test.own_half() + lane_index() / 4);
    const Span span = window(one.index);
    test.run(sparse, elementwise.captured, one, key, {span.start, min(span.end, key + TILE_KEYS)});
    if (slot < map.slots) {
      u32* results = map.slot<FORWARD_SLOT_WORDS>(head, row, slot) + lane_index();
      results[0] = test.rows[0], results[32] = test.rows[1];
    }
    return __popc(test.rows[0]) + __popc(test.rows[1]);
  }

  DEVICE u32 test_transposed(int first_key, int slot) const {
    using Test = TransposedTileTest<GROUP>;
    u32 count = 0;
#pragma unroll 1
    for (int warp = 0; warp < BACKWARD_THREADS / 32; warp++) {
      Test test;
      const int key = first_key + 16 * warp;
      test.run(sparse, elementwise.captured, query(origin), own.end - origin, key,
               [&](int offset) { return window(origin + offset).bits_from(key); });
      u32* results = map.slot<Test::WORDS * BACKWARD_THREADS>(head, row, slot) + 32 * warp + lane_index();
#pragma unroll
      for (int word = 0; word < Test::WORDS; word++) {
        if (slot < map.slots) results[word * BACKWARD_THREADS] = test.words[word];
        count += __popc(test.words[word]);
      }
    }
    return count;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, BACKWARD ? 1 : 3) void headlong_tile_map(
    const __grid_constant__ Arguments arguments) {
  __shared__ u32 slots_taken;
  pdl_wait();
  const Batch& batch = arguments.problem.batch;
  const Mask& mask = arguments.problem.mask;
  const TileMap& map = arguments.elementwise.map;
  const int row = blockIdx.x % arguments.rows, head = blockIdx.x / arguments.rows, warp = threadIdx.x / 32;
  // One thread reads the lengths, so that all agree on them even if they change under the launch.
  __shared__ Sequence shared_sequence;
  __shared__ int2 place;  // the sequence, and its group
  if (warp == 0) {
    const int index =
        PACKED ? last_that(0, batch.sequences, [&](int each) { return map.first_row<GROUP>(batch, each) <= row; })
        : map.sequence_rows == 0 ? 0
                                 : row / map.sequence_rows;
    const Sequence found = batch.sequence<PACKED>(index);
    if (threadIdx.x == 0)
      slots_taken = 0, shared_sequence = found, place = {index, row - map.first_row<GROUP>(batch, index)};
  }
  __syncthreads();
  const Sequence sequence = shared_sequence;
  const auto [index, group] = place;

  // Where the groups and tiles start, and the queries and keys that they cover.
  Span queries{0, sequence.queries}, keys{mask.first_live_key(sequence), mask.end_live_key(sequence)};
  int first = first_group_start(sequence);
  if constexpr (BACKWARD) {
    const Live live = mask.live(sequence);
    if (live.queries == 0) return;
    first = live.query_row - sequence.first_query;
    queries = {first, first + live.queries};
    keys = {live.key_row - sequence.first_key, live.key_row - sequence.first_key + live.keys};
  }
  if (group < 0 || group >= divide_up(queries.end - first, GROUP)) return;
  const int origin = first + group * GROUP, words = divide_up(max(keys.end - keys.start, 0), WORD_KEYS);
  const Span own{max(origin, queries.start), min(origin + GROUP, queries.end)};

  // The backward kernel writes a tile's gradient at its last visit, so it visits a diagonal that meets every tile.
  Span diagonal{};
  if constexpr (BACKWARD) {
    const i64 width = keys.end - keys.start, height = queries.end - first;
    diagonal = {keys.start + int((own.start - first) * width / height),
                keys.start + int(((own.end - first) * width - 1) / height) + 1};
  }
  const Row own_row{mask, arguments.elementwise, sequence, index, head, row, origin, own, keys, diagonal};

#pragma unroll 1
  for (int word = warp; word < words; word += WARPS) {
    const Tiles tiles = own_row.find_without_tests(word);
    if (lane_index() != 0) continue;
    const u32 doubtful = tiles.seen & ~tiles.full;
    const u32 first_slot = min(atomicAdd(&slots_taken, __popc(doubtful)), map.slots);
    map.at(head, row, word) = {tiles.seen | ~tiles.full << WORD_TILES, doubtful | first_slot << WORD_TILES};
  }
  __syncthreads();

  // Neighbouring tiles go to different warps.
  const u32 own_tiles = low_bits(WORD_TILES) / low_bits(WARPS) << warp;
#pragma unroll 1
  for (int first_word = 0; first_word < words; first_word += 32) {
    const u32 tests = first_word + lane_index() < words ? map.at(head, row, first_word + lane_index()).tests : 0;
#pragma unroll 1
    for (u32 lanes = __ballot_sync(ALL_LANES, tests & own_tiles); lanes != 0; lanes &= lanes - 1) {
      const MapWord word{0, __shfl_sync(ALL_LANES, tests, __ffs(lanes) - 1)};
#pragma unroll 1
      for (u32 left = word.tests & own_tiles; left != 0; left &= left - 1) {
        const int tile = (first_word + __ffs(lanes) - 1) * WORD_TILES + __ffs(left) - 1;
        own_row.test(tile, word.slot(tile));
      }
    }
  }
}
