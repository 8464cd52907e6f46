// The sampling kernels' own source, with the few words of CUDA that it uses, and a way in for ctypes.
#include <cmath>

#include "machine.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks_per_sm)
#define __shared__ static  // Blocks run one at a time, so each finds what another left.
#define __syncthreads shim::sync_block
#define __uint_as_float(bits) __builtin_bit_cast(float, u32(bits))
#define __float_as_uint(value) __builtin_bit_cast(u32, float(value))

struct Index { u32 x, y; };
#define threadIdx Index{u32(shim::now.thread), 0}
#define blockIdx Index{u32(shim::now.block_x), u32(shim::now.block_y)}

template <class T>
T __shfl_xor_sync(u32, T value, int mask) {
  return __builtin_bit_cast(T, shim::shuffle(__builtin_bit_cast(u32, value), threadIdx.x % 32 ^ mask));
}
template <class T>
T atomicAdd(T* at, T value) { return (*at += value) - value; }
inline void atomicOr(u32* at, u32 value) { *at |= value; }
inline void atomicMax(int* at, int value) { *at = value > *at ? value : *at; }

#include "sampling.cu"

template <void (*kernel)(Args)>
void run(const void* args) { kernel(*static_cast<const Args*>(args)); }

extern "C" const char* launch(int kernel, const Args* args, int args_bytes, int grid_x, int grid_y,
                              int threads, int, u32 seed, shim::Counts* counts) {
  if (threads != THREADS || args_bytes != sizeof(Args)) return "the host's sizes are not the kernels'";
  void (*kernels[])(const void*) = {run<feed>, run<summarize>, run<draw>};
  return shim::launch(kernels[kernel], args, grid_x, grid_y, THREADS, 128, seed, counts);
}
