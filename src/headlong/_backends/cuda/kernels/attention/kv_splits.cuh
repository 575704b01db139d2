// What the forward kernel leaves for smxx/merge_splits.cu: which sequences had their keys split, and the results.
//
// A sequence's results go by split, then by token, then by head. Its work tiles go by split, then by slice of heads,
// then by Q tile from the last, so that CTAs which run side by side read the same keys.
#pragma once
#include "constants.cuh"
#include "common.cuh"

struct alignas(16) SplitSequence {
  int index, first_query, queries;
  int splits;
  int first_tile, first_row, first_result;  // sums over the sequences before it in the list

  // Its Q tiles are as many as without splits, but equal, since they all get as many splits.
  DEVICE u32 tiles(u32 most_tokens) const { return (queries - 1) / most_tokens + 1; }
  DEVICE int tokens_per_tile(u32 tiles) const { return (queries - 1) / tiles + 1; }
};

struct alignas(16) SplitHead {
  int count, rows, most_splits, split_tiles;  // of the sequences in the list
  int whole_tiles;      // the work tiles that follow theirs: 0 if the kernel has no other rows to write
  int tokens_per_tile;  // at most the `Schedule`'s
};

struct SplitList {
  SplitHead head;
  SplitSequence sequences[MAX_SPLIT_SEQUENCES];
};
static_assert(sizeof(SplitList) == SPLIT_LIST_BYTES);

// Scratch in global memory. With no capacity, no sequence is split.
struct KvSplits {
  SplitList* list;
  float* values;      // [capacity, value_dim], not normalised
  float2* softmaxes;  // [capacity]: the exponent, and the sum without P's shift
  int capacity;
};
