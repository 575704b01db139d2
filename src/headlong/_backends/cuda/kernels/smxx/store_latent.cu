// Writes latent rows to their slots in a `LatentCache`: see `Layout` in _core/latent.py. A warp takes a token, and each
// lane COLUMNS of its first 512. Of a row that has more, the first lanes also take the rest.
#include "smxx/chunks.cuh"

constexpr int ROPE_DIM = 64, FP8_LANES = FP8_DIM / COLUMNS, BLOCK_LANES = BLOCK / COLUMNS;

// Packed tokens are a batch of one. Pages are 8-byte aligned.
struct Arguments {
  const char* source;
  i64 source_strides[2];  // batch, token; in bytes
  char* cache;
  i64 page_stride, first_scale, scale_stride;  // the last two are within a page
  Slots slots;
  u64 sequences, tokens;
};

DEVICE void load(float (&values)[COLUMNS], const char* row, int column) {
  Chunk<SOURCE_BYTES> chunk;
  chunk.load(row + column * SOURCE_BYTES);
  widen_chunk(values, chunk);
}

template <Format FORMAT>
DEVICE void store(char* address, const float (&values)[COLUMNS]) {
  constexpr int BYTES = is_fp8(FORMAT) ? 1 : 2;
  const Chunk<BYTES> chunk = narrow_chunk<FORMAT, BYTES>(values);
#pragma unroll
  for (int word = 0; word < chunk.WORDS; word += 2) {
    *reinterpret_cast<uint2*>(address + 4 * word) = {chunk.words[word], chunk.words[word + 1]};
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void headlong_store_latent(
    const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const int lane = lane_index();
  const u64 step = static_cast<u64>(gridDim.x) * (THREADS / 32), all_tokens = arguments.sequences * arguments.tokens;
  for (u64 index = static_cast<u64>(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32; index < all_tokens;
       index += step) {
    const u64 sequence = index / arguments.tokens, token = index % arguments.tokens;
    const u64 slot = arguments.slots.of(sequence, token);
    if (slot >= arguments.slots.count) continue;

    const char* source =
        arguments.source + sequence * arguments.source_strides[0] + token * arguments.source_strides[1];
    const u64 offset = slot % arguments.slots.page_size;
    char* page = arguments.cache + slot / arguments.slots.page_size * arguments.page_stride;
    char* row = page + offset * ROW_BYTES;
    const int rope_lane = lane - FP8_LANES % 32;
    const bool has_rope = rope_lane >= 0 && rope_lane < ROPE_DIM / COLUMNS;
    float values[COLUMNS], rope[COLUMNS];
    load(values, source, lane * COLUMNS);
    load(rope, source, FP8_DIM + (has_rope ? rope_lane * COLUMNS : 0));

    // 448 is 1.75 × 2^8, so the exponent is 8 less than the size's, or 7 less if the sum carries.
    const u32 largest =
        __reduce_max_sync(ALL_LANES >> 32 - BLOCK_LANES << (lane & -BLOCK_LANES), __float_as_uint(amax(values)));
    const int exponent = max(static_cast<int>(largest + 0x1fffff >> 23) - 8, 127 + LEAST_EXPONENT);
#pragma unroll
    for (float& value : values) value *= __int_as_float(254 - exponent << 23);

    if (lane < FP8_LANES) store<Format::float8_e4m3fn>(row + lane * COLUMNS, values);
    if (has_rope) store<Format::bfloat16>(row + ROW_BYTES - 2 * (ROPE_DIM - rope_lane * COLUMNS), rope);
    if (lane % BLOCK_LANES == 0) {
      char* scales = page + arguments.first_scale + offset * arguments.scale_stride;
      if constexpr (E8M0) {
        scales[lane / BLOCK_LANES] = lane < FP8_LANES ? exponent : 0;
      } else {
        reinterpret_cast<int*>(scales)[lane / BLOCK_LANES] = exponent << 23;
      }
    }
  }
}
