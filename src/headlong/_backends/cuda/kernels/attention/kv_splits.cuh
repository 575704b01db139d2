// What the forward kernel leaves for smxx/merge_splits.cu: which sequences had their keys split, and the results.
//
// Each KV split of each Q tile has a slot. A sequence's slots go by split, then by slice of heads, then by Q tile from
// the last, so that CTAs which run side by side read the same keys.
#pragma once
#include "constants.cuh"
#include "common.cuh"

struct SplitSequence {
  int index, first_query, queries;
  int splits;
  int first_slot, first_token;  // sums over the sequences before it in the list

  // Its Q tiles are as many as without splits, but equal, since they all get as many splits.
  DEVICE u32 tiles(u32 most_tokens) const { return (queries - 1) / most_tokens + 1; }
  DEVICE int tokens_per_tile(u32 tiles) const { return (queries - 1) / tiles + 1; }
};

struct SplitList {
  int count, slots, tokens;
  int others;  // whether the kernel has other rows to write too
  SplitSequence sequences[MAX_SPLIT_SEQUENCES];
};
static_assert(sizeof(SplitList) == SPLIT_LIST_BYTES);

// Scratch in global memory. With no slots, no sequence is split.
struct KvSplits {
  SplitList* list;
  float* values;      // [slots, rows, value_dim], not normalised
  float2* softmaxes;  // [slots, rows]: the exponent, and the sum without P's shift
  int slots, rows;
};
