// An item's query rows: which they are, and their way into shared memory.
#pragma once
#include "heads.cuh"
#include "merge.cuh"

// Rows past the item's last take its position, so that they need no masking of their own.
DEVICE Row describe_row(const Args& args, const Item& item, int row) {
  const Query query = query_of(args, item, min(row, item.rows - 1));
  int token = item.first_token + query.row / args.group;
  int position = item.first_position + (args.causal ? query.row / args.group : 0);
  if (item.members) {
    token = load_constant(args.cu_seqlens_q + query.sequence);
    position = load_constant(args.cu_seqlens_k + query.sequence) - 1;
  }
  return {(token * args.kv_heads + kv_head()) * args.group + query.row % args.group, position};
}

struct QuerySource {
  int token;
  const char* head;
};

DEVICE QuerySource query_source(const Args& args, u32 index) {
  const u32 heads = args.kv_heads * args.group, token = index / heads;
  const int in_group = index - token * heads - kv_head() * args.group;
  const int head = kv_head() * args.q_group_bytes + in_group * args.q_head_bytes;
  return {int(token), args.q + i64(token) * args.q_token_bytes + head};
}

// They arrive with the first tile.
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
                 query_source(args, index[turn]).head + chunk * 16,
                 row < rows && chunk * 16 < INPUT_ROW_BYTES);
  }
}

// Through registers, a few rows for each thread at a time. `meanwhile` runs while the first are on
// their way.
template <class S, class Work>
DEVICE void transform_queries(const Args& args, const Item& item, Work meanwhile) {
  constexpr int TURN_ROWS = THREADS / HEAD_LANES, TURNS = (S::ROWS + TURN_ROWS - 1) / TURN_ROWS;
  constexpr int BATCH = TURNS < 4 ? TURNS : 4;
  const int own_row = u32(thread_index()) / HEAD_LANES, rows = item.rows;
  NormWeights weights;
  weights.start(args.norm_weights, own_row < rows);
#pragma unroll 1
  for (int first = 0; first < S::ROWS; first += BATCH * TURN_ROWS) {
    HeadChunk chunks[BATCH];
#pragma unroll
    for (int turn = 0; turn < BATCH; ++turn) {
      const int row = first + turn * TURN_ROWS + own_row;
      const QuerySource source = query_source(args, bookkeeping().rows[row % S::ROWS].index);
      chunks[turn].start(args, source.head, source.token, row < rows, true);
    }
    if (first == 0) meanwhile();
#pragma unroll
    for (int turn = 0; turn < BATCH; ++turn) {
      const int above = first + turn * TURN_ROWS, row = above + own_row;
      const uint4 x = above < rows ? chunks[turn].transformed(args, weights) : uint4{};
      if (row < S::ROWS && head_chunk() < QUERY_CHUNKS)
        store_shared(shared_address(body()) + QueryLayout::offset(row, head_chunk()), x);
    }
  }
}
