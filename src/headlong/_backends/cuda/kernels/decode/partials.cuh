// Results over some of a row's keys, and how they come together: first in a block, then across blocks.
#pragma once
#include "common.cuh"

// The reference of a row that has seen no key. It is finite, so that differences with it are never NaN.
constexpr float NO_REFERENCE = -3.402823466e38f;

struct Weight {
  float reference, sum;  // the weights are 2^(score - reference)
};

// Four neighbouring columns of one row, not yet normalised.
struct Partial {
  float4 values{};
  Weight weight{NO_REFERENCE, 0};

  // The order of the sums is fixed, and so are the bits.
  template <int COUNT>
  DEVICE void absorb(const Partial (&parts)[COUNT]) {
    float reference = weight.reference;
#pragma unroll
    for (const Partial& part : parts) reference = fmaxf(reference, part.weight.reference);
    Partial merged{{}, {reference, 0}};
    merged.add(*this);
#pragma unroll
    for (const Partial& part : parts) merged.add(part);
    *this = merged;
  }

 private:
  DEVICE void add(const Partial& part) {
    const float factor = fast_exp2(part.weight.reference - weight.reference);
    weight.sum = fmaf(factor, part.weight.sum, weight.sum);
    values.x = fmaf(factor, part.values.x, values.x);
    values.y = fmaf(factor, part.values.y, values.y);
    values.z = fmaf(factor, part.values.z, values.z);
    values.w = fmaf(factor, part.values.w, values.w);
  }
};

// Scratch in global memory, through which blocks hand their partial results on. A slot holds one tile of rows.
struct Workspace {
  float4* values;  // [slots, rows, quads], followed by the weights
  u32* counters;   // zero before and after each launch
  int all_rows, rows, quads;
  int slots_per_set;  // 1 where a worker has one piece of a slice, which then runs on into the next sets' spare slots

  DEVICE float2* weights() const { return reinterpret_cast<float2*>(values + all_rows * quads); }  // [slots, rows]

  DEVICE void save(int slot, int row, int quad, const Partial& partial) const {
    const Source at = source(slot, row, quad);
    __stcg(values + at.values, partial.values);
    if (quad == 0) __stcg(weights() + at.weight, make_float2(partial.weight.reference, partial.weight.sum));
  }

  // A cell's place in one slot, as indices of `values` and `weights()`.
  struct Source {
    int values, weight;
  };

  DEVICE Source source(int slot, int row, int quad) const {
    return {(slot * rows + row) * quads + quad, slot * rows + row};
  }

  DEVICE Partial load(Source source, int slots_on) const {
    const float2 weight = __ldcg(weights() + (source.weight + slots_on * rows));
    return {__ldcg(values + (source.values + slots_on * (rows * quads))), {weight.x, weight.y}};
  }
};

// The first THREADS threads of a block, which own named barrier 1.
template <int THREADS>
struct Team {
  static DEVICE void meet() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

  // Counts `own` members in, with all that this team has written. True in the block that makes the count `members`,
  // which then sees what the others wrote, and which leaves the counter at zero. No block ever waits for another.
  static DEVICE bool arrives_last(u32* counter, u32 own, u32 members) {
    meet();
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
