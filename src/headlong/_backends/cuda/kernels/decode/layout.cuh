// The decode kernel's arguments, shared memory and rows. launchers/decode.py sets the constants in capitals that are
// not defined here.
#pragma once
#include "constants.cuh"
#include "decode/fragments.cuh"
#include "rotation/new_tokens.cuh"
#include "decode/partials.cuh"
#include "decode/shares.cuh"

// Packed by launchers/decode.py, field for field.
struct Arguments {
  Problem problem;
  Sharing sharing;
  Divisor row_tiles;  // slices a KV head
  Workspace workspace;
  const u16* q;
  i64 q_batch_stride, q_row_stride, q_head_stride;
  Format output_format;
  NewTokens new_tokens;  // of a STEP
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

using Products = Fragments<INPUT_FORMAT, CACHE_FORMAT>;

constexpr int CONSUMER_THREADS = 32 * CONSUMER_WARPS, WARP_ROWS = 8 * FRAGMENTS, TILE_ROWS = ROW_WARPS * WARP_ROWS;
constexpr int STAGE_KEYS = KEY_WARPS * GRANULE_KEYS, LOADERS = KEY_WARPS < 4 ? KEY_WARPS : 4;
constexpr int LOADER_KEYS = STAGE_KEYS / LOADERS, PIECE_STAGES = 4, LOOK_AHEAD = 2;

// Two stages at a time give a warp two independent chains of products, where the ring can spare them.
constexpr bool PAIRS = STAGES >= 6 && CONSUMER_WARPS == 8;

constexpr int QUERY_STRIDE = HEAD_DIM + 8 * (1 + Products::NARROW);  // padded like the outputs
constexpr int KEY_BYTES = HEAD_DIM * (2 - Products::NARROW),
              TOKEN_BYTES = KEY_BYTES + VALUE_DIM * (2 - Products::NARROW);

struct Stage {
  SharedTile<STAGE_KEYS, HEAD_DIM / (1 + Products::NARROW)> keys;
  SharedTile<STAGE_KEYS, VALUE_DIM / (1 + Products::NARROW)> values;
};

struct Shared {
  Stage stages[STAGES];
  // One fragment of each warp's result, in ROW_WARPS sets or more. The padding spreads its rows over the banks.
  alignas(16) float outputs[OUTPUT_SETS][KEY_WARPS][8][VALUE_DIM + 4];
  Weight weights[ROW_WARPS][KEY_WARPS][8];
  Piece pieces[PIECE_STAGES];
  Cut cuts[PIECE_STAGES];  // of the same pieces: the last consumer warp to the others, across `Merge`'s meetings
  u32 bank;                // of `MergeCounters`: the last consumer warp's own
  Ring<PIECE_STAGES, true> piece_ring;  // an item a piece: the first loader to all the loaders and consumers
  Ring<STAGES, true> ring;              // an item a stage: the loaders to the warps that take keys

  // In a STEP, a piece's rotated queries and its new tokens pass through `outputs` before its results do.
  DEVICE u16* query(int row) { return reinterpret_cast<u16*>(outputs) + row * QUERY_STRIDE; }
  DEVICE char* new_key(int token) { return reinterpret_cast<char*>(query(TILE_ROWS)) + token * TOKEN_BYTES; }
  DEVICE char* new_value(int token) { return new_key(token) + KEY_BYTES; }
};
static_assert(!STEP || TILE_ROWS * QUERY_STRIDE * 2 + MAX_QUERIES * TOKEN_BYTES <= sizeof(Shared::outputs));
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A slice's rows are the heads of a group for one token, then for the next.
struct Rows {
  int kv_head, first, count;

  DEVICE Rows(const Arguments& arguments, const Piece& piece)
      : kv_head(arguments.row_tiles.divide(piece.slice)),
        first((piece.slice - kv_head * arguments.row_tiles.value) * TILE_ROWS),
        count(min(piece.sequence.queries * arguments.problem.group.value - first, TILE_ROWS)) {}

  // Counts tokens from the sequence's first, and heads from q's.
  DEVICE Place place(const Problem& problem, int row) const {
    const int token = problem.group.divide(first + row);
    return {token, (kv_head - token) * problem.group.value + first + row};
  }
};

DEVICE int batch_index(const Piece& piece) { return PACKED ? 0 : piece.index; }

DEVICE const u16* query_at(const Arguments& arguments, const Piece& piece, Place place) {
  return arguments.q + batch_index(piece) * arguments.q_batch_stride +
         (piece.sequence.first_query + place.token) * arguments.q_row_stride + place.head * arguments.q_head_stride;
}
