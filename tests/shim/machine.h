// A GPU's execution model on one host thread. It knows nothing of our kernels.
#pragma once

using u32 = unsigned;
using i64 = long long;

namespace shim {

constexpr u32 SHARED_BASE = 1024;  // a block's window starts after the memory that CUDA reserves

struct Now {
  int thread, block_x, block_y, grid_x, grid_y;
  char* shared;
};
extern Now now;

void sync_block();
void sync_warp();
bool any_lane(bool condition);
u32 shuffle(u32 value, int source_lane);

// Time is counted in trips to memory. A read returns the trip after which its data are there.
int start_read(const void* address, int bytes);
void wait_until(int trip);
void start_write(const void* address);
void store_shared(u32 target, const void* chunk);
void copy_async(u32 target, const void* source, bool valid);
void commit_copies();
void wait_copies(int pending);

void load_matrices(u32* registers, int count, bool transposed, u32 row);
void mma(float* c, const u32* a, const u32* b, bool bf16);

float decode(unsigned short element, bool bf16);
u32 encode(float value, bool bf16);

// What `launch` adds to. `__init__.py` mirrors it.
struct Counts {
  i64 launches;
  i64 bytes_read;      // from global memory
  i64 bank_conflicts;  // in ldmatrix, cp.async and store_shared: the passes beyond one per 128 bytes
  i64 products;        // mma instructions
  i64 trips;           // to memory, one after another, before a warp's first mma: the most
};

// Returns null, or what the kernel did wrong.
const char* launch(void (*thread)(const void*), const void* args, int grid_x, int grid_y,
                   int threads, int shared_bytes, u32 seed, Counts* counts);

}  // namespace shim
