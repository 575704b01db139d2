// How the decode kernel's CTAs exchange their partial results.
#pragma once
#include "constants.cuh"
#include "attention/partials.cuh"

constexpr int FAN_IN = 16;  // the most partial results in one merge

// Counts the CTAs that have arrived at each merge. If the lengths change under a launch, its CTAs disagree on how many
// should, and leave some counts unfinished. So launches alternate between two banks, and each clears the other one.
struct MergeCounters {
  static constexpr int SET = divide_up(MAX_CTAS, FAN_IN) + 1;  // one for each group of a slice, then one for the groups
  static constexpr int BANK = 2 * MAX_CTAS * SET, LAUNCH = 256;
  static_assert(MAX_CTAS <= LAUNCH && MAX_FIXED_SPLITS <= MAX_CTAS);

  u32 progress;  // the CTAs of each launch add up to LAUNCH, whatever their number
  u32 banks[2 * BANK];

  // One warp of each CTA calls this once. The bank stays the same until all of them have called `clear_other`.
  DEVICE void find_bank(u32& bank) const {
    if (lane_index() == 0) bank = __ldcg(&progress) / LAUNCH % 2;
    __syncwarp();
  }

  // The same warp calls this once, later. It waits for nothing.
  DEVICE void clear_other(u32 bank) {
    const u32 ctas = gridDim.x * gridDim.y, cta = blockIdx.y * gridDim.x + blockIdx.x;
    if (lane_index() == 0) atomicAdd(&progress, cta == 0 ? LAUNCH + 1 - ctas : 1);
    u32* other = banks + (bank ^ 1) * BANK;
#pragma unroll 1
    for (u32 index = 32 * cta + lane_index(); index < BANK; index += 32 * ctas) __stcg(other + index, 0);
  }
};
static_assert(sizeof(MergeCounters) <= COUNTER_BYTES);

// Scratch in global memory, through which CTAs exchange their partial results. A slot holds one tile of rows.
struct Workspace {
  float4* values;     // [slots, rows, VALUE_DIM / 4]
  float2* softmaxes;  // [slots, rows]
  MergeCounters* counters;
  int rows;
  int slots_per_set;  // 1 where a worker has one split of a slice, which then runs on into the next sets' spare slots
};

// The first THREADS threads of a CTA, which own named barrier 1.
template <int THREADS>
struct NamedBarrier {
  static DEVICE void sync() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

  // Adds `own` arrivals, and releases all that these threads have written. True in the CTA that brings the count to
  // `members`, which then sees what the others wrote, and leaves the counter at zero. No CTA ever waits for another.
  static DEVICE bool arrives_last(u32* counter, u32 own, u32 members) {
    sync();
    u32 earlier = members;
    if (threadIdx.x == 0) {
      asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(own) : "memory");
      if (earlier + own == members) __stcg(counter, 0);
    }
    u32 last;
    asm volatile("{.reg .pred p; setp.eq.u32 p, %1, %2; bar.red.or.pred p, 1, %3, p; selp.u32 %0, 1, 0, p;}"
                 : "=r"(last)
                 : "r"(earlier), "r"(members - own), "n"(THREADS)
                 : "memory");
    return last;
  }
};
