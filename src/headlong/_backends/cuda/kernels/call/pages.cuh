// Finding keys and values in a paged cache, and gathering them into tiles one row at a time.
#pragma once
#include "call/tables.cuh"
#include "hardware/narrow.cuh"
#include "hardware/tiles.cuh"

struct Slot {
  int page, row;

  DEVICE bool exists() const { return page >= 0; }
};

constexpr Slot NO_SLOT{-1, 0};

// Starts copying 16 bytes to shared memory, or zeros. What is read ONCE is the first to leave the L2 cache, which then
// keeps the tables and partial results.
template <bool ONCE>
DEVICE void copy_piece(u32 to, const char* from, u32 zeros) {
  if constexpr (ONCE) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3;}" ::"r"(
            to),
        "l"(from), "r"(zeros), "l"(policy)
        : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
                 "l"(from), "r"(zeros)
                 : "memory");
  }
}

// Which of two neighbouring places this lane's piece takes in a spread row. Eight lanes then meet no bank twice.
DEVICE int spread_side() { return lane_index() / 4 % 2; }

// [pages, page_size, kv_heads, columns]. Strides count bytes.
struct Pool {
  const char* data;
  i64 page_stride, row_stride, head_stride;
  int row_bytes;
  HeadTable scales;

  DEVICE float scale(int sequence, int head) const { return scales.given() ? scales.at(sequence, head) : 1; }

  // Starts copying a row for each of the first ROWS lanes, into the tile from `first_row` on. Where a lane has no slot,
  // and past a row's end, the tile gets zeros. With SPREAD = 2 each 16 bytes lie beside room for as many more.
  template <int ROWS, bool ONCE, int SPREAD = 1, class Tile>
  DEVICE void gather(Tile& tile, int first_row, Slot slot, int head) const {
    constexpr int PIECES = Tile::PANELS * 8 / SPREAD;
    const u32 absent = __ballot_sync(ALL_LANES, !slot.exists()) >> lane_index() / 8;
    const char* own = data + max(slot.page, 0) * page_stride + slot.row * row_stride + head * head_stride;
    // Eight neighbouring lanes copy one 128-byte line. Any other pattern costs a third of the memory's bandwidth.
#pragma unroll(ONCE ? 8 : SPREAD == 2 && PIECES <= 8 ? 4 : 1)
    for (int step = 0; step < ROWS; step += 4) {
      const int row = step + lane_index() / 8;
      const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(own), row));
#pragma unroll
      for (int line = 0; line < PIECES; line += 8) {
        const int piece = line + lane_index() % 8;
        if (PIECES % 8 != 0 && piece >= PIECES) break;
        copy_piece<ONCE>(tile.piece_address(first_row + row, SPREAD == 1 ? piece : 2 * piece + spread_side()),
                         from + piece * 16, (piece * 16 < row_bytes ? absent : ~0u) & 1 << step);
      }
    }
  }
};

// Waits until at most PENDING of this thread's gathers are under way.
template <int PENDING>
DEVICE void pace_gathers() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Waits for this thread's share of all that has been gathered.
DEVICE void wait_gathers() { asm volatile("cp.async.wait_all;" ::: "memory"); }

struct Cache {
  Pool keys, values;
  IndexTable table;  // of the first sequence; without one, page b is sequence b
  i64 table_stride;  // to the next sequence, in bytes
  int pages;
  Divisor page_size;

  DEVICE IndexTable pages_of(int sequence) const {
    return {table.data + sequence * table_stride, table.stride, table.wide};
  }

  // Starts to read the page of a key, which must be within the table's capacity.
  DEVICE IndexTable::Words look_up(int sequence, int key) const {
    return table.given() ? pages_of(sequence).fetch(page_size.divide(key)) : IndexTable::Words{sequence, 0};
  }

  // The key's slot, which does not exist if its page is not in the pool.
  DEVICE Slot slot(IndexTable::Words entry, int key) const {
    const int page = table.value(entry);
    return {page < pages ? page : -1, key - page_size.divide(key) * page_size.value};
  }

  DEVICE Slot locate(int sequence, int key) const { return slot(look_up(sequence, key), key); }

  // Whether the table names a page that is not in the pool for any of these keys. A whole warp calls it.
  DEVICE bool strays(int sequence, int first_key, int end_key) const {
    if (!table.given() || first_key >= end_key) return false;
    const int last = page_size.divide(end_key - 1);
    u32 highest = 0;
#pragma unroll 2
    for (int entry = page_size.divide(first_key) + lane_index(); entry <= last; entry += 32) {
      highest = max(highest, static_cast<u32>(pages_of(sequence)[entry]));
    }
    return __any_sync(ALL_LANES, highest >= pages);
  }
};
