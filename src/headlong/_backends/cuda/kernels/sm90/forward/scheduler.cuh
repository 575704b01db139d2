// The forward kernels' dynamic persistent tile scheduler. It runs on the device, with no host-side plan.
//
// With SPLITS, the first work tiles are the KV splits of attention/kv_splits.cuh, and the whole Q tiles follow.
#pragma once
#include "attention/promotion.cuh"
#include "sm90/forward/head_max.cuh"
#include "sm90/forward/listing.cuh"
#include "sm90/forward/splits.cuh"

// Turns an index into a `WorkTile`. A whole warp calls it.
struct Scheduler {
  const Schedule& schedule;
  const Problem& problem;
  const int& tokens_per_tile;  // the `SplitList`'s, if there is one
  Lister& lister;
  const Batch& batch = problem.batch;

  // False for an index that stands for no tile.
  DEVICE bool find(int work_tile, WorkTile& work) const {
    Sequence sequence;
    int2 place;
    if constexpr (PACKED) {
      const int tile = work_tile / schedule.slices;
      const ListedTile listed = LEAVES_SHORT ? schedule.long_tiles.tiles[tile] : ListedTile{};
      work.sequence = LEAVES_SHORT ? listed.sequence : packed_sequence(tile);
      work.batch = 0;
      sequence = batch.sequence<true>(work.sequence);
      const int tiles = divide_up(sequence.queries, tokens_per_tile);
      work_tile -=
          (LEAVES_SHORT ? tile - listed.number : tiles_before(work.sequence) / tokens_per_tile) * schedule.slices;
      if (work_tile < 0 || work_tile >= tiles * schedule.slices) return false;
      if (is_left_to_decode(problem, sequence)) return false;
      place = order(work_tile, schedule.slices, tiles, sequence.key_end);
    } else {
      const int tiles = divide_up(batch.query_rows + left_out_before(MAX_LENGTH), tokens_per_tile);
      place = order(work_tile, batch.sequences * schedule.slices, tiles, batch.key_rows);
      work.sequence = work.batch = place.x / schedule.slices;
      place.x -= work.sequence * schedule.slices;
      sequence = batch.sequence<false>(work.sequence);
    }
    fill(sequence, place, tokens_per_tile, work);
    return !RENORMALISE || has_coarse_lse(work);
  }

  DEVICE bool find(int work_tile, const SplitList& list, WorkTile& work) const {
    if (work_tile >= list.head.split_tiles) {
      if (!find(work_tile - list.head.split_tiles, work)) return false;
      *work.split = {0, 1};
      const auto is_before = [&](int entry) { return list.sequences[entry].index <= work.sequence; };
      return list.head.count == 0 || list.sequences[last_that(0, list.head.count, is_before)].index != work.sequence;
    }
    const auto is_before = [&](int entry) { return list.sequences[entry].first_tile <= work_tile; };
    const SplitSequence& listed = list.sequences[last_that(0, list.head.count, is_before)];
    const u32 tiles = listed.tiles(tokens_per_tile), own = work_tile - listed.first_tile;
    const u32 split = own / tiles / schedule.slices;
    work.sequence = listed.index;
    work.batch = PACKED ? 0 : listed.index;
    // The offsets may have changed under the launch, and the list says where the results have room.
    const Sequence sequence = batch.sequence<PACKED>(listed.index);
    if (PACKED && sequence.queries != listed.queries) return false;
    fill(sequence, make_int2(own / tiles - split * schedule.slices, own % tiles), listed.tokens_per_tile(tiles), work);
    work.kv.keep_split(split, listed.splits);
    const int token = split * listed.queries + work.query_row - sequence.first_query;
    *work.split = {int(split), listed.splits, listed.first_result + token * problem.heads + work.head};
    return true;
  }

  // Likewise for a number among one sequence's Q tiles, of all slices.
  DEVICE bool find(int index, const Sequence& sequence, u32 number, WorkTile& work) const {
    const int q_tile = number / schedule.slices;
    if (q_tile * tokens_per_tile >= sequence.queries || is_left_to_decode(problem, sequence)) return false;
    work.sequence = index;
    work.batch = PACKED ? 0 : index;
    fill(sequence, make_int2(number - q_tile * schedule.slices, q_tile), tokens_per_tile, work);
    return true;
  }

  // Some of the rows, or all, may lie past the tile's tokens.
  DEVICE Visits visits(const WorkTile& work, const KvTiles<TILE_KEYS>& tiles, int first_row, int last_row) const {
    return problem.mask.visits<DRAFTS>(tiles, schedule.place(first_row).token,
                                       min(schedule.place(last_row).token, work.tokens - 1));
  }
  DEVICE ListedVisits visits(const WorkTile& work, const ListedKvTiles<TILE_KEYS>& tiles, int, int last_row) const {
    return lister.visits(tiles, min(schedule.place(last_row).token, work.tokens - 1));
  }

 private:
  DEVICE int left_out_before(int tile) const { return PACKED || SPLITS ? 0 : schedule.low_tiles.left_out_before(tile); }

  DEVICE bool has_coarse_lse(const WorkTile& work) const {
    bool found = false;
#pragma unroll
    for (int row = 0; row < 64 * CONSUMERS; row += 32) {
      const Query query = work.query(schedule.place(row + lane_index()));
      const float lse = *problem.lse_at(work.batch, query.row, query.head);
      found |= !is_empty(lse) && fabsf(lse) > LARGE_LSE;
    }
    return __any_sync(ALL_LANES, found);
  }

  DEVICE void list(const Sequence& sequence, int first_token, WorkTile& work, KvTiles<TILE_KEYS>& tiles) const {
    problem.mask.list<DRAFTS>(sequence, first_token, work.tokens, tiles);
  }
  DEVICE void list(const Sequence& sequence, int first_token, WorkTile& work, ListedKvTiles<TILE_KEYS>& tiles) const {
    lister.list(sequence, first_token, work, tiles);
  }

  // Work tile index -> (slice, Q tile from the end), in sections whose K and V fit the L2 cache.
  DEVICE int2 order(u32 work_tile, u32 slices, u32 tiles, int keys) const {
    const u32 kv_heads = max(schedule.cached_keys / max(keys, 1), 1);
    const u32 section = min(static_cast<u64>(kv_heads) * schedule.slices_per_kv_head, static_cast<u64>(slices));
    return work_tile_coordinates(work_tile, slices, tiles, section);
  }

  // Counts every packed sequence before `index` as padded by a tile less one token. Divided by `tokens_per_tile`, that
  // numbers the tiles of all sequences with no scan of their lengths, and with at most one spare number a sequence.
  DEVICE int tiles_before(int index) const { return batch.packed_start(index) + (index + 1) * (tokens_per_tile - 1); }

  // The last sequence whose tiles start at or before `tile`.
  DEVICE int packed_sequence(int tile) const {
    const int limit = (tile + 1) * tokens_per_tile;
    return last_that(-1, batch.sequences + 2, [&](int index) { return tiles_before(index) < limit; });
  }

  // Tiles count back from the last token, so the one that is not full is the one that a causal mask makes cheapest.
  DEVICE void fill(Sequence sequence, int2 place, int height, WorkTile& work) const {
    if (DRAFTS && sequence.validity == Validity::valid && sequence.queries > problem.drafts.width) {
      sequence = sequence.without_keys(Validity::bad);
    }
    work.head = place.x * schedule.heads_per_tile;
    work.kv_head = place.x / schedule.slices_per_kv_head;
    const auto end_of = [&](int tile) { return sequence.queries - tile * height + left_out_before(tile); };
    const int end_token = end_of(place.y), first_token = max(end_of(place.y + 1), 0);
    work.validity = sequence.validity;
    work.query_row = sequence.first_query + first_token;
    work.tokens = end_token - first_token;
    if constexpr (ELEMENTWISE) *work.start = {sequence.first_query, sequence.first_key};
    list(sequence, first_token, work, work.kv);
  }
};

// If GATHERED, the scheduler's warp also checks the pages and stores the output. Otherwise it has none of these.
struct NoChores {
  DEVICE void check_pages(u32) const {}
  DEVICE void store_before(u32) const {}
};

// Publishes the CTA's tile'th `WorkTile` to the other warps and loads its Q tile. Returns when the next is wanted.
template <class Arguments, class Shared, class Chores>
DEVICE void publish_work(const Arguments& arguments, Shared& shared, const Scheduler& scheduler, const WorkTile& work,
                         u32 tile, const Chores& chores) {
  using QueryTile = decltype(shared.rows[0].queries);
  const Schedule& schedule = arguments.schedule;
  const int lane = lane_index();
  Barrier& published = shared.work_pipeline.acquire(tile);
  if (lane < CONSUMERS)
    shared.visits[tile % WORK_STAGES][lane] = scheduler.visits(work, work.kv, 64 * lane, 64 * lane + 63);
  if (lane == 0) {
    WorkTile& stored = shared.work[tile % WORK_STAGES] = work;
    if (QUANTISED && work.validity == Validity::valid) {
      const Problem& problem = arguments.problem;
      stored.key_scale = problem.cache.keys.scale(work.sequence, work.kv_head);
      stored.value_scale = problem.value_scale * problem.cache.values.scale(work.sequence, work.kv_head);
    }
  }
  if (lane < CONSUMERS) published.arrive();
  if (STARTS_EARLY && tile == 0) pdl_wait();
  if constexpr (GATHERED && Q_STAGES == 1) chores.store_before(tile);
  if (lane == 0) {
    const int4 at = work.box(schedule.tokens_per_tile);
    if (Q_STAGES == 1 && tile > 0) arguments.q.template prefetch<QueryTile>(at);
    Barrier& loaded = shared.q_pipeline.acquire(tile);
    loaded.expect(schedule.heads_per_tile * schedule.tokens_per_tile * QueryTile::PANELS * PANEL_ROW_BYTES);
    arguments.q.load(shared.rows[tile % Q_STAGES].queries, loaded, at);
    if constexpr (!GATHERED) shared.work_wanted.wait(tile % 2);
  }
  __syncwarp();
  if constexpr (GATHERED) {
    if constexpr (Q_STAGES > 1) chores.store_before(tile);
    chores.check_pages(tile);
    shared.work_wanted.wait(tile % 2);
  }
}

// If SEGMENTED, a Q tile with very many keys becomes one `WorkTile` for each segment, as attention/promotion.cuh
// explains. Cut here, they cost the consumers' loop no register.
template <bool SEGMENTED, class Arguments, class Shared, class Chores = NoChores>
DEVICE void schedule_tiles(const Arguments& arguments, Shared& shared, const SplitList* list = nullptr,
                           const Chores& chores = {}) {
  const Schedule& schedule = arguments.schedule;
  Lister lister(arguments.problem, schedule, arguments.elementwise->map);
  const Scheduler scheduler{schedule, arguments.problem, SPLITS ? list->head.tokens_per_tile : schedule.tokens_per_tile,
                            lister};
  const int lane = lane_index();
  u32 tile = 0;
  const auto all_tiles = [&] {
    if constexpr (LEAVES_SHORT) return *schedule.long_tiles.count * schedule.slices;
    return SPLITS ? list->head.split_tiles + list->head.whole_tiles : schedule.work_tiles;
  };
  const auto after = [&](int work_tile) -> int {
    if constexpr (RENORMALISE) return work_tile + gridDim.x;  // it mostly finds nothing, which is quicker than a fetch
    if constexpr (SPLITS || LEAVES_SHORT) return schedule.fetch(all_tiles());
    return schedule.is_static ? schedule.in_next_wave(work_tile) : schedule.fetch();
  };
  // The FP8 kernel has no other warp to spare for this. It stays two tiles behind, which the consumers have finished.
  constexpr bool REDUCES_MAX = MAX_OF_HEADS && is_fp8(INPUT_FORMAT);
  const auto reduce_max = [&](u32 count) {  // of the tiles published
    if (count == 1) HeadMax::clear(arguments.problem, schedule);
    if (count < 3) return;
    (*shared.head_max).reduce(arguments.problem, schedule, count - 3, shared.work[(count - 3) % WORK_STAGES]);
  };
  const Batch& batch = arguments.problem.batch;
  if (STARTS_EARLY && (batch.key_start.given() || batch.key_end.given() || batch.q_offsets.given())) pdl_wait();
  for (int work_tile = blockIdx.x; work_tile < all_tiles(); work_tile = after(work_tile)) {
    WorkTile work;
    if (!(SPLITS ? scheduler.find(work_tile, *list, work) : scheduler.find(work_tile, work))) continue;
#pragma unroll 1
    for (;; work.kv.take_rest()) {
      work.kv.keep_first(divide_up(SEGMENTED ? SEGMENT_TERMS : MAX_LENGTH, TILE_KEYS));
      publish_work(arguments, shared, scheduler, work, tile, chores);
      const WorkTile& stored = shared.work[tile++ % WORK_STAGES];
      if (!SEGMENTED || __builtin_expect(stored.kv.is_last_segment(), true)) break;
      work = stored;
    }
    lister.keep();
    if constexpr (REDUCES_MAX) reduce_max(tile);
  }
  Barrier& published = shared.work_pipeline.acquire(tile);
  if (lane == 0) shared.work[tile % WORK_STAGES].tokens = 0;
  if (lane < CONSUMERS) published.arrive();
#pragma unroll 1
  for (u32 past = 1; REDUCES_MAX && past <= 2; past++) reduce_max(tile + past);
  if constexpr (SPLITS) schedule.leave();
  if constexpr (GATHERED) chores.store_before(tile);
}

// False when the work has run out.
template <class Shared>
DEVICE bool take_work(Shared& shared, u32 tile, WorkTile& work) {
  shared.work_pipeline.wait(tile);
  work = shared.work[tile % WORK_STAGES];
  shared.work_pipeline.release(tile);
  return work.tokens > 0;
}
