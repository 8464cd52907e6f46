// Tile shapes, their place in shared memory, and their way into tensor-core fragments.
#pragma once
#include "fp8.cuh"

// Rows of CHUNKS 16-byte chunks, permuted within each row so that one chunk of 8 successive rows
// covers all 32 banks. Rows of 8n chunks need 8 different permutations, rows of 4n four, and so on.
template <int CHUNKS>
struct Swizzled {
  static constexpr int ROW_BYTES = CHUNKS * 16;
  static constexpr u32 WAYS = CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : CHUNKS % 2 == 0 ? 2 : 1;

  static DEVICE u32 permutation(u32 row) { return row / (8 / WAYS) % WAYS * 16; }
  static DEVICE u32 offset(u32 row, u32 chunk) {
    return (row * CHUNKS + chunk) * 16 ^ permutation(row);
  }
  // Of chunk `first + lane`, counted through the rows, where `first` is a multiple of 32.
  static DEVICE u32 flat_offset(u32 first, u32 lane) {
    const u32 mixed = 32 % CHUNKS == 0 ? permutation(lane / CHUNKS) ^ permutation(first / CHUNKS)
                                       : permutation((first + lane) / CHUNKS);
    return (lane * 16 ^ mixed) + first * 16;
  }
  // From the offset of a row's chunk below 1, 2 or 4, to the one a multiple of that further. All but
  // a few distinct XORs become constants in the instructions.
  static DEVICE u32 advance(u32 offset, u32 chunks) {
    return (offset ^ (chunks % WAYS * 16)) + chunks / WAYS * WAYS * 16;
  }
};

constexpr int QUERY_CHUNKS = DIM / 8;
constexpr int KEY_CHUNKS = FP8 ? DIM / 16 : DIM / 8;
using QueryLayout = Swizzled<QUERY_CHUNKS>;
using KeyLayout = Swizzled<KEY_CHUNKS>;

// An unnormalized output row, then its softmax maximum and sum, then padding against bank
// conflicts.
constexpr int PARTIAL_FLOATS = DIM + 8;

struct Row {
  int index;     // into q and the output: token * heads + head
  int position;  // among the sequence's served keys
  float slope;   // ALiBi's, in base 2
};

struct alignas(128) Bookkeeping {
  Item items[2];  // the one that runs, and the next
  Row rows[MAX_ROWS];
};

constexpr int BODY_BYTES = SHARED_BYTES - int(sizeof(Bookkeeping));

DEVICE Bookkeeping& bookkeeping() { return *reinterpret_cast<Bookkeeping*>(shared_memory()); }

// While an item runs: its queries, then a ring of key and value tiles. After: its partial results.
DEVICE char* body() { return shared_memory() + sizeof(Bookkeeping); }

// A tile has a fixed cost in waits and addresses, so it is as long as there is room for.
DEVICE constexpr int tile_keys(int rows) {
  // Wide heads: one tensor-core step for each team is 32 KB or more, and two slots must fit in 99.
  if (TEAM_WARPS > 1) return rows == 16 || KeyLayout::ROW_BYTES <= 640 ? 32 : 16;
  // Decode: at most 16 KB, so that the ring has several slots.
  if (rows == 16) return KeyLayout::ROW_BYTES <= 128 ? 128 : 64;
  // Prefill: scores and outputs together take at most 192 registers. Widening FP8 needs 32 of them.
  if (FP8 && rows == 128) return DIM > 96 ? 32 : 64;
  const bool fits = rows * QueryLayout::ROW_BYTES + 2 * 128 * KeyLayout::ROW_BYTES <= BODY_BYTES;
  return DIM <= 64 && fits ? 128 : 64;
}

// A block works on ROWS query rows. With 16, the teams share them and split a tile's keys. With
// more, they split the rows, and each takes all the keys.
template <int ROWS_>
struct Shape {
  static constexpr int ROWS = ROWS_;
  static constexpr bool SPLITS_KEYS = ROWS == 16;
  static constexpr int KEYS = tile_keys(ROWS);
  static constexpr int WARP_ROWS = SPLITS_KEYS ? ROWS : ROWS / TEAMS;
  static constexpr int WARP_KEYS = SPLITS_KEYS ? KEYS / TEAMS : KEYS;
  static constexpr int ROW_TILES = WARP_ROWS / 16;
  static constexpr int PARTS = SPLITS_KEYS ? TEAMS : 1;

  static constexpr int QUERY_BYTES = ROWS * QueryLayout::ROW_BYTES;
  static constexpr int SLOT_BYTES = KEYS * KeyLayout::ROW_BYTES;
  // All slots but one are in flight. Memory at 3 TB/s and 1 us needs 23 KB per SM on its way, and a
  // block between items has none, so each takes what room there is: 80 KB in flight on an H100.
  static constexpr int ROOM = (BODY_BYTES - QUERY_BYTES) / SLOT_BYTES;
  static constexpr int SLOTS = ROOM < 12 ? ROOM : 12;
  static_assert(SLOTS >= 2 && PARTS * ROWS * PARTIAL_FLOATS * 4 <= BODY_BYTES);

  static DEVICE int first_row() { return SPLITS_KEYS ? 0 : team_index() * WARP_ROWS; }
  static DEVICE int first_key() { return SPLITS_KEYS ? team_index() * WARP_KEYS : 0; }
  // A lane's accumulators [tile][..][2 * half] and [2 * half + 1] belong to this row.
  static DEVICE int row(int tile, int half) {
    return first_row() + tile * 16 + half * 8 + lane_index() / 4;
  }
};

// The loaders below read the 16x16 block at `rows` (a multiple of 16) and dimension 16 * step.

DEVICE void load_query_fragment(u32 (&a)[4], u32 rows, int step) {
  const u32 lane = lane_index();
  const u32 offset = QueryLayout::offset(lane % 16, lane / 16);
  load_matrices<false>(a, rows + QueryLayout::advance(offset, 2 * step));
}

// b[0] holds keys 0 to 7, and b[1] keys 8 to 15. With FP8 the dimensions come even ones first.
DEVICE void load_key_fragments(u32 (&b)[2][2], u32 rows, int step) {
  const u32 lane = lane_index();
  if constexpr (FP8) {
    u32 m[2];
    load_matrices<false>(m, rows + KeyLayout::advance(KeyLayout::offset(lane % 16, 0), step));
    b[0][0] = widen<false>(m[0]), b[0][1] = widen<true>(m[0]);
    b[1][0] = widen<false>(m[1]), b[1][1] = widen<true>(m[1]);
  } else {
    u32 m[4];
    const u32 offset = KeyLayout::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    load_matrices<false>(m, rows + KeyLayout::advance(offset, 2 * step));
    b[0][0] = m[0], b[0][1] = m[1], b[1][0] = m[2], b[1][1] = m[3];
  }
}

// b[0] holds dimensions 0 to 7, and b[1] 8 to 15. With FP8, the even and the odd ones.
// `step` counts this warp's own columns.
DEVICE void load_value_fragments(u32 (&b)[2][2], u32 rows, int step) {
  const u32 lane = lane_index();
  if constexpr (FP8) {
    u32 m[2];
    const u32 offset = KeyLayout::offset(lane % 16, index_in_team());
    load_matrices<true>(m, rows + KeyLayout::advance(offset, TEAM_WARPS * step));
    b[0][0] = widen<false>(m[0]), b[0][1] = widen<false>(m[1]);
    b[1][0] = widen<true>(m[0]), b[1][1] = widen<true>(m[1]);
  } else {
    u32 m[4];
    const u32 offset = KeyLayout::offset(lane % 16, 2 * index_in_team() + lane / 16);
    load_matrices<true>(m, rows + KeyLayout::advance(offset, 2 * TEAM_WARPS * step));
    b[0][0] = m[0], b[0][1] = m[1], b[1][0] = m[2], b[1][1] = m[3];
  }
}

// Puts each 16 dimensions of the query tile in the order in which FP8 keys load.
DEVICE void sort_even_dimensions_first(int rows) {
  for (int task = thread_index(); task < rows * (DIM / 16); task += THREADS) {
    const int row = task / (DIM / 16), chunk = task % (DIM / 16) * 2;
    uint4& low = *reinterpret_cast<uint4*>(body() + QueryLayout::offset(row, chunk));
    uint4& high = *reinterpret_cast<uint4*>(body() + QueryLayout::offset(row, chunk + 1));
    const uint4 a = low, b = high;
    low = {permute_bytes<0x5410>(a.x, a.y), permute_bytes<0x5410>(a.z, a.w),
           permute_bytes<0x5410>(b.x, b.y), permute_bytes<0x5410>(b.z, b.w)};
    high = {permute_bytes<0x7632>(a.x, a.y), permute_bytes<0x7632>(a.z, a.w),
            permute_bytes<0x7632>(b.x, b.y), permute_bytes<0x7632>(b.z, b.w)};
  }
}
