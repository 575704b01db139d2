// Two-level summation for very long sums.
//
// The tensor cores round their sums toward zero, so an accumulator whose terms share a sign loses about 0.02% over
// 2^15 terms, and as much again over each 2^15 more. So a longer sum is cut into segments. The accumulator starts from
// zero in each, and is then promoted: ordinary fp32 arithmetic adds it to an outer sum.
#pragma once
#include "common.cuh"

constexpr int SEGMENT_TERMS = 1 << 15;

// One thread's outer sums. They are used too seldom to be worth registers or shared memory, so they lie in local
// memory, inside the stack that the driver reserves for every thread. They start undefined.
template <int SIZE>
class OuterSums {
 public:
  static_assert(SIZE % 4 == 0);

  // Loads the four sums from `index` on. In PTX, since the compiler would move a plain array into registers.
  DEVICE float4 load(int index) const {
    float4 sums;
    asm volatile("ld.local.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(sums.x), "=f"(sums.y), "=f"(sums.z), "=f"(sums.w)
                 : "l"(address(index)));
    return sums;
  }

  DEVICE void store(int index, float4 sums) {
    asm volatile("st.local.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address(index)), "f"(sums.x), "f"(sums.y), "f"(sums.z),
                 "f"(sums.w));
  }

  // Stores two rows' running maxima and sums. Adding zero makes copies: otherwise the four would have to lie side by
  // side in the registers all through the loop, which costs ptxas its best schedule.
  DEVICE void store_rows(int index, float2 row_maxima, float2 sums) {
    store(index, make_float4(row_maxima.x + 0.0f, row_maxima.y + 0.0f, sums.x + 0.0f, sums.y + 0.0f));
  }

  // Sets the sums from `first` on to an accumulator.
  template <int COUNT>
  DEVICE void store(int first, const float (&values)[COUNT]) {
#pragma unroll
    for (int index = 0; index < COUNT; index += 4) {
      store(first + index, make_float4(values[index], values[index + 1], values[index + 2], values[index + 3]));
    }
  }

  // Adds the sums from `first` on to an accumulator. Each four are multiplied by the four `factors`.
  template <int COUNT>
  DEVICE void add_to(float (&values)[COUNT], int first, float4 factors = {1, 1, 1, 1}) const {
#pragma unroll
    for (int index = 0; index < COUNT; index += 4) {
      const float4 sums = load(first + index);
      values[index] = fmaf(sums.x, factors.x, values[index]);
      values[index + 1] = fmaf(sums.y, factors.y, values[index + 1]);
      values[index + 2] = fmaf(sums.z, factors.z, values[index + 2]);
      values[index + 3] = fmaf(sums.w, factors.w, values[index + 3]);
    }
  }

 private:
  float4 storage[SIZE / 4];

  DEVICE u64 address(int index) const { return __cvta_generic_to_local(storage) + 4 * index; }
};
