// What the kernels of `store_kv` share: each token's slot, and the COLUMNS neighbouring columns that a thread moves.
#pragma once
#include "constants.cuh"
#include "ptx/convert.cuh"

struct Slots {
  const void* pointer;
  i64 strides[2];  // batch, token
  i64 bytes;
  u64 page_size, count;  // of the pool

  // Unsigned, so a negative slot is past the pool too.
  DEVICE u64 of(u64 sequence, u64 token) const {
    const i64 index = sequence * strides[0] + token * strides[1];
    return bytes == 4 ? static_cast<const int*>(pointer)[index] : static_cast<const i64*>(pointer)[index];
  }
};

// COLUMNS elements, held as words. Given an array of elements, the compiler would store them one by one.
template <int BYTES>
struct Chunk {
  static constexpr int WORDS = (COLUMNS * BYTES + 3) / 4;
  u32 words[WORDS];

  DEVICE void load(const char* address) {
    if constexpr (COLUMNS == 1) {
      words[0] = BYTES == 4 ? *reinterpret_cast<const u32*>(address) : *reinterpret_cast<const u16*>(address);
    } else {
#pragma unroll
      for (int word = 0; word < WORDS; word += 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(address + 4 * word);
        words[word] = four.x, words[word + 1] = four.y, words[word + 2] = four.z, words[word + 3] = four.w;
      }
    }
  }

  DEVICE void store(char* address) const {
    if constexpr (COLUMNS > 1) {
#pragma unroll
      for (int word = 0; word < WORDS; word += 4) {
        const uint4 four = {words[word], words[word + 1], words[word + 2], words[word + 3]};
        *reinterpret_cast<uint4*>(address + 4 * word) = four;
      }
    } else if constexpr (BYTES == 4) {
      *reinterpret_cast<u32*>(address) = words[0];
    } else if constexpr (BYTES == 2) {
      *reinterpret_cast<u16*>(address) = words[0];
    } else {
      *address = words[0];
    }
  }
};

DEVICE void widen_chunk(float (&values)[COLUMNS], const Chunk<SOURCE_BYTES>& source) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column++) {
    const u32 word = source.words[column * SOURCE_BYTES / 4];
    values[column] = SOURCE_BYTES == 4 ? __uint_as_float(word) : widen(word >> column % 2 * 16, SOURCE_FORMAT);
  }
}

template <Format FORMAT, int BYTES>
DEVICE Chunk<BYTES> narrow_chunk(const float (&values)[COLUMNS]) {
  Chunk<BYTES> chunk = {};
#pragma unroll
  for (int column = 0; column < COLUMNS; column++) {
    const int byte = column * BYTES;
    if constexpr (BYTES == 4) {
      chunk.words[column] = __float_as_uint(values[column]);
    } else if (column % 2 == 0) {
      chunk.words[byte / 4] |= narrow_pair<FORMAT>(values[column], values[(column + 1) % COLUMNS]) << byte % 4 * 8;
    }
  }
  return chunk;
}
