// Small argument tensors whose dtype and strides are known only at run time, so that they cost no copy and no new
// compilation. arguments.py packs them.
#pragma once
#include "common.cuh"

// Divides a number below 2^31 by multiplying (Granlund and Montgomery), in a tenth of the instructions.
struct Divisor {
  int value;
  u32 multiplier, shift;

  DEVICE int divide(u32 number) const { return (__umulhi(number, multiplier) + number) >> shift; }
};

// An optional int32 or int64 vector.
struct IndexTable {
  const char* data;
  int stride;  // in bytes
  int is_int64;

  DEVICE bool given() const { return data != nullptr; }

  // An entry as it is in memory. Fetching one does not wait for it.
  struct Words {
    int low, high;
  };

  DEVICE Words fetch(int index) const {
    const int* words = reinterpret_cast<const int*>(data + static_cast<i64>(index) * stride);
    return {words[0], words[is_int64]};
  }

  // Saturates, so that a huge value stays out of range.
  DEVICE int value(Words words) const {
    return is_int64 && words.high != words.low >> 31 ? words.high >> 31 ^ 0x7fffffff : words.low;
  }

  DEVICE int operator[](int index) const { return value(fetch(index)); }

  // At least 2^31 for an entry that is negative or as large as that.
  DEVICE u32 as_unsigned(int index) const {
    const Words words = fetch(index);
    return is_int64 && words.high != 0 ? ~0u : words.low;
  }
};

// An optional [sequences, heads] tensor of any floating dtype.
struct HeadTable {
  const void* data;
  i64 sequence_stride, head_stride;
  Format format;

  DEVICE bool given() const { return data != nullptr; }

  DEVICE float at(int sequence, int head) const {
    const i64 index = sequence * sequence_stride + head * head_stride;
    if (format == Format::float32) return static_cast<const float*>(data)[index];
    if (format == Format::float64) return static_cast<float>(static_cast<const double*>(data)[index]);
    return widen(static_cast<const u16*>(data)[index], format);
  }
};

// A [batch, rows, heads, columns] tensor whose heads are contiguous and 16-byte aligned. Strides count bytes.
struct Heads {
  const char* data;
  i64 batch_stride, row_stride, head_stride;

  DEVICE const uint4* at(int batch, int row, int head) const {
    return reinterpret_cast<const uint4*>(data + batch * batch_stride + row * row_stride + head * head_stride);
  }
};
