// Where each sequence of a dense or packed batch lies, read from the device and made safe to follow.
#pragma once
#include "attention/tables.cuh"

constexpr int MAX_LENGTH = 1 << 29;  // as in _core/limits.py

enum class Validity : int {
  valid,
  outside,  // packed rows before the first offset or after the last: they see nothing, not even a sink
  bad,      // an index is out of range: the output is NaN
};

// Whatever the index tensors hold, the rows named here are inside the tensors.
struct Sequence {
  int first_query, queries;  // rows of q
  int first_key;             // the row of k and v that holds key 0
  int key_start, key_end;    // the keys that exist; the range may be empty, or inverted
  int query_offset;          // the position of query 0
  Validity validity;

  DEVICE Sequence without_keys(Validity why) const { return {first_query, queries, 0, 0, 0, 0, why}; }
};

struct Batch {
  IndexTable cu_seqlens_q, cu_seqlens_k;  // keys in a cache have none
  IndexTable key_start, key_end, q_offsets;
  int sequences;
  int query_rows, key_rows;  // of one dense sequence, or of the whole packed tensors; for a cache, its capacity
  int q_offset, has_q_offset;

  // The row at which packed sequence `index` starts. The rows outside the offsets count as two more sequences,
  // numbered -1 and `sequences`.
  DEVICE int packed_start(int index) const {
    if (index < 0) return 0;
    return index > sequences ? query_rows : clamp(cu_seqlens_q[index], 0, query_rows);
  }

  // The row of k and v at which packed sequence `index` starts.
  DEVICE int packed_key_start(int index) const { return clamp(cu_seqlens_k[index], 0, key_rows); }

  template <bool PACKED>
  DEVICE Sequence sequence(int index) const {
    Sequence found{0, query_rows, 0, 0, key_rows, 0, Validity::valid};
    bool bad = false;
    if constexpr (PACKED) {
      found.first_query = packed_start(index);
      found.queries = max(packed_start(index + 1) - found.first_query, 0);
      if (index < 0 || index >= sequences) return found.without_keys(Validity::outside);
      bad = beyond(cu_seqlens_q[index], query_rows) || beyond(cu_seqlens_q[index + 1], query_rows);
      if (cu_seqlens_k.given()) {
        const int first_key = cu_seqlens_k[index], end_key = cu_seqlens_k[index + 1];
        if (beyond(first_key, key_rows) || beyond(end_key, key_rows) || end_key < first_key) {
          return found.without_keys(Validity::bad);
        }
        found.first_key = first_key;
        found.key_end = end_key - first_key;
      }
    }
    if (key_start.given()) {
      found.key_start = key_start[index];
      bad |= found.key_start < 0;
    }
    if (key_end.given()) {
      const int end = key_end[index];
      bad |= beyond(end, found.key_end);
      found.key_end = end;
    }
    if (q_offsets.given()) {
      found.query_offset = q_offsets[index];
      bad |= found.query_offset < -MAX_LENGTH || found.query_offset > MAX_LENGTH;
    } else if (!bad) {
      found.query_offset = has_q_offset ? q_offset : found.key_end - found.queries;
    }
    return bad ? found.without_keys(Validity::bad) : found;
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
