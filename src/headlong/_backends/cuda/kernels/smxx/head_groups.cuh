// How the kernels that rotate whole tensors assign heads to lane groups.
#pragma once
#include "attention/norm_rope.cuh"

constexpr int LANE_GROUPS = THREADS / ROTATION_LANES;  // in a CTA

// Up to HEADS_AT_ONCE neighbouring heads of one token. They share norm weights and angles, and their loads overlap.
struct HeadGroup {
  i64 token;  // through the whole batch
  int batch, row, first_head, heads;

  DEVICE HeadGroup(i64 token, int rows, int index, int all_heads)
      : token(token),
        batch(static_cast<u32>(token) / rows),
        row(static_cast<u32>(token) % rows),
        first_head(index * HEADS_AT_ONCE),
        heads(all_heads) {}

  DEVICE bool has(int index) const { return first_head + index < heads; }

  DEVICE void load(Vec8Pair (&vec8s)[HEADS_AT_ONCE], const Columns& columns, const Heads& from) const {
#pragma unroll
    for (int index = 0; index < HEADS_AT_ONCE; index++) {
      vec8s[index] = columns.load(from.at(batch, row, min(first_head + index, heads - 1)));
    }
  }

  // The index'th head in a contiguous tensor.
  DEVICE uint4* in(uint4* tensor, const Rotation& rotation, int index) const {
    return tensor + (token * heads + first_head + index) * rotation.vec8s;
  }

  DEVICE void rotate(const Rotation& rotation, const Heads& from, uint4* to, bool keys, int position,
                     bool with_rope = true) const {
    const Columns columns(rotation);
    Vec8Pair vec8s[HEADS_AT_ONCE];
    load(vec8s, columns, from);
    const Rotator rotator(rotation, columns, keys, position, with_rope);
#pragma unroll
    for (int index = 0; index < HEADS_AT_ONCE; index++) {
      const Vec8Pair rotated = rotator.apply(vec8s[index]);
      if (has(index)) columns.store(in(to, rotation, index), rotated);
    }
  }
};

// This thread's lane group along the grid's first dimension. The launchers keep their number below 2^32.
DEVICE u32 lane_group_index() { return blockIdx.x * LANE_GROUPS + threadIdx.x / ROTATION_LANES; }
