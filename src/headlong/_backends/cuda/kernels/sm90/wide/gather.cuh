// Loads the wide kernel's KV tiles where TMA cannot: by index, from small pages, from any first key, or from FP8.
//
// Each warp takes the same GATHER_ROWS of every tile. A lane looks up one row, and eight lanes copy a 128-byte line.
// The other warpgroups fence the async proxy: here, a fence would wait for the loads under way.
#pragma once
#include "sm90/wide/loader.cuh"
#include "sm90/wide/widen.cuh"

// Every lane's copies arrive by themselves. Each warp arrives too, for its `Holes` or its TMA load of Q.
constexpr int GATHER_ARRIVALS = GATHER_WARPS * (32 + 1);

// Gathers the KEYS, or any values of their own. The last panel of a ROPE variant goes with the second half.
template <bool KEYS>
class Gatherer {
 public:
  DEVICE Gatherer(const Arguments& arguments, Shared& shared, int warp)
      : arguments(arguments), shared(shared), first_row(warp % GATHER_WARPS * GATHER_ROWS) {}

  // The work tile has keys.
  DEVICE void gather(const WorkTile& work) {
    const QueryLoader queries{arguments, shared, work};
    const bool loads_queries = KEYS && first_row == TILE_KEYS - GATHER_ROWS;
    place = {warp_uniform(INDEXED ? work.query_row : work.sequence), 0, warp_uniform(work.kv_head),
             warp_uniform(work.kv.first_row), warp_uniform(work.kv.keys)};
    const int last = divide_up(place.keys, TILE_KEYS) - 1;
    look_up(last);
    if constexpr (KEYS && HOLDS_QUERIES) arrive(queries.load_held_part(stage, panel_stage, loads_queries));
#pragma unroll 1
    for (int kv_tile = last; kv_tile >= 0; kv_tile--) {
      find_rows(kv_tile);
      look_up(kv_tile - 1);
      gather_half<0>();
      if (loads_queries && kv_tile == last) queries.load_resident_part(loaded_tiles++);
      gather_half<1>();
    }
  }

 private:
  static constexpr int COLUMNS = KEYS ? HEAD_DIM : VALUE_DIM, STEPS = GATHER_ROWS / 4;

  const Arguments& arguments;
  Shared& shared;
  const int first_row;
  const Cache& cache = arguments.problem.cache;
  const Pool& pool = KEYS ? cache.keys : cache.values;
  u32 stage = 0, panel_stage = 0, loaded_tiles = 0;
  KvTile place;             // all the work tile's keys, so that the loop need not read them from shared memory
  IndexTable::Words entry;  // of this lane's row of the next tile
  // Beside wgmma every shuffle is slow, so the rows' addresses are passed round once, and kept.
  const char* rows[STEPS];  // the first chunk that this lane copies of each
  const char* scales;       // of the row that it looked up, in a `LatentCache`
  u32 absent, invalid;      // the warp's part of the tile's `Holes`

  DEVICE void arrive(Barrier& loaded) const {
    loaded.arrive_after_gathers();
    if (lane_index() == 0) loaded.arrive();
    __syncwarp();
  }

  // This lane's row among the work tile's keys.
  DEVICE u32 own_key(int kv_tile) const { return kv_tile * TILE_KEYS + first_row + lane_index() % GATHER_ROWS; }

  DEVICE void look_up(int kv_tile) {
    entry = {-1, -1};
    if (own_key(kv_tile) >= place.keys) return;
    const int key = place.row + own_key(kv_tile);
    entry =
        INDEXED ? arguments.indexed->list(place.sequence, place.head).fetch(key) : cache.look_up(place.sequence, key);
  }

  DEVICE void find_rows(int kv_tile) {
    Slot slot;
    if constexpr (INDEXED) {
      const IndexedKeys& indexed = *arguments.indexed;
      const int index = indexed.entries.value(entry);
      slot = indexed.slot(cache, index);
      invalid = __ballot_sync(ALL_LANES, indexed.is_past_slots(index));
    } else {  // the check of the pages finds an int64 entry whose upper half is wrong
      slot = cache.slot({entry.low, entry.low >> 31}, place.row + own_key(kv_tile));
    }
    absent = __ballot_sync(ALL_LANES, !slot.exists());
    const char* own = pool.data + u32(max(slot.page, 0)) * pool.page_stride + u32(slot.row) * pool.row_stride +
                      u32(place.head) * pool.head_stride;
    scales = own +
             (V32_ROWS ? V32_SCALES : i64{cache.page_size.value - slot.row} * V4_ROW_BYTES + slot.row * V4_SCALE_BYTES);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const u64 row = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(own), 4 * step + lane_index() / 8);
      rows[step] = reinterpret_cast<const char*>(row) + lane_index() % 8 * 16;
    }
  }

  template <int HALF>
  DEVICE void gather_half() {
    constexpr int ELEMENT_BYTES = QUANTISED ? 1 : 2, PANELS = uniform_panels(COLUMNS, HALF);
    Barrier& loaded = acquire_for_loads<KEYS>(shared, stage);
    auto& tile = half_of<KEYS>(shared, stage);
    copy<PANELS, QUANTISED>(tile, 0, HALF * first_half(COLUMNS) * ELEMENT_BYTES);
    if constexpr (V4_ROWS && HALF == 1) copy<1, false>(tile, PANELS, V4_WIDE_PANEL);
    if constexpr (LATENT_BYTES > 0) copy_scales(tile, HALF);
    if (INDEXED && KEYS && HALF == 0 && lane_index() == 0) {
      Holes& holes = (*shared.holes)[stage % KEY_STAGES];
      holes.absent[first_row / GATHER_ROWS] = absent, holes.invalid[first_row / GATHER_ROWS] = invalid;
    }
    __syncwarp();
    if constexpr (KEYS && ROPE && HALF == 1) {
      shared.panel_pipeline.acquire(panel_stage);
      copy<1, NARROW_ROPE>(shared.panels[panel_stage++ % PANEL_STAGES], 0,
                           V32_ROWS ? V32_WIDE_PANEL : HEAD_DIM * ELEMENT_BYTES);
    }
    arrive(loaded);
    stage++;
  }

  // Starts copying PANELS panels from `start` bytes into each row, or zeros for an absent one and past its end. If
  // NARROW, each even panel gets the FP8 numbers of two: a line that is split between panels would be read twice.
  template <int PANELS, bool NARROW, class Tile>
  DEVICE void copy(Tile& tile, int first_panel, int start) const {
    constexpr int CHUNKS = PANELS * (NARROW ? 4 : 8);
    const int lane = lane_index() % 8;
    const u32 first = tile.chunk_address(first_row + lane_index() / 8, 8 * first_panel + lane);
    const u64 policy = cache_policy(pool.read_once);
    const u32 own_absent = absent >> lane_index() / 8;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const u32 to = (first ^ step % 2 * 64) + 4 * step * PANEL_ROW_BYTES;
#pragma unroll
      for (int line = 0; line < CHUNKS; line += 8) {
        if (line + 8 > CHUNKS && line + lane >= CHUNKS) break;
        const bool inside = LATENT || start + (line + lane) * 16 < pool.row_bytes;
        copy_chunk(to + line / 8 * (1 + NARROW) * Tile::PANEL_BYTES, rows[step] + start + line * 16,
                   (inside ? own_absent : ~0u) & 1 << 4 * step, policy);
      }
    }
  }

  template <class Tile>
  DEVICE void copy_scales(Tile& tile, int half) const {
    constexpr int BYTES = V32_ROWS ? 8 : 4;
    if (lane_index() >= GATHER_ROWS) return;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; cp.async.ca.shared.global [%0], [%1], %2, p;}" ::"r"(
                     tile.chunk_address(first_row + lane_index(), SCALES_CHUNK)),
                 "l"(scales + half * BYTES), "n"(BYTES), "r"(absent >> lane_index() & 1)
                 : "memory");
  }
};
