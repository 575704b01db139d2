// How the wide kernel's output warpgroups widen FP8 tiles, in place, between their GEMMs. Each takes its own half.
//
// A warp issues an instruction every other cycle at best, so the four that gather would need twice the GEMMs' time.
#pragma once
#include "sm90/wide/layout.cuh"

// A row of a `LatentCache` has FP8 columns, each block of which has a scale, and then a panel in bf16. These are its
// places in bytes: see _core/latent.py.
constexpr bool V32_ROWS = LATENT_BYTES == 656, V4_ROWS = LATENT_BYTES == 584;
constexpr int V32_SCALES = 512, V32_WIDE_PANEL = 528, V4_WIDE_PANEL = 448, V4_ROW_BYTES = 576, V4_SCALE_BYTES = 8;

constexpr bool NARROW_ROPE = ROPE && QUANTISED && !V32_ROWS;
constexpr int SCALES_CHUNK = 8;  // of a row, where its scales wait: the first of an odd panel

// The panels of a half that are in CACHE_FORMAT.
DEVICE constexpr int uniform_panels(int columns, int half) {
  return panels_of_half(columns, half) - (V4_ROWS && half == 1);
}

// fp32 for each two panels, or E8M0 for each.
DEVICE float block_scale(uint2 scales, int panel) {
  if constexpr (V32_ROWS) return __uint_as_float(panel < 2 ? scales.x : scales.y);
  return __uint_as_float(max((scales.x >> 8 * panel & 255) << 23, 1u << 22));
}

DEVICE uint4 widen_eight(u32 first, u32 second, float scale) {
  constexpr Format WIDE = LATENT_BYTES > 0 ? Format::float16 : INPUT_FORMAT;
  const uint2 early = widen_four<CACHE_FORMAT, WIDE>(first), late = widen_four<CACHE_FORMAT, WIDE>(second);
  const auto scaled = [&](u32 pair) {
    if constexpr (LATENT_BYTES == 0) return pair;
    return pack_pair<INPUT_FORMAT>(widen(pair, WIDE) * scale, widen(pair >> 16, WIDE) * scale);
  };
  return {scaled(early.x), scaled(early.y), scaled(late.x), scaled(late.y)};
}

// Widens a tile's first `panels`, of at most MOST. A whole warpgroup calls it.
//
// Four lanes take a row, and eight take two rows whose swizzles keep both their loads and their stores in different
// banks. The last panels go first, since the first hold the scales.
template <int MOST, class Tile>
DEVICE void widen_tile(Tile& tile, int panels) {
  const int lane = lane_index(), first_row = threadIdx.x / 32 % 4 * 16 + (lane / 8 ^ lane / 4 % 2 * 5);
#pragma unroll 1
  for (int part = 0; part < 2; part++) {
    const int row = first_row + 8 * part;
    const u32 from = tile.chunk_address(row, lane % 4), to = tile.chunk_address(row, lane % 4 * 2);
#pragma unroll
    for (int pair = (MOST - 1) / 2 * 2; pair >= 0; pair -= 2) {
      if (pair >= panels) continue;
      const uint4 loaded[2] = {load_shared(from + pair * Tile::PANEL_BYTES),
                               load_shared((from ^ 64) + pair * Tile::PANEL_BYTES)};
      // With the scales last, ptxas cannot use one load before it starts the next, and so wait for each in turn.
      __syncwarp();
      const uint4 scales = LATENT_BYTES > 0 ? tile.chunk(row, SCALES_CHUNK) : uint4{};
      __syncwarp();  // the other lanes have loaded what this one overwrites
#pragma unroll
      for (int panel = pair; panel < pair + 2 && panel < MOST; panel++) {
        if (panel >= panels) break;
        const uint4 bytes = loaded[panel % 2];
        const float scale = block_scale({scales.x, scales.y}, panel);
        store_shared(to + panel * Tile::PANEL_BYTES, widen_eight(bytes.x, bytes.y, scale));
        store_shared((to ^ 16) + panel * Tile::PANEL_BYTES, widen_eight(bytes.z, bytes.w, scale));
      }
    }
  }
}

// Waits for a stage of the KEYS or the values to land, widens it, and marks it full. Of the keys, the second half goes
// with the panel of `panel_stage`.
template <bool KEYS>
DEVICE void widen_stage(Shared& shared, u32 stage, int half, u32 panel_stage) {
  constexpr int COLUMNS = KEYS ? HEAD_DIM : VALUE_DIM, MOST = uniform_panels(COLUMNS, 0);
  auto& pipeline = pipeline_of<KEYS>(shared);
  landed_of<KEYS>(shared, stage).wait(pipeline.parity(stage));
  widen_tile<MOST>(half_of<KEYS>(shared, stage), half == 0 ? MOST : uniform_panels(COLUMNS, 1));
  if (KEYS && NARROW_ROPE && half == 1) widen_tile<1>(shared.panels[panel_stage % PANEL_STAGES], 1);
  pipeline.full[pipeline.index(stage)].arrive();
}
