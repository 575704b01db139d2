// A row's delta = dO·O, from 16-byte loads. The kernel defines INPUT_FORMAT and OUTPUT_FORMAT.
#pragma once
#include "constants.cuh"

constexpr bool FP32_OUTPUT = OUTPUT_FORMAT == Format::float32;

// dO·O over the index'th vec8.
DEVICE float partial_dot(const uint4* out, const uint4* dout, int index) {
  const uint4 gradients = __ldg(dout + index);
  const uint4 outputs[2] = {__ldg(out + (FP32_OUTPUT ? 2 * index : index)),
                            FP32_OUTPUT ? __ldg(out + 2 * index + 1) : uint4{}};
  float sum = 0;
#pragma unroll
  for (int column = 0; column < 8; column++) {
    const float output = FP32_OUTPUT ? reinterpret_cast<const float*>(outputs)[column]
                                     : widen(reinterpret_cast<const u16*>(outputs)[column], OUTPUT_FORMAT);
    sum = fmaf(output, widen(reinterpret_cast<const u16*>(&gradients)[column], INPUT_FORMAT), sum);
  }
  return sum;
}
