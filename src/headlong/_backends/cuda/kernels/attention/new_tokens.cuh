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

// A copy of one head of a new token, and of its dynamic scale, for a kernel that goes on to attend to it.
struct RowCopy {
  char* row = nullptr;
  float* scale = nullptr;
};

DEVICE float amax(uint4 vec8, float largest = 0) {
  float values[8];
  widen_vec8(values, vec8);
  return amax(values, largest);
}

// Where one head of one token goes in a pool, if its slot exists, and in a copy, if there is one.
class Destination {
 public:
  DEVICE Destination(const Pool& pool, float factor, int sequence, Slot slot, int head, char* copy)
      : exists(slot.exists()),
        copy(copy),
        row(const_cast<char*>(pool.at(slot, head))),
        scale(pool.dynamic_scales.at(slot, head)),
        divisor(CACHE_FORMAT == INPUT_FORMAT || DYNAMIC_SCALES ? 1 : factor * pool.scale(sequence, head)) {}

  // A lane group calls this before its stores.
  DEVICE void set_scale(float own_amax, float* scale_copy) {
    divisor = dynamic_scale<CACHE_FORMAT>(own_amax, ROTATION_LANES);
    if (threadIdx.x % ROTATION_LANES != 0) return;
    if (exists) *scale = divisor;
    if (scale_copy != nullptr) *scale_copy = divisor;
  }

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
  float* const scale;
  float divisor;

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
  int default_position;

  // For the sequence's own'th new token.
  DEVICE Token(const Problem& problem, int sequence, int row, int own, int key_index)
      : sequence(sequence), batch(PACKED ? 0 : sequence), row(row), key_index(key_index), default_position(key_index) {
    if (DRAFTS && ROPES && key_index >= 0) default_position += problem.drafts.branch(batch, row, own).depth() - own;
  }

  DEVICE int position(const Rotation& rotation) const { return rotation.position(batch, row, default_position); }
  DEVICE bool is_out_of_range(const Rotation& rotation) const {
    return key_index >= 0 && !rotation.in_tables(position(rotation));
  }

  // A lane group calls each of these. All its loads come before their first use, so that they share one round trip.
  DEVICE void store_key(const Problem& problem, const NewTokens& tokens, int kv_head, RowCopy copy = {}) const {
    const Cache& cache = problem.cache;
    const Columns columns(tokens.rotation);
    const IndexTable::Words entry = cache.look_up(sequence, key_index);
    const Vec8Pair key = columns.load(tokens.k.at(batch, row, kv_head));
    const Vec8Pair rotated = Rotator(tokens.rotation, columns, true, position(tokens.rotation)).apply(key);
    Destination destination(cache.keys, tokens.k_factor, sequence, cache.slot(entry, key_index), kv_head, copy.row);
    if constexpr (DYNAMIC_SCALES) {
      const auto of_side = [&](int side) { return columns.exists[side] ? amax(rotated.halves[side]) : 0; };
      destination.set_scale(fmaxf(of_side(0), of_side(1)), copy.scale);
    }
#pragma unroll 1
    for (int side = 0; side < 2; side++) {
      if (side ? columns.exists[1] : columns.exists[0]) {
        destination.store(side ? columns.vec8[1] : columns.vec8[0], side ? rotated.halves[1] : rotated.halves[0]);
      }
    }
  }

  DEVICE void store_value(const Problem& problem, const NewTokens& tokens, int kv_head, RowCopy copy = {}) const {
    const Cache& cache = problem.cache;
    const IndexTable::Words entry = cache.look_up(sequence, key_index);
    const uint4* values = tokens.v.at(batch, row, kv_head);
    const int lane = threadIdx.x % ROTATION_LANES, last = problem.value_dim / 8 - 1;
    const auto load = [&](int index) { return values[min(index, last)]; };
    uint4 vec8 = load(lane), next = load(lane + ROTATION_LANES);
    Destination destination(cache.values, problem.value_scale, sequence, cache.slot(entry, key_index), kv_head,
                            copy.row);
    if constexpr (DYNAMIC_SCALES) {
      float largest = amax(next, amax(vec8));
#pragma unroll 1
      for (int index = lane + 2 * ROTATION_LANES; index <= last; index += ROTATION_LANES)
        largest = amax(load(index), largest);
      destination.set_scale(largest, copy.scale);
    }
#pragma unroll 1
    for (int index = lane; index <= last; index += ROTATION_LANES) {
      destination.store(index, vec8);
      vec8 = next;
      if (index + 2 * ROTATION_LANES <= last) next = load(index + 2 * ROTATION_LANES);
    }
  }
};
