// Finding rows in the pool, and streaming them out of it.
#pragma once
#include "tiles.cuh"

// Where a key lies.
class Place {
 public:
  // Starts to read the block table, and does not wait for it.
  DEVICE void start(const Args& args, int sequence, u32 key, bool exists) {
    page.start(args.pages + i64(sequence) * args.pages_per_sequence + key / args.page_size, exists);
    row = key % args.page_size;
  }

  // In either pool.
  DEVICE i64 offset(const Args& args, int head) const {
    return int(page[0]) * args.page_stride + head * args.head_stride + i64(row) * POOL_ROW_BYTES;
  }

 private:
  Pending<1> page;
  u32 row = 0;
};

// Brings an item's tiles through the ring in shared memory: keys, values, keys, values and so on.
// A latent tile is both, and joins its rows from the two pools.
// Each warp copies a quarter of each tile. Rows outside the item load as zeros, since masking
// cannot stop a NaN in a recycled block.
template <class S>
class TileStream {
 public:
  const int first_key;  // aligned, so that runs do not straddle pages
  const int tiles;

  // Starts to read the block table, and does not wait for it. If `without_last`, the item's last key
  // loads as zeros too.
  DEVICE TileStream(const Args& args, const Item& item, bool without_last)
      : first_key(item.key_begin & ~15),
        tiles((item.key_end - first_key + S::KEYS - 1) / S::KEYS),
        args(args),
        item(item),
        without_last(without_last),
        first_place(look_up(0)) {}

  // Starts all copies but one slot's. Earlier copies, not yet committed, arrive with the first
  // tile.
  DEVICE void fill() {
    run_offset = first_place.offset(args, kv_head());
#pragma unroll 1
    for (int i = 0; i < S::SLOTS - 1; ++i) request(i / TILE_SLOTS, i % TILE_SLOTS);
  }

  static DEVICE void await_first() { wait_copies<S::SLOTS - 2>(); }

  // The address of this warp's rows of a tile, valid until the next call. Call it in order.
  DEVICE u32 await(int tile, bool values) {
    wait_copies<S::SLOTS - 2>();
    // Where the warps split the keys, each reads only what it copied, and they run free.
    if constexpr (S::SPLITS_KEYS && TEAM_WARPS == 1) sync_warp();
    else sync_block();
    const int ahead = values + S::SLOTS - 1;
    request(tile + ahead / TILE_SLOTS, ahead % TILE_SLOTS);
    return ring() + slot + S::first_key() * KeyLayout::ROW_BYTES;
  }

  // All rows of the tile that `await` last gave.
  DEVICE char* whole_tile() const { return body() + S::QUERY_BYTES + slot; }

 private:
  static constexpr int TILE_SLOTS = LATENT ? 1 : 2;
  static constexpr u32 COPIED_KEYS = S::KEYS / WARPS;
  static constexpr int BATCH_ROWS = COPIED_KEYS < 16 ? COPIED_KEYS : 16;
  static constexpr int RUN_ROWS = RUN < BATCH_ROWS ? RUN : BATCH_ROWS;
  static constexpr u32 RUNS = COPIED_KEYS / RUN_ROWS;

  static DEVICE u32 ring() { return shared_address(body()) + S::QUERY_BYTES; }
  DEVICE int first_copied_key(int tile) const {
    return first_key + tile * S::KEYS + warp_index() * COPIED_KEYS;
  }

  // Each lane finds one of the warp's next 32 runs, so that the copies seldom wait for the table.
  DEVICE Place look_up(int tile) const {
    const int key = first_copied_key(tile + lane_index() / RUNS) + lane_index() % RUNS * RUN_ROWS;
    Place place;
    place.start(args, item.sequence, min(key, (item.key_end - 1) & -RUN_ROWS), true);
    return place;
  }

  DEVICE void request(int tile, bool values) {
    if (tile < tiles) {
      if (!values && tile && tile % (32 / RUNS) == 0)
        run_offset = look_up(tile).offset(args, kv_head());
#pragma unroll
      for (int first = 0; first < COPIED_KEYS; first += BATCH_ROWS)
        copy_rows(values ? args.values : args.keys, tile, first);
    }
    commit_copies();
    slot = slot == (S::SLOTS - 1) * S::SLOT_BYTES ? 0 : slot + S::SLOT_BYTES;
  }

  DEVICE const char* run_address(const char* pool, int tile, u32 row) const {
    const int holder = (tile * RUNS + row / RUN_ROWS) % 32;
    const u32 low = from_lane(int(run_offset), holder);
    return pool + (i64(from_lane(int(run_offset >> 32), holder)) << 32 | low);
  }

  // Lane l takes chunks l, l + 32 and so on. As a rule they are one run, and differ by constants.
  DEVICE void copy_rows(const char* pool, int tile, int first) {
    constexpr bool ONE_RUN = RUN_ROWS == BATCH_ROWS;
    constexpr bool CONTIGUOUS = ONE_RUN && DIM == POOL_DIM;
    constexpr u32 ROW_BYTES = POOL_ROW_BYTES * (LATENT ? 2 : 1);
    const u32 lane = lane_index();
    const u32 target = ring() + slot + (warp_index() * COPIED_KEYS + first) * KeyLayout::ROW_BYTES;
    // The permutations repeat every 8 rows, and a warp may copy only 4.
    const u32 phase = BATCH_ROWS < 8 ? KeyLayout::permutation(warp_index() * COPIED_KEYS) : 0;
    const u32 into_item = (first_copied_key(tile) + first - item.key_begin) * KEY_CHUNKS + lane;
    const u32 item_chunks = (item.key_end - without_last - item.key_begin) * KEY_CHUNKS;
    const char* run = ONE_RUN ? run_address(pool, tile, first) : nullptr;
#pragma unroll
    for (int i = 0; i < BATCH_ROWS * KEY_CHUNKS; i += 32) {
      const u32 row = (i + lane) / KEY_CHUNKS, byte = (i + lane) % KEY_CHUNKS * 16;
      const char* source = CONTIGUOUS ? run + lane * 16 + i * 16
                                      : (ONE_RUN ? run : run_address(pool, tile, first + row)) +
                                            (row % RUN_ROWS * POOL_ROW_BYTES + byte);
      if (LATENT && byte >= POOL_ROW_BYTES) source += args.values - args.keys - POOL_ROW_BYTES;
      if (BATCH_ROWS * KEY_CHUNKS % 32 == 0 || row < BATCH_ROWS)
        copy_async(target + (KeyLayout::flat_offset(i, lane) ^ phase), source,
                   into_item + i < item_chunks && (CONTIGUOUS || byte < ROW_BYTES));
    }
  }

  const Args& args;
  const Item& item;
  const bool without_last;
  const Place first_place;
  i64 run_offset;  // of this lane's run, in either pool
  u32 slot = 0;    // in bytes: the next to be requested, which is also the one being read
};
