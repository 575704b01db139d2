// The fp32 sums of dK and dV: for each row, dK's columns and then dV's, unless FOLDS_DV adds those to dK's first.
//
// Each 16 columns lie in the order 0 1 8 9 2 3 10 11 ..., so that a thread's four of an accumulator are neighbours.
#pragma once
#include "sm90/sparse_backward/lists.cuh"

constexpr int FIRST_DV_COLUMN = FOLDS_DV ? 0 : HEAD_DIM, SUM_COLUMNS = FOLDS_DV ? HEAD_DIM : HEAD_DIM + VALUE_DIM;

DEVICE float4* sums_of(float4* sums, i64 row) { return sums + row * (SUM_COLUMNS / 4); }
