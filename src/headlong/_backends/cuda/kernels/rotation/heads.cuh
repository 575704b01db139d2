// How the kernels that rotate whole tensors deal heads out to squads.
#pragma once
#include "rotation/squad.cuh"

constexpr int SQUADS = THREADS / ROTATION_LANES;  // in a block

// Up to HEADS_AT_ONCE neighbouring heads of one token. They share their weights and angles, and their loads overlap.
struct Bundle {
  i64 token;  // through the whole batch
  int batch, row, first_head, heads;

  DEVICE Bundle(i64 token, int rows, int index, int all_heads)
      : token(token),
        batch(static_cast<u32>(token) / rows),
        row(static_cast<u32>(token) % rows),
        first_head(index * HEADS_AT_ONCE),
        heads(all_heads) {}

  DEVICE bool has(int index) const { return first_head + index < heads; }

  DEVICE void load(Octets (&octets)[HEADS_AT_ONCE], const Columns& columns, const Heads& from) const {
#pragma unroll
    for (int index = 0; index < HEADS_AT_ONCE; index++) {
      octets[index] = columns.load(from.at(batch, row, min(first_head + index, heads - 1)));
    }
  }

  // The index'th head in a contiguous tensor.
  DEVICE uint4* in(uint4* tensor, const Rotation& rotation, int index) const {
    return tensor + (token * heads + first_head + index) * rotation.octets;
  }

  DEVICE void rotate(const Rotation& rotation, const Heads& from, uint4* to, bool keys, int position,
                     bool turned = true) const {
    const Columns columns(rotation);
    Octets octets[HEADS_AT_ONCE];
    load(octets, columns, from);
    const Rotator rotator(rotation, columns, keys, position, turned);
#pragma unroll
    for (int index = 0; index < HEADS_AT_ONCE; index++) {
      const Octets rotated = rotator.apply(octets[index]);
      if (has(index)) columns.store(in(to, rotation, index), rotated);
    }
  }
};

// Of the whole grid's first dimension. The launchers keep their number below 2^32.
DEVICE u32 squad_index() { return blockIdx.x * SQUADS + threadIdx.x / ROTATION_LANES; }
