// Writing a token's key and value to the pool.
#pragma once
#include "heads.cuh"
#include "pool.cuh"

// So many threads take one KV head of a token: first its key, then its value.
constexpr int APPEND_THREADS = 2 * HEAD_LANES;
static_assert(THREADS % APPEND_THREADS == 0);

// One thread's chunk of a new key or value.
class NewChunk {
 public:
  // Starts all reads, and waits for none.
  DEVICE void start(const Args& args, int sequence, u32 key, int token, int head, bool exists) {
    this->exists = exists && head_chunk() < POOL_DIM / 8;
    place.start(args, sequence, key, this->exists);
    const char* source = is_value() ? args.v + head * args.v_head_bytes
                                    : args.k + head * args.k_head_bytes;
    chunk.start(args, source + i64(token) * args.kv_token_bytes, token, exists, !is_value());
    weights.start(args.norm_weights + HEAD_DIM, exists && !is_value());
  }

  // The whole warp must call it.
  DEVICE void append(const Args& args, int head) {
    stored = chunk.unchanged();
    if constexpr (TRANSFORMS) {
      const uint4 key = chunk.transformed(args, weights);
      if (!is_value()) stored = key;
    }
    if (!exists) return;
    char* row = (is_value() ? args.values : args.keys) + place.offset(args, head);
    if constexpr (FP8) {
      const float scale = is_value() ? args.value_scale : args.key_scale;
      stored = {quantize(stored.x, stored.y, scale), quantize(stored.z, stored.w, scale), 0, 0};
      store_coherent(reinterpret_cast<uint2*>(row) + head_chunk(), {stored.x, stored.y});
    } else {
      store_coherent(reinterpret_cast<uint4*>(row) + head_chunk(), stored);
    }
  }

  // After `append`, puts it in a tile that every warp has awaited. The whole block must call it.
  DEVICE void put(char* tile, u32 row, bool values) const {
    const u32 index = head_chunk() + (LATENT && is_value() ? POOL_DIM / 8 : 0);
    sync_block();
    if (exists && (LATENT || is_value() == values)) {
      if constexpr (FP8)
        reinterpret_cast<uint2*>(tile + KeyLayout::offset(row, index / 2))[index % 2] = {stored.x,
                                                                                         stored.y};
      else store_shared(shared_address(tile) + KeyLayout::offset(row, index), stored);
    }
    sync_block();
  }

 private:
  static DEVICE bool is_value() { return thread_index() & HEAD_LANES; }

  bool exists = false;
  Place place;
  HeadChunk chunk;
  NormWeights weights;
  uint4 stored = {};
};
