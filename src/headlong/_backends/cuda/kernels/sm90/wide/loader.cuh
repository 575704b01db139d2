// The wide kernel's TMA loads: of Q always, and of K and V unless they are GATHERED.
#pragma once
#include "sm90/wide/layout.cuh"

// Whole warps call it.
struct QueryLoader {
  const Arguments& arguments;
  Shared& shared;
  const WorkTile& work;

  // What goes to registers passes through the next stages of the keys. Returns the barrier, on which none has arrived.
  DEVICE Barrier& load_held_part(u32& stage, u32& panel_stage, bool active) const {
    Barrier& loaded = acquire_for_loads<true>(shared, stage);
    if constexpr (ROPE) shared.panel_pipeline.acquire(panel_stage);
    if (active && elect_one()) {
      load<KeyHalf::PANELS>(arguments.q, shared.keys[stage % KEY_STAGES], 0, loaded, 0);
      if (ROPE)
        load<1>(arguments.q_rope, shared.panels[panel_stage % PANEL_STAGES], 0, loaded, arguments.q_rope_column);
      arguments.q.prefetch<ResidentQueries>(box(), KeyHalf::PANELS);
    }
    __syncwarp();
    stage++, panel_stage += ROPE;
    return loaded;
  }

  // Waits for the last S of the Q tile before. `number` counts the tiles that have keys.
  DEVICE void load_resident_part(u32 number) const {
    Barrier& loaded = shared.q_pipeline.acquire(number);
    if (elect_one()) {
      constexpr int PANELS = ResidentQueries::PANELS - (TRANSPOSED && ROPE);
      load<PANELS>(arguments.q, shared.queries, 0, loaded, HOLDS_QUERIES * KeyHalf::COLUMNS);
      if (TRANSPOSED && ROPE) load<1>(arguments.q_rope, shared.queries, PANELS, loaded, arguments.q_rope_column);
      loaded.arrive();
    }
    __syncwarp();
  }

 private:
  DEVICE int4 box() const { return work.box(arguments.schedule.tokens_per_tile); }

  template <int PANELS, class Tile>
  DEVICE void load(const TensorMap& map, Tile& tile, int first_panel, Barrier& loaded, int column) const {
    const Schedule& schedule = arguments.schedule;
    loaded.hold(schedule.heads_per_tile * schedule.tokens_per_tile * PANELS * PANEL_ROW_BYTES);
    const int4 at = box();
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      map.load_box(tile.panels[first_panel + panel], loaded, column + panel * PANEL_COLUMNS, at);
    }
  }
};

// One warp loads the KEYS, and one any values of their own. A tile is BOXES boxes, each within a page. The CTAs of a
// cluster take the panels in turn, and multicast them.
template <bool KEYS>
class TileLoader {
 public:
  DEVICE TileLoader(const Arguments& arguments, Shared& shared) : arguments(arguments), shared(shared) {}

  DEVICE void run() {
    WorkTile work;
    for (u32 tile = 0, loaded_tiles = 0; take_work(shared, tile, work); tile++) {
      if (KEYS && work.kv.count == 0) shared.work_wanted.arrive_as_warp();
      if (work.kv.count == 0) continue;
      const QueryLoader queries{arguments, shared, work};
      int entry = look_up(work, work.kv.count - 1);
      if constexpr (KEYS) queries.load_held_part(stage, panel_stage, true).arrive_as_warp();
#pragma unroll 1
      for (int kv_tile = work.kv.count - 1; kv_tile >= 0; kv_tile--) {
        if (KEYS && kv_tile == min(work.kv.count - 1, KV_TILES_LEFT_AT_FETCH)) shared.work_wanted.arrive_as_warp();
        const int4 box = own_box(work, kv_tile, entry);
        entry = look_up(work, kv_tile - 1);
        load_half<0>(box);
        if (KEYS && kv_tile == work.kv.count - 1) queries.load_resident_part(loaded_tiles++);
        load_half<1>(box);
      }
    }
  }

 private:
  static constexpr int BOXES = TILE_KEYS / BOX_KEYS, COLUMNS = KEYS ? HEAD_DIM : VALUE_DIM;

  const Arguments& arguments;
  Shared& shared;
  const Cache& cache = arguments.problem.cache;
  const TensorMap& map = KEYS ? arguments.k : arguments.v;
  u32 stage = 0, panel_stage = 0;

  // Lane b has box b of the tile. TMA cannot load an empty one, so a box past the last key repeats the tile's first,
  // which the mask then hides.
  static DEVICE int own_offset(const WorkTile& work, int kv_tile) {
    const int first = max(kv_tile, 0) * TILE_KEYS, own = first + lane_index() % BOXES * BOX_KEYS;
    return own < work.kv.keys ? own : first;
  }

  // The check of the pages finds an entry that is not in the pool.
  DEVICE int look_up(const WorkTile& work, int kv_tile) const {
    return PAGED ? cache.look_up(work.sequence, work.kv.first_row + own_offset(work, kv_tile)).low : work.batch;
  }

  DEVICE int4 own_box(const WorkTile& work, int kv_tile, int entry) const {
    const int offset = own_offset(work, kv_tile), key = work.kv.first_row + offset;
    const Slot slot = PAGED ? cache.slot({entry, entry >> 31}, key) : Slot{entry, key};
    return bounded_rows(BOX_KEYS, slot.row, min(work.kv.keys - offset, BOX_KEYS), work.kv_head, max(slot.page, 0));
  }

  static DEVICE int4 of_lane(int4 box, int lane) {
    const auto take = [&](int value) { return __shfl_sync(ALL_LANES, value, lane); };
    return {take(box.x), take(box.y), take(box.z), take(box.w)};
  }

  template <int HALF>
  DEVICE void load_half(int4 box) {
    constexpr int PANELS = panels_of_half(COLUMNS, HALF), COLUMN = HALF * first_half(COLUMNS);
    constexpr bool HAS_ROPE = KEYS && ROPE && HALF == 1;
    Barrier& loaded = pipeline_of<KEYS>(shared).acquire(stage);
    if (lane_index() == 0) loaded.expect((PANELS + HAS_ROPE) * Panel::PANEL_BYTES);
    load<PANELS, CLUSTER>(half_of<KEYS>(shared, stage++), loaded, COLUMN, box);
    if constexpr (HAS_ROPE) {  // each CTA loads its own, since its P takes the panel's place
      shared.panel_pipeline.acquire(panel_stage);
      load<1, 1>(shared.panels[panel_stage++ % PANEL_STAGES], loaded, HEAD_DIM, box);
    }
  }

  template <int PANELS, int CTAS, class Tile>
  DEVICE void load(Tile& tile, Barrier& loaded, int column, int4 own) const {
    const u64 policy = cache_policy(cache.keys.read_once && CTAS == CLUSTER);
#pragma unroll 1
    for (int box = 0; box < BOXES; box++) {
      const int4 at = of_lane(own, box);
      if (elect_one()) {
#pragma unroll
        for (int first = 0; first < PANELS; first += CTAS) {
          const int panel = first + cluster_rank() % CTAS;
          if (first + CTAS > PANELS && panel >= PANELS) break;
          map.load_box<CTAS>(tile.panels[panel] + box * BOX_KEYS * PANEL_ROW_BYTES, loaded,
                             column + panel * PANEL_COLUMNS, at, policy);
        }
      }
      __syncwarp();
    }
  }
};
