// Shares a backward pass out among persistent blocks. A ticket stands for one tile of keys and some of the query heads
// that read it. Its steps go through the blocks of queries that see the tile, last first, and in each block through the
// heads. Where that leaves too few tickets to fill the chip, several share a tile's blocks, a stretch each.
//
// Several tickets add to the same gradient, and take their turns in the tickets' order. So a block waits only for
// lower tickets, and those have been drawn by blocks that are running: nothing can deadlock, however few of the grid's
// blocks the GPU runs at once. Going last block first puts the lower tickets ahead at every block of queries.
#pragma once
#include "constants.cuh"
#include "backward/live.cuh"
#include "call/problem.cuh"
#include "call/tickets.cuh"
#include "promotion.cuh"

constexpr int TILE_KEYS = 128;

// A ticket's steps, or a segment of those: see promotion.cuh.
struct alignas(16) Work {
  int steps;  // 0 when the work has run out
  int keys;   // in the tile
  int head, heads, kv_head;
  int sequence, batch;  // the batch is 0 when the tensors are packed
  int tile;             // tiles and blocks count from the first live key and query
  int last_block;
  int stretch, stretches;
  Live live;
  int steps_left;  // for later segments
  int resumed;     // whether there were earlier ones

  DEVICE int first_key() const { return tile * TILE_KEYS; }

  DEVICE void keep_first_segment() {
    steps_left = max(steps - segment_blocks() * heads, 0);
    steps -= steps_left;
  }

  DEVICE void take_rest() {
    last_block -= segment_blocks();
    steps = steps_left;
    resumed = true;
  }

 private:
  // The heads are rounded up to a power of two, which spares a division.
  DEVICE int segment_blocks() const { return max(SEGMENT_TERMS / BLOCK_QUERIES >> 32 - __clz(heads - 1), 1); }
};

// One block of queries of one head.
struct Step {
  int head, first_query, queries;

  DEVICE Step(const Work& work, int index) {
    const int blocks_done = static_cast<u32>(index) / static_cast<u32>(work.heads);
    head = work.head + index - blocks_done * work.heads;
    first_query = (work.last_block - blocks_done) * BLOCK_QUERIES;
    queries = min(work.live.queries - first_query, BLOCK_QUERIES);
  }
};

// Packed by launchers/backward.py, field for field.
struct Schedule {
  u32* counter;
  int tickets;
  int most_works;  // as in the forward kernel
  int heads_per_slice;
  int wide_slices;  // of a dense batch; each later head is a slice by itself, so that short work comes last
  int most_stretches;
  int section_queries;  // of all heads together, in a section of `place_of_ticket`

  // A whole warp calls these two.
  DEVICE int draw() const {
    int drawn = 0;
    if (lane_index() == 0) drawn = atomicAdd(counter, 1);
    return warp_uniform(drawn);
  }

  // False for a ticket that stands for no tile.
  DEVICE bool find(const Problem& problem, int ticket, Work& work) const {
    const Batch& batch = problem.batch;
    work.heads = heads_per_slice;
    work.stretch = static_cast<u32>(ticket) % most_stretches;
    ticket = static_cast<u32>(ticket) / most_stretches;
    int2 place;
    if constexpr (PACKED) {
      // As in the forward kernel, every earlier sequence counts as padded by a tile less one key.
      const auto tiles_before = [&](int index) {
        return (packed_key_start(batch, index) + index * (TILE_KEYS - 1)) / TILE_KEYS;
      };
      const int slices = problem.heads / heads_per_slice, tile = ticket / slices;
      work.sequence = last_that(0, batch.sequences, [&](int index) { return tiles_before(index) <= tile; });
      work.batch = 0;
      work.live = Live(batch.sequence<true>(work.sequence), problem.window);
      const int tiles = divide_up(work.live.keys, TILE_KEYS);
      ticket -= tiles_before(work.sequence) * slices;
      if (ticket < 0 || ticket >= tiles * slices) return false;
      place = order(ticket, slices, tiles, work.heads * work.live.queries);
      work.head = place.x * work.heads;
    } else {
      const int tiles = divide_up(batch.key_rows, TILE_KEYS);
      int slices = wide_slices, heads_before = 0;
      if (ticket >= wide_slices * tiles) {
        ticket -= wide_slices * tiles;
        heads_before = wide_slices * heads_per_slice;
        slices = batch.sequences * problem.heads - heads_before;
        work.heads = 1;
      }
      place = order(ticket, slices, tiles, work.heads * batch.query_rows);
      const u32 head = heads_before + place.x * work.heads;
      work.sequence = work.batch = head / problem.heads;
      work.head = head - work.sequence * problem.heads;
      work.live = Live(batch.sequence<false>(work.sequence), problem.window);
    }
    work.kv_head = problem.group.divide(work.head);
    work.tile = place.y;
    work.keys = min(work.live.keys - work.first_key(), TILE_KEYS);
    if (work.keys <= 0) return false;
    const Window window = mirrored(problem.window);
    const int first = work.first_key() - work.live.position;
    const u32 end_block = divide_up(window.end_key(first + work.keys - 1, work.live.queries), BLOCK_QUERIES);
    const u32 blocks = end_block - window.first_key(first, 0) / BLOCK_QUERIES;
    const u32 length = (blocks + most_stretches - 1) / most_stretches;
    work.stretches = (blocks + length - 1) / length;
    work.last_block = end_block - 1 - work.stretch * length;
    work.steps = min(blocks - work.stretch * length, length) * work.heads;
    work.resumed = false;
    return work.stretch < work.stretches;
  }

 private:
  DEVICE int2 order(u32 ticket, u32 slices, u32 tiles, u32 rows_of_slice) const {
    return place_of_ticket(ticket, slices, tiles, min(max(section_queries / rows_of_slice, 1u), slices));
  }
};
