// How the forward kernels' scheduler lists the KV tiles that a Q tile visits under a sparse mask.
#pragma once
#include "sm90/forward/work.cuh"

// A whole warp uses it. Lane c keeps the first and last entry that consumer c sees.
class Lister {
 public:
  DEVICE Lister(const Problem& problem, const Schedule& schedule, const TileMap& map)
      : problem(problem), schedule(schedule), map(map) {}

  // `work` has its tokens, which start at this one of the sequence.
  DEVICE void list(const Sequence& sequence, int first_token, const WorkTile& work, ListedKvTiles<TILE_KEYS>& tiles) {
    const int first_key = problem.mask.first_live_key(sequence);
    const Span keys = problem.mask.keys_of_any<DRAFTS>(sequence, {first_token, first_token + work.tokens});
    u32* entries = map.list<WORK_STAGES>(lists);
    tiles.keys = max(keys.end - first_key, 0);
    tiles.first_row = sequence.first_key + first_key;
    tiles.position = sequence.query_offset + first_token - first_key;
    tiles.count = tiles.start = tiles.resumed = 0;
    tiles.list = entries;
    first = MAX_LENGTH, last = -1;
    if (keys.start >= keys.end) return;

    const Span range{(keys.start - first_key) / TILE_KEYS, divide_up(tiles.keys, TILE_KEYS)};
    const u32 start = first_token - first_group_start(sequence);
    tiles.map_row = map.first_row<FORWARD_GROUP>(problem.batch, work.sequence) + start / FORWARD_GROUP;
    tiles.map_offset = start % FORWARD_GROUP;
#pragma unroll 1
    for (int word = range.start / WORD_TILES; word * WORD_TILES < range.end; word += WORDS) {
      u32 states[CONSUMERS], any = 0;
#pragma unroll
      for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        const int own = min(word + lane_index() % WORDS, (range.end - 1) / WORD_TILES);
        states[consumer] = load(work, consumer, tiles.map_row, tiles.map_offset, own);
        any |= states[consumer];
      }
      if (!__any_sync(ALL_LANES, any & low_bits(WORD_TILES))) continue;
#pragma unroll
      for (u32& state : states) {
        state |= __shfl_xor_sync(ALL_LANES, state, WORDS);
        state |= __shfl_xor_sync(ALL_LANES, state, 2 * WORDS);
      }
#pragma unroll 1
      for (int own = 0; own < WORDS && (word + own) * WORD_TILES < range.end; own += 2) {
        append(states, own, (word + own) * WORD_TILES + lane_index(), range, entries, tiles.count);
      }
    }
    __syncwarp();
  }

  // Keeps the next list apart from this one, whose work tile has been published.
  DEVICE void keep() { lists++; }

  // For the consumer whose number is the lane's, and whose last token is this one of the work tile's.
  DEVICE ListedVisits visits(const ListedKvTiles<TILE_KEYS>& tiles, int last_token) const {
    const int own_first = max(first - tiles.start, 0), own_last = min(last - tiles.start, tiles.count - 1);
    if (own_first > own_last) return {-1, 0};
    return {own_last, own_first, problem.mask.keys_of(tiles.position + last_token, tiles.keys).end};
  }

 private:
  static constexpr int WORDS = 8;  // at a time, with four lanes for each

  const Problem& problem;
  const Schedule& schedule;
  const TileMap& map;
  u32 lists = 0;
  int first, last;

  // A consumer's tokens lie in at most five groups, which the four lanes share. `start` is the work tile's first token,
  // counted from the first group's.
  DEVICE u32 load(const WorkTile& work, int consumer, int first_row, int start, int word) const {
    const int first_token = schedule.place(64 * consumer).token;
    const int last_token = min(schedule.place(64 * consumer + 63).token, work.tokens - 1);
    if (first_token > last_token) return 0;
    const int last_group = u32(start + last_token) / FORWARD_GROUP;
    const int group = min(int(u32(start + first_token) / FORWARD_GROUP) + lane_index() / WORDS, last_group);
    return map.at(work.head, first_row + group, word).states | map.at(work.head, first_row + last_group, word).states;
  }

  // Takes the 32 tiles of two words, one in each lane.
  DEVICE void append(const u32 (&states)[CONSUMERS], int word, int tile, Span range, u32* entries, int& count) {
    const bool exists = range.start <= tile && tile < range.end;
    u32 flags = 0, own_lanes = 0;
    bool listed = false;
#pragma unroll
    for (int consumer = 0; consumer < CONSUMERS; consumer++) {
      const u32 bits =
          __shfl_sync(ALL_LANES, states[consumer], word + lane_index() / WORD_TILES) >> lane_index() % WORD_TILES;
      const u32 lanes = __ballot_sync(ALL_LANES, exists && bits & 1);
      if (lane_index() == consumer) own_lanes = lanes;
      listed |= exists && bits & 1;
      flags |= (bits >> WORD_TILES & 1) << consumer;
    }
    const int before = count;
    const u32 lanes = append_visits(entries, count, listed, tile, flags);
    if (own_lanes == 0) return;
    first = min(first, before + __popc(lanes & low_bits(__ffs(own_lanes) - 1)));
    last = before + __popc(lanes & low_bits(31 - __clz(own_lanes)));
  }
};
