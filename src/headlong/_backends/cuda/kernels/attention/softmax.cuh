// What the kernels' online softmaxes share: P's scale, row maxima and a row's final sum. Logarithms are to base two.
#pragma once
#include "common.cuh"

// A lazy running max stays put until a score outgrows it by this much.
constexpr float HEADROOM = 8;

// Past this size the rounding of a score less its LSE begins to show.
constexpr float LARGE_LSE = 1024;

// P, which is at most 2^HEADROOM, is multiplied by 2^p_exponent before it is rounded. In fp16 that puts most of the
// format's range under it. bf16 values have fp32's range, so O, which is not yet normalised, needs room above them:
// 10^36 then stays finite in a row of any likely length, and 10^-32 clear of fp32's subnormals.
DEVICE constexpr int p_exponent(Format p_format, Format v_format) {
  return p_format == Format::float16 ? 7 : v_format == Format::bfloat16 ? -16 : 0;
}

// In a backward pass P is normalised, and so mostly tiny. dV takes it in the upper part of fp16's range.
DEVICE constexpr float backward_p_scale(Format format) { return format == Format::float16 ? 0x1p14f : 1; }

constexpr float SMALLEST_SCALE = 1e-30f;  // gives a uniform P as 0 does, and keeps a masked score at -inf

DEVICE constexpr float power_of_two(int exponent) { return exponent < 0 ? 1.0f / (1 << -exponent) : 1 << exponent; }

// The score that sets a running max should get P = 2^SHIFT, but its `exponent` has been rounded. This is what P then
// has too much. Rounding to 16 bits takes that off for P·V, so it must come off the row's sum too: otherwise a lone
// key's value comes back 2^-20 off, which the cancellation in the backward pass would show.
template <int SHIFT>
DEVICE float excess_of_p(float exponent) {
  return fabsf(exponent - SHIFT) < 0x1p-12f ? fast_exp2(exponent) - power_of_two(SHIFT) : 0;
}

// The next three functions take one of a thread's two wgmma accumulator rows.

// The largest of `first` and this lane's scores, unless all are negative: then it is the smallest. Floats that are not
// negative order as their bits do, and Hopper has a maximum of three integers but not of three floats, so this takes
// half the instructions of the exact one.
template <int SIZE>
DEVICE float upper_bound(const float (&scores)[SIZE], int half, float first = 0) {
  int bound = __float_as_int(first);
#pragma unroll
  for (int index = 2 * half; index < SIZE; index += 4) {
    bound = max(bound, max(__float_as_int(scores[index]), __float_as_int(scores[index + 1])));
  }
  return __int_as_float(bound);
}

// The largest of this lane's scores if all are negative, and otherwise the smallest that is not. Negative floats order
// against their bits.
template <int SIZE>
DEVICE float negative_maximum(const float (&scores)[SIZE], int half) {
  u32 lowest = ~0u;
#pragma unroll
  for (int index = 2 * half; index < SIZE; index += 4) {
    lowest = min(lowest, min(__float_as_uint(scores[index]), __float_as_uint(scores[index + 1])));
  }
  return __uint_as_float(lowest);
}

template <int SIZE>
DEVICE float row_maximum(const float (&scores)[SIZE], int half) {
  float maximum = fmaxf(scores[2 * half], scores[2 * half + 1]);
#pragma unroll
  for (int index = 4 + 2 * half; index < SIZE; index += 4) {
    maximum = fmaxf(maximum, fmaxf(scores[index], scores[index + 1]));
  }
  maximum = fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, 1));
  return fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, 2));
}

struct RowSum {
  float exponent, sum;  // the row of P adds up to sum * 2^exponent
  float lse, factor;    // the factor normalises the output

  DEVICE RowSum(float exponent, float sum)
      : exponent(exponent), sum(sum), lse(exponent + fast_log2(sum)), factor(sum == 0 ? 0 : fast_reciprocal(sum)) {}

  // For a row whose exponent is its exact max. `unit` takes that to natural units.
  DEVICE float largest_score(bool bad, float unit = LN_2) const {
    return bad ? not_a_number() : sum == 0 ? -infinity() : exponent * unit;
  }

  DEVICE bool is_poisoned() const { return sum != sum; }

  DEVICE void add_sink(float sink) {
    factor = sum == 0 ? 0 : fast_reciprocal(sum + fast_exp2(sink - exponent));
    lse = sum == 0 ? sink : fmaxf(lse, sink) + fast_log2(1 + fast_exp2(-fabsf(lse - sink)));
  }
};
