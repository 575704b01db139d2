// How persistent kernels number their work tiles, so that a CTA finds its work from an index, with no host-side plan.
#pragma once
#include "common.cuh"

// Work tile index -> (slice, tile), where a slice is some heads of one sequence. Slices go in sections, chosen so that
// what a section reads fits the L2 cache. Within a section every slice's tile 0 goes first. The kernels number the
// tiles so that a causal mask makes those the longest, and the short ones then even out the finish. For the same reason
// it is the first section that takes the remainder.
DEVICE int2 work_tile_coordinates(u32 work_tile, u32 slices, u32 tiles, u32 section) {
  const u32 remainder = slices % section;
  u32 first = 0, width = remainder;
  if (work_tile >= remainder * tiles) {
    first = remainder + (work_tile - remainder * tiles) / (section * tiles) * section;
    width = section;
  }
  const u32 within = work_tile - first * tiles;
  return make_int2(first + within % width, within / width);
}

// Returns `total` plus the values of the lanes before this one, and adds those of all lanes to `total`.
DEVICE int exclusive_scan(int value, int& total) {
  int through = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, through, distance);
    if (lane_index() >= distance) through += before;
  }
  const int start = total + through - value;
  total += __reduce_add_sync(ALL_LANES, value);
  return start;
}

// The last of `count` numbers from `first` on for which `holds`, which is true up to some number and false after it. It
// is taken to hold for `first`. A whole warp searches, and each lane tries one candidate.
template <class Test>
DEVICE int last_that(int first, int count, Test holds) {
  int found = first;
  for (int candidates = count; candidates > 1;) {
    const int stride = divide_up(candidates, 32), ahead = lane_index() * stride;
    const bool passed = ahead == 0 || (ahead < candidates && holds(found + ahead));
    const int skipped = (31 - __clz(__ballot_sync(ALL_LANES, passed))) * stride;
    found += skipped;
    candidates = min(stride, candidates - skipped);
  }
  return found;
}
