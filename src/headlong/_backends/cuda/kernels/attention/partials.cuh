// Results over some of a row's keys: how they merge, and how the merged one is stored.
#pragma once
#include "common.cuh"

// The running max of a row that has seen no key. It is finite, so that differences with it are never NaN.
constexpr float NO_MAX = -3.402823466e38f;

struct SoftmaxState {
  float row_max, sum;  // P = 2^(S - row_max)
};

// Some vec4s of one row, not yet normalised. A vec4 is four neighbouring columns.
template <int VEC4S>
struct Partial {
  float4 values[VEC4S]{};
  SoftmaxState softmax{NO_MAX, 0};

  // The order of the sums is fixed, and so are the bits.
  template <int COUNT>
  DEVICE void merge(const Partial (&parts)[COUNT]) {
    float row_max = softmax.row_max;
#pragma unroll
    for (const Partial& part : parts) row_max = fmaxf(row_max, part.softmax.row_max);
    Partial merged{{}, {row_max, 0}};
    merged.add(*this);
#pragma unroll
    for (const Partial& part : parts) merged.add(part);
    *this = merged;
  }

 private:
  DEVICE void add(const Partial& part) {
    const float factor = fast_exp2(part.softmax.row_max - softmax.row_max);
    softmax.sum = fmaf(factor, part.softmax.sum, softmax.sum);
#pragma unroll
    for (int vec4 = 0; vec4 < VEC4S; vec4++) {
      const float4 more = part.values[vec4], sums = values[vec4];
      values[vec4] = {fmaf(factor, more.x, sums.x), fmaf(factor, more.y, sums.y), fmaf(factor, more.z, sums.z),
                      fmaf(factor, more.w, sums.w)};
    }
  }
};

// `index` counts elements.
DEVICE void store_vec4(void* out, Format format, i64 index, float4 values) {
  if (format == Format::float32) {
    static_cast<float4*>(out)[index / 4] = values;
  } else if (format == Format::float16) {
    static_cast<uint2*>(out)[index / 4] = {pack_pair<Format::float16>(values.x, values.y),
                                           pack_pair<Format::float16>(values.z, values.w)};
  } else {
    static_cast<uint2*>(out)[index / 4] = {pack_pair<Format::bfloat16>(values.x, values.y),
                                           pack_pair<Format::bfloat16>(values.z, values.w)};
  }
}
