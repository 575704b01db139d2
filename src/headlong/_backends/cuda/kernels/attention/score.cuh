// The score policy: what happens to q·k on its way into the softmax, for every kernel and in both directions.
//
// A score is `scale * function(input_scale * q·k) + bias`, in base 2. Without NONLINEAR there is no function, and the
// kernels fold `scale` into their exponentials. The function is the softcap's tanh, and the bias is ALiBi's.
#pragma once
#include "attention/tables.cuh"

// What one head of one sequence adds to its scores. The default adds nothing.
struct Bias {
  float slope;

  // `distance` is between the query's position and the key, either way.
  DEVICE float add(float score, float distance) const { return fmaf(-slope, fabsf(distance), score); }
  DEVICE float move(float score, int from, int to) const { return fmaf(slope, abs(from) - abs(to), score); }
  DEVICE Bias of_lane(int lane) const { return {__shfl_sync(ALL_LANES, slope, lane)}; }
};

struct Score {
  HeadTable sinks, slopes;
  float input_scale, scale;
  int nonlinear;  // for the decode kernel, which has too few scores to need a variant

  static DEVICE float function(float input) { return fast_tanh(input); }
  static DEVICE float derivative(float result) { return fmaf(-result, result, 1); }

  DEVICE bool biased() const { return slopes.given(); }
  DEVICE Bias bias(int sequence, int head) const { return {LOG2_E * slopes.at(sequence, head)}; }

  DEVICE bool has_sinks() const { return sinks.given(); }
  DEVICE float sink(int head) const { return LOG2_E * sinks.at(0, head); }
};
