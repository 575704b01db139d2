// P·V in the FP8 forward kernel, with no shuffle of either operand between lanes.
//
// A lane's scores are the keys 2t, 2t + 1, 8 + 2t and 9 + 2t of each 16, where t = lane % 4, and the GEMM takes them
// for its keys 4t to 4t + 3. So the transposed values have their keys in that order. Their rows are the even columns of
// each 16 and then the odd ones, which keeps the stores free of bank conflicts, and leaves a lane with the output's
// columns 4t to 4t + 3.
#pragma once
#include "constants.cuh"
#include "ptx/mma.cuh"
#include "ptx/convert.cuh"
#include "ptx/store.cuh"

// From [keys, columns] bytes to [columns, keys]. WARPS warps take the chunks of 16 columns in turn.
template <int WARPS, class To, class From>
class Transposer {
 public:
  DEVICE explicit Transposer(int warp)
      : warp(warp),
        source_offset(From::chunk_offset(lane_index(), 0)),
        target_offset(To::chunk_offset(16 * warp + lane_index() % 16, lane_index() / 16)) {
    asm volatile("" : "+r"(source_offset), "+r"(target_offset));  // or they are worked out again for each chunk
  }

  DEVICE void operator()(To& to, const From& from) const {
    constexpr int CHUNKS = To::ROWS / 16, GROUPS = From::ROWS / 32;
    const u32 sources = shared_address(&from) + source_offset, targets = shared_address(&to) + target_offset;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += WARPS) {
      if (chunk + WARPS > CHUNKS && chunk + warp >= CHUNKS) break;
      u32 words[AHEAD][4];  // each is two columns of two keys
#pragma unroll
      for (int group = -AHEAD; group < GROUPS; group++) {
        u32(&own)[4] = words[(group + AHEAD) % AHEAD];
        if (group >= 0) store(To::along(targets, 2 * group) + 16 * chunk * PANEL_ROW_BYTES, own);
        const int next = group + AHEAD;
        if (next < GROUPS) ldmatrix<true>(own, From::along(sources, chunk + warp) + 32 * next * PANEL_ROW_BYTES);
      }
    }
  }

 private:
  static constexpr int AHEAD = PRODUCER_REGISTERS > 32 ? 4 : 3;  // loads of 32 keys under way

  const int warp;
  u32 source_offset, target_offset;

  static DEVICE void store(u32 address, const u32 (&words)[4]) {
    constexpr u32 EVEN = 0x6420, ODD = 0x7531;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(__byte_perm(words[0], words[1], EVEN)), "r"(__byte_perm(words[0], words[1], ODD)),
                 "r"(__byte_perm(words[2], words[3], EVEN)), "r"(__byte_perm(words[2], words[3], ODD))
                 : "memory");
  }
};

template <Format FORMAT>
DEVICE u32 narrow_four(float first, float second, float third, float fourth) {
  return narrow_pair<FORMAT>(first, second) | narrow_pair<FORMAT>(third, fourth) << 16;
}

// Rounds an accumulator into the A operand of an FP8 GEMM.
template <int WORDS>
DEVICE void round_p(const float (&p)[4 * WORDS], u32 (&words)[WORDS]) {
#pragma unroll
  for (int word = 0; word < WORDS; word++) {
    const float* own = p + word / 2 * 8 + word % 2 * 2;
    words[word] = narrow_four<Format::float8_e4m3fn>(own[0], own[1], own[4], own[5]);
  }
}

// Starts result = left · rightᵀ, with `left` in registers. One that MAY_KEEP goes on top of the old result if `keep`.
template <bool MAY_KEEP, int SIZE, int WORDS, class Right>
DEVICE void gemm_fp8_rs(float (&result)[SIZE], const u32 (&left)[WORDS], Operand<Right> right, bool keep = false) {
  wgmma_fence();
  if constexpr (!MAY_KEEP) Wgmma<2 * SIZE>::template start<false>(result, left, right.columns(0));
#pragma unroll
  for (int step = !MAY_KEEP; step < WORDS / 4; step++) {
    Wgmma<2 * SIZE>::template add<false>(result, left + 4 * step, right.columns(step), keep || step > 0);
  }
  wgmma_commit();
}

// result += left · the step'th 16 keys of `values`, by this warp alone, with `left` in bf16. A lane's four keys are
// also those of mma.sync's B operand.
template <int SIZE, class Tile>
DEVICE void mma_in_bf16(float (&result)[SIZE], const u32 (&left)[4], const Tile& values, int step) {
  u32 lane;  // read afresh, or the main loop would carry this rare path's addresses
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  const u32 start = values.chunk_address(lane % 8, step);
#pragma unroll
  for (int column = 0; column < 2 * SIZE; column += 8) {
    u32 word;  // one at a time, as there is no register to spare
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(word)
                 : "r"(start + column * PANEL_ROW_BYTES)
                 : "memory");
    const uint2 right = widen_four<CACHE_FORMAT, Format::bfloat16>(word);
    mma<Format::bfloat16>(result + column / 2, left, {right.x, right.y});
  }
}

// Stores one of this thread's rows, from element `start` of `out` on. `columns` is a multiple of 16, and
// 0 for a row that does not exist. The stores are predicated for the reason in ptx/store.cuh.
template <Format FORMAT, int SIZE>
DEVICE void store_unpermuted_row(void* out, i64 start, int columns, const float (&values)[SIZE], int half,
                                 float factor) {
  constexpr int BYTES = FORMAT == Format::float32 ? 4 : is_fp8(FORMAT) ? 1 : 2;
  char* row = static_cast<char*>(out) + (start + lane_index() % 4 * 4) * BYTES;
#pragma unroll
  for (int column = 0; column < 2 * SIZE; column += 16) {
    const float* own = values + column / 2 + 2 * half;
    const auto result = [&](int index) { return own[index] * factor; };
    const float4 four = {result(0), result(4), result(1), result(5)};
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
