// What is left of a row's softmax when all its keys are in. Logarithms are to base two.
#pragma once
#include "common.cuh"

// Weights are divided by 2^weight_shift for values in this format. Their sum over a row is not yet normalised, so bf16
// values near the top of their range, which is fp32's, would overflow the accumulator. With 16, values from 10^-36 to
// 10^36 keep all their bits in a row of any likely length. Other formats are far inside fp32's range.
DEVICE constexpr int weight_shift(Format values) { return values == Format::bfloat16 ? 16 : 0; }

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
