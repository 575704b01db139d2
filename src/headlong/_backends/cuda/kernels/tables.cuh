// Small argument tensors whose dtype and strides are known only at run time, so that they cost no copy and no new
// compilation. runtime/arguments.py packs them.
#pragma once
#include "common.cuh"

// An optional int32 or int64 vector.
struct IndexTable {
  const void* data;
  i64 stride;
  i64 element_bytes;

  DEVICE bool given() const { return data != nullptr; }

  // Saturates, so that a huge value stays out of range.
  DEVICE int operator[](int index) const {
    if (element_bytes == 4) return static_cast<const int*>(data)[index * stride];
    return static_cast<int>(min(max(static_cast<const i64*>(data)[index * stride], -0x7fffffffLL), 0x7fffffffLL));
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
