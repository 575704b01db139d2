// What the kernels of the sparse backward pass hand to each other. sm90/sparse_backward.py describes the pass.
#pragma once
#include "attention/softmax.cuh"
#include "constants.cuh"
#include "attention/tables.cuh"

constexpr int TILE_KEYS = 64, VALUE_DIM = 512;
constexpr int BAD_LIST = -1, NO_ROW = -1;

constexpr float P_SCALE = backward_p_scale(INPUT_FORMAT);  // the sums carry this factor

// A list for each KV head of each token, of the rows that it names. A row is `slot * kv_heads + kv_head`.
struct Lists {
  int* rows;     // [lists, tiles * TILE_KEYS]: the entries that count, with no gaps, and then NO_ROW
  int* lengths;  // [lists], or BAD_LIST
  int tiles;
  int first;  // of this launch's chunk
  int tokens, group;
  Divisor kv_heads;

  DEVICE int token(int list) const { return kv_heads.divide(list); }
  DEVICE int kv_head(int list) const { return list - token(list) * kv_heads.value; }
  DEVICE int* rows_of(int list) const { return rows + static_cast<i64>(list) * tiles * TILE_KEYS; }

  // Where the LSE, or anything like it, has a head of the list's group.
  DEVICE i64 lse_index(int list, int head) const {
    return static_cast<i64>(kv_head(list) * group + head) * tokens + token(list);
  }

  // The coordinates in q, or anything like it, of the list's heads from `head` on.
  DEVICE int4 box(int list, int head) const { return make_int4(head, kv_head(list), token(list), 0); }
};

// A chunk's Pᵀ and dSᵀ, rounded, as the registers of a warpgroup's A operands: an accumulator of one kernel becomes an
// operand of the next with no pass through shared memory. A step is a tile's keys by 16 heads.
struct Weights {
  uint4* data;  // [lists, tiles, P or dS, steps, 128 threads]
  int steps;

  enum Kind { p, ds };

  DEVICE uint4* at(const Lists& lists, int list, int tile, Kind kind, int step) const {
    const i64 tiles_before = static_cast<i64>(list - lists.first) * lists.tiles + tile;
    return data + ((2 * tiles_before + kind) * steps + step) * 128 + threadIdx.x % 128;
  }
};
