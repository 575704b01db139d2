// The wide kernel's work tiles come from the forward kernel's scheduler. A cluster takes one together: its first CTA
// finds the tile, and each keeps half of the heads or of the tokens.
#pragma once
#include "sm90/wide/layout.cuh"

// If INDEXED, the tokens are one sequence whose keys are the entries of a list, and each Q tile has one token.
DEVICE void keep_counted_keys(const Arguments& arguments, WorkTile& work) {
  const IndexTable& counts = arguments.indexed->counts;
  if (!counts.given()) return;
  const int count = counts[work.query_row];
  if (count < 0 || count > arguments.problem.batch.key_rows) work.validity = Validity::bad;
  work.kv.keys = work.validity == Validity::bad ? 0 : clamp(count - work.kv.first_row, 0, work.kv.keys);
}

// Gives it no tokens when the work has run out.
DEVICE void find_work(const Arguments& arguments, Shared& shared, u32 tile, WorkTile& work) {
  const SplitList& list = shared.split_list;
  const Schedule& schedule = arguments.cluster_schedule;
  Lister lister(arguments.problem, schedule, arguments.elementwise->map);
  const Scheduler scheduler{schedule, arguments.problem, list.head.tokens_per_tile, lister};
  if (!INDEXED && warp_uniform(shared.stream_k.width) > 0) {
    if (shared.stream_k.next(scheduler, work)) return work.kv.keep_first(MAX_LENGTH / TILE_KEYS);
  } else {
    const int all = list.head.split_tiles + list.head.whole_tiles;
    for (int index = tile == 0 ? worker() : schedule.fetch(all); index < all; index = schedule.fetch(all)) {
      if (!scheduler.find(index, list, work)) continue;
      if constexpr (INDEXED) keep_counted_keys(arguments, work);
      return work.kv.keep_first(MAX_LENGTH / TILE_KEYS);
    }
  }
  work.tokens = 0;
  schedule.leave();
}

DEVICE void share_work(Shared& shared, u32 tile, WorkTile& work) {
  Pipeline<1>& pipeline = shared.mailbox_pipeline;
  if (cluster_rank() == 0) {
    Barrier& sent = pipeline.acquire(tile);
    if (lane_index() == 0) in_cta(shared.mailbox, 1) = work;
    fence_cluster();
    arrive_in_cta(sent, 1, true);
  } else {
    pipeline.wait(tile);
    fence_cluster();
    work = shared.mailbox;
    fence_cluster();
    arrive_in_cta(pipeline.empty[0], 0, true);
  }
}

// If the first CTA has all the tokens, the second repeats its work.
DEVICE void keep_own_rows(const Arguments& arguments, WorkTile& work) {
  const Schedule& own = arguments.schedule;
  const int heads = cluster_rank() * (arguments.cluster_schedule.heads_per_tile - own.heads_per_tile);
  const int tokens = work.tokens > own.tokens_per_tile ? cluster_rank() * own.tokens_per_tile : 0;
  work.head += heads;
  work.query_row += tokens;
  work.kv.position += tokens;
  work.tokens = min(work.tokens - tokens, own.tokens_per_tile);
  (*work.split).first_result += tokens * arguments.problem.heads + heads;
}

// Publishes the CTA's tile'th `WorkTile` to the other warps. False when the work has run out. Warp 0 calls it.
DEVICE bool publish_next_work(const Arguments& arguments, Shared& shared, u32 tile) {
  const Problem& problem = arguments.problem;
  WorkTile work{};
  if (cluster_rank() == 0) find_work(arguments, shared, tile, work);
  if constexpr (CLUSTER > 1) share_work(shared, tile, work), keep_own_rows(arguments, work);
  Barrier& published = shared.work_pipeline.acquire(tile);
  if (lane_index() == 0) {
    WorkTile& stored = shared.work[tile % WORK_STAGES] = work;
    shared.visits[tile % WORK_STAGES] = problem.mask.visits<DRAFTS>(work.kv, 0, work.tokens - 1);
    if (QUANTISED && work.tokens > 0 && work.validity == Validity::valid) {
      stored.key_scale = problem.cache.keys.scale(work.sequence, work.kv_head);
      stored.value_scale = problem.value_scale * problem.cache.values.scale(work.sequence, work.kv_head);
    }
    published.arrive();
  }
  __syncwarp();
  return work.tokens > 0;
}
