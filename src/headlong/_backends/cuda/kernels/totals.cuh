// What is left of a row's softmax when all its keys are in. Logarithms are to base two.
#pragma once
#include "common.cuh"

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
