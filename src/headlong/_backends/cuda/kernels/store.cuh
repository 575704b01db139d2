// Writes a warp's 16 accumulator rows to global memory. Rows go one by one, not as a box through the copy engine,
// because a tile may end anywhere in a packed tensor, and because a whole staged tile would not always fit.
#pragma once
#include "products.cuh"

// One warp's scratch, in which MATRICES 8 × 8 matrices change from the accumulator's layout to one in which each
// lane holds neighbouring columns, so that the stores fill whole 32-byte sectors.
template <int MATRICES>
struct alignas(128) Staging {
  static_assert(MATRICES == 2 || MATRICES == 4);
  static constexpr int WORDS = MATRICES;  // that a lane holds: pairs of columns

  char bytes[MATRICES * 128];

  DEVICE void exchange(u32 (&words)[WORDS]) {
    const int lane = lane_index(), offset = lane % 4 * WORDS * 4;
    const u32 to = address(lane / 8 % MATRICES, lane % 8), from = address(offset / 16, lane / 4) + offset % 16;
    __syncwarp();
    if constexpr (MATRICES == 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
      __syncwarp();
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(from)
                   : "memory");
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(words[0]), "r"(words[1])
                   : "memory");
      __syncwarp();
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(from) : "memory");
    }
  }

 private:
  // Each matrix's rows are rotated, which keeps both the stores and the loads free of bank conflicts.
  DEVICE u32 address(int matrix, int row) const {
    return shared_address(this) + matrix * 128 + (row + matrix * 8 / MATRICES) % 8 * 16;
  }
};

// Predicated stores. With branches, ptxas works the address out again in each, and loses sight of the warp's
// convergence, on which its use of uniform registers depends.
DEVICE void store_if(bool active, void* to, const u32 (&words)[4]) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(u32{active}),
               "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

DEVICE void store_if(bool active, void* to, const u32 (&words)[2]) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(u32{active}), "l"(to),
               "r"(words[0]), "r"(words[1]));
}

DEVICE void store_if(bool active, float* to, float value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(u32{active}), "l"(to),
               "f"(value));
}

// Stores `factor` times one of this thread's rows, from element `start` of `out` on. `columns` is a multiple of 8,
// and 0 for a row that does not exist. The whole warp calls it.
template <Format FORMAT, int SIZE, int MATRICES>
DEVICE void store_row(void* out, i64 start, int columns, const float (&values)[SIZE], int half, float factor,
                      Staging<MATRICES>& staging) {
  if constexpr (FORMAT == Format::float32) {
    float* row = static_cast<float*>(out) + start + lane_index() % 4 * 2;
#pragma unroll
    for (int index = 2 * half; index < SIZE; index += 4) {
      const u32 pair[2] = {__float_as_uint(values[index] * factor), __float_as_uint(values[index + 1] * factor)};
      store_if(column_offset(index) < columns, row + column_offset(index), pair);
    }
  } else {
    constexpr int STEPS = SIZE / 4 / MATRICES;
    u32 words[STEPS][MATRICES];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
#pragma unroll
      for (int matrix = 0; matrix < MATRICES; matrix++) {
        const float* pair = values + 4 * (step * MATRICES + matrix) + 2 * half;
        words[step][matrix] = pack_pair<FORMAT>(pair[0] * factor, pair[1] * factor);
      }
      staging.exchange(words[step]);
    }
    const int first = lane_index() % 4 * 2 * MATRICES;
    u16* row = static_cast<u16*>(out) + start + first;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      store_if(step * 8 * MATRICES < columns - first, row + step * 8 * MATRICES, words[step]);
    }
  }
}
