// Fills a tile for wgmma from a paged cache. A whole warp does it.
#pragma once
#include "call/pages.cuh"

// The rows of one box of a `page_rows` map.
constexpr int BOX_ROWS = 16;

template <Format FROM, Format TO>
DEVICE uint4 widen_eight(u32 first, u32 second) {
  const uint2 early = widen_four<FROM, TO>(first), late = widen_four<FROM, TO>(second);
  return {early.x, early.y, late.x, late.y};
}

// Widens FP8 rows, gathered with SPREAD = 2, where they lie. Each lane takes the pieces that it copied itself, and
// loads one ahead, since wgmma keeps it waiting. It goes down the tile 8 rows at a time, which leaves the swizzle as it
// is.
template <Format FROM, Format TO, class Tile>
DEVICE void widen_tile(Tile& tile) {
  constexpr int STEPS = Tile::ROWS / 8, STRIDE = 8 * PANEL_ROW_BYTES / sizeof(uint4);
  const int side = Tile::PANELS > 1 ? spread_side() : 0;  // one panel's rows need only the first four lanes
#pragma unroll 1
  for (int piece = lane_index() % 8; piece < Tile::COLUMNS / 16; piece += 8) {
#pragma unroll 1
    for (int row = lane_index() / 8; row < 8; row += 4) {
      const int offset = Tile::piece_offset(row, 2 * piece + side);
      uint4* own = reinterpret_cast<uint4*>(tile.panels[0] + offset);
      uint4* other = reinterpret_cast<uint4*>(tile.panels[0] + (offset ^ 16));
      uint4 next = *own;
#pragma unroll 2
      for (int step = 0; step < STEPS; step++) {
        const uint4 bytes = side ? uint4{next.z, next.w, next.x, next.y} : next;
        if (step + 1 < STEPS) next = own[(step + 1) * STRIDE];
        own[step * STRIDE] = widen_eight<FROM, TO>(bytes.x, bytes.y);
        other[step * STRIDE] = widen_eight<FROM, TO>(bytes.z, bytes.w);
      }
    }
  }
}

// The keys of one sequence and KV head that a tile is to hold. Its other rows become zeros.
struct Stretch {
  int sequence, head, first_key, count;
};

// Whole boxes of 16-bit rows go through the copy engine. Anything else is gathered: an edge, small pages, or FP8.
template <Format CACHE_FORMAT, Format TILE_FORMAT, class Tile, int STAGES>
DEVICE void load_paged_tile(const Cache& cache, const Pool& pool, const TensorMap& map, Stretch stretch, Tile& tile,
                            Ring<STAGES>& ring, u32 item) {
  constexpr bool NARROW = CACHE_FORMAT != TILE_FORMAT;
  const int lane = lane_index();
  if (!NARROW && stretch.count == Tile::ROWS) {
    const Slot slot = cache.locate(stretch.sequence, stretch.first_key + min(lane * BOX_ROWS, Tile::ROWS - BOX_ROWS));
    if (__all_sync(ALL_LANES, slot.exists() && slot.row + BOX_ROWS <= cache.page_size.value)) {
      Barrier& loaded = ring.acquire(item);
      if (lane == 0) loaded.expect(sizeof(Tile));
#pragma unroll
      for (int box = 0; box < Tile::ROWS / BOX_ROWS; box++) {
        const int row = __shfl_sync(ALL_LANES, slot.row, box), page = __shfl_sync(ALL_LANES, slot.page, box);
        if (elect_one()) map.load(tile, loaded, make_int4(row, stretch.head, page, 0), box * BOX_ROWS);
      }
      return;
    }
  }
  const auto locate = [&](int row) {
    return row < stretch.count ? cache.locate(stretch.sequence, stretch.first_key + row) : NO_SLOT;
  };
  Slot slot = locate(lane);
  Barrier& loaded = ring.acquire(item);
#pragma unroll 1
  for (int row = 0; row + 32 <= Tile::ROWS; row += 32) {
    pool.gather<32, false, 1 + NARROW>(tile, row, slot, stretch.head);
    slot = locate(row + 32 + lane);
  }
  if constexpr (Tile::ROWS % 32 != 0) pool.gather<16, false, 1 + NARROW>(tile, Tile::ROWS - 16, slot, stretch.head);
  wait_gathers();
  if constexpr (NARROW) widen_tile<CACHE_FORMAT, TILE_FORMAT>(tile);
  publish_to_copy_engine();
  __syncwarp();
  loaded.arrive_as_warp();
}
