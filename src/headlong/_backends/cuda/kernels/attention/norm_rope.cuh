// QK-norm and RoPE of one head, by a lane group: ROTATION_LANES neighbouring lanes.
//
// A lane holds two vec8s, of eight columns each. Where they are rotated they lie half the rotary dim apart, so under
// either pairing a lane has both numbers of eight pairs. rotate.py sets the constants in capitals.
#pragma once
#include "constants.cuh"
#include "attention/tables.cuh"

struct Rotation {
  const char *q_weight, *k_weight;
  const char *cos, *sin;
  i64 cos_stride, sin_stride;  // in bytes
  IndexTable positions;        // of the first dense sequence, or of all packed ones
  i64 positions_stride;        // to the next sequence, in bytes
  int max_positions;
  int vec8s, rotary_vec8s;  // in a head, and in half its rotary dim
  float eps, weight_offset;

  DEVICE int position(int batch, int row, int otherwise) const {
    if (!ROPES || !positions.given()) return otherwise;
    return IndexTable{positions.data + batch * positions_stride, positions.stride, positions.is_int64}[row];
  }

  DEVICE bool in_tables(int position) const { return !ROPES || static_cast<u32>(position) < max_positions; }
};

template <Format FORMAT>
DEVICE void widen_pair(float* to, u32 pair) {
  to[0] = widen(pair, FORMAT), to[1] = widen(pair >> 16, FORMAT);
}

DEVICE void widen_vec8(float* to, uint4 vec8) {
  const u32 pairs[4] = {vec8.x, vec8.y, vec8.z, vec8.w};
#pragma unroll
  for (int pair = 0; pair < 4; pair++) widen_pair<INPUT_FORMAT>(to + 2 * pair, pairs[pair]);
}

DEVICE uint4 round_vec8(const float* from) {
  const auto pair = [&](int index) { return pack_pair<INPUT_FORMAT>(from[2 * index], from[2 * index + 1]); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// The index'th four numbers of the norm weights, or of a row of cos or sin.
template <Format FORMAT>
DEVICE void load_four(float* to, const char* row, int index) {
  if constexpr (FORMAT == Format::float32) {
    const float4 four = __ldg(reinterpret_cast<const float4*>(row) + index);
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  } else {
    const uint2 four = __ldg(reinterpret_cast<const uint2*>(row) + index);
    widen_pair<FORMAT>(to, four.x), widen_pair<FORMAT>(to + 2, four.y);
  }
}

// A lane's part of a head.
struct Vec8Pair {
  uint4 halves[2];

  DEVICE void widen(float (&values)[16]) const { widen_vec8(values, halves[0]), widen_vec8(values + 8, halves[1]); }
  static DEVICE Vec8Pair round(const float (&values)[16]) { return {{round_vec8(values), round_vec8(values + 8)}}; }
};

// Which vec8s are this lane's. It loads the head's last in place of one that does not exist, so no load is a branch.
struct Columns {
  int vec8[2];
  bool exists[2], rotated;

  DEVICE explicit Columns(const Rotation& rotation) {
    const int lane = threadIdx.x % ROTATION_LANES, lanes = (rotation.vec8s + 1) / 2, half = rotation.rotary_vec8s;
    rotated = ROPES && lane < half;
    vec8[0] = rotated ? lane : lane + half;
    vec8[1] = vec8[0] + (rotated ? half : lanes - half);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      exists[side] = lane < lanes && vec8[side] < rotation.vec8s;
      vec8[side] = min(vec8[side], rotation.vec8s - 1);
    }
  }

  DEVICE Vec8Pair load(const uint4* head) const { return {{head[vec8[0]], head[vec8[1]]}}; }

  DEVICE void store(uint4* head, const Vec8Pair& vec8s) const {
    if (exists[0]) head[vec8[0]] = vec8s.halves[0];
    if (exists[1]) head[vec8[1]] = vec8s.halves[1];
  }
};

// The norm weights and RoPE angles for the heads of q, or those of k, of one token.
class Rotator {
 public:
  // A position that is not in the tables makes the heads NaN, unless `with_rope` is false.
  DEVICE Rotator(const Rotation& rotation, const Columns& columns, bool keys, int position, bool with_rope = true)
      : rotation(rotation), columns(columns), rotates(with_rope && (columns.rotated || !rotation.in_tables(position))) {
    if constexpr (NORMS) {
#pragma unroll
      for (int four = 0; four < 4; four++) {
        load_four<WEIGHT_FORMAT>(weights + 4 * four, keys ? rotation.k_weight : rotation.q_weight,
                                 2 * columns.vec8[four / 2] + four % 2);
      }
    }
    if constexpr (ROPES) {
      const i64 row = rotation.in_tables(position) ? position : 0;
#pragma unroll
      for (int four = 0; four < 2; four++) {
        const int index = !columns.rotated ? 0 : INTERLEAVED ? columns.vec8[four] : 2 * columns.vec8[0] + four;
        load_four<TABLE_FORMAT>(cos + 4 * four, rotation.cos + row * rotation.cos_stride, index);
        load_four<TABLE_FORMAT>(sin + 4 * four, rotation.sin + row * rotation.sin_stride, index);
      }
#pragma unroll
      for (float& value : cos) value = rotation.in_tables(position) ? value : not_a_number();
    }
    if constexpr (NORMS) {
#pragma unroll
      for (float& weight : weights) weight += rotation.weight_offset;
    }
  }

  DEVICE Vec8Pair apply(const Vec8Pair& head) const {
    float values[16];
    head.widen(values);
    if constexpr (NORMS) {
      const float scale = inverse_rms(values);
#pragma unroll
      for (int index = 0; index < 16; index++) values[index] = values[index] * scale * weights[index];
    }
    rope(values, 1);
    return Vec8Pair::round(values);
  }

  // Returns the gradient of a head from that of its result. Adds the head's part to the norm weights' gradients.
  DEVICE Vec8Pair differentiate(const Vec8Pair& head, const Vec8Pair& gradient, float (&weight_gradients)[16]) const {
    float values[16], gradients[16];
    gradient.widen(gradients);
    rope(gradients, -1);
    if constexpr (NORMS) {
      head.widen(values);
      const float scale = inverse_rms(values);
#pragma unroll
      for (int index = 0; index < 16; index++) {
        values[index] *= scale;
        weight_gradients[index] += gradients[index] * values[index];
        gradients[index] *= weights[index];
      }
      const float along = mean_product(gradients, values);
#pragma unroll
      for (int index = 0; index < 16; index++) gradients[index] = scale * (gradients[index] - values[index] * along);
    }
    return Vec8Pair::round(gradients);
  }

 private:
  const Rotation& rotation;
  const Columns& columns;
  const bool rotates;
  float weights[16], cos[8], sin[8];

  DEVICE float mean_product(const float (&first)[16], const float (&second)[16]) const {
    float sums[2] = {};
#pragma unroll
    for (int index = 0; index < 16; index++) sums[index / 8] = fmaf(first[index], second[index], sums[index / 8]);
    float sum = (columns.exists[0] ? sums[0] : 0) + (columns.exists[1] ? sums[1] : 0);
    const u32 lane_group = ALL_LANES >> 32 - ROTATION_LANES << lane_index() / ROTATION_LANES * ROTATION_LANES;
#pragma unroll
    for (int distance = 1; distance < ROTATION_LANES; distance *= 2) sum += __shfl_xor_sync(lane_group, sum, distance);
    return sum * fast_reciprocal(8 * rotation.vec8s);
  }

  DEVICE float inverse_rms(const float (&values)[16]) const {
    return rsqrtf(mean_product(values, values) + rotation.eps);
  }

  // With a branch on `rotates`, ptxas would move the loads of the sines into it, a round trip after the others.
  DEVICE void rope(float (&values)[16], float direction) const {
    if constexpr (ROPES) {
#pragma unroll
      for (int pair = 0; pair < 8; pair++) {
        float &first = values[INTERLEAVED ? 2 * pair : pair], &second = values[INTERLEAVED ? 2 * pair + 1 : pair + 8];
        const float new_first = first * cos[pair] - second * (direction * sin[pair]);
        second = rotates ? second * cos[pair] + first * (direction * sin[pair]) : second;
        first = rotates ? new_first : first;
      }
    }
  }
};
