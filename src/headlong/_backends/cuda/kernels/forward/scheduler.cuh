// Shares the tiles of queries out among persistent blocks, on the device, with no plan from the host.
//
// A tile's rows are `heads_per_tile` query heads of one KV head for each of `tokens_per_tile` tokens, so all of them
// read the same keys. Tiles are numbered by tickets, which blocks draw from a counter as they run out of work.
#pragma once
#include "call/problem.cuh"
#include "call/tickets.cuh"

// One tile and the keys that it visits, or a segment of those. Columns, and `position`, count from the first of those
// keys.
struct alignas(16) Work {
  int blocks;  // of keys
  int keys;
  int key_row, kv_head;  // in k and v
  int batch;             // in all tensors but a cache; 0 when they are packed
  int query_row, head;   // in q: the tile's first token and head
  int tokens;            // 0 when the work has run out
  int position;          // of the first token
  int sequence;
  Health health;
  float key_scale, value_scale;  // of an FP8 cache
  int keys_left;                 // for later segments
  int resumed;                   // whether there were earlier ones

  DEVICE void keep_first(int most_keys) {
    keys_left = max(keys - most_keys, 0);
    keys -= keys_left;
  }

  DEVICE void take_rest() {
    key_row += keys;
    position -= keys;
    keys = keys_left;
    resumed = true;
  }
};

// What some of a tile's rows see of its keys.
struct alignas(16) Span {
  int last_block, last_keys;   // the last block that they see, or -1, and how many of its keys they need
  int clear_start, clear_end;  // the blocks that all of them see whole

  DEVICE bool needs_mask(int block) const { return block < clear_start || block >= clear_end; }

  DEVICE Span uniform() const {
    return {warp_uniform(last_block), warp_uniform(last_keys), warp_uniform(clear_start), warp_uniform(clear_end)};
  }
};

struct Schedule {
  u32* counter;  // zero before and after each launch
  int tickets;
  int most_works;  // more than any block has; a constant would not do for the consumers' loop
  int heads_per_tile, tokens_per_tile;
  int slices;              // of heads, one tile wide: heads / heads_per_tile
  int slices_per_kv_head;  // group / heads_per_tile
  int cached_keys;         // how many rows of K and V stay in the L2 cache together
  int row_to_token;        // 2^16 / heads_per_tile, rounded up: divides a row's index by multiplying

  // Counts from the tile's first token and head.
  DEVICE Place place(int row) const {
    const int token = row * row_to_token >> 16;
    return {token, row - token * heads_per_tile};
  }

  // Block b starts with ticket b. Every ticket leads to one draw, so the last draw wraps the counter back to zero.
  DEVICE int draw() const {
    if (tickets == gridDim.x) return tickets;
    int drawn = 0;
    if (lane_index() == 0) drawn = gridDim.x + atomicInc(counter, tickets - 1);
    return warp_uniform(drawn);
  }
};

// Turns tickets into work. A whole warp calls it.
template <bool PACKED, bool PAGED, int BLOCK_KEYS>
struct Scheduler {
  const Schedule& schedule;
  const Problem& problem;
  const Batch& batch = problem.batch;
  const Window& window = problem.window;

  // False for a ticket that stands for no tile.
  DEVICE bool find(int ticket, Work& work) const {
    Sequence sequence;
    int2 place;
    if constexpr (PACKED) {
      work.sequence = packed_sequence(ticket / schedule.slices);
      work.batch = 0;
      sequence = batch.sequence<true>(work.sequence);
      const int tiles = divide_up(sequence.queries, schedule.tokens_per_tile);
      ticket -= tiles_before(work.sequence) / schedule.tokens_per_tile * schedule.slices;
      if (ticket < 0 || ticket >= tiles * schedule.slices) return false;
      if (PAGED && sequence.health != Health::outside && sequence.queries <= problem.short_queries) return false;
      place = order(ticket, schedule.slices, tiles, sequence.key_end);
    } else {
      const int tiles = divide_up(batch.query_rows, schedule.tokens_per_tile);
      place = order(ticket, batch.sequences * schedule.slices, tiles, batch.key_rows);
      work.sequence = work.batch = place.x / schedule.slices;
      place.x -= work.sequence * schedule.slices;
      sequence = batch.sequence<false>(work.sequence);
    }
    work.head = place.x * schedule.heads_per_tile;
    work.kv_head = place.x / schedule.slices_per_kv_head;
    if (PAGED && sequence.health == Health::good) {
      // Pages that this tile does not visit count too, so that one bad page spoils the whole sequence.
      if (problem.cache.strays(work.sequence, problem.first_live_key(sequence), sequence.key_end)) {
        sequence = sequence.without_keys(Health::bad);
      }
    }
    fill(sequence, sequence.queries - place.y * schedule.tokens_per_tile, work);
    return true;
  }

  // Some of the rows, or all, may lie past the tile's tokens.
  DEVICE Span span(const Work& work, int first_row, int last_row) const {
    const int first = work.position + schedule.place(first_row).token;
    const int last = work.position + min(schedule.place(last_row).token, work.tokens - 1);
    const int end = first > last ? 0 : max(window.end_key(last, work.keys), 0);
    const int last_block = divide_up(end, BLOCK_KEYS) - 1;
    return {last_block, end - last_block * BLOCK_KEYS, divide_up(window.first_key(last, 0), BLOCK_KEYS),
            window.end_key(first, work.keys) / BLOCK_KEYS};
  }

 private:
  // Ticket -> (slice, tile from the end), in sections whose K and V fit the L2 cache.
  DEVICE int2 order(u32 ticket, u32 slices, u32 tiles, int keys) const {
    const u32 kv_heads = max(schedule.cached_keys / max(keys, 1), 1);
    const u32 section = min(static_cast<u64>(kv_heads) * schedule.slices_per_kv_head, static_cast<u64>(slices));
    return place_of_ticket(ticket, slices, tiles, section);
  }

  // Counts every packed sequence before `index` as padded by a tile less one token. Divided by `tokens_per_tile`, that
  // numbers the tiles of all sequences with no scan of their lengths, and with at most one spare number a sequence.
  DEVICE int tiles_before(int index) const {
    return batch.packed_start(index) + (index + 1) * (schedule.tokens_per_tile - 1);
  }

  // The last sequence whose tiles start at or before `tile`.
  DEVICE int packed_sequence(int tile) const {
    const int limit = (tile + 1) * schedule.tokens_per_tile;
    return last_that(-1, batch.sequences + 2, [&](int index) { return tiles_before(index) < limit; });
  }

  // Tiles count back from the last token, so the one that is not full is the one that a causal mask makes cheapest.
  // The keys start exactly where the first token's window does, so nothing before it is ever read.
  DEVICE void fill(const Sequence& sequence, int end_token, Work& work) const {
    const int first_token = max(end_token - schedule.tokens_per_tile, 0);
    work.health = sequence.health;
    work.query_row = sequence.first_query + first_token;
    work.tokens = end_token - first_token;
    const int first = sequence.query_offset + first_token;
    const int start = min(window.first_key(first, sequence.key_start), sequence.key_end);
    work.keys = max(window.end_key(first + work.tokens - 1, sequence.key_end) - start, 0);
    work.resumed = false;
    work.key_row = sequence.first_key + start;
    work.position = first - start;
  }
};
