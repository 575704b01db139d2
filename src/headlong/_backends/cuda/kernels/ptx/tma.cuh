// Tiles of 16-bit numbers in shared memory, and their TMA loads and stores.
#pragma once
#include "ptx/pipeline.cuh"

// A tile is cut into panels 64 columns wide. A panel's rows are 128 bytes, and the 16-byte chunks of row r are permuted
// by an exclusive or with r % 8: the "128-byte swizzle" that both TMA and wgmma know.
constexpr int PANEL_COLUMNS = 64, PANEL_ROW_BYTES = 128;

template <int ROWS_, int COLUMNS_>
struct alignas(1024) SharedTile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr int PANELS = (COLUMNS + PANEL_COLUMNS - 1) / PANEL_COLUMNS, PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
  static_assert(ROWS % 8 == 0, "the swizzle repeats every 8 rows");

  char panels[PANELS][PANEL_BYTES];

  // A row's chunks of 16 bytes, counted across the panels.
  static DEVICE int chunk_offset(u32 row, u32 index) {
    return index / 8 * PANEL_BYTES + row * PANEL_ROW_BYTES + (index % 8 ^ row % 8) * 16;
  }

  DEVICE uint4& chunk(int row, int index) { return *reinterpret_cast<uint4*>(panels[0] + chunk_offset(row, index)); }
  DEVICE u32 chunk_address(int row, int index) const { return shared_address(this) + chunk_offset(row, index); }

  // From the address of a row's chunk 0 to that of any other, or from chunk 1 an even number further on.
  static DEVICE u32 along(u32 address, u32 chunks) { return (address ^ chunks % 8 * 16) + chunks / 8 * PANEL_BYTES; }
};

// A chunk by its address. Unlike the compiler's own accesses, these stay in the order in which they are written.
DEVICE uint4 load_shared(u32 address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

DEVICE void store_shared(u32 address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w)
               : "memory");
}

// What is read `once` is the first to leave the L2 cache, which then keeps the tables and partial results.
DEVICE u64 cache_policy(bool once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return once ? first : normal;
}

// A five-dimensional view of a tensor, made by jit/tensor_maps.py. Its first dimension is the head dim, and
// whatever lies outside the view is loaded as zeros and is not stored.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // Copies the map's box at `column` and `at`. The caller tells `arrival` how many bytes to expect.
  DEVICE void load_box(void* to, Barrier& arrival, int column, int4 at) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(to)),
        "l"(this), "r"(shared_address(&arrival)), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
        : "memory");
  }

  // Likewise with a `cache_policy`, to the same place and barrier in each of a cluster's CTAS.
  template <int CTAS>
  DEVICE void load_box(void* to, Barrier& arrival, int column, int4 at, u64 policy) const {
    if constexpr (CTAS == 1) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(to)),
          "l"(this), "r"(shared_address(&arrival)), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %9, %8;" ::"r"(shared_address(to)),
          "l"(this), "r"(shared_address(&arrival)), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
          "l"(policy), "h"(u16{(1 << CTAS) - 1})
          : "memory");
    }
  }

  // Copies a box into each panel of a tile.
  template <class Tile>
  DEVICE void load(Tile& tile, Barrier& arrival, int4 at) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; panel++) load_box(tile.panels[panel], arrival, panel * PANEL_COLUMNS, at);
  }

  // Likewise from one of its rows on, and with a `cache_policy`.
  template <class Tile>
  DEVICE void load(Tile& tile, Barrier& arrival, int4 at, int first_row, u64 policy) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; panel++) {
      load_box<1>(tile.panels[panel] + first_row * PANEL_ROW_BYTES, arrival, panel * PANEL_COLUMNS, at, policy);
    }
  }

  template <class Tile>
  DEVICE void expect_and_load(Tile& tile, Barrier& arrival, int4 at) const {
    arrival.expect(sizeof(Tile));
    load(tile, arrival, at);
  }

  // Copies the other way, and returns when the tile may be written again.
  template <class Tile>
  DEVICE void store(const Tile& tile, int4 at, int first_panel = 0) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; panel++) {
      asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::"r"(
                       shared_address(tile.panels[panel])),
                   "l"(this), "r"((first_panel + panel) * PANEL_COLUMNS), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
                   : "memory");
    }
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  }

  // Brings the boxes that `load` would as far as the L2 cache.
  template <class Tile>
  DEVICE void prefetch(int4 at, int first_panel = 0) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; panel++) {
      asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(this),
                   "r"((first_panel + panel) * PANEL_COLUMNS), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
                   : "memory");
    }
  }
};

// The coordinates, in a `bounded_rows` map, of a tile whose first `count` rows come from `row` on and whose other rows
// are zeros. Those rows may belong to another sequence and hold NaN, which P = 0 would not silence. `count` must not be
// 0: a box wholly outside a view touches the view's base address, which here is before the tensor.
DEVICE int4 bounded_rows(int tile_rows, int row, int count, int head, int batch) {
  return make_int4(tile_rows - count, row + count, head, batch);
}

// Likewise in a `bounded_groups` map, for a tile of which only the first `count` tokens are to be loaded or stored.
DEVICE int4 bounded_groups(int tile_tokens, int row, int count, int head, int batch) {
  return make_int4(head, tile_tokens - count, row + count, batch);
}
