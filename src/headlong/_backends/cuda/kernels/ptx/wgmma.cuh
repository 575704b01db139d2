// Asynchronous GEMMs on the tensor cores (wgmma), 64 rows a warpgroup.
//
// Of a 64 × N accumulator a thread holds N / 2 numbers: number i is in row `16 * warp + lane / 4 + 8 * row_half(i)` and
// column `2 * (lane % 4) + column_offset(i)`. Rounded in pairs, they are the A operand of a later GEMM.
#pragma once
#include "ptx/tma.cuh"

// One instruction, 64 × N × 32 bytes. It names each of its registers, so jit/wgmma.py writes the shapes in use.
template <int N>
struct Wgmma;
#include "instructions.cuh"

// Stops the compiler from moving reads or writes of these registers across this point, which it would do because it
// does not know that a wgmma uses them until it has been waited for.
template <int N>
DEVICE void fence_operand(float (&registers)[N]) {
#pragma unroll
  for (int index = 0; index < N; index++) asm volatile("" : "+f"(registers[index])::"memory");
}

template <int N>
DEVICE void fence_operand(u32 (&registers)[N]) {
#pragma unroll
  for (int index = 0; index < N; index++) asm volatile("" : "+r"(registers[index])::"memory");
}

// Tells the compiler that nothing reads these registers' values, so that it need not carry them here.
template <int N>
DEVICE void forget(float (&registers)[N]) {
#pragma unroll
  for (int index = 0; index < N; index++) asm volatile("" : "=f"(registers[index]));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the latest PENDING committed groups have finished.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Likewise for `pending`, but at most MOST, where that is a constant once a loop is unrolled.
template <int MOST>
DEVICE void wgmma_wait_at_most(int pending) {
  if constexpr (MOST > 0) {
    if (pending < MOST) return wgmma_wait_at_most<MOST - 1>(pending);
  }
  wgmma_wait<MOST>();
}

// The wgmma descriptors of an operand in a SharedTile. Addresses and distances count in units of 16 bytes.
template <class Tile>
struct Operand {
  u32 low;  // the address, and the distance between panels

  DEVICE explicit Operand(const Tile& tile, int first_row = 0)
      : low(((shared_address(&tile) & 0x3ffff) + first_row * PANEL_ROW_BYTES) / 16 | Tile::PANEL_BYTES / 16 << 16) {}

  DEVICE u64 at(int bytes) const {
    constexpr u64 HIGH = 8 * PANEL_ROW_BYTES / 16 | 1 << 30;  // the distance between groups of 8 rows; the swizzle
    return HIGH << 32 | (low + bytes / 16);
  }

  DEVICE Operand from_row(int row) const {
    Operand later = *this;
    later.low += row * PANEL_ROW_BYTES / 16;
    return later;
  }

  // The descriptors of the step'th 16 columns, and of the step'th 16 rows.
  DEVICE u64 columns(int step) const { return at(step / 4 * Tile::PANEL_BYTES + step % 4 * 32); }
  DEVICE u64 rows(int step, int panel = 0) const { return at(step * 16 * PANEL_ROW_BYTES + panel * Tile::PANEL_BYTES); }
};

// An operand that the compiler cannot tell from any other. In a loop of many GEMMs it would otherwise keep their shared
// descriptors at hand, run out of uniform registers, and spill.
template <class Tile>
DEVICE Operand<Tile> fresh_operand(const Tile& tile, int first_row = 0) {
  Operand operand(tile, first_row);
  asm volatile("" : "+r"(operand.low));
  return operand;
}

// The instructions of result = left · rightᵀ over as many rows of `right` as the result is wide.
template <int SIZE, class Left, class Right>
DEVICE void issue_gemm_ss(float (&result)[SIZE], Operand<Left> left, Operand<Right> right) {
  Wgmma<2 * SIZE>::template start<false>(result, left.columns(0), right.columns(0));
#pragma unroll
  for (int step = 1; step < Right::COLUMNS / 16; step++) {
    Wgmma<2 * SIZE>::template add<false>(result, left.columns(step), right.columns(step), true);
  }
}

// Starts that GEMM.
template <int SIZE, class Left, class Right>
DEVICE void gemm_ss(float (&result)[SIZE], Operand<Left> left, Operand<Right> right) {
  wgmma_fence();
  issue_gemm_ss(result, left, right);
  wgmma_commit();
}

// Starts result = left · right, with `left` in registers, on top of the old result if `keep`.
template <class Right>
DEVICE void gemm_rs(float (&result)[Right::COLUMNS / 2], u32 (&left)[Right::ROWS / 4], Operand<Right> right,
                    bool keep) {
  fence_operand(result);
  fence_operand(left);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Right::ROWS / 16; step++) {
    Wgmma<Right::COLUMNS>::template add<true>(result, left + 4 * step, right.rows(step), keep || step > 0);
  }
  wgmma_commit();
}
