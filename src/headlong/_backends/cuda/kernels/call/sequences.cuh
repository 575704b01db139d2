// Where each sequence of a dense or packed batch lies, read from the device and made safe to follow.
#pragma once
#include "call/tables.cuh"

constexpr int MAX_LENGTH = 1 << 29;  // as in _core/limits.py

enum class Health : int {
  good,
  outside,  // packed rows before the first offset or after the last: they see nothing, not even a sink
  bad,      // an index is out of range: the output is NaN
};

// Whatever the index tensors hold, the rows named here are inside the tensors.
struct Sequence {
  int first_query, queries;  // rows of q
  int first_key;             // the row of k and v that holds key 0
  int key_start, key_end;    // the keys that exist; the range may be empty, or inverted
  int query_offset;          // the position of query 0
  Health health;

  DEVICE Sequence without_keys(Health why) const { return {first_query, queries, 0, 0, 0, 0, why}; }
};

struct Batch {
  IndexTable query_offsets, key_offsets;  // cu_seqlens; keys in a cache have none
  IndexTable key_starts, key_ends, first_positions;
  int sequences;
  int query_rows, key_rows;  // of one dense sequence, or of the whole packed tensors; for a cache, its capacity
  int first_position, has_first_position;

  // The row at which packed sequence `index` starts. The rows outside the offsets count as two more sequences,
  // numbered -1 and `sequences`.
  DEVICE int packed_start(int index) const {
    if (index < 0) return 0;
    return index > sequences ? query_rows : clamp(query_offsets[index], 0, query_rows);
  }

  template <bool PACKED>
  DEVICE Sequence sequence(int index) const {
    Sequence found{0, query_rows, 0, 0, key_rows, 0, Health::good};
    bool bad = false;
    if constexpr (PACKED) {
      found.first_query = packed_start(index);
      found.queries = max(packed_start(index + 1) - found.first_query, 0);
      if (index < 0 || index >= sequences) return found.without_keys(Health::outside);
      bad = beyond(query_offsets[index], query_rows) || beyond(query_offsets[index + 1], query_rows);
      if (key_offsets.given()) {
        const int first_key = key_offsets[index], end_key = key_offsets[index + 1];
        if (beyond(first_key, key_rows) || beyond(end_key, key_rows) || end_key < first_key) {
          return found.without_keys(Health::bad);
        }
        found.first_key = first_key;
        found.key_end = end_key - first_key;
      }
    }
    if (key_starts.given()) {
      found.key_start = key_starts[index];
      bad |= found.key_start < 0;
    }
    if (key_ends.given()) {
      const int end = key_ends[index];
      bad |= beyond(end, found.key_end);
      found.key_end = end;
    }
    if (first_positions.given()) {
      found.query_offset = first_positions[index];
      bad |= found.query_offset < -MAX_LENGTH || found.query_offset > MAX_LENGTH;
    } else if (!bad) {
      found.query_offset = has_first_position ? first_position : found.key_end - found.queries;
    }
    return bad ? found.without_keys(Health::bad) : found;
  }

 private:
  static DEVICE bool beyond(int value, int limit) { return value < 0 || value > limit; }
};

// The packed sequence that holds `row`: -1 before the first offset, and the number of sequences after the last.
DEVICE int packed_sequence(const IndexTable& offsets, int sequences, int row) {
  int low = -1, high = sequences + 1;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (offsets[middle] <= row ? low : high) = middle;
  }
  return low;
}
