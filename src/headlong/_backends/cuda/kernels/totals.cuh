// What is left of a row's softmax when all its keys are in. Logarithms are to base two.
#pragma once
#include "common.cuh"

// Weights that are at most 2^8 are multiplied by 2^weight_exponent before they are rounded. In fp16 that puts the most
// of the format's range under them. bf16 values have fp32's range, so their sum, which is not yet normalised, needs
// room above them: 10^36 then stays finite in a row of any likely length, and 10^-32 clear of fp32's subnormals.
DEVICE constexpr int weight_exponent(Format weights, Format values) {
  return weights == Format::float16 ? 7 : values == Format::bfloat16 ? -16 : 0;
}

DEVICE constexpr float power_of_two(int exponent) { return exponent < 0 ? 1.0f / (1 << -exponent) : 1 << exponent; }

struct RowTotal {
  float exponent, total;  // the weights add up to total * 2^exponent
  float lse, factor;      // the factor normalises the output

  DEVICE RowTotal(float exponent, float total)
      : exponent(exponent),
        total(total),
        lse(exponent + fast_log2(total)),
        factor(total == 0 ? 0 : fast_reciprocal(total)) {}

  DEVICE void add_sink(float sink) {
    factor = total == 0 ? 0 : fast_reciprocal(total + fast_exp2(sink - exponent));
    lse = total == 0 ? sink : fmaxf(lse, sink) + fast_log2(1 + fast_exp2(-fabsf(lse - sink)));
  }
};
