// Tiles of 16-bit numbers in shared memory, and the copy engine (TMA) that fills them.
#pragma once
#include "barriers.cuh"

// A tile is cut into panels 64 columns wide. A panel's rows are 128 bytes, and the 16-byte pieces of row r are
// permuted by an exclusive or with r % 8: the "128-byte swizzle" that both the copy engine and wgmma know.
constexpr int PANEL_COLUMNS = 64, PANEL_ROW_BYTES = 128;

template <int ROWS_, int COLUMNS_>
struct alignas(1024) SharedTile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr int PANELS = (COLUMNS + PANEL_COLUMNS - 1) / PANEL_COLUMNS, PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
  static_assert(ROWS % 8 == 0, "the swizzle repeats every 8 rows");

  char panels[PANELS][PANEL_BYTES];

  // Loads this warp's 16 rows as wgmma's first operand: 4 registers for each 16 columns.
  DEVICE void load_fragments(u32 (&fragments)[COLUMNS / 4], int first_row) const {
    const int lane = lane_index();
    const u32 row = shared_address(this) + (first_row + lane % 16) * PANEL_ROW_BYTES;
#pragma unroll
    for (int step = 0; step < COLUMNS / 16; step++) {
      u32* to = fragments + 4 * step;
      const int piece = (step % 4 * 2 + lane / 16) ^ (lane % 8);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(row + step / 4 * PANEL_BYTES + piece * 16)
                   : "memory");
    }
  }
};

// A five-dimensional view of a tensor, made by runtime/tensor_maps.py. Its first dimension is the head dim, and
// whatever lies outside the view arrives as zeros.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // Copies the map's box at `at` into each panel of the tile. The caller tells `arrival` how many bytes to expect.
  template <class Tile>
  DEVICE void load(Tile& tile, Barrier& arrival, int4 at) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; panel++) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(tile.panels[panel])),
          "l"(this), "r"(shared_address(&arrival)), "r"(panel * PANEL_COLUMNS), "r"(at.x), "r"(at.y), "r"(at.z),
          "r"(at.w)
          : "memory");
    }
  }

  // Brings the same boxes as far as the L2 cache.
  template <class Tile>
  DEVICE void prefetch(int4 at) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; panel++) {
      asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(this),
                   "r"(panel * PANEL_COLUMNS), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
                   : "memory");
    }
  }
};

// The coordinates, in a `bounded_rows` map, of a tile whose first `count` rows come from `row` on and whose other rows
// are zeros. Those rows may belong to another sequence and hold NaN, which a weight of zero would not silence.
template <class Tile>
DEVICE int4 bounded_rows(int row, int count, int head, int batch) {
  return make_int4(Tile::ROWS - count, row + count, head, batch);
}
