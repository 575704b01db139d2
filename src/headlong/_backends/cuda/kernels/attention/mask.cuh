// The mask policy: which tiles each kernel visits, which of those are partial, the element test for the partial ones,
// and the order in which KV tiles add to a tile of dQ. The kernels number their visits, and leave the fields of
// these lists to it. This file has the windows, under which a query's keys are one range. For other masks, sparse.cuh
// has the element test and tile_map.cuh the lists.
#pragma once
#include "attention/drafts.cuh"
#include "attention/sequences.cuh"

// Of keys, queries or tiles. It may be empty, or inverted.
struct Span {
  int start, end;

  // Bit i says whether it holds `first + i`.
  DEVICE u32 bits_from(int first) const { return low_bits(end - first) & ~low_bits(start - first); }
};

// The tiles, or in the decode kernel the keys, that need no masking for a group of queries.
struct FullRun {
  int start, end;

  DEVICE bool is_partial(int first, int count = 1) const { return first < start || first + count > end; }
  DEVICE void make_all_partial(int end_of_all) { start = end_of_all; }
};

// The KV tiles that a Q tile visits, or a segment of those: see attention/promotion.cuh. They are numbered from 0.
template <int TILE>
struct KvTiles {
  int count;
  int keys;       // in all of them
  int first_row;  // in k and v
  int position;   // of the first query, counted from the first of these keys
  int keys_left;  // for later segments
  int resumed;    // whether there were earlier ones

  DEVICE int tile_of(int visit) const { return visit; }
  DEVICE int row_of(int tile) const { return first_row + tile * TILE; }
  DEVICE int keys_of(int tile) const { return min(keys - tile * TILE, TILE); }
  DEVICE int distance_of(int tile) const { return position - tile * TILE; }  // from its first key to the first query
  DEVICE bool is_last_segment() const { return keys_left == 0; }
  DEVICE int is_one_of_many() const { return resumed | keys_left; }

  // How many, from number 0 on, lie wholly in these rows.
  DEVICE int count_within(int start, int rows) const {
    const int room = first_row < start ? 0 : max(start + rows - first_row, 0);
    return room >= keys ? count : room / TILE;
  }

  // Keeps one of `splits` nearly equal runs of whole tiles. `keep_first` follows.
  DEVICE void keep_split(u32 split, u32 splits) {
    const u32 all = divide_up(keys, TILE);
    const int start = all * split / splits * TILE, end = all * (split + 1) / splits * TILE;
    first_row += start;
    position -= start;
    keys = min(keys, end) - start;
  }

  // Likewise for these tiles, as far as there are any.
  DEVICE void keep_tiles(int first, int end) {
    const int start = min(first * TILE, keys);
    first_row += start;
    position -= start;
    keys = min(keys, end * TILE) - start;
  }

  DEVICE void keep_first(int max_tiles) {
    keys_left = max(keys - max_tiles * TILE, 0);
    keys -= keys_left;
    count = divide_up(keys, TILE);
  }

  DEVICE void take_rest() {
    first_row += keys;
    position -= keys;
    keys = keys_left;
    resumed = true;
  }
};

// What some of a Q tile's rows see of its `KvTiles`.
struct alignas(16) Visits {
  int last, last_keys;  // the last tile that they see, or -1, and how many of its keys they need
  FullRun full;

  static constexpr int first = 0;

  DEVICE void make_all_partial() { full.make_all_partial(last + 1); }
  DEVICE Visits uniform() const {
    return {warp_uniform(last), warp_uniform(last_keys), {warp_uniform(full.start), warp_uniform(full.end)}};
  }
};

// The rows of a sequence that the backward pass reads, cut into tiles from the first on. Each such tile is visited at
// least once. The other rows may hold anything, and sm90/backward_preprocess.cu writes their gradients.
struct Live {
  int query_row = 0, queries = 0;  // in q; with no queries there are no keys either
  int key_row = 0, keys = 0;       // in k and v
  int position = 0;                // of the first of these queries, counted from the first of these keys
};

// The Q tiles that visit a KV tile, last first, which puts the lower KV tiles ahead at every tile of dQ.
template <int TILE>
struct QTiles {
  int last;

  DEVICE int first_query(int visit) const { return (last - visit) * TILE; }  // among the live ones
  DEVICE void skip(int visits) { last -= visits; }
};

// A KV tile's rank among those that add to one tile of dQ, in the order of their numbers.
struct Contribution {
  int before;
  bool last;
};

// A query at position p sees the keys from p - left to p + right. Causal attention has right = 0, and an unbounded
// side is 2^30. The sums below are ordered so that they cannot overflow.
struct Mask {
  int left, right;

  // The keys before `end` that a query at this position sees. There may be none, but the span is not far from 0.
  DEVICE Span keys_of(int position, int end) const { return {first_key(position, 0), max(end_key(position, end), 0)}; }

  // The keys that any of these queries may see, and those that all of them do.
  template <bool TREE>
  DEVICE Span keys_of_any(const Sequence& sequence, Span queries) const {
    return {first_key(sequence.query_offset + (TREE ? 0 : queries.start), sequence.key_start),
            max(end_key(sequence.query_offset + queries.end - 1, sequence.key_end), 0)};
  }
  template <bool TREE>
  DEVICE Span keys_of_all(const Sequence& sequence, Span queries) const {
    return {first_key(sequence.query_offset + queries.end - 1, sequence.key_start),
            max(end_key(sequence.query_offset + (TREE ? -1 : queries.start), sequence.key_end), 0)};
  }

  // ---- The forward kernels. Tokens count from the Q tile's first.

  // The keys start exactly where the first token's window does, so nothing before it is read. `keep_first` follows.
  // In a TREE of drafts, any token may sit where the sequence's first does.
  template <bool TREE, int TILE>
  DEVICE void list(const Sequence& sequence, int first_token, int tokens, KvTiles<TILE>& tiles) const {
    const int first = sequence.query_offset + first_token;
    const int start = min(first_key(TREE ? sequence.query_offset : first, sequence.key_start), sequence.key_end);
    tiles.keys = max(end_key(first + tokens - 1, sequence.key_end) - start, 0);
    tiles.resumed = false;
    tiles.first_row = sequence.first_key + start;
    tiles.position = first - start;
  }

  // There may be no tokens, with `first_token` past `last_token`.
  template <bool TREE, int TILE>
  DEVICE Visits visits(const KvTiles<TILE>& tiles, int first_token, int last_token) const {
    const int first = tiles.position + first_token, last = tiles.position + last_token;
    const int end = first > last ? 0 : max(end_key(last, tiles.keys), 0), last_tile = divide_up(end, TILE) - 1;
    const int seen_by_all = end_key(TREE ? first - Branch::MAX_TOKENS : first, tiles.keys);
    return {last_tile, end - last_tile * TILE, {divide_up(first_key(last, 0), TILE), seen_by_all / TILE}};
  }

  // Sets the hidden scores in one of a thread's two accumulator rows to -inf.
  template <int SIZE, int TILE>
  DEVICE void apply(float (&scores)[SIZE], int half, const KvTiles<TILE>& tiles, int tile, int token) const {
    const int column = tile * TILE, position = tiles.position + token;
    keep_columns(scores, half, first_key(position, 0) - column, end_key(position, tiles.keys) - column);
  }

  // Likewise for a draft. What the window of its position leaves of the keys up to its own, its branch thins out.
  template <int SIZE, int TILE>
  DEVICE void apply(float (&scores)[SIZE], int half, const KvTiles<TILE>& tiles, int tile, int token,
                    Branch branch) const {
    const int column = tile * TILE, own = tiles.position + token, first_new = own - branch.token();
    keep_columns(scores, half, first_key(first_new + branch.depth(), 0) - column, end_key(own, tiles.keys) - column);
    const u64 hidden = ~branch.within(left).tokens;
#pragma unroll
    for (int word = 0; word < 2 * SIZE; word += 32) {
      const int first = column + word + lane_index() % 4 * 2 - first_new;  // the new token in bit 0
      const u32 bits = first <= -32 || first >= Branch::MAX_TOKENS ? 0 : first < 0 ? hidden << -first : hidden >> first;
#pragma unroll
      for (int index = word / 2; index < word / 2 + 16 && index < SIZE; index++) {
        if (row_half(index) == half && bits & 1u << column_offset(index) - word) scores[index] = -infinity();
      }
    }
  }

  // ---- The decode kernel. Keys count from the sequence's first.

  // No query of the sequence sees a key outside these.
  DEVICE int first_live_key(const Sequence& sequence) const {
    return min(first_key(sequence.query_offset, sequence.key_start), sequence.key_end);
  }
  DEVICE int end_live_key(const Sequence& sequence) const {
    return end_key(sequence.query_offset + sequence.queries - 1, sequence.key_end);
  }

  // Among the live keys before `end`.
  template <bool TREE>
  DEVICE FullRun full_keys(const Sequence& sequence, int end) const {
    return {first_key(sequence.query_offset + sequence.queries - 1, 0), end_key(sequence.query_offset - TREE, end)};
  }
  DEVICE bool hides(int position, int key, int end) const {
    return key < first_key(position, 0) || key >= end_key(position, end);
  }

  DEVICE bool hides(Branch branch, int first_new, int key, int end) const {
    const int token = key - first_new;
    return key >= end || (token >= 0 && !branch.holds(token)) || branch.distance_to(token) > left;
  }

  // ---- The backward kernel. Queries and keys count from the first live ones.

  DEVICE Live live(const Sequence& sequence) const {
    Live found;
    if (sequence.key_start >= sequence.key_end) return found;
    const int offset = sequence.query_offset;
    const int first = transposed().first_key(sequence.key_start - offset, 0);
    const int end = transposed().end_key(sequence.key_end - 1 - offset, sequence.queries);
    if (first >= end) return found;
    const int start = first_key(offset + first, sequence.key_start);
    return {sequence.first_query + first, end - first, sequence.first_key + start,
            end_key(offset + end - 1, sequence.key_end) - start, offset + first - start};
  }

  // Lists the Q tiles that see any of the keys, and counts them.
  template <int TILE>
  DEVICE u32 list(const Live& live, int key, int keys, QTiles<TILE>& tiles) const {
    const int first = key - live.position;
    const u32 end = divide_up(transposed().end_key(first + keys - 1, live.queries), TILE);
    tiles.last = end - 1;
    return end - transposed().first_key(first, 0) / TILE;
  }

  DEVICE bool sees_all(const Live& live, int query, int queries, int key, int keys) const {
    const int position = live.position + query;
    return first_key(position + queries - 1, 0) <= key && end_key(position, live.keys) >= key + keys;
  }

  // The semaphore of these queries' dQ waits for exactly the tiles that this counts.
  template <int TILE>
  DEVICE Contribution contribution(const Live& live, int query, int queries, int kv_tile) const {
    const int position = live.position + query;
    return {kv_tile - first_key(position, 0) / TILE,
            end_key(position + queries - 1, live.keys) <= kv_tile * TILE + TILE};
  }

  // `apply` for a row that is a key. The query in column `diagonal` sits at its position.
  template <int SIZE>
  DEVICE void apply_transposed(float (&scores)[SIZE], int half, int diagonal, bool exists) const {
    keep_columns(scores, half, transposed().first_key(diagonal, 0),
                 exists ? transposed().end_key(diagonal, 2 * SIZE) : 0);
  }

 private:
  // The first key from `start` on that the query sees, and the end of those that it sees before `end`.
  DEVICE int first_key(int position, int start) const { return max(max(position, left) - left, start); }
  DEVICE int end_key(int position, int end) const { return min(position + 1, end - right) + right; }

  // The same window from a key's side: it gives the queries that see a key, from the key's position among the queries.
  DEVICE Mask transposed() const { return {right, left}; }

  // How many of this thread's columns of an accumulator row come before `column`.
  template <int WIDTH>
  static DEVICE int own_columns_before(int column) {
    const int shifted = clamp(column, 0, WIDTH) + 6 - lane_index() % 4 * 2;
    return shifted / 8 * 2 + max(shifted % 8 - 6, 0);
  }

  // Sets one row's scores outside the columns [first, end) to -inf. Through a bit mask that costs little more than one
  // instruction a score, because ptxas unpacks it into predicates seven at a time.
  template <int SIZE>
  static DEVICE void keep_columns(float (&scores)[SIZE], int half, int first, int end) {
    constexpr int WIDTH = 2 * SIZE;
    const int own_first = own_columns_before<WIDTH>(first), own_end = own_columns_before<WIDTH>(end);
#pragma unroll
    for (int word = 0; word < WIDTH / 4; word += 32) {
      const u32 seen = low_bits(own_end - word) & ~low_bits(own_first - word);
#pragma unroll
      for (int bit = 0; bit < 32; bit++) {
        const int own = word + bit;
        if (own < WIDTH / 4 && !(seen & 1u << bit)) scores[own / 2 * 4 + half * 2 + own % 2] = -infinity();
      }
    }
  }
};
