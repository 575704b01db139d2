// Trees of drafts, as `Mask` in _core/spec.py defines them. New tokens count from the sequence's first query.
#pragma once
#include "common.cuh"

// The new tokens that one query sees, a bit for each: its ancestors, and last itself.
struct Branch {
  static constexpr int MAX_TOKENS = 64;  // as in _core/limits.py

  u64 tokens;

  DEVICE int token() const { return 63 - __clzll(tokens); }
  DEVICE int depth() const { return __popcll(tokens) - 1; }
  DEVICE bool holds(int token) const { return token < MAX_TOKENS && tokens >> token & 1; }

  // How many positions back a key lies: one of the branch's, or an older one, whose number is negative.
  DEVICE int distance_to(int token) const {
    return token < 0 ? depth() - token : __popcll(tokens >> min(token, 63)) - 1;
  }

  // Without the ancestors that lie more than `distance` back.
  DEVICE Branch within(int distance) const {
    Branch near = *this;
#pragma unroll 1
    while (near.depth() > distance) near.tokens &= near.tokens - 1;
    return near;
  }
};

// Boolean [batch, rows, width]. A packed tensor is a batch of one.
struct DraftMask {
  const char* data;
  i64 batch_stride, row_stride, column_stride;
  int width;

  // The branch of the new token in this row. With LANES, as many neighbouring lanes share the loads.
  template <int LANES = 1>
  DEVICE Branch branch(int batch, int row, int token) const {
    token = token < width ? max(token, 0) : 0;  // a sequence with more is bad
    const char* marks = data + batch * batch_stride + row * row_stride;
    u64 tokens = 1ull << token;
#pragma unroll 4
    for (int column = lane_index() % LANES; column < token; column += LANES) {
      tokens |= static_cast<u64>(marks[column * column_stride] != 0) << column;
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) tokens |= __shfl_xor_sync(ALL_LANES, tokens, distance);
    return {tokens};
  }
};
