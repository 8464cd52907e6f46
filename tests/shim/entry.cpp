// The kernels' own source, and one way in for ctypes. They share a thread: one call at a time.
#include "attention.cu"

extern "C" const char* launch(bool appends, const Args* args, int args_bytes, int grid_x,
                              int grid_y, int threads, int shared_bytes, u32 seed,
                              shim::Counts* counts) {
  if (threads != THREADS) return "the host's block size differs from the kernels'";
  if (args_bytes != sizeof(Args)) return "the host's Args differ from the kernels'";
  void (*run_append)(const void*) = [](const void* a) { append(*static_cast<const Args*>(a)); };
  void (*run_attention)(const void*) = [](const void* a) {
    attention(*static_cast<const Args*>(a));
  };
  return shim::launch(appends ? run_append : run_attention, args, grid_x, grid_y, THREADS,
                      shared_bytes, seed, counts);
}
