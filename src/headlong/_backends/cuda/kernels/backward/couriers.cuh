// The backward kernel's couriers: two warps that take alternate pieces from the consumers to global memory. Waiting for
// a turn, sending a piece and passing the turn on take longer than a step, which is why one would not do.
//
// A ticket's pieces are dq for each step, then after its last segment the panels of dv and those of dk.
#pragma once
#include "backward/loaders.cuh"

// A piece, and where it goes if this ticket is the last to add to it.
struct Parcel {
  Piece piece;
  int row, rows, head;
  int panel;  // as in `key_piece`, or -1 for dq

  DEVICE Parcel(const Arguments& arguments, const Work& work, int index) {
    if (WANTS_DQ_DK && index < work.steps) {
      const Step step(work, index);
      piece = query_piece(arguments.query_ledger, arguments.problem, work, step);
      row = work.live.query_row + step.first_query, rows = step.queries, head = step.head;
      panel = -1;
    } else {
      panel = FIRST_PANEL + index - WANTS_DQ_DK * work.steps;
      piece = key_piece(arguments.key_ledger, arguments.problem, work, panel);
      row = work.live.key_row + work.first_key(), rows = work.keys, head = work.kv_head;
    }
  }

  DEVICE void store_rounded(const Arguments& arguments, const PieceSlot& slot, int batch) const {
    const bool values = panel < VALUE_PANELS;
    if (WANTS_DQ_DK && panel < 0) {
      arguments.dq.store(slot.dq, bounded_rows(BLOCK_QUERIES, row, rows, head, batch));
    } else {
      const TensorMap& map = values ? arguments.dv : arguments.dk;
      map.store(slot.panel, bounded_rows(TILE_KEYS, row, rows, head, batch), values ? panel : panel - VALUE_PANELS);
    }
  }

  DEVICE float* first_wide_row(const Arguments& arguments, i64 batch) const {
    const Problem& problem = arguments.problem;
    if (WANTS_DQ_DK && panel < 0) {
      return arguments.wide_dq + ((batch * problem.batch.query_rows + row) * problem.heads + head) * problem.head_dim;
    }
    const i64 line = (batch * problem.batch.key_rows + row) * problem.group.divide(problem.heads) + head;
    return panel < VALUE_PANELS ? arguments.wide_dv + line * problem.value_dim
                                : arguments.wide_dk + line * problem.head_dim;
  }
};

// The lane that `owns` the parcel takes the block's number'th piece all the way. All the lanes wait for the consumers:
// the next owner reuses the grant and the slot, and racecheck follows only a thread's own waits.
DEVICE void carry(const Arguments& arguments, Shared& shared, const Parcel& parcel, bool owns, int batch, u32 number) {
  const Piece& piece = parcel.piece;
  const u32 self = number % COURIERS;
  if (owns) {
    if (piece.last) piece.await_turn(true);  // the consumers will read the sum
    if (SLOTS == 1) shared.slot_free.wait(number % 2 ^ 1);
    shared.grants[self] = {piece.last && piece.before > 0 ? reinterpret_cast<const float4*>(piece.sums) : nullptr,
                           piece.last, parcel.rows, WIDE_GRADIENTS ? parcel.first_wide_row(arguments, batch) : nullptr};
    shared.granted[self].arrive();
    if (!piece.last) piece.await_turn_to_send(arguments.ordered);
  }
  __syncwarp();
  shared.staged[self].wait(number / COURIERS % 2);
  if (owns) {
    const PieceSlot& slot = shared.slots[number % SLOTS];
    if (!piece.last) {
      piece.send(&slot);
    } else if (!WIDE_GRADIENTS) {
      parcel.store_rounded(arguments, slot, batch);
    }
    if (SLOTS == 1) shared.slot_free.arrive();
    if (!piece.last) piece.pass_turn();
  }
  __syncwarp();
}

// Warps 2 and 3. The lanes work out 32 parcels at once, which keeps that arithmetic out of the consumers' way, and then
// carry them one after another.
DEVICE void carry_pieces(const Arguments& arguments, Shared& shared, int self) {
  for (u32 count = 0, pieces_before = 0;; count++) {
    const Work& work = await_work(shared, count);
    if (work.steps == 0) return;
    const int pieces = WANTS_DQ_DK * work.steps + (work.steps_left == 0 ? END_PANEL - FIRST_PANEL : 0);
#pragma unroll 1
    for (int index = (pieces_before ^ self) % COURIERS; index < pieces;) {
      const int own = index + COURIERS * lane_index();
      const Parcel parcel(arguments, work, own);
#pragma unroll 1
      for (const int end = min(index + 32 * COURIERS, pieces); index < end; index += COURIERS) {
        carry(arguments, shared, parcel, index == own, work.batch, pieces_before + index);
      }
    }
    pieces_before += pieces;
    shared.work_ring.release(count);
  }
}
