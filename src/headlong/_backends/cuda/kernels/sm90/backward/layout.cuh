// The backward kernel's arguments and shared memory. sm90/backward.py sets the constants in capitals that are not
// defined in a header.
#pragma once
#include "attention/bias.cuh"
#include "sm90/backward/accumulators.cuh"
#include "ptx/wgmma.cuh"

struct Arguments {
  TensorMap q, k, v, dout, dq, dk, dv;
  Problem problem;
  Schedule schedule;
  Accumulator dq_accumulator, dkv_accumulator;
  const float* delta;                  // like the LSE
  float *fp32_dq, *fp32_dk, *fp32_dv;  // fp32 gradients go straight from the registers, with no map
  float scale;
  float inverse_scale;  // 0 for a scale that the terms cannot take
  int deterministic;
  Optional<ELEMENTWISE, Elementwise> elementwise;
  Optional<BIAS, BiasMap> bias;
};

constexpr int CONSUMER_WARPS = 8, STORE_WARPS = 2;
constexpr int QUERY_STAGES = DOUT_STAGES == 1 ? 2 : DOUT_STAGES;  // `terms` and `stats` always have two
constexpr bool SCORE_BY_SCORE = UNBOUNDED || DROPOUT;             // see sm90/backward/elementwise.cuh
// Whether all scores are modified before any becomes P, as they can be if nothing else needs P·dP.
constexpr bool MODIFIES_FIRST = UNBOUNDED && !DROPOUT && !WANTS_DBIAS && LEARNED_LOADS == 0;
// Whether the GEMM may take the LSE off q·k.
constexpr bool FOLDS_LSE = !NONLINEAR && (!SCORE_BY_SCORE || (MODIFIES_FIRST && ADDITIVE));
constexpr bool FP32_GRADIENTS = GRADIENT_FORMAT == Format::float32;

using KeyTile = SharedTile<TILE_KEYS, HEAD_DIM>;
using ValueTile = SharedTile<TILE_KEYS, VALUE_DIM>;
using QueryTile = SharedTile<TILE_QUERIES, HEAD_DIM>;
using DoutTile = SharedTile<TILE_QUERIES, VALUE_DIM>;
using DsTile = SharedTile<TILE_QUERIES, TILE_KEYS>;
using KeyPanel = SharedTile<TILE_KEYS, PANEL_COLUMNS>;

// Adds a number to each column of an accumulator, as one more MMA of its GEMM.
//
// A thread has a quarter of all the columns, so loading their numbers would take as much shared memory bandwidth as a
// whole GEMM. And wgmma has first call on shared memory, so the loads would wait until the tensor cores stood idle.
//
// Two numbers for each column. Each is three bf16 terms, which add up to it, and a zero.
template <int COLUMNS>
struct alignas(128) ColumnTerms {
  uint4 columns[COLUMNS];

  // The caller fences the async proxy. A number that is not finite poisons both with NaN.
  DEVICE void set(int column, float first, float second) {
    const uint2 one = split(first), two = split(second);
    columns[column] = make_uint4(one.x, one.y, two.x, two.y);
  }

  // An A operand of ones that selects the first or the second number. Make it before `wgmma_fence`.
  static DEVICE void make_selector(u32 (&selector)[4], int number) {
    selector[0] = selector[1] = lane_index() % 4 / 2 == number ? 0x3f803f80 : 0;
    selector[2] = selector[3] = 0;
    fence_operand(selector);
  }

  // The descriptor has no swizzle, 128 bytes between groups of 8 columns, and the MMA's second half of K on its first.
  DEVICE void issue(float (&result)[COLUMNS / 2], const u32 (&selector)[4]) const {
    const u64 descriptor = u64{128 / 16} << 32 | (shared_address(this) & 0x3ffff) / 16;
    Wgmma<COLUMNS>::template add_bfloat16<false>(result, selector, descriptor, true);
  }

 private:
  static DEVICE uint2 split(float number) {
    const auto leading = [](float value) { return __uint_as_float(__float_as_uint(value) & 0xffff0000); };
    const float high = leading(number), middle = leading(number - high);
    return make_uint2(pack_pair<Format::bfloat16>(high, middle),
                      pack_pair<Format::bfloat16>(number - high - middle, 0));
  }
};

// Each query's -LSE / scale, to add to S, and -delta, to add to dP.
using Terms = ColumnTerms<TILE_QUERIES>;

// How a step's S becomes P. Under `exact`, or without FOLDS_LSE, the LSE is in `QueryStats` and not in `Terms`.
enum class TileKind : int { full, partial, exact };

struct StepPlace {
  int head, first_query, queries;
  int slot;  // of the map, or -1 if that has not kept the element test's results
};

struct alignas(16) DropoutRow {
  uint2 words;
  float delta;  // which must come off dP after dropout, and so is not in `Terms`
};

// What else the consumers need to know of a step's queries.
struct alignas(16) QueryStats {
  float lse[TILE_QUERIES];  // to base two, by `lse_index`
  TileKind kind[2];         // for each warpgroup
  int diagonal;             // the query that sits at the position of the tile's first key
  Bias bias;                // of the step's head

  // Four neighbours are one thread's columns out of 16.
  static DEVICE int lse_index(int query) { return query & ~14 | (query & 6) << 1 | (query & 8) >> 2; }

  // At the column of this thread's index'th score. Eight scores share one load.
  DEVICE float lse_of(int index) const {
    const float4 four = reinterpret_cast<const float4*>(lse)[index / 8 * 4 + lane_index() % 4];
    return index % 8 < 4 ? (index % 2 ? four.y : four.x) : (index % 2 ? four.w : four.z);
  }
};

// What a store warp tells the consumers about the next accumulator tile.
struct alignas(16) EpilogueArguments {
  const float4* earlier;  // the sums to add first, or null; those of dQ have been fetched into the buffer
  int last;
  int rows;
  float* fp32_row;  // the tile's first row in an fp32 gradient
};

// An accumulator tile on its way out: fp32 sums, or a rounded gradient.
union StoreBuffer {
  float4 dq_sums[WANTS_DQ_DK ? TILE_QUERIES / QUERY_GROUP * QUERY_GROUP_FLOATS / 4 : 1];
  float4 dkv_sums[TILE_KEYS / KEY_GROUP * KEY_GROUP_FLOATS / 4];
  SharedTile<WANTS_DQ_DK ? TILE_QUERIES : 8, HEAD_DIM> dq;
  KeyPanel panels[DKV_COLUMNS == PANEL_COLUMNS ? 2 : 1];
};

struct Shared {
  KeyTile keys;
  QueryTile queries[QUERY_STAGES];
  DoutTile douts[DOUT_STAGES];
  StoreBuffer store_buffers[STORE_BUFFERS];
  union {  // under dropout no GEMM takes terms
    Terms terms[2];
    DropoutRow dropout_rows[2][TILE_QUERIES];
  };
  QueryStats stats[2];
  WorkTile work[WORK_STAGES];
  EpilogueArguments epilogue_arguments[STORE_WARPS];
  Pipeline<WORK_STAGES, true> work_pipeline;    // a stage per work tile: warp 0 to all the others
  Barrier work_wanted;                          // a phase per work tile: warp 1 to warp 0
  Pipeline<1> key_pipeline, value_pipeline;     // a stage per work tile: warp 0 to the consumers
  Pipeline<QUERY_STAGES, true> query_pipeline;  // a stage per step, with dO, `terms`, `stats`: warp 1 to the consumers
  Pipeline<1> dout_pipeline;                    // likewise for a single-buffered dO, which is free mid-step
  Barrier ds_stored;                            // a phase per step: each consumer warp to all
  Barrier arguments_ready[STORE_WARPS];         // a phase per accumulator tile: its store warp to the consumers
  Barrier staged[STORE_WARPS];                  // and back
  Barrier buffer_free;                          // a phase per accumulator tile: between store warps sharing a buffer
  Optional<ELEMENTWISE, StepPlace[2]> steps;    // with `stats`
  Optional<STAGES_BIAS, BiasTile<TILE_QUERIES, TILE_KEYS>[2]> bias;  // likewise

  // These come last because a pass for dV alone uses neither, and has no memory for them.
  ValueTile values;
  DsTile ds[2];
};
static_assert(sizeof(Shared) - !WANTS_DQ_DK * (sizeof(ValueTile) + 2 * sizeof(DsTile)) <= SHARED_BYTES);
