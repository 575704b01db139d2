// The new keys and values of an attention step, on their way into the cache.
#pragma once
#include "ptx/convert.cuh"
#include "attention/problem.cuh"
#include "attention/norm_rope.cuh"

struct NewTokens {
  Rotation rotation;
  Heads k, v;
  float k_factor;  // that of the values is the problem's `value_scale`
};

// Where one head of one token goes in a pool, if its slot exists, and in a `copy` of the row, if there is one.
class Destination {
 public:
  DEVICE Destination(const Pool& pool, float factor, int sequence, Slot slot, int head, char* copy)
      : exists(slot.exists()),
        copy(copy),
        row(const_cast<char*>(pool.data) + slot.page * pool.page_stride + slot.row * pool.row_stride +
            head * pool.head_stride),
        divisor(CACHE_FORMAT == INPUT_FORMAT ? 1 : factor * pool.scale(sequence, head)) {}

  DEVICE void store(int index, uint4 vec8) const {
    if constexpr (CACHE_FORMAT == INPUT_FORMAT) {
      put(index, vec8);
    } else {
      float values[8];
      widen_vec8(values, vec8);
      divide(values, divisor);
      const auto pair = [&](int first) { return narrow_pair<CACHE_FORMAT>(values[first], values[first + 1]); };
      put(index, uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16});
    }
  }

 private:
  const bool exists;
  char *const copy, *const row;
  const float divisor;

  template <class Vec8>
  DEVICE void put(int index, Vec8 vec8) const {
    if (exists) reinterpret_cast<Vec8*>(row)[index] = vec8;
    if (copy != nullptr) reinterpret_cast<Vec8*>(copy)[index] = vec8;
  }
};

// One token of a valid sequence.
struct Token {
  int sequence, batch, row;  // the batch is 0 when the tensors are packed
  int key_index;             // in the cached sequence; if negative, the token gets no RoPE and is not stored

  DEVICE int position(const Rotation& rotation) const { return rotation.position(batch, row, key_index); }
  DEVICE bool is_out_of_range(const Rotation& rotation) const {
    return key_index >= 0 && !rotation.in_tables(position(rotation));
  }

  // A lane group calls each of these. All its loads come before their first use, so that they share one round trip.
  DEVICE void store_key(const Problem& problem, const NewTokens& tokens, int kv_head, char* copy = nullptr) const {
    const Cache& cache = problem.cache;
    const Columns columns(tokens.rotation);
    const IndexTable::Words entry = cache.look_up(sequence, key_index);
    const Vec8Pair key = columns.load(tokens.k.at(batch, row, kv_head));
    const Vec8Pair rotated = Rotator(tokens.rotation, columns, true, position(tokens.rotation)).apply(key);
    const Destination destination(cache.keys, tokens.k_factor, sequence, cache.slot(entry, key_index), kv_head, copy);
#pragma unroll 1
    for (int side = 0; side < 2; side++) {
      if (side ? columns.exists[1] : columns.exists[0]) {
        destination.store(side ? columns.vec8[1] : columns.vec8[0], side ? rotated.halves[1] : rotated.halves[0]);
      }
    }
  }

  DEVICE void store_value(const Problem& problem, const NewTokens& tokens, int kv_head, char* copy = nullptr) const {
    const Cache& cache = problem.cache;
    const IndexTable::Words entry = cache.look_up(sequence, key_index);
    const uint4* values = tokens.v.at(batch, row, kv_head);
    const int lane = threadIdx.x % ROTATION_LANES, last = problem.value_dim / 8 - 1;
    const auto load = [&](int index) { return values[min(index, last)]; };
    uint4 vec8 = load(lane), next = load(lane + ROTATION_LANES);
    const Destination destination(cache.values, problem.value_scale, sequence, cache.slot(entry, key_index), kv_head,
                                  copy);
#pragma unroll 1
    for (int index = lane; index <= last; index += ROTATION_LANES) {
      destination.store(index, vec8);
      vec8 = next;
      if (index + 2 * ROTATION_LANES <= last) next = load(index + 2 * ROTATION_LANES);
    }
  }
};
