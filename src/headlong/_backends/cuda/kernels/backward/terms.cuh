// Adds a number to each column of an accumulator, as one more step of its product.
//
// A thread has a quarter of all the columns, so loading their numbers would take as much of shared memory's time as a
// whole product. And wgmma has first call on shared memory, so the loads would wait until the tensor cores stood idle.
#pragma once
#include "hardware/products.cuh"

// Two numbers for each column. Each is three bf16 terms, which add up to it, and a zero.
template <int COLUMNS>
struct alignas(128) ColumnTerms {
  uint4 columns[COLUMNS];

  // The caller publishes them. A number that is not finite spoils both.
  DEVICE void set(int column, float first, float second) {
    const uint2 one = split(first), two = split(second);
    columns[column] = make_uint4(one.x, one.y, two.x, two.y);
  }

  // A first operand of ones that picks out the first or the second number. Make it before `begin_product`.
  static DEVICE void make_picker(u32 (&picker)[4], int number) {
    picker[0] = picker[1] = lane_index() % 4 / 2 == number ? 0x3f803f80 : 0;
    picker[2] = picker[3] = 0;
    pin(picker);
  }

  // The descriptor has no swizzle, 128 bytes between groups of 8 columns, and the step's second half on its first.
  DEVICE void issue(float (&result)[COLUMNS / 2], const u32 (&picker)[4]) const {
    const u64 descriptor = u64{128 / 16} << 32 | (shared_address(this) & 0x3ffff) / 16;
    Wgmma<COLUMNS>::template add_bfloat16<false>(result, picker, descriptor, true);
  }

 private:
  static DEVICE uint2 split(float number) {
    const auto leading = [](float value) { return __uint_as_float(__float_as_uint(value) & 0xffff0000); };
    const float high = leading(number), middle = leading(number - high);
    return make_uint2(pack_pair<Format::bfloat16>(high, middle),
                      pack_pair<Format::bfloat16>(number - high - middle, 0));
  }
};
