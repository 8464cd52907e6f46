// The op's two kernels. `attention` runs on a fixed grid of [kv_heads, workers] blocks, each of
// which follows its own items in the work list. `append` runs first, in steps other than decode.
#include "merge.cuh"
#include "pool.cuh"

DEVICE const Header* header(const Args& args) {
  return reinterpret_cast<const Header*>(args.work_list);
}

// Starts copying an item to shared memory. Unless `exists`, it gets zeros: the work is done.
DEVICE void request_item(const Args& args, int index, bool exists, Item& target) {
  const char* source = reinterpret_cast<const char*>(header(args) + 1) + index * sizeof(Item);
  const u32 byte = thread_index() * 16;
  if (byte < sizeof(Item)) copy_async(shared_address(&target) + byte, source + byte, exists);
}

// Rows past the item's last take its position, so that they need no masking of their own.
DEVICE Row describe_row(const Args& args, const Item& item, int row) {
  const Query query = query_of(args, item, min(row, item.rows - 1));
  const int first_token = load_constant(args.cu_seqlens_q + query.sequence);
  const int end_token = load_constant(args.cu_seqlens_q + query.sequence + 1);
  const int length = load_constant(args.cu_seqlens_k + query.sequence);
  const int token = first_token + query.row / args.group;
  const int head = kv_head() * args.group + query.row % args.group;
  const int position = length - (args.causal ? end_token - token : 1);
  return {token * args.kv_heads * args.group + head, position,
          ALIBI ? load_constant(args.slopes + head) * LOG2E : 0.f};
}

// No read of shared memory can move past a copy, so all come first, or each would be waited for.
template <class S>
DEVICE void request_queries(const Args& args, const Item& item) {
  constexpr u32 TASKS = S::ROWS * QUERY_CHUNKS, TURNS = (TASKS + THREADS - 1) / THREADS;
  const u32 thread = u32(thread_index()) % THREADS, rows = item.rows;
  int index[TURNS];
#pragma unroll
  for (u32 turn = 0; turn < TURNS; ++turn)
    index[turn] = bookkeeping().rows[(turn * THREADS + thread) % TASKS / QUERY_CHUNKS].index;
#pragma unroll
  for (u32 turn = 0; turn < TURNS; ++turn) {
    const u32 task = turn * THREADS + thread, row = task / QUERY_CHUNKS;
    const u32 chunk = task % QUERY_CHUNKS;
    if (task < TASKS)
      copy_async(shared_address(body()) + QueryLayout::offset(row, chunk),
                 args.q + i64(index[turn]) * INPUT_ROW_BYTES + chunk * 16,
                 row < rows && chunk * 16 < INPUT_ROW_BYTES);
  }
}

template <class S>
DEVICE void attend(const Args& args, const Item& item) {
  Row* rows = bookkeeping().rows;

  // Three lookups share one trip to memory: the pages, the rows (first warps) and the new key (last
  // warps). Only this block reads that key in this launch, so a barrier is all that it needs.
  TileStream<S> stream(args, item);
  if (thread_index() < S::ROWS) rows[thread_index()] = describe_row(args, item, thread_index());
  const int piece = thread_index() - (THREADS - APPEND_PIECES);
  if (args.k && item.fresh_token >= 0 && piece >= 0)
    append_piece(args, item.sequence, item.key_end - 1, item.fresh_token, kv_head(), piece);
  sync_block();

  request_queries<S>(args, item);
  stream.fill();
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
    const u32 keys = stream.await(tile, false);
    running.score(queries, keys);
    const u32 values = LATENT ? keys : stream.await(tile, true);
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

// The grid is [tokens, enough blocks for one token's pieces].
KERNEL(THREADS, 1) append(const Args args) {
  const int token = block_x(), task = block_y() * THREADS + thread_index();
  const int tokens = load_constant(&header(args)->tokens);
  const int owners = load_constant(&header(args)->owners);
  if (!owners || token >= tokens || task >= args.kv_heads * APPEND_PIECES) return;
  const int sequence = load_constant(args.work_list + owners + token);
  const int key = load_constant(args.cu_seqlens_k + sequence) -
                  (load_constant(args.cu_seqlens_q + sequence + 1) - token);
  append_piece(args, sequence, key, token, task / APPEND_PIECES, task % APPEND_PIECES);
}
