// Loads the forward kernel's KV tiles where TMA cannot: from small pages, from any first key, or from FP8.
//
// Beside wgmma, every access to shared memory and every shuffle is slow, so no single warp could keep up. Each of
// GATHER_WARPS takes the same few rows of every tile, of keys and of values in turn. A lane looks up one row's page,
// and eight lanes copy a row, so a step is four rows.
#pragma once
#include "attention/wide_kv.cuh"
#include "sm90/forward/scheduler.cuh"

constexpr int GATHER_WARPS = 3;

// Every lane arrives on a full barrier. Over FP8 so does a TMA load of widened rows, or the first warp in its place.
constexpr int GATHER_ARRIVALS = 32 * GATHER_WARPS + QUANTISED;

// One warp's rows of a tile.
class Band {
 public:
  static constexpr int STEPS = divide_up(TILE_KEYS / 4, GATHER_WARPS);
  static_assert(!GATHERED || 4 * STEPS <= 32);

  static constexpr u64 ABSENT = 1ull << 63;  // a bit that no address has

  const int first_row;

  DEVICE explicit Band(int warp) : first_row(4 * STEPS * warp) {}

  // The row that this lane looks up: one of those that its eight copy.
  static DEVICE int own_row() { return lane_index() % 8 * 4 + lane_index() / 8; }
  DEVICE bool has(int row) const { return row < 4 * STEPS && (row < 4 * FEWEST_STEPS || first_row + row < TILE_KEYS); }

  // Starts copying each lane's row, or zeros for an ABSENT one. FP8 rows are half as wide, and go to the last panels.
  template <class Tile>
  DEVICE void gather(Tile& tile, u64 own, int row_bytes) const {
    constexpr int CHUNKS = Tile::PANELS * (QUANTISED ? 4 : 8);
    const int chunk = lane_index() % 8;
    const u32 first = tile.chunk_address(first_row + lane_index() / 8, QUANTISED * first_narrow_chunk<Tile> + chunk);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (!has(4 * step)) break;
      const u64 from = __shfl_sync(ALL_LANES, own, step, 8);
#pragma unroll
      for (int line = 0; line < CHUNKS; line += 8) {
        if (line + 8 > CHUNKS && line + chunk >= CHUNKS) break;
        copy_chunk<false>(Tile::along(down(first, step), line),
                          reinterpret_cast<const char*>(from) + (line + chunk) * 16,
                          from >= ABSENT || (line + chunk) * 16 >= row_bytes);
      }
    }
  }

  // Widens the FP8 rows where they lie. Each lane takes the chunks that it copied, and loads them two steps ahead.
  template <class Tile>
  DEVICE void widen(Tile& tile) const {
#pragma unroll
    for (int line = 0; line < Tile::PANELS * 4; line += 8) {
      const int row = first_row + lane_index() / 8, chunk = line + lane_index() % 8;
      const bool exists = line + 8 <= Tile::PANELS * 4 || chunk < Tile::PANELS * 4;
      // Half the lanes store their chunk's second half first, so that eight lanes share no bank.
      const int side = lane_index() / 4 % 2;
      const u32 from = tile.chunk_address(row, first_narrow_chunk<Tile> + chunk);
      const u32 to = tile.chunk_address(row, 2 * chunk + side);
      uint4 loaded[STEPS];
#pragma unroll
      for (int ahead = 0; ahead < STEPS + 2; ahead++) {
        if (const int step = ahead - 2; step >= 0) {
          if (!has(4 * step)) break;
          const uint4 own = loaded[step], bytes = side ? uint4{own.z, own.w, own.x, own.y} : own;
          __syncwarp();  // the other lanes have loaded what this one overwrites
          if (exists) store(down(to, step), bytes.x, bytes.y), store(down(to ^ 16, step), bytes.z, bytes.w);
        }
        if (ahead < STEPS) loaded[ahead] = has(4 * ahead) ? load_shared(down(from, ahead)) : uint4{};
      }
    }
  }

 private:
  static constexpr int FEWEST_STEPS = TILE_KEYS / 4 - STEPS * (GATHER_WARPS - 1);

  template <class Tile>
  static constexpr int first_narrow_chunk = Tile::PANELS / 2 * 8;

  // From a chunk's address to that of the same chunk so many steps on.
  static DEVICE u32 down(u32 address, int steps) { return (address ^ steps % 2 * 64) + 4 * steps * PANEL_ROW_BYTES; }

  // Widens eight numbers into a chunk.
  static DEVICE void store(u32 address, u32 first, u32 second) {
    const uint2 early = widen_four<CACHE_FORMAT, INPUT_FORMAT>(first),
                late = widen_four<CACHE_FORMAT, INPUT_FORMAT>(second);
    store_shared(address, {early.x, early.y, late.x, late.y});
  }
};

// What limits a warp is the latency of one instruction after another, so the loop is unrolled and has few waits.
//
// 16-bit rows arrive on their stage's barrier by themselves. FP8 rows are widened while the next tile's are under way,
// unless smxx/widen_kv.cu has done that. The consumers fence the async proxy: here, a fence would
// wait for those loads.
template <class Arguments, class Shared>
class Gatherer {
 public:
  DEVICE Gatherer(const Arguments& arguments, Shared& shared, int warp)
      : arguments(arguments), shared(shared), band(warp) {}

  DEVICE void run() {
    for (u32 tile = 0; tile < arguments.schedule.max_tiles; tile++) {  // bounded for the reason in forward.cu
      shared.work_pipeline.wait(tile);
      const WorkTile& work = shared.work[tile % WORK_STAGES];
      if (warp_uniform(work.tokens) == 0) return wait_gathers();
      const int count = warp_uniform(work.kv.count);
      const int wide = QUANTISED && !LISTED ? warp_uniform(arguments.wide.count(work.sequence, work.kv)) : 0;
      if (count == 0) shared.work_wanted.arrive_as_warp();
      if (count > wide) gather_tiles(work, count, wide);
      if (wide > 0) load_wide_tiles(work, wide);
      shared.work_pipeline.release(tile);
    }
  }

 private:
  const Arguments& arguments;
  const Cache& cache = arguments.problem.cache;
  Shared& shared;
  const Band band;
  u32 stage = 0;

  // The loop reads no shared memory, where each access would hold it up.
  DEVICE void load_wide_tiles(const WorkTile& work, int count) {
    const WideKv& wide = arguments.wide;
    const WideRun& run = wide.runs[work.sequence];
    const int head = warp_uniform(work.kv_head),
              fetch_at = min(warp_uniform(work.kv.count) - 1, KV_TILES_LEFT_AT_FETCH);
    int first_row = warp_uniform(work.kv.row_of(count - 1) + run.first_row - run.first_key);
    int keys = warp_uniform(work.kv.keys_of(count - 1));
#pragma unroll 1
    for (int left = count - 1; left >= 0; left--, stage++, first_row -= TILE_KEYS, keys = TILE_KEYS) {
      if (left == fetch_at) shared.work_wanted.arrive_as_warp();
      const int4 box = bounded_rows(TILE_KEYS, first_row, keys, head, 0);
      Barrier& keys_loaded = shared.key_pipeline.acquire(stage);
      if constexpr (DYNAMIC_SCALES) {
        const int row = band.first_row + Band::own_row();
        const float2* own = wide.scales + (head * wide.capacity + first_row + min(row, keys - 1));
        shared.scales_of(stage).gather(row, &own->x, &own->y, row < keys, band.has(Band::own_row()));
      }
      load_wide(arguments.k, shared.keys, keys_loaded, box, 0);
      load_wide(arguments.v, shared.values, shared.value_pipeline.acquire(stage), box, 1);
    }
  }

  template <class Tile>
  DEVICE void load_wide(const TensorMap& map, Tile (&tiles)[KV_STAGES], Barrier& loaded, int4 box, int warp) const {
    if (band.first_row == Band(warp).first_row && elect_one()) {
      map.expect_and_load(tiles[stage % KV_STAGES], loaded, box);
    }
    __syncwarp();
    loaded.arrive_after_gathers();
  }

  // Those from number `first` on.
  DEVICE void gather_tiles(const WorkTile& work, int count, int first) {
    // Pages are looked up a tile ahead. Only the first tile can lack keys. The check of the pages finds an int64 entry
    // whose upper half is wrong.
    const int row = min(band.first_row + Band::own_row(), TILE_KEYS - 1);
    const int first_tile = work.kv.tile_of(count - 1);
    int key = work.kv.row_of(first_tile) + row;
    int entry = row < work.kv.keys_of(first_tile) ? cache.look_up(work.sequence, key).low : -1;
#pragma unroll 1
    for (int left = count - 1; left >= first; left--, stage++) {
      if (left == min(count - 1, KV_TILES_LEFT_AT_FETCH)) shared.work_wanted.arrive_as_warp();
      const int sequence = work.sequence, head = work.kv_head;
      const Slot slot = cache.slot({entry, entry >> 31}, key);
      key = LISTED ? work.kv.row_of(work.kv.tile_of(max(left - 1, 0))) + row : key - (left > 0 ? TILE_KEYS : 0);
      if (left > 0) entry = cache.look_up(sequence, key).low;

      start<true>(cache.keys, shared.keys, shared.key_pipeline, slot, head);
      if (QUANTISED && left < count - 1) widen<1>(shared.values, shared.value_pipeline, stage - 1);
      // With two stages, the consumers need these keys as soon as they free a buffer for the values.
      if constexpr (QUANTISED && KV_STAGES == 2) widen<0>(shared.keys, shared.key_pipeline, stage);
      start<false>(cache.values, shared.values, shared.value_pipeline, slot, head);
      if constexpr (QUANTISED && KV_STAGES > 2) widen<1>(shared.keys, shared.key_pipeline, stage);
    }
    if constexpr (QUANTISED) widen<0>(shared.values, shared.value_pipeline, stage - 1);
  }

  template <bool KEYS, class Tile>
  DEVICE void start(const Pool& pool, Tile (&tiles)[KV_STAGES], Pipeline<KV_STAGES>& pipeline, Slot slot, int head) {
    const u64 row = reinterpret_cast<u64>(pool.data) + u32(slot.page) * pool.page_stride +
                    u32(slot.row) * pool.row_stride + u32(head) * pool.head_stride;
    Barrier& loaded = pipeline.acquire(stage);
    band.gather(tiles[stage % KV_STAGES], slot.exists() ? row : row | Band::ABSENT, pool.row_bytes);
    if constexpr (KEYS && DYNAMIC_SCALES) {
      cache.gather_scales(shared.scales_of(stage), band.first_row + Band::own_row(), slot, head,
                          band.has(Band::own_row()));
    }
    QUANTISED ? commit_gathers() : loaded.arrive_after_gathers();
  }

  // Finishes a tile that was started before LATER others.
  template <int LATER, class Tile>
  DEVICE void widen(Tile (&tiles)[KV_STAGES], Pipeline<KV_STAGES>& pipeline, u32 landed) const {
    wait_gathers_but<LATER>();
    band.widen(tiles[landed % KV_STAGES]);
    Barrier& full = pipeline.full[landed % KV_STAGES];
    full.arrive();
    if (band.first_row == 0) full.arrive_as_warp();
  }
};
