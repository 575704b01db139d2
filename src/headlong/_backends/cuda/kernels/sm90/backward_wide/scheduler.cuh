// The work tiles of the backward kernel for wide heads, and their order.
//
// The work goes in rounds, each of which fits one of the two buffers of P and dS. A round takes the same run of Q tiles
// and of heads from some neighbouring sequences. It has a work tile for each tile of scores, and then those of the
// gradients. CTAs fetch work tiles by number, and each goes through the rounds by itself to find what a number stands
// for, so the host needs no lengths.
//
// A round's gradients wait for all earlier work tiles. The next round's scores, which fill the other buffer, wait for
// no more than those did, and so keep the SMs busy until the longest gradient ends. A CTA thus waits only for lower
// work tiles, which running CTAs have fetched: nothing can deadlock, however few of the grid's CTAs are resident.
#pragma once
#include "constants.cuh"
#include "attention/problem.cuh"
#include "attention/scheduler.cuh"

constexpr int CONSUMER_WARPS = 8;  // each of which counts a work tile as finished

// A tile of scores is TILE × TILE. A step of any GEMM adds STEP terms to each sum.
constexpr int TILE = 128, STEP = PANEL_COLUMNS;
constexpr int HEAD_STEPS = (HEAD_DIM + STEP - 1) / STEP, VALUE_STEPS = (VALUE_DIM + STEP - 1) / STEP;
// How many tiles lie side by side in dQ and dK, and in dV.
constexpr int HEAD_PARTS = (HEAD_DIM + HEAD_COLUMNS - 1) / HEAD_COLUMNS;
constexpr int VALUE_PARTS = (VALUE_DIM + VALUE_COLUMNS - 1) / VALUE_COLUMNS;

// A tile of scores may turn out to be `hidden` by the mask. After the last work tile comes `none`.
enum class Kind : int { scores, hidden, dq, dk, dv, none };

// One sequence's part of a round. Queries and keys count from its first live ones.
struct Chunk {
  int sequence;
  Live live;
  Span queries, heads;
  int q_tiles;     // 0 if the sequence has no part
  int width;       // the most KV tiles that one of those sees
  int first_slot;  // a slot holds one tile of P and one of dS

  DEVICE int batch() const { return PACKED ? 0 : sequence; }
  DEVICE int all_q_tiles() const { return (heads.end - heads.start) * q_tiles; }

  // The runs of RUN keys that any of these queries sees.
  template <int RUN>
  DEVICE Span seen_by(const Mask& mask, int first_query, int end_query) const {
    const int last_query = min(end_query, live.queries) - 1;
    return {mask.keys_of(live.position + first_query, live.keys).start / RUN,
            divide_up(mask.keys_of(live.position + last_query, live.keys).end, RUN)};
  }

  // Of the tile that holds this score. The next head's is `q_tiles * width` further on.
  DEVICE int slot(const Mask& mask, int head, u32 query, u32 key) const {
    const int q_tile = (head - heads.start) * q_tiles + (query - queries.start) / TILE, first = query / TILE * TILE;
    return first_slot + q_tile * width + key / TILE - seen_by<TILE>(mask, first, first + TILE).start;
  }
};

struct alignas(16) WorkTile {
  Kind kind;
  u32 after;  // it starts when this many work tiles have finished, modulo 2^32
  int steps;
  int head, heads, kv_head;  // dK and dV sum over several heads
  // Where the tile starts, or in the direction of a sum its first step. That over queries goes last step first, so that
  // under a causal mask the CTAs read the same rows of Q and dO at about the same time.
  int query, key, column;
  int first, last;  // whether no round before, and none after, adds to this tile of dK or dV
  Chunk chunk;
};

struct Schedule {
  const u32* falls;  // not 0 if the key offsets do, and sm90/backward_preprocess.cu has made the gradients NaN
  u32 *fetched, *finished;
  int heads;     // in a round: a multiple of the group, or a divisor
  int q_tiles;   // of each head of each sequence in a round
  int width;     // the most KV tiles that a Q tile of any sequence can see
  int slots;     // in a buffer
  int dq_first;  // whether its sums may be longer than those of dK and dV
};

// A whole warp runs this. Each lane looks at one sequence. `publish` takes a work tile and whether this lane has it,
// and returns when the next is wanted, which is after this one has started.
template <class Publish>
class Scheduler {
 public:
  DEVICE Scheduler(const Problem& problem, const Schedule& schedule, Publish publish)
      : problem(problem), schedule(schedule), publish(publish) {}

  DEVICE void run() {
    if (*schedule.falls) return;
    fetch();
    for (Span sequences{0, 0}; sequences.end < problem.batch.sequences;) {
      sequences = {sequences.end, end_of_sequences(sequences.end)};
      for (int head = 0; head < problem.heads; head += schedule.heads) {
        for (int query = 0; run_round(sequences, head, query);) query += schedule.q_tiles * TILE;
      }
    }
  }

 private:
  // Q tiles in a section of `work_tile_coordinates`. A wave of CTAs then reads about as many Q tiles as KV tiles.
  static constexpr int SECTION = 16;

  const Problem& problem;
  const Schedule& schedule;
  const Publish publish;
  u32 fetched;                 // the number of this CTA's next work tile
  u32 passed = 0;              // the work tiles before the sequences that the lanes look at
  u32 after = 0, reached = 0;  // of this work tile, and of the last one published
  int buffer = 0;

  DEVICE void fetch() {
    u32 number = 0;
    if (lane_index() == 0) number = atomicAdd(schedule.fetched, 1);
    fetched = warp_uniform(number);
  }

  DEVICE Live live_of(int sequence, int end) const {
    return sequence < end ? problem.mask.live(problem.batch.sequence<PACKED>(sequence)) : Live{};
  }

  // The end of the sequences from `first` on whose parts of any round fit a buffer. One always does.
  DEVICE int end_of_sequences(int first) const {
    for (int slots = 0;; first += 32) {
      const int sequence = first + lane_index();
      const Live live = live_of(sequence, problem.batch.sequences);
      const int own = schedule.heads * min(divide_up(live.queries, TILE), schedule.q_tiles) *
                      min(divide_up(live.keys, TILE), schedule.width);
      const bool overflows = exclusive_scan(own, slots) + own > schedule.slots;
      const u32 beyond = __ballot_sync(ALL_LANES, overflows || sequence >= problem.batch.sequences);
      if (beyond) return first + __ffs(beyond) - 1;
    }
  }

  // Returns whether any sequence has later queries.
  DEVICE bool run_round(Span sequences, int head, int query) {
    bool more = false;
#pragma unroll 1
    for (int pass = 0; pass < 3; pass++) {
      const Kind kind = pass == 0 ? Kind::scores : (pass == 1) == schedule.dq_first ? Kind::dq : Kind::dk;  // and dV
      if (pass == 1) after = passed;
      int slots = buffer * schedule.slots;
      for (int first = sequences.start; first < sequences.end; first += 32) {
        Chunk chunk{first + lane_index(), live_of(first + lane_index(), sequences.end)};
        chunk.queries = {query, min(query + schedule.q_tiles * TILE, chunk.live.queries)};
        chunk.heads = {head, min(head + schedule.heads, problem.heads)};
        chunk.q_tiles = divide_up(max(chunk.queries.end - query, 0), TILE);
        const Span kv_tiles = chunk.q_tiles ? chunk.seen_by<TILE>(problem.mask, query, chunk.queries.end) : Span{};
        chunk.width = min(kv_tiles.end - kv_tiles.start, schedule.width);
        chunk.first_slot = exclusive_scan(chunk.all_q_tiles() * chunk.width, slots);
        more |= chunk.queries.end < chunk.live.queries;
        run_chunks(chunk, kv_tiles, kind);
      }
    }
    buffer ^= 1;
    return __any_sync(ALL_LANES, more);
  }

  DEVICE void run_chunks(const Chunk& chunk, Span kv_tiles, Kind kind) {
    const int kv_heads = problem.group.divide(chunk.heads.end - chunk.heads.start - 1) + 1;
    const u32 own = kind == Kind::dk ? kv_heads * (kv_tiles.end - kv_tiles.start) * (HEAD_PARTS + VALUE_PARTS)
                                     : chunk.all_q_tiles() * (kind == Kind::dq ? HEAD_PARTS : chunk.width);
    int total = 0;
    const int before = exclusive_scan(own, total);
    for (; fetched - passed < u32(total); fetch()) {
      const u32 index = fetched - passed - before;
      WorkTile work{kind, after};
      work.chunk = chunk;
      if (index < own) {
        kind == Kind::scores ? find_scores(work, index)
        : kind == Kind::dq   ? find_dq(work, index)
                             : find_dkv(work, index, kv_tiles);
        work.kv_head = problem.group.divide(work.head);
      }
      // A hidden tile is finished at once, but must not count as that while others still wait for `after`.
      if (after == reached && __any_sync(ALL_LANES, work.kind == Kind::hidden)) {
        if (lane_index() == 0) atomicAdd(schedule.finished, CONSUMER_WARPS);
      } else {
        publish(work, index < own);
        reached = after;
      }
    }
    passed += total;
  }

  // Each head's Q tiles go last first, which under a causal mask is longest first.
  static DEVICE void find_q_tile(WorkTile& work, u32 number) {
    const Chunk& chunk = work.chunk;
    work.head = chunk.heads.start + number / chunk.q_tiles;
    work.query = chunk.queries.start + (chunk.q_tiles - 1 - number % chunk.q_tiles) * TILE;
  }

  DEVICE void find_scores(WorkTile& work, u32 index) const {
    const int2 place = work_tile_coordinates(index, work.chunk.all_q_tiles(), work.chunk.width, SECTION);
    find_q_tile(work, place.x);
    const Span seen = work.chunk.seen_by<TILE>(problem.mask, work.query, work.query + TILE);
    work.key = (seen.start + place.y) * TILE;
    work.steps = HEAD_STEPS + VALUE_STEPS;
    if (seen.start + place.y >= seen.end) work.kind = Kind::hidden, work.steps = 0;
  }

  DEVICE void find_dq(WorkTile& work, u32 index) const {
    find_q_tile(work, index / HEAD_PARTS);
    const Span seen = work.chunk.seen_by<STEP>(problem.mask, work.query, work.query + TILE);
    work.key = seen.start * STEP;
    work.column = index % HEAD_PARTS * HEAD_COLUMNS;
    work.steps = seen.end - seen.start;
  }

  DEVICE void find_dkv(WorkTile& work, u32 index, Span kv_tiles) const {
    const Chunk& chunk = work.chunk;
    const u32 part = index % (HEAD_PARTS + VALUE_PARTS), tile = index / (HEAD_PARTS + VALUE_PARTS);
    const u32 tiles = kv_tiles.end - kv_tiles.start, group = problem.group.value;
    work.kind = part < HEAD_PARTS ? Kind::dk : Kind::dv;
    work.column = part < HEAD_PARTS ? part * HEAD_COLUMNS : (part - HEAD_PARTS) * VALUE_COLUMNS;
    work.heads = min(schedule.heads, problem.group.value);
    work.head = chunk.heads.start + tile / tiles * work.heads;
    work.key = (kv_tiles.start + tile % tiles) * TILE;

    QTiles<STEP> runs;
    const int count = problem.mask.list(chunk.live, work.key, min(chunk.live.keys - work.key, TILE), runs);
    const Span all{runs.last + 1 - count, runs.last + 1};
    const Span own{max(all.start, chunk.queries.start / STEP), min(all.end, divide_up(chunk.queries.end, STEP))};
    work.query = (own.end - 1) * STEP;
    work.steps = (own.end - own.start) * work.heads;
    work.first = own.start == all.start && work.head % group == 0;
    work.last = own.end == all.end && (work.head + work.heads) % group == 0;
  }
};
