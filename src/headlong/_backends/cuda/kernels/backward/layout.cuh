// The backward kernel's arguments and shared memory. launchers/backward.py sets the constants in capitals that are not
// defined in a header.
#pragma once
#include "backward/sums.cuh"
#include "backward/terms.cuh"

// Packed by launchers/backward.py, field for field.
struct Arguments {
  TensorMap q, k, v, dout, dq, dk, dv;
  Problem problem;
  Schedule schedule;
  Ledger query_ledger, key_ledger;
  const float* row_dots;               // like the LSE
  float *wide_dq, *wide_dk, *wide_dv;  // fp32 gradients go straight from the registers, with no map
  float scale;
  float inverse_scale;  // 0 for a scale that the terms cannot take
  int ordered;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

constexpr int CONSUMER_WARPS = 8, COURIERS = 2, WORK_STAGES = 2;
constexpr bool WIDE_GRADIENTS = GRADIENT_FORMAT == Format::float32;

using KeyTile = SharedTile<TILE_KEYS, HEAD_DIM>;
using ValueTile = SharedTile<TILE_KEYS, VALUE_DIM>;
using QueryTile = SharedTile<BLOCK_QUERIES, HEAD_DIM>;
using DoutTile = SharedTile<BLOCK_QUERIES, VALUE_DIM>;
using ScoreGradientTile = SharedTile<BLOCK_QUERIES, TILE_KEYS>;
using KeyPanel = SharedTile<TILE_KEYS, PANEL_COLUMNS>;

// Each query's -lse / scale, for the scores, and -dout·out, for the weights' gradients.
using Terms = ColumnTerms<BLOCK_QUERIES>;

// How a step's scores become weights. Under `exact`, or a softcap, the LSE is in the notes and not in the terms.
enum class Care : int { none, mask, exact };

// What else the consumers need to know of a step's queries.
struct alignas(16) Notes {
  float lse[BLOCK_QUERIES];  // to base two, by `place_of_query`
  Care care[2];              // for each warpgroup
  int key_place;             // the query that sits at the position of the tile's first key
  float slope;               // ALiBi's, in powers of two

  // Four neighbours are one thread's columns out of 16.
  static DEVICE int place_of_query(int query) { return query & ~14 | (query & 6) << 1 | (query & 8) >> 2; }
};

// A courier's word to the consumers on how to hand over a piece.
struct alignas(16) Grant {
  const float4* earlier;  // the sums to add first, or null
  int last;
  int rows;
  float* wide;  // the piece's first row in an fp32 gradient
};

// A piece on its way out: fp32 sums, or a rounded gradient.
union PieceSlot {
  float4 query_sums[WANTS_DQ_DK ? BLOCK_QUERIES / QUERY_GROUP * QUERY_GROUP_FLOATS / 4 : 1];
  float4 key_sums[TILE_KEYS / KEY_GROUP * KEY_GROUP_FLOATS / 4];
  SharedTile<WANTS_DQ_DK ? BLOCK_QUERIES : 8, HEAD_DIM> dq;
  KeyPanel panel;
};

struct Shared {
  KeyTile keys;
  QueryTile queries[2];
  DoutTile douts[DOUT_STAGES];
  PieceSlot slots[SLOTS];
  Terms terms[2];
  Notes notes[2];
  Work work[WORK_STAGES];
  Grant grants[COURIERS];
  Ring<WORK_STAGES, true> work_ring;  // an item a ticket: warp 0 to all the others
  Barrier work_wanted;                // a phase a ticket: warp 1 to warp 0
  Ring<1> key_ring, value_ring;       // an item a ticket: warp 0 to the consumers
  Ring<2, true> query_ring;           // an item a step, with its dout, terms and notes: warp 1 to the consumers
  Ring<1> dout_ring;               // likewise for a dout with one buffer, which is free again half way through a step
  Barrier score_gradients_stored;  // a phase a step: each consumer warp to all
  Barrier granted[COURIERS];       // a phase for each of its pieces: a courier to the consumers
  Barrier staged[COURIERS];        // and back
  Barrier slot_free;               // a phase a piece: a courier to the other, when they share one slot

  // These come last because a pass for dv alone uses neither, and has no memory for them.
  ValueTile values;
  ScoreGradientTile score_gradients[2];
};
static_assert(sizeof(Shared) - !WANTS_DQ_DK * (sizeof(ValueTile) + 2 * sizeof(ScoreGradientTile)) <= SHARED_BYTES);
