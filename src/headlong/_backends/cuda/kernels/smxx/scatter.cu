// Writes new keys and values to their slots in a cache. A thread takes COLUMNS neighbouring columns of one head of one
// token, from K and from V: 16 bytes of the narrower format where every tensor allows that, and otherwise 1.
// With DYNAMIC_SCALES, the threads of a head are a power of two, and lie in one warp. With KEYS_ONLY, there is no V.
#include "smxx/chunks.cuh"

// Packed tokens are a batch of one.
struct Side {
  const char* source;
  char* cache;
  i64 source_strides[4];  // batch, token, head, column
  i64 cache_strides[4];   // page, offset, head, column
  u64 width;
  float* scale;          // or none
  i64 scale_strides[3];  // batch, 0, head; or with DYNAMIC_SCALES page, offset, head
  float factor;
};

struct Arguments {
  Side k, v;
  Slots slots;
  u64 sequences, tokens, heads, chunks;  // the last are those of the wider side's head
};

struct Place {
  u64 outer, inner, head, column;  // (batch, token) in a source, and (page, offset) in a cache

  DEVICE i64 index(const i64 (&strides)[4]) const {
    return outer * strides[0] + inner * strides[1] + head * strides[2] + column * (COLUMNS == 1 ? strides[3] : 1);
  }
};

struct Loaded {
  Chunk<SOURCE_BYTES> chunk;
  float scale;  // of an FP8 cache
};

// A thread past the narrower side's width loads its last chunk again, since a branch would hold up the loads after it.
DEVICE Loaded load(const Side& side, Place from) {
  from.column = min(from.column, side.width - COLUMNS);
  Loaded loaded;
  loaded.chunk.load(side.source + from.index(side.source_strides) * SOURCE_BYTES);
  const i64 scale_index = from.outer * side.scale_strides[0] + from.head * side.scale_strides[2];
  loaded.scale = CACHE_BYTES == 1 && !DYNAMIC_SCALES && side.scale != nullptr ? side.scale[scale_index] : 1;
  return loaded;
}

DEVICE Chunk<CACHE_BYTES> convert(const Chunk<SOURCE_BYTES>& source, float divisor) {
  float values[COLUMNS];
  widen_chunk(values, source);
  if constexpr (CACHE_BYTES == 1) divide(values, divisor);
  return narrow_chunk<CACHE_FORMAT, CACHE_BYTES>(values);
}

DEVICE void store(const Side& side, const Place& to, Loaded loaded, int chunks) {
  if constexpr (DYNAMIC_SCALES) {
    float values[COLUMNS];
    widen_chunk(values, loaded.chunk);
    loaded.scale = dynamic_scale<CACHE_FORMAT>(amax(values), chunks);
    const i64* strides = side.scale_strides;
    if (to.column == 0) side.scale[to.outer * strides[0] + to.inner * strides[1] + to.head * strides[2]] = loaded.scale;
  }
  if (to.column >= side.width) return;
  char* address = side.cache + to.index(side.cache_strides) * CACHE_BYTES;
  if constexpr (SAME_FORMAT) {
    loaded.chunk.store(address);
  } else {
    convert(loaded.chunk, side.factor * loaded.scale).store(address);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void headlong_scatter(const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const u64 step = static_cast<u64>(gridDim.x) * THREADS;
  const u64 all_chunks = arguments.sequences * arguments.tokens * arguments.heads * arguments.chunks;
  for (u64 index = static_cast<u64>(blockIdx.x) * THREADS + threadIdx.x; index < all_chunks; index += step) {
    const u64 row = index / arguments.chunks, column = index % arguments.chunks * COLUMNS;
    const u64 token = row / arguments.heads, head = row % arguments.heads;
    const Place from = {token / arguments.tokens, token % arguments.tokens, head, column};

    const u64 slot = arguments.slots.of(from.outer, from.inner);
    if (slot >= arguments.slots.count) continue;

    const Loaded k = load(arguments.k, from), v = KEYS_ONLY ? k : load(arguments.v, from);
    const Place to = {slot / arguments.slots.page_size, slot % arguments.slots.page_size, head, column};
    store(arguments.k, to, k, arguments.chunks);
    if constexpr (!KEYS_ONLY) store(arguments.v, to, v, arguments.chunks);
  }
}
