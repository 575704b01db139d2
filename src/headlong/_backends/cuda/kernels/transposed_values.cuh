// The second product of the FP8 forward pass, whose operands no lane exchanges with another.
//
// A lane's scores are the keys 2t, 2t + 1, 8 + 2t and 9 + 2t of each 16, where t = lane % 4, and the product takes them
// for its keys 4t to 4t + 3. So the transposed values have their keys in that order. Their rows are the even columns of
// each 16 and then the odd ones, which keeps the stores free of bank conflicts, and leaves a lane with the output's
// columns 4t to 4t + 3.
#pragma once
#include "narrow.cuh"
#include "store.cuh"

// From [keys, columns] bytes to [columns, keys]. Each of WARPS warps takes a share of the columns.
template <int WARPS, class To, class From>
DEVICE void transpose_values(To& to, const From& from, int warp) {
  constexpr int PIECES = To::ROWS / 16 / WARPS, GROUPS = From::ROWS / 32;
  const int lane = lane_index();
#pragma unroll 1
  for (int piece = warp * PIECES; piece < (warp + 1) * PIECES; piece++) {
    const u32 source = from.piece_address(lane, piece), target = to.piece_address(16 * piece + lane % 16, lane / 16);
    u32 words[GROUPS][4];  // each is two columns of two keys
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      u32(&own)[4] = words[group];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(own[0]), "=r"(own[1]), "=r"(own[2]), "=r"(own[3])
                   : "r"(source + 32 * group * PANEL_ROW_BYTES)
                   : "memory");
    }
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      constexpr u32 EVEN = 0x6420, ODD = 0x7531;
      const u32(&own)[4] = words[group];
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(To::along(target, 2 * group)),
          "r"(__byte_perm(own[0], own[1], EVEN)), "r"(__byte_perm(own[0], own[1], ODD)),
          "r"(__byte_perm(own[2], own[3], EVEN)), "r"(__byte_perm(own[2], own[3], ODD))
          : "memory");
    }
  }
}

template <Format FORMAT>
DEVICE u32 narrow_four(float first, float second, float third, float fourth) {
  return narrow_pair<FORMAT>(first, second) | narrow_pair<FORMAT>(third, fourth) << 16;
}

// Rounds an accumulator into the first operand of an FP8 product.
template <int WORDS>
DEVICE void round_weights(const float (&weights)[4 * WORDS], u32 (&words)[WORDS]) {
#pragma unroll
  for (int word = 0; word < WORDS; word++) {
    const float* own = weights + word / 2 * 8 + word % 2 * 2;
    words[word] = narrow_four<Format::float8_e4m3fn>(own[0], own[1], own[4], own[5]);
  }
}

// Starts result = left · rightᵀ, with `left` in registers. One that MAY_KEEP goes on top of the old result if `keep`.
template <bool MAY_KEEP, int SIZE, int WORDS, class Right>
DEVICE void multiply_fp8(float (&result)[SIZE], const u32 (&left)[WORDS], Operand<Right> right, bool keep = false) {
  begin_product();
  if constexpr (!MAY_KEEP) Wgmma<2 * SIZE>::template start<false>(result, left, right.columns(0));
#pragma unroll
  for (int step = !MAY_KEEP; step < WORDS / 4; step++) {
    Wgmma<2 * SIZE>::template add<false>(result, left + 4 * step, right.columns(step), keep || step > 0);
  }
  commit_product();
}

// Stores `factor` times one of this thread's rows, from element `start` of `out` on. `columns` is a multiple of 16, and
// 0 for a row that does not exist. The stores are predicated for the reason in store.cuh.
template <Format FORMAT, int SIZE>
DEVICE void store_untangled_row(void* out, i64 start, int columns, const float (&values)[SIZE], int half,
                                float factor) {
  constexpr int BYTES = FORMAT == Format::float32 ? 4 : is_fp8(FORMAT) ? 1 : 2;
  char* row = static_cast<char*>(out) + (start + lane_index() % 4 * 4) * BYTES;
#pragma unroll
  for (int column = 0; column < 2 * SIZE; column += 16) {
    const float* own = values + column / 2 + 2 * half;
    const float4 four = {own[0] * factor, own[4] * factor, own[1] * factor, own[5] * factor};
    const u32 active = column < columns;
    char* to = row + column * BYTES;
    if constexpr (BYTES == 4) {
      asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.f32 [%1], {%2, %3, %4, %5};}" ::"r"(active),
                   "l"(to), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
    } else if constexpr (BYTES == 2) {
      store_if(active, reinterpret_cast<float*>(to), __uint_as_float(narrow_pair<FORMAT>(four.x, four.y)),
               __uint_as_float(narrow_pair<FORMAT>(four.z, four.w)));
    } else {
      store_if(active, reinterpret_cast<float*>(to),
               __uint_as_float(narrow_four<FORMAT>(four.x, four.y, four.z, four.w)));
    }
  }
}
