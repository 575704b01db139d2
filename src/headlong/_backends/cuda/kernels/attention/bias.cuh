// A tile of a bias tensor in shared memory. Read score by score from global memory, it would take longer than the
// rest of attention.
//
// Rows may start at any address, which rules out TMA. So cp.async copies the aligned chunks that a row meets, and the
// readers skip the bytes that come before it.
#pragma once
#include "constants.cuh"
#include "attention/functions.cuh"

constexpr bool STAGES_BIAS = BIAS_BYTES != 0;

template <int ROWS, int KEYS>
struct BiasTile {
  static constexpr int CHUNKS = KEYS * BIAS_BYTES / 16 + 1;  // odd, which also spreads the rows over the banks

  uint4 rows[ROWS][CHUNKS];

  // Four neighbouring lanes start copying a row that lies at `from`, and has this many keys left. Zeros follow those.
  DEVICE void load(int row, const char* from, int keys) {
    const int lane = lane_index() % 4, skipped = reinterpret_cast<u64>(from) % 16;
    const int bytes = skipped + min(keys, KEYS) * BIAS_BYTES - 16 * lane;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 4) {
      asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}" ::"r"(
                       shared_address(rows[row] + chunk + lane)),
                   "l"(from - skipped + 16 * (chunk + lane)), "r"(clamp(bytes - 16 * chunk, 0, 16)),
                   "r"(u32{chunk + 4 <= CHUNKS || chunk + lane < CHUNKS})
                   : "memory");
    }
  }

  // One key of a row that came from `from`. Rows that were a multiple of eight apart there skip as many bytes.
  struct Reader {
    const char* element;

    DEVICE float at(int more_rows, int more_keys) const {
      const char* own = element + more_rows * sizeof(uint4[CHUNKS]) + more_keys * BIAS_BYTES;
      if constexpr (BIAS_BYTES == 4) return *reinterpret_cast<const float*>(own);
      return widen(*reinterpret_cast<const u16*>(own), BIAS_FORMAT);
    }
  };

  DEVICE Reader reader(int row, const char* from, int key) const {
    return {reinterpret_cast<const char*>(rows[row]) + u32(reinterpret_cast<u64>(from)) % 16 + key * BIAS_BYTES};
  }
};
