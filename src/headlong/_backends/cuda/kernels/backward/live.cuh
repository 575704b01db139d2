// The part of a sequence that a backward pass visits: the queries that see a key, and the keys that a query sees.
// Each is one range of rows. The rest is never read, so it may hold anything, and prepare.cu writes its gradients.
#pragma once
#include "call/sequences.cuh"
#include "call/window.cuh"

// The same window from a key's side: it gives the queries that see a key, from the key's place among the queries.
DEVICE Window mirrored(const Window& window) { return {window.right, window.left}; }

struct Live {
  int query_row = 0, queries = 0;  // in q; with no queries there are no keys either
  int key_row = 0, keys = 0;       // in k and v
  int position = 0;                // of the first of these queries, counted from the first of these keys

  Live() = default;

  DEVICE Live(const Sequence& sequence, const Window& window) {
    if (sequence.key_start >= sequence.key_end) return;
    const int offset = sequence.query_offset;
    const int first = mirrored(window).first_key(sequence.key_start - offset, 0);
    const int end = mirrored(window).end_key(sequence.key_end - 1 - offset, sequence.queries);
    if (first >= end) return;
    const int start = window.first_key(offset + first, sequence.key_start);
    query_row = sequence.first_query + first;
    queries = end - first;
    key_row = sequence.first_key + start;
    keys = window.end_key(offset + end - 1, sequence.key_end) - start;
    position = offset + first - start;
  }
};

// The row of k and v at which packed sequence `index` starts.
DEVICE int packed_key_start(const Batch& batch, int index) {
  return clamp(batch.key_offsets[index], 0, batch.key_rows);
}
