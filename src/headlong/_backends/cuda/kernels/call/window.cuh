// Which keys a query sees. This is the one place that says which keys a tile visits and which scores are masked.
#pragma once
#include "common.cuh"

// A query at position p sees the keys from p - left to p + right. Causal attention has right = 0, and an unbounded
// side is 2^30. The sums below are ordered so that they cannot overflow.
struct Window {
  int left, right;

  // The first key from `start` on that the query sees, and the end of those that it sees before `end`.
  DEVICE int first_key(int position, int start) const { return max(max(position, left) - left, start); }
  DEVICE int end_key(int position, int end) const { return min(position + 1, end - right) + right; }
};

// How many of this thread's columns of an accumulator row come before `column`.
template <int WIDTH>
DEVICE int own_columns_before(int column) {
  const int shifted = clamp(column, 0, WIDTH) + 6 - lane_index() % 4 * 2;
  return shifted / 8 * 2 + max(shifted % 8 - 6, 0);
}

// Sets one row's scores outside the columns [first, end) to -inf. Through a bit mask that costs little more than one
// instruction a score, because ptxas unpacks it into predicates seven at a time.
template <int SIZE>
DEVICE void mask_row(float (&scores)[SIZE], int half, int first, int end) {
  constexpr int WIDTH = 2 * SIZE;
  const int own_first = own_columns_before<WIDTH>(first), own_end = own_columns_before<WIDTH>(end);
  const auto low_bits = [](int count) { return __funnelshift_lc(~0u, 0u, max(count, 0)); };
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
