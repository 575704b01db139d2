// What smxx/widen_kv.cu leaves for the forward kernel: some of an FP8 cache's rows, in the queries' format.
#pragma once
#include "common.cuh"

// Which of a sequence's keys those are, and the first one's row among them all.
struct alignas(16) WideRun {
  int first_key, keys, first_row;
};

struct WideKv {
  WideRun* runs;   // [sequences], or null if nothing is widened
  float2* scales;  // [kv_heads, capacity]: the dynamic ones of each key and value, or null
  int capacity;    // in rows
};
