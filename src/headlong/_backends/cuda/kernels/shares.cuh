// Shares the keys of a decode batch out among a fixed grid, on the device, with no plan from the host.
//
// A slice is one tile of the query rows of one KV head. The grid is `lanes` slices wide, so that blocks which run side
// by side read the same pages at the same time, and the other slices follow in `rounds`. All rounds of all sequences
// lie end to end on one line, measured in granules of keys. Each row of the grid, a worker, takes an equal share of it.
#pragma once
#include "constants.cuh"
#include "problem.cuh"

constexpr int GRANULE_KEYS = 16;

struct Sharing {
  int lanes, rounds;
  Divisor workers;
  int least_share;   // below which a cut costs more than it saves
  int set_up_cost;   // of starting and ending a slice; it lies on the line after the slice's keys
  int fixed_pieces;  // whether cuts depend on a sequence's own length alone
  int alone;         // whether no forward kernel runs beside this one
};

// Some keys of one slice of one sequence, for one block.
struct Piece {
  int index, slice;
  Sequence sequence;
  int first_key, end_key;
  int number, count;  // among the slice's pieces
  int first_worker;   // that has piece 0
};

// One block's pieces. Every warp works them out for itself, which takes less time than being told.
class Share {
 public:
  // Finds the sequence in which the share starts. At each step the lanes add up a 32nd each of those still in question.
  DEVICE Share(const Problem& problem, const Sharing& sharing) : problem(problem), sharing(sharing) {
    const int lane = lane_index();
    int count = problem.batch.sequences;
    do {
      const int stride = divide_up(count, 32);
      int own = 0;
#pragma unroll 1
      for (int ahead = lane * stride; ahead < min((lane + 1) * stride, count); ahead++) {
        own += measure(index + ahead).cost * sharing.rounds;
      }
      int through = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane >= distance) through += before;
      }
      if (size == 0) {
        const int total = max(__shfl_sync(ALL_LANES, through, 31) - sharing.set_up_cost, 0);
        size = max(sharing.workers.divide(total + sharing.workers.value - 1), sharing.least_share);
        cursor = blockIdx.y * size;
      }
      const int passed = min(__popc(__ballot_sync(ALL_LANES, offset + through <= cursor)), 31);
      offset += __shfl_sync(ALL_LANES, through - own, passed);
      index += passed * stride;
      count = min(stride, count - passed * stride);
    } while (count > 1);
  }

  // False when there are no more.
  DEVICE bool next(Piece& piece) {
    const int end = (blockIdx.y + 1) * size;
    while (index < problem.batch.sequences && offset < end) {
      const Extent extent = measure(index);
      int low = max(cursor - offset, 0), high = end - offset, step = 0;
      if (sharing.fixed_pieces) {  // a piece goes whole to the worker in whose share it starts
        step = max(divide_up(extent.granules, MOST_FIXED_PIECES), LEAST_FIXED_KEYS / GRANULE_KEYS);
        low = divide_up(low, step) * step;
        high = low + step;
      }
      if (extent.cost > 0 && low < extent.granules && offset + low < end) {
        high = min(high, extent.granules);
        cursor = offset + high;
        piece.index = index;
        piece.slice = round * sharing.lanes + blockIdx.x;
        piece.sequence = extent.sequence;
        piece.first_key = extent.first_key + low * GRANULE_KEYS;
        piece.end_key = min(extent.first_key + high * GRANULE_KEYS, extent.end_key);
        piece.first_worker = static_cast<u32>(offset) / size;
        piece.number = step ? low / step : blockIdx.y - piece.first_worker;
        piece.count = step ? divide_up(extent.granules, step)
                           : static_cast<u32>(offset + extent.granules - 1) / size - piece.first_worker + 1;
        return true;
      }
      offset += extent.cost;
      if (++round == sharing.rounds || extent.cost == 0) round = 0, index++;
    }
    return false;
  }

 private:
  const Problem& problem;
  const Sharing& sharing;
  int size = 0;
  int cursor;                            // on the line: the share's first granule that is not yet in a piece
  int index = 0, round = 0, offset = 0;  // a slice, and where on the line it starts

  struct Extent {
    Sequence sequence;
    int first_key, end_key;
    int granules;  // at least 1, so that some block writes the output of a sequence with no keys
    int cost;      // 0 for a sequence that is not this kernel's
  };

  DEVICE Extent measure(int number) const {
    const Batch& batch = problem.batch;
    Sequence sequence = batch.sequence<PACKED>(number);
    const bool is_short = sequence.queries <= problem.short_queries;
    if (!is_short) sequence = sequence.without_keys(Health::bad);  // if alone, it breaks the caller's bound
    const int first = problem.first_live_key(sequence);
    const int end = max(problem.window.end_key(sequence.query_offset + sequence.queries - 1, sequence.key_end), first);
    const int granules = max(divide_up(end - first, GRANULE_KEYS), 1);
    const bool served = sequence.queries > 0 && (is_short || sharing.alone);
    return {sequence, first, end, granules, served ? granules + sharing.set_up_cost : 0};
  }
};
