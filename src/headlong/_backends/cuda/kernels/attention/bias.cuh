// A tile of a bias tensor in shared memory. Read score by score from global memory, it would take longer than the
// rest of attention.
//
// Rows may start at any address. So the tile holds the aligned chunks that a row meets, and the readers skip the bytes
// that come before it. What follows a row's last key is undefined.
#pragma once
#include "constants.cuh"
#include "attention/sparse.cuh"
#include "ptx/tma.cuh"

constexpr bool STAGES_BIAS = BIAS_BYTES != 0;

// An unswizzled view of the bias, if TMA can read it.
struct BiasMap {
  TensorMap map;
  int given;
};

template <int ROWS, int KEYS>
struct alignas(128) BiasTile {
  static constexpr int CHUNKS = KEYS * BIAS_BYTES / 16 + 1;  // odd, which also spreads the rows over the banks

  uint4 rows[ROWS][CHUNKS];

  // Eight neighbouring lanes start copying a row that lies at `from`, and has this many keys left.
  DEVICE void gather(int row, const char* from, int keys) {
    const int lane = lane_index() % 8, skipped = reinterpret_cast<u64>(from) % 16;
    const int bytes = skipped + min(keys, KEYS) * BIAS_BYTES - 16 * lane;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 8) {
      asm volatile("{.reg .pred p; setp.gt.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}" ::"r"(
                       shared_address(rows[row] + chunk + lane)),
                   "l"(from - skipped + 16 * (chunk + lane)), "r"(min(bytes - 16 * chunk, 16))
                   : "memory");
    }
  }

  // A whole warp starts copying COUNT rows by TMA, which has far more bytes in flight. The first is that of `query`.
  // Predicated, since a branch would split the warp between two wgmma instructions.
  template <int COUNT>
  DEVICE void load(int row, const TensorMap& map, Barrier& arrival, const Query& query, int key) {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%2], %3;"
        " @p cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%4, %5, %6, %7, %8}], [%2];}" ::"r"(shared_address(rows[row])),
        "l"(&map), "r"(shared_address(&arrival)), "n"(COUNT * CHUNKS * 16), "r"(key & -16 / max(BIAS_BYTES, 1)),
        "r"(query.head), "r"(query.index), "r"(query.sequence), "r"(0)
        : "memory");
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
