// The op's two kernels. `attention` runs on a fixed grid of [kv_heads, workers] blocks, each of
// which follows its own items in the work list. `append` runs first, in steps other than decode.
#include "append.cuh"
#include "queries.cuh"

DEVICE const Header* header(const Args& args) {
  return reinterpret_cast<const Header*>(args.work_list);
}

// Starts copying an item to shared memory. Unless `exists`, it gets zeros: the work is done.
DEVICE void request_item(const Args& args, int index, bool exists, Item& target) {
  const char* source = reinterpret_cast<const char*>(header(args) + 1) + index * sizeof(Item);
  const u32 byte = thread_index() * 16;
  if (byte < sizeof(Item)) copy_async(shared_address(&target) + byte, source + byte, exists);
}

// The item was the first trip to memory. The second gets the pages, q and the new key, and the third
// the first tile.
template <class S>
DEVICE void attend(const Args& args, const Item& item) {
  Row* rows = bookkeeping().rows;
  // Only this block reads the new key in this launch. In decode's own shape it goes from registers
  // into its tile. The others have no registers to spare, and read it back from the pool.
  const bool appends = args.k && item.fresh_token >= 0, puts = appends && S::SPLITS_KEYS;

  // First, as the compiler makes the wait for a shared prefix's members one for all earlier reads.
  if (thread_index() < S::ROWS) rows[thread_index()] = describe_row(args, item, thread_index());
  TileStream<S> stream(args, item, puts);
  NewChunk fresh;
  fresh.start(args, item.sequence, item.key_end - 1, item.fresh_token, kv_head(),
              appends && thread_index() >= THREADS - APPEND_THREADS);
  if (appends && !puts) fresh.append(args, kv_head());
  sync_block();

  Pending<1> slope;
  if (ALIBI && thread_index() < S::ROWS)
    slope.start(args.slopes + rows[thread_index()].index % (args.kv_heads * args.group), true);
  if constexpr (TRANSFORMS) {
    transform_queries<S>(args, item, [&] { stream.fill(); });
  } else {
    request_queries<S>(args, item);
    stream.fill();
  }
  if (puts) fresh.append(args, kv_head());
  if (ALIBI && thread_index() < S::ROWS) rows[thread_index()].slope = float_of(slope[0]) * LOG2E;
  stream.await_first();
  sync_block();
  if constexpr (FP8) {
    sort_even_dimensions_first(item.rows);
    sync_block();
  }

  // Every row sees every key in between, so only the tiles at the ends need masks.
  const int seen_begin = first_seen(args, item, rows[S::ROWS - 1].position);
  const int seen_end = min(rows[0].position + 1, item.key_end);
  const u32 queries = shared_address(body()) + S::first_row() * QueryLayout::ROW_BYTES;
  RunningAttention<S> running;
#pragma unroll 1
  for (int tile = 0; tile < stream.tiles; ++tile) {
    const int key = stream.first_key + tile * S::KEYS + S::first_key();
    const int lane_key = key + lane_index() % 4 * 2;
    const auto await = [&](bool values) {
      const u32 address = stream.await(tile, values);
      if (puts && tile == stream.tiles - 1)
        fresh.put(stream.whole_tile(), u32(item.key_end - 1 - stream.first_key) % S::KEYS, values);
      return address;
    };
    const u32 keys = await(false);
    running.score(queries, keys);
    const u32 values = LATENT ? keys : await(true);
    const float factor = running.transform(args, lane_key);
    if (key < seen_begin || key + S::WARP_KEYS > seen_end)
      running.mask(args, item, lane_key);
    running.exponentiate(factor);
    running.accumulate(values);
  }

  sync_block();
  running.store(reinterpret_cast<float*>(body()), item.rows);
  sync_block();
  finish<S>(args, item);
}

DEVICE void zero_padding_tokens(const Args& args, int tokens) {
  const i64 chunks = args.kv_heads * args.group * (INPUT_ROW_BYTES / 16);
  const int thread = (block_y() * grid_x() + block_x()) * THREADS + thread_index();
#pragma unroll 1
  for (i64 i = tokens * chunks + thread; i < args.tokens * chunks;
       i += grid_x() * grid_y() * THREADS)
    reinterpret_cast<uint4*>(args.out)[i] = {0, 0, 0, 0};
}

KERNEL(THREADS, BLOCKS_PER_SM) attention(const Args args) {
  Item* items = bookkeeping().items;
  request_item(args, block_y(), true, items[0]);
  commit_copies();
  const int tokens = load_constant(&header(args)->tokens);
  wait_copies<0>();
  // A graph replayed for a larger step must not overrun its tensors.
  if (tokens > args.tokens) return;
  zero_padding_tokens(args, tokens);

  for (int turn = 0;; turn ^= 1) {
    sync_block();
    const Item& item = items[turn];
    if (item.rows == 0) return;
    request_item(args, item.next, item.next != 0, items[turn ^ 1]);  // arrives with the first tile
    if (item.rows <= 16) attend<Shape<16>>(args, item);
    else if (MAX_ROWS > 64 && item.rows <= 64)
      attend<Shape<MAX_ROWS < 64 ? MAX_ROWS : 64>>(args, item);
    else attend<Shape<MAX_ROWS>>(args, item);
  }
}

// The grid is [tokens, enough blocks for one token's heads].
KERNEL(THREADS, 1) append(const Args args) {
  const int token = block_x(), head = (block_y() * THREADS + thread_index()) / APPEND_THREADS;
  const int tokens = load_constant(&header(args)->tokens);
  const int owners = load_constant(&header(args)->owners);
  if (!owners || token >= tokens) return;
  const int sequence = load_constant(args.work_list + owners + token);
  const int key = load_constant(args.cu_seqlens_k + sequence) -
                  (load_constant(args.cu_seqlens_q + sequence + 1) - token);
  NewChunk chunk;
  chunk.start(args, sequence, key, token, head, head < args.kv_heads);
  chunk.append(args, head);
}
