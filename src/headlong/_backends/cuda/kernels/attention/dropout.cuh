// Which elements of P dropout keeps. The pattern is that of triton/kernels/scores.py, since a checkpoint may recompute
// a call on another back end.
#pragma once
#include "common.cuh"

struct Dropout {
  const u64* seed;
  u32 threshold;  // an element is kept if 31 random bits reach this
  float rescale;  // multiplies those that are kept

  // The first two words of Philox4x32-10 (Salmon, Moraes, Dror and Shaw).
  DEVICE uint2 row_words(int sequence, int head, int query) const {
    uint4 state = make_uint4(query, head, sequence, 0);
    uint2 key = make_uint2(*seed, *seed >> 32);
#pragma unroll
    for (int round = 0; round < 10; round++, key.x += 0x9E3779B9, key.y += 0xBB67AE85) {
      const u64 first = u64{0xD2511F53} * state.x, second = u64{0xCD9E8D57} * state.z;
      state = make_uint4(second >> 32 ^ state.y ^ key.x, second, first >> 32 ^ state.w ^ key.y, first);
    }
    return {state.x, state.y};
  }

  // The multipliers are MurmurHash3's (Austin Appleby, public domain). At p = 1 the threshold overflows, and `rescale`
  // is 0.
  DEVICE bool keeps(uint2 words, u32 key) const {
    u32 bits = (key ^ words.x) * 0xCC9E2D51;
    bits = (bits ^ bits >> 16 ^ words.y) * 0x85EBCA6B;
    return (bits ^ bits >> 13) * 0xC2B2AE35 >= 2 * threshold;
  }
};
