// The backward kernel's couriers: two warps that take alternate pieces from the consumers to global memory. Waiting for
// a turn and passing it on take about as long as a step, which is why one would not do.
//
// A ticket's pieces are dq for each step, then the panels of dv, then those of dk.
#pragma once
#include "backward_loaders.cuh"

// One thread of a warp runs this.
class Courier {
 public:
  DEVICE Courier(const Arguments& arguments, Shared& shared, int self)
      : arguments(arguments), problem(arguments.problem), shared(shared), self(self) {}

  DEVICE void carry_ticket(const Work& work) {
    const int query_pieces = WANTS_DQ_DK ? work.steps : 0;
    constexpr int FIRST_PANEL = WANTS_DV ? 0 : VALUE_PANELS, END_PANEL = VALUE_PANELS + WANTS_DQ_DK * HEAD_PANELS;
    const int pieces = query_pieces + END_PANEL - FIRST_PANEL;
#pragma unroll 1
    for (int index = (pieces_before ^ self) % 2; index < pieces; index += COURIERS) {
      if (index < query_pieces) {
        carry_queries(work, Step(work, index), pieces_before + index);
      } else {
        carry_keys(work, FIRST_PANEL + index - query_pieces, pieces_before + index);
      }
    }
    pieces_before += pieces;
  }

 private:
  const Arguments& arguments;
  const Problem& problem;
  Shared& shared;
  const int self;
  u32 pieces_before = 0;

  DEVICE void carry_queries(const Work& work, const Step& step, u32 number) {
    const int row = work.live.query_row + step.first_query;
    const i64 token = static_cast<i64>(work.batch) * problem.batch.query_rows + row;
    float* wide = arguments.wide_dq + (token * problem.heads + step.head) * problem.head_dim;
    carry(query_piece(arguments.query_ledger, problem, work, step), number, step.queries, wide,
          [&](const PieceSlot& slot) {
            arguments.dq.store(slot.dq, bounded_rows(BLOCK_QUERIES, row, step.queries, step.head, work.batch));
          });
  }

  DEVICE void carry_keys(const Work& work, int panel, u32 number) {
    const bool values = panel < VALUE_PANELS;
    const int row = work.live.key_row + work.first_key();
    const i64 token = static_cast<i64>(work.batch) * problem.batch.key_rows + row;
    const i64 line = token * problem.group.divide(problem.heads) + work.kv_head;
    float* wide = values ? arguments.wide_dv + line * problem.value_dim : arguments.wide_dk + line * problem.head_dim;
    carry(key_piece(arguments.key_ledger, problem, work, panel), number, work.keys, wide, [&](const PieceSlot& slot) {
      (values ? arguments.dv : arguments.dk)
          .store(slot.panel, bounded_rows(TILE_KEYS, row, work.keys, work.kv_head, work.batch),
                 values ? panel : panel - VALUE_PANELS);
    });
  }

  template <class StoreRounded>
  DEVICE void carry(const Piece& piece, u32 number, int rows, float* wide, StoreRounded store_rounded) {
    if (piece.last) piece.await_turn(true);  // the consumers will read the sum
    if (SLOTS == 1) shared.slot_free.wait(number % 2 ^ 1);
    const bool reads = piece.last && piece.before > 0;
    shared.grants[self] = {reads ? reinterpret_cast<const float4*>(piece.sums) : nullptr, piece.last, rows,
                           WIDE_GRADIENTS ? wide : nullptr};
    shared.granted[self].arrive();
    if (!piece.last) piece.await_turn(arguments.ordered);
    shared.staged[self].wait(number / COURIERS % 2);
    const PieceSlot& slot = shared.slots[number % SLOTS];
    if (!piece.last) {
      piece.send(&slot);
    } else if (!WIDE_GRADIENTS) {
      store_rounded(slot);
    }
    if (SLOTS == 1) shared.slot_free.arrive();
    if (!piece.last) piece.pass_turn();
  }
};

// Warps 2 and 3.
DEVICE void carry_pieces(const Arguments& arguments, Shared& shared, int self) {
  Courier courier(arguments, shared, self);
  for (u32 count = 0;; count++) {
    const Work& work = await_work(shared, count);
    if (work.steps == 0) return;
    if (lane_index() == 0) courier.carry_ticket(work);
    __syncwarp();
    shared.work_ring.release(count);
  }
}
