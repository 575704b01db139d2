// A call, as every attention kernel is told it. launchers/problem.py packs it, field for field.
#pragma once
#include "call/pages.cuh"
#include "call/sequences.cuh"
#include "call/window.cuh"

// One of the rows that share a KV head.
struct Place {
  int token, head;
};

struct Problem {
  Batch batch;
  Window window;
  Cache cache;
  HeadTable sinks, slopes;
  void* out;   // contiguous [batch, query_rows, heads, value_dim]; a packed tensor is a batch of one
  float* lse;  // contiguous [batch, heads, query_rows], or null
  int heads;
  Divisor group;
  int head_dim, value_dim;
  float cap_scale;    // multiplies q·k on its way into the softcap's tanh
  float score_scale;  // takes q·k, or that tanh, to powers of two
  float value_scale;
  int capped;
  int short_queries;  // the decode kernel serves the sequences with at most this many, and the forward one the rest

  DEVICE i64 out_index(int batch_index, int row, int head) const {
    return ((static_cast<i64>(batch_index) * batch.query_rows + row) * heads + head) * value_dim;
  }

  DEVICE float* lse_at(int batch_index, int row, int head) const {
    return lse + (static_cast<i64>(batch_index) * heads + head) * batch.query_rows + row;
  }

  // The first key that any of the sequence's queries sees.
  DEVICE int first_live_key(const Sequence& sequence) const {
    return min(window.first_key(sequence.query_offset, sequence.key_start), sequence.key_end);
  }
};
