// What smxx/widen_kv.cu leaves for the forward kernel: some of an FP8 cache's rows, in the queries' format.
#pragma once
#include "common.cuh"

// Which of a sequence's keys those are, and the first one's row among them all.
struct alignas(16) WideRun {
  int first_key, keys, first_row;
};

// Dynamic scales may be folded into the rows, since the forward kernel takes a third longer to apply them. A value is
// then rounded to bf16, as P times its scale would be. A key's error would grow with the score, so it takes only its
// scale's first four bits, which bf16 holds exactly beside FP8's four. The residual is left to multiply the score.
constexpr float MAX_RESIDUAL = 1.125f;

struct WideKv {
  WideRun* runs;   // [sequences], or null if nothing is widened
  float2* scales;  // [kv_heads, capacity]: the dynamic ones of each key and value, or null
  int capacity;    // in rows
  int folded;      // if so, `scales` holds each key's residual, and that times the scores' scale

  // How many of these KV tiles, from number 0 on, have been widened.
  template <class Tiles>
  DEVICE int count(int sequence, const Tiles& tiles) const {
    if (runs == nullptr || tiles.count == 0) return 0;
    return tiles.count_within(runs[sequence].first_key, runs[sequence].keys);
  }
};
