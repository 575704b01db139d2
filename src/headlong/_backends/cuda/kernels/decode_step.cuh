// What the decode kernel's consumers do at the start of a piece of an attention step: norm, RoPE and store.
//
// A block stores the new keys that its own piece holds, and its loaders then read them from the cache like any others.
// So no block waits for another. The slices of one KV head all store the same bytes.
#pragma once
#include "decode_layout.cuh"

// Leaves the piece's rows of queries at `shared.query`, and marks the piece if one of its positions is out of range.
DEVICE void admit_piece(const Arguments& arguments, Shared& shared, Piece& piece, const Rows& rows) {
  const Problem& problem = arguments.problem;
  const Rotation& rotation = arguments.new_tokens.rotation;
  const Sequence& sequence = piece.sequence;
  const auto token = [&](int own) {
    return Token{piece.index, batch_index(piece), sequence.first_query + own, sequence.query_offset + own};
  };
  constexpr int SQUADS = CONSUMER_THREADS / ROTATION_LANES;
  const int squad = threadIdx.x / ROTATION_LANES;
  Team<CONSUMER_THREADS>::meet();  // the last piece's merge is done with the buffer

  // The stores go to the last squads, which seldom have a query too. The first piece also has the keys before it.
  const int first_key = max(piece.first_granule == 0 ? 0 : piece.first_key, sequence.query_offset);
#pragma unroll 1
  for (int key = first_key + SQUADS - 1 - squad; key < piece.end_key; key += SQUADS) {
    token(key - sequence.query_offset).store(problem, arguments.new_tokens, rows.kv_head);
  }
#pragma unroll 1
  for (int row = squad; row < rows.count; row += SQUADS) {
    const Place place = rows.place(problem, row);
    const Token own = token(place.token);
    const Columns columns(rotation);
    const Octets query = columns.load(reinterpret_cast<const uint4*>(query_at(arguments, piece, place)));
    const Rotator rotator(rotation, columns, false, own.position(rotation), own.place >= 0);
    columns.store(reinterpret_cast<uint4*>(shared.query(row)), rotator.apply(query));
  }
  const int checked = threadIdx.x - CONSUMER_THREADS / 2;
  if (checked >= 0 && checked < sequence.queries && token(checked).is_lost(rotation)) atomicOr(&piece.strays, 1);
  Team<CONSUMER_THREADS>::meet();
}
