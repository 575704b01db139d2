// Merges partial results over disjoint keys. A thread takes COLUMNS neighbouring columns of one head of one token:
// 8 where every part allows 16-byte loads, and otherwise 1.
#include "constants.cuh"
#include "attention/tables.cuh"

// A packed tensor is a batch of one.
struct Part {
  const void* out;
  const float* lse;
  i64 out_strides[4];  // batch, token, head, column
  i64 lse_strides[3];  // batch, head, token
  Format format;
};

struct Arguments {
  void* out;   // contiguous [batch, tokens, heads, chunks * COLUMNS]
  float* lse;  // contiguous [batch, heads, tokens]
  u64 batch, tokens, heads, chunks;
  int count;
  Part parts[32];
};
static_assert(sizeof(Arguments::parts) == MAX_PARTS * sizeof(Part));

template <class Element>
struct alignas(COLUMNS == 1 ? sizeof(Element) : 16) Chunk {
  Element elements[COLUMNS];
};

template <class Element>
DEVICE void add_chunk(float (&sums)[COLUMNS], const Part& part, i64 index, float factor) {
  const auto chunk = *reinterpret_cast<const Chunk<Element>*>(static_cast<const Element*>(part.out) + index);
#pragma unroll
  for (int column = 0; column < COLUMNS; column++) {
    if constexpr (sizeof(Element) == 2) {
      sums[column] += factor * widen(chunk.elements[column], part.format);
    } else {
      sums[column] += factor * chunk.elements[column];
    }
  }
}

template <Format FORMAT>
DEVICE void store_chunk(void* out, u64 index, const float (&sums)[COLUMNS]) {
  if constexpr (FORMAT == Format::float32) {
    Chunk<float> chunk;
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) chunk.elements[column] = sums[column];
    static_cast<Chunk<float>*>(out)[index] = chunk;
  } else {
    Chunk<u16> chunk;
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) chunk.elements[column] = pack_pair<FORMAT>(sums[column], 0);
    static_cast<Chunk<u16>*>(out)[index] = chunk;
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void headlong_merge(const __grid_constant__ Arguments arguments) {
  pdl_wait();
  const u64 index = static_cast<u64>(blockIdx.x) * THREADS + threadIdx.x, row = index / arguments.chunks;
  const u64 column = index % arguments.chunks * COLUMNS, head = row % arguments.heads;
  const u64 token = row / arguments.heads % arguments.tokens, batch = row / arguments.heads / arguments.tokens;
  if (batch >= arguments.batch) return;
  const auto lse_of = [&](const Part& part) {
    return part.lse[batch * part.lse_strides[0] + head * part.lse_strides[1] + token * part.lse_strides[2]];
  };

  float row_max = -infinity();
  for (int number = 0; number < arguments.count; number++) {
    if (const float lse = lse_of(arguments.parts[number]); !is_empty(lse)) row_max = fmaxf(row_max, lse);
  }
  float row_sum = 0;
  for (int number = 0; number < arguments.count; number++) {
    if (const float lse = lse_of(arguments.parts[number]); !is_empty(lse)) row_sum += expf(lse - row_max);
  }

  // The factors are normalised first, so that parts near the top of their range do not overflow the sums.
  float sums[COLUMNS] = {};
  for (int number = 0; number < arguments.count; number++) {
    const Part& part = arguments.parts[number];
    const float lse = lse_of(part);
    if (is_empty(lse)) continue;  // its output may hold anything
    const float factor = expf(lse - row_max) * __frcp_rn(row_sum);
    const i64* strides = part.out_strides;
    const i64 start = batch * strides[0] + token * strides[1] + head * strides[2] + column * strides[3];
    if (part.format == Format::float32) {
      add_chunk<float>(sums, part, start, factor);
    } else {
      add_chunk<u16>(sums, part, start, factor);
    }
  }

  store_chunk<OUTPUT_FORMAT>(arguments.out, index, sums);
  if (column == 0) arguments.lse[(batch * arguments.heads + head) * arguments.tokens + token] = row_max + logf(row_sum);
}
