// The element test of the masks under which a query's keys are not one range: `key_ranges`, a BlockMask and a dense
// mask. A lane tests one query against a run of keys, and gets a bit for each.
#pragma once
#include "constants.cuh"
#include "attention/functions.cuh"
#include "attention/mask.cuh"

// One head of one token, which must exist.
struct Query {
  int sequence, head;
  int index;  // in its sequence
  int row;    // in q

  DEVICE Query after(int tokens) const { return {sequence, head, index + tokens, row + tokens}; }
};

// Broadcasts to [batch, heads, queries, keys]. Strides count bytes.
struct ScoreTensor {
  const char* data;
  i64 batch_stride, head_stride, query_stride, key_stride;

  DEVICE const char* at(const Query& query, int key) const {
    return data + u32(query.sequence) * batch_stride + u32(query.head) * head_stride + u32(query.index) * query_stride +
           u32(key) * key_stride;
  }
};

// [batch, rows, count, 2]. A packed tensor has a batch stride of 0. Strides count bytes.
struct Ranges {
  IndexTable sides;  // of the very first range
  i64 batch_stride, row_stride, range_stride;
  int count;

  DEVICE Span at(const Query& query, int number) const {
    const i64 offset = u32(query.sequence) * batch_stride + u32(query.row) * row_stride + number * range_stride;
    const IndexTable own{sides.data + offset, sides.stride, sides.is_int64};
    return {clamp(own[0], 0, MAX_LENGTH), clamp(own[1], 0, MAX_LENGTH)};
  }
};

enum class BlockState : char { hidden, partial, full };  // as in _core/flex.py

// What smxx/block_states.cu makes of a BlockMask: [batch, heads, rows, columns].
struct BlockStates {
  BlockState* data;
  i64 batch_stride, head_stride;
  int columns;
  Divisor queries, keys;  // in a block

  DEVICE BlockState at(const Query& query, int column) const {
    const i64 row = static_cast<i64>(queries.divide(query.index)) * columns;
    return data[u32(query.sequence) * batch_stride + u32(query.head) * head_stride + row + min(column, columns - 1)];
  }
};

struct Sparse {
  Ranges ranges;
  BlockStates blocks;
  ScoreTensor dense;
  int key_rows;  // of the dense mask and the bias

  // Which of the COUNT keys from `key` on the query sees, of those that are set in `seen`. A whole warp calls it.
  template <int COUNT>
  DEVICE u32 test(const Query& query, int key, u32 seen, const Captured& captured) const {
    static_assert(COUNT == 16 || COUNT == 32);
    seen &= low_bits(COUNT);
    if constexpr (RANGES) {
      u32 any = 0;
#pragma unroll 1
      for (int number = 0; number < ranges.count; number++) any |= ranges.at(query, number).bits_from(key);
      seen &= any;
    }
    if constexpr (DENSE_MASK) seen &= dense_bits(query, key) | (COUNT == 32 ? dense_bits(query, key + 16) << 16 : 0);
    if constexpr (BLOCKS) {
      const int column = blocks.keys.divide(key);
      const BlockState first = blocks.at(query, column), second = blocks.at(query, column + 1);
      const u32 in_first = low_bits((column + 1) * blocks.keys.value - key);
      const auto in_state = [&](BlockState state) {
        return (first == state ? in_first : 0) | (second == state ? ~in_first : 0);
      };
      u32 partial = seen & in_state(BlockState::partial);
      if (MASK_MOD && __any_sync(ALL_LANES, partial != 0)) {
        u32 kept = 0;
#pragma unroll(MASK_MOD_UNROLL)
        for (int bit = 0; bit < COUNT; bit++) {
          if (mask_mod(captured, query.sequence, query.head, query.index, key + bit)) kept |= 1u << bit;
        }
        partial &= kept;
      }
      seen = seen & in_state(BlockState::full) | partial;
    }
    return seen;
  }

 private:
  DEVICE u32 dense_bits(const Query& query, int key) const {
    const char* from = dense.at(query, key);
    u32 bits = 0;
    if (dense.key_stride == 1 && reinterpret_cast<u64>(from) % 16 == 0 && key + 16 <= key_rows) {
      const uint4 bytes = *reinterpret_cast<const uint4*>(from);
      // The product gathers the low bits of four bytes in its top four.
      const auto four = [](u32 word) { return __vsetne4(word, 0) * 0x10204080 >> 28; };
      return four(bytes.x) | four(bytes.y) << 4 | four(bytes.z) << 8 | four(bytes.w) << 12;
    }
#pragma unroll 4
    for (int bit = 0; bit < 16; bit++) {
      if (key + bit < key_rows && from[bit * dense.key_stride] != 0) bits |= 1u << bit;
    }
    return bits;
  }
};

// A warp's element tests, whose results lie as its scores do in a wgmma accumulator.

// Of 16 queries against a tile of KEYS, for the forward kernels.
template <int KEYS>
struct TileTest {
  static constexpr int SIDE = divide_up(KEYS, 32) * 16;

  u32 rows[2];  // a byte for each eight keys of 32: two bits from each of four such runs

  // Each of a row pair's four lanes tests one side of the tile for one of those rows, which is `own_half`. Then they
  // swap the bits of their columns. The keys outside `span` are hidden too.
  static DEVICE int own_half() { return lane_index() % 2; }
  DEVICE void run(const Sparse& sparse, const Captured& captured, const Query& query, int first_key, Span span) {
    const int key = first_key + lane_index() / 2 % 2 * SIDE;
    u32 words[2] = {sparse.test<SIDE == 16 ? 16 : 32>(query, key, span.bits_from(key), captured)};
    if constexpr (SIDE > 32) words[1] = sparse.test<SIDE - 32>(query, key + 32, span.bits_from(key + 32), captured);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      rows[half] = 0;
#pragma unroll
      for (int run = 0; run < 2 * divide_up(SIDE, 32); run++) {
        const u32 word = __shfl_sync(ALL_LANES, words[run / 2], half + run % 2 * 2, 4);
        rows[half] |= (word >> lane_index() % 4 * 2 & 0x03030303) << 2 * run;
      }
    }
  }

  DEVICE bool operator[](int index) const {
    const int side = column_offset(index) / SIDE, column = column_offset(index) % SIDE;
    return rows[row_half(index)] & 1u << column % 32 + 2 * side + column / 32 * 4;
  }
};

// Of 16 keys against a tile of QUERIES, for the backward kernel.
template <int QUERIES>
struct TransposedTileTest {
  static constexpr int WORDS = divide_up(QUERIES, 64);
  static_assert(WORDS <= 2);

  u32 words[WORDS] = {};

  // A lane tests two neighbouring queries of each 64, and eight shuffles then transpose the bits. Only `queries` exist,
  // from `first` on, and `window` gives the keys that one of them may see by its offset.
  template <class Window>
  DEVICE void run(const Sparse& sparse, const Captured& captured, const Query& first, int queries, int key,
                  const Window& window) {
#pragma unroll 1
    for (int word = WORDS - 1; word >= 0; word--) {
      u32 own = 0;
#pragma unroll 1
      for (int parity = 1; parity >= 0; parity--) {
        const int column = 64 * word + 2 * lane_index() + parity, offset = min(column, queries - 1);
        own = own << 16 | sparse.test<16>(first.after(offset), key, column < queries ? window(offset) : 0, captured);
      }
      words[WORDS - 1] = words[0];
      words[0] = 0;
#pragma unroll
      for (int group = 0; group < 8; group++) {
        const u32 pair = __shfl_sync(ALL_LANES, own, 4 * group + lane_index() % 4);
        words[0] |= (pair >> lane_index() / 4 & 0x01010101) << group;
      }
    }
  }

  DEVICE bool operator[](int index) const {
    return words[index / 32] & 1u << index % 32 / 4 + 8 * row_half(index) + 16 * (index % 2);
  }
};
