// The KV source: where the keys and values are, dense, packed or paged, and how a tile of them reaches shared memory.
#pragma once
#include "attention/tables.cuh"
#include "ptx/convert.cuh"
#include "ptx/tma.cuh"

struct Slot {
  int page, row;

  DEVICE bool exists() const { return page >= 0; }
};

constexpr Slot NO_SLOT{-1, 0};

// Starts copying 16 bytes to shared memory, or zeros, with a `cache_policy`.
DEVICE void copy_chunk(u32 to, const char* from, u32 zeros, u64 policy) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3;}" ::"r"(to),
      "l"(from), "r"(zeros), "l"(policy)
      : "memory");
}

template <bool ONCE>
DEVICE void copy_chunk(u32 to, const char* from, u32 zeros) {
  if constexpr (ONCE) {
    copy_chunk(to, from, zeros, cache_policy(true));
  } else {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
                 "l"(from), "r"(zeros)
                 : "memory");
  }
}

// Dynamic scales, fp32 [pages, page_size, kv_heads]. Strides count elements.
struct SlotScales {
  float* data;
  i64 page_stride, row_stride, head_stride;

  DEVICE float* at(Slot slot, int head) const {
    return data + u32(max(slot.page, 0)) * page_stride + u32(slot.row) * row_stride + u32(head) * head_stride;
  }
};

// The dynamic scales of a tile's rows.
template <int ROWS>
struct alignas(8) KeyScales {
  float keys[ROWS], values[ROWS];

  // Starts copying a row's two, or zeros unless it `exists`. A lane that is not `wanted` does nothing, with no branch.
  DEVICE void gather(int row, const float* key, const float* value, bool exists, bool wanted) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %5, 0; @p cp.async.ca.shared.global [%0], [%2], 4, %4;"
        " @p cp.async.ca.shared.global [%1], [%3], 4, %4;}" ::"r"(shared_address(keys + row)),
        "r"(shared_address(values + row)), "l"(key), "l"(value), "r"(exists ? 4 : 0), "r"(u32{wanted})
        : "memory");
  }
};

// [pages, page_size, kv_heads, columns]. Strides count bytes.
struct Pool {
  const char* data;
  i64 page_stride, row_stride, head_stride;
  int row_bytes;
  int read_once;  // whether the rows that share a KV head fit one Q tile
  HeadTable scales;
  SlotScales dynamic_scales;  // in their place, if the kernel has DYNAMIC_SCALES

  DEVICE float scale(int sequence, int head) const { return scales.given() ? scales.at(sequence, head) : 1; }

  DEVICE const char* at(Slot slot, int head) const {
    return data + slot.page * page_stride + slot.row * row_stride + head * head_stride;
  }

  // Starts copying a row for each of the first ROWS lanes, into the tile from `first_row` on. Where a lane has no slot,
  // and past a row's end, the tile gets zeros.
  template <int ROWS, bool ONCE, class Tile>
  DEVICE void gather(Tile& tile, int first_row, Slot slot, int head) const {
    constexpr int CHUNKS = Tile::PANELS * 8;
    const u32 absent = __ballot_sync(ALL_LANES, !slot.exists()) >> lane_index() / 8;
    const char* own = at({max(slot.page, 0), slot.row}, head);
    // Eight neighbouring lanes copy one 128-byte line. Any other pattern costs a third of the memory's bandwidth.
#pragma unroll(ONCE ? 8 : 1)
    for (int step = 0; step < ROWS; step += 4) {
      const int row = step + lane_index() / 8;
      const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(own), row));
#pragma unroll
      for (int line = 0; line < CHUNKS; line += 8) {
        const int chunk = line + lane_index() % 8;
        copy_chunk<ONCE>(tile.chunk_address(first_row + row, chunk), from + chunk * 16,
                         (chunk * 16 < row_bytes ? absent : ~0u) & 1 << step);
      }
    }
  }
};

// A thread's gathers form groups, and it can wait for all but the latest few.
DEVICE void commit_gathers() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_gathers_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Waits for all of this thread's gathers.
DEVICE void wait_gathers() { asm volatile("cp.async.wait_all;" ::: "memory"); }

struct Cache {
  Pool keys, values;
  IndexTable table;  // of the first sequence; without one, page b is sequence b
  i64 table_stride;  // to the next sequence, in bytes
  int pages;
  Divisor page_size;

  DEVICE IndexTable pages_of(int sequence) const {
    return {table.data + sequence * table_stride, table.stride, table.is_int64};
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

  template <int ROWS>
  DEVICE void gather_scales(KeyScales<ROWS>& scales, int row, Slot slot, int head, bool wanted) const {
    scales.gather(row, keys.dynamic_scales.at(slot, head), values.dynamic_scales.at(slot, head), slot.exists(), wanted);
  }

  // Whether the table names a page that is not in the pool for any of these keys. A whole warp calls it.
  DEVICE bool has_invalid_page(int sequence, int first_key, int end_key) const {
    if (!table.given() || first_key >= end_key) return false;
    const int last = page_size.divide(end_key - 1);
    u32 highest = 0;
#pragma unroll 8
    for (int entry = page_size.divide(first_key) + lane_index(); entry <= last; entry += 32) {
      highest = max(highest, pages_of(sequence).as_unsigned(entry));
    }
    return __any_sync(ALL_LANES, highest >= pages);
  }
};

// The keys of one sequence and KV head that a tile is to hold. Its other rows become zeros.
struct KvTile {
  int sequence, batch;  // the batch is 0 when the tensors are packed
  int head;
  int row, keys;  // the first key's row in k and v, or its index in a cached sequence

  // Its TMA coordinates in dense or packed tensors, for a tile of `tile_rows`.
  DEVICE int4 box(int tile_rows) const { return bounded_rows(tile_rows, row, keys, head, batch); }
};

// The rows of one box of a `page_rows` map.
constexpr int BOX_ROWS = 16;

// Whole boxes go through TMA, and an edge is gathered.
template <class Tile, int STAGES>
DEVICE void load_paged_tile(const Cache& cache, const Pool& pool, const TensorMap& map, KvTile at, Tile& tile,
                            Pipeline<STAGES>& pipeline, u32 stage) {
  const int lane = lane_index();
  if (at.keys == Tile::ROWS) {
    const Slot slot = cache.locate(at.sequence, at.row + min(lane * BOX_ROWS, Tile::ROWS - BOX_ROWS));
    if (__all_sync(ALL_LANES, slot.exists() && slot.row + BOX_ROWS <= cache.page_size.value)) {
      Barrier& loaded = pipeline.acquire(stage);
      if (lane == 0) loaded.expect(sizeof(Tile));
#pragma unroll
      for (int box = 0; box < Tile::ROWS / BOX_ROWS; box++) {
        const int row = __shfl_sync(ALL_LANES, slot.row, box), page = __shfl_sync(ALL_LANES, slot.page, box);
        if (elect_one())
          map.load(tile, loaded, make_int4(row, at.head, page, 0), box * BOX_ROWS, cache_policy(pool.read_once));
      }
      return;
    }
  }
  const auto locate = [&](int row) { return row < at.keys ? cache.locate(at.sequence, at.row + row) : NO_SLOT; };
  Slot slot = locate(lane);
  Barrier& loaded = pipeline.acquire(stage);
#pragma unroll 1
  for (int row = 0; row + 32 <= Tile::ROWS; row += 32) {
    pool.gather<32, false>(tile, row, slot, at.head);
    slot = locate(row + 32 + lane);
  }
  if constexpr (Tile::ROWS % 32 != 0) pool.gather<16, false>(tile, Tile::ROWS - 16, slot, at.head);
  wait_gathers();
  fence_async_proxy();
  __syncwarp();
  loaded.arrive_as_warp();
}

// Fills a pipeline's next stage with the keys, or the values, that `pool` and `map` stand for. A whole warp calls it.
template <bool PAGED, class Tile, int STAGES>
DEVICE void load_kv_tile(const Cache& cache, const Pool& pool, const TensorMap& map, KvTile at, Tile (&tiles)[STAGES],
                         Pipeline<STAGES>& pipeline, u32 stage) {
  if constexpr (PAGED) {
    load_paged_tile(cache, pool, map, at, tiles[stage % STAGES], pipeline, stage);
  } else {
    Barrier& loaded = pipeline.acquire(stage);
    if (elect_one()) map.expect_and_load(tiles[stage % STAGES], loaded, at.box(Tile::ROWS));
    __syncwarp();
  }
}
