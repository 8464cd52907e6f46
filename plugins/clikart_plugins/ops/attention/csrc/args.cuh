// What the host hands to the kernels.
//
// Compile-time settings, from `variant.py`:
//   BF16, FP8          the type of q, k, v and the output; whether the pool holds e4m3
//   HEAD_DIM           of q and the output. A pool's row is a multiple of 16 bytes.
//   LATENT             whether one row is both key and value. Each pool then holds half of it.
//   CHUNKED            whether the window starts at a multiple of its length, and does not slide
//   RUN                how many aligned keys are sure to lie together in the pool: 1, 2, 4, 8 or 16
//   SOFTCAP, ALIBI     whether scores pass through them
//   NORM               whether each head of q and k passes through an RMS norm
//   ROTARY_DIM         how many of its first dimensions then rotate, or 0
//   INTERLEAVED        whether a rotating pair is neighbours, and not ROTARY_DIM / 2 apart
//   MAX_ROWS           the tallest tile, 32, 64 or 128
//   SHARED_BYTES, BLOCKS_PER_SM
#pragma once
#include <ptx.cuh>

constexpr int WARPS = 4;
constexpr int THREADS = 32 * WARPS;
// A warp's registers hold 16 rows of up to 288 outputs. For wider heads, two warps form a team: both
// compute the same scores, and each takes every other 16 columns of the output.
constexpr int TEAM_WARPS = HEAD_DIM > 256 ? 2 : 1;
constexpr int TEAMS = WARPS / TEAM_WARPS;
// Zero-padded to whole tensor-core steps.
constexpr int DIM = (HEAD_DIM + 16 * TEAM_WARPS - 1) / (16 * TEAM_WARPS) * (16 * TEAM_WARPS);
constexpr int WARP_DIM = DIM / TEAM_WARPS;
constexpr int POOL_DIM = LATENT ? HEAD_DIM / 2 : HEAD_DIM;
constexpr int INPUT_ROW_BYTES = HEAD_DIM * 2;
constexpr int POOL_ROW_BYTES = POOL_DIM * (FP8 ? 1 : 2);
constexpr float LOG2E = 1.4426950408889634f;

// The start of a work list, which `planning/` writes once per step and row group.
struct alignas(16) Header {
  int tokens;  // the step's, without padding
  int owners;  // where each token's sequence is listed, or 0 if the items do the appending
};

// Some query rows of one KV head, against a range of keys. A sequence's rows are numbered token by
// token, and within a token by query head. Items follow the header: first one for each `block_y`.
struct alignas(16) Item {
  int sequence;  // whose keys
  int first_row;
  int rows;  // 0 on an idle block
  int key_begin;
  int key_end;
  int fresh_token;  // the token to append as key `key_end - 1`, or -1
  int members;      // for a shared prefix, where the sequences that own the rows are listed
  int part;         // which of the rows' partial results this item makes
  int parts;        // how many there are. 0 for a shared prefix, whose members have the counts
  int slot;         // where they are in the workspace
  int next;         // the block's next item, or 0
  int key_offset;   // the position of the sequence's first served key
  // Copies from the index tensors, which save a trip to memory. A shared prefix has none.
  int first_token;     // the sequence's, in the step
  int first_position;  // that token's, among the served keys
};

// One of the sequences that read a shared prefix. Its `part` is added to the item's.
struct Member {
  int sequence;
  int part;
  int parts;
  int slot;
};

// `kernel.py` mirrors this. Nothing here changes between the steps that one CUDA graph replays.
struct Args {
  const char* q;  // [tokens, kv_heads, group, HEAD_DIM], with the strides below
  const char* k;  // [tokens, kv_heads, POOL_DIM] likewise, or null if another op has appended them
  const char* v;
  const float* angles;  // [tokens, ROTARY_DIM]: the pairs' cosines, then their sines
  char* out;            // [tokens, heads, HEAD_DIM]
  const int* cu_seqlens_q;
  const int* cu_seqlens_k;
  const int* pages;  // the block table, or the slots: a slot is a page that holds a whole sequence
  const int* work_list;
  char* keys;
  char* values;
  float* workspace;     // [kv_heads, workspace_rows, PARTIAL_FLOATS]
  u32* counters;        // [kv_heads, workspace_rows], zero between launches
  const float* slopes;  // [heads]
  const float* sinks;   // [heads], or null
  const float* norm_weights;  // [2, HEAD_DIM]: q's, then k's
  i64 page_stride;            // the pool's, in bytes
  i64 head_stride;
  int q_token_bytes, q_group_bytes, q_head_bytes;
  int kv_token_bytes, k_head_bytes, v_head_bytes;
  int tokens;  // padding included
  int kv_heads;
  int group;  // query heads per KV head
  u32 page_size;
  int pages_per_sequence;
  int window;
  int causal;  // if 0, every query stands at the last key, and so sees them all
  int workspace_rows;
  float scale;
  float softcap;
  float key_scale;
  float value_scale;
  float epsilon;
};

DEVICE u32 lane_index() { return thread_index() & 31; }
DEVICE int warp_index() { return thread_index() >> 5; }
DEVICE int team_index() { return warp_index() / TEAM_WARPS; }
DEVICE u32 index_in_team() { return u32(warp_index()) % TEAM_WARPS; }
DEVICE int kv_head() { return block_x(); }

// The earliest served key that a query sees. It may be negative.
DEVICE int first_seen(const Args& args, const Item& item, int position) {
  return position - (CHUNKED ? (position + item.key_offset) % args.window : args.window - 1);
}
