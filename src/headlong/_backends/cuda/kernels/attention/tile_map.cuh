// Which tiles a sparse mask leaves. smxx/tile_map.cu finds that once for all the heads that share a mask, and the
// kernels' schedulers turn it into a list of visits for each work tile.
//
// The map has a row for each group of a sequence's queries. A word has two bits for each of 16 KV tiles: bit t says
// that some query may see a key of tile t, and bit 16 + t that some query may not see one. So groups combine by OR.
//
// The results of the element tests are kept too, a tile in a slot, so that the heads need not each repeat them. A row
// has only so many slots, which keeps the memory linear in length. The kernels test any further tiles themselves.
#pragma once
#include "constants.cuh"
#include "attention/mask.cuh"

constexpr int WORD_TILES = 16;

struct alignas(8) MapWord {
  u32 states;
  u32 tests;  // a bit for each tile that needed one, under the slot of the first of those

  DEVICE bool is_tested(u32 tile) const { return tests >> tile % WORD_TILES & 1; }
  DEVICE int slot(u32 tile) const { return (tests >> WORD_TILES) + __popc(tests & low_bits(tile % WORD_TILES)); }
};

struct TileMap {
  MapWord* words;
  i64 head_stride, row_stride, word_stride;  // the first is 0 if the heads share a mask
  int sequence_rows;                         // of a dense sequence, or 0 if all share theirs
  u32* lists;                                // [CTAs, slots, list_size]
  int list_size;
  u32* results;          // [heads, rows, slots, ...]
  int head_rows, slots;  // the first is 0 if the heads share a mask

  // Every earlier packed sequence counts as padded by a group less one query.
  template <int GROUP>
  DEVICE int first_row(const Batch& batch, int sequence) const {
    return PACKED ? (batch.packed_start(sequence) + sequence * (GROUP - 1)) / GROUP : sequence * sequence_rows;
  }

  DEVICE MapWord& at(int head, int row, int word) const {
    return words[head * head_stride + row * row_stride + word * word_stride];
  }

  template <int SLOT_WORDS>
  DEVICE u32* slot(int head, int row, int number) const {
    return results + ((static_cast<i64>(head) * head_rows + row) * slots + number) * SLOT_WORDS;
  }

  // For the CTA's number'th list. It is written before its work tile has a stage, so there is one slot more than those.
  template <int WORK_STAGES>
  DEVICE u32* list(u32 number) const {
    return lists + static_cast<i64>(blockIdx.x * (WORK_STAGES + 1) + number % (WORK_STAGES + 1)) * list_size;
  }
};

// An entry of a list: a tile's number, above a bit for each consumer to which it is partial. The scheduler's warp
// writes it, and the barrier that publishes the work tile orders that before the other warps' loads.
struct Visit {
  static constexpr int FLAGS = 3;

  u32 entry;

  static DEVICE Visit load(const u32* from) {
    u32 entry;
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(entry) : "l"(from));
    return {entry};
  }

  DEVICE int tile() const { return entry >> FLAGS; }
  DEVICE bool is_partial(int consumer = 0) const { return entry >> consumer & 1; }
};

// Appends the entries of the lanes that are `listed`, in their order. Returns those lanes. A whole warp calls it.
DEVICE u32 append_visits(u32* list, int& count, bool listed, int tile, u32 flags) {
  const u32 lanes = __ballot_sync(ALL_LANES, listed);
  if (listed) list[count + __popc(lanes & low_bits(lane_index()))] = tile << Visit::FLAGS | flags;
  count += __popc(lanes);
  return lanes;
}

// ---- The forward kernels. Groups end at a sequence's last query, as Q tiles do, and tiles start at its first live
// key. A slot has four words of a `TileTest` for each query.

constexpr int FORWARD_GROUP = 16, FORWARD_SLOT_WORDS = 4 * FORWARD_GROUP;

DEVICE int first_group_start(const Sequence& sequence) { return -(-sequence.queries & FORWARD_GROUP - 1); }

// `KvTiles` of which only some are visited. Splits and segments cut the list, and `keys_left` counts visits.
template <int TILE>
struct ListedKvTiles : KvTiles<TILE> {
  int start;                // of these visits in the list
  int map_row, map_offset;  // of the first token, and its place in that group
  const u32* list;

  DEVICE Visit visit(int number) const { return Visit::load(list + start + number); }
  DEVICE int tile_of(int number) const { return visit(number).tile(); }

  DEVICE void keep_split(u32 split, u32 splits) {
    start = this->count * split / splits;
    this->count = this->count * (split + 1) / splits - start;
  }

  DEVICE void keep_first(int max_tiles) {
    this->keys_left = max(this->count - max_tiles, 0);
    this->count -= this->keys_left;
  }

  DEVICE void take_rest() {
    start += this->count;
    this->count = this->keys_left;
    this->resumed = true;
  }
};

// What one consumer sees of those.
struct alignas(16) ListedVisits {
  int last, first;  // of the visits; with none, `last` is -1 and `first` is 0
  int end_key;      // of those that its windows hold, from tile 0 on
  int all_partial;

  DEVICE ListedVisits uniform() const {
    return {warp_uniform(last), warp_uniform(first), warp_uniform(end_key), false};
  }
  DEVICE void make_all_partial() { all_partial = true; }
};

// ---- The backward kernel. Groups are its Q tiles, and both they and the KV tiles start where `Live` does.
// A slot has each word of a `TransposedTileTest` for all the consumers' threads.

constexpr int BACKWARD_THREADS = 256;

// `QTiles` of which only some visit a KV tile.
template <int TILE>
struct ListedQTiles {
  const u32* list;

  DEVICE Visit visit(int number) const { return Visit::load(list + number); }
  DEVICE void skip(int visits) { list += visits; }
};

// Lists the Q tiles, of `rows` from `first_row` on, that visit a KV tile, and counts them. A whole warp calls it.
DEVICE int list_q_tiles(const TileMap& map, int head, int first_row, int rows, int kv_tile, u32* list) {
  constexpr int AHEAD = 4;  // loads in flight
  int count = 0;
#pragma unroll 1
  for (int top = rows - 1; top >= 0; top -= 32 * AHEAD) {
    u32 bits[AHEAD];
#pragma unroll
    for (int ahead = 0; ahead < AHEAD; ahead++) {
      const int row = top - 32 * ahead - lane_index();
      bits[ahead] = row >= 0 ? map.at(head, first_row + row, kv_tile / WORD_TILES).states >> kv_tile % WORD_TILES : 0;
    }
#pragma unroll
    for (int ahead = 0; ahead < AHEAD; ahead++) {
      append_visits(list, count, bits[ahead] & 1, top - 32 * ahead - lane_index(), bits[ahead] >> WORD_TILES & 1);
    }
  }
  __syncwarp();
  return count;
}

// Of the `kv_tiles` in all, how many that a row's queries visit come before `kv_tile`, and how many there are.
DEVICE int2 count_kv_tiles(const TileMap& map, int head, int row, int kv_tile, int kv_tiles) {
  int2 counts{};
#pragma unroll 4
  for (int word = 0; word * WORD_TILES < kv_tiles; word++) {
    const u32 visited = map.at(head, row, word).states & low_bits(WORD_TILES);
    counts.x += __popc(visited & low_bits(kv_tile - word * WORD_TILES));
    counts.y += __popc(visited);
  }
  return counts;
}
