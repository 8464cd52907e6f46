// Blocks run one after another in shuffled order, and a block's threads are fibers. One warp at a
// time runs as far ahead as the barriers let it, its lanes in shuffled order, which is the schedule
// most likely to expose a missing barrier. Fences between blocks are beyond it.
//
// Each thread has a clock that counts trips to memory. A read arrives one trip after it starts, or
// after the block's own write to that place has arrived. Waiting for it moves the clock there, and
// threads that meet take the latest of their clocks. So it follows every chain of dependent reads.
#include "machine.h"

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <unordered_map>
#include <vector>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

// Saves the callee-saved registers of x86-64 and changes stacks. swapcontext would also make a
// system call.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rcx
  jmp *%rcx
  .popsection
)");

namespace shim {

Now now;

namespace {

constexpr int MAX_THREADS = 512;
constexpr size_t STACK_BYTES = 256 * 1024 + 320;  // uneven, or the stacks would share cache sets

enum class State { READY, AT_WARP, AT_BLOCK, DONE };

struct Copy {
  u32 target;
  int group, arrival;
  char bytes[16];
};

struct Fiber {
  void* stack_pointer;
  State state;
  std::deque<Copy> copies;
  int groups, clock;
  bool has_multiplied;
  std::vector<u32> copy_targets;  // since the warp last met
  // The warp instruction that it waits in, and its operands.
  void (*instruction)(Fiber* lanes);
  u32 value, source_lane, result, count;
  bool flag;
  void* output;
  const u32 *a, *b;
};

Fiber fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
void* scheduler;
void (*kernel)(const void*);
const void* kernel_args;
u32 shared_size;
Counts* counts;
const char* fault;
std::minstd_rand generator;
std::unordered_map<uintptr_t, int> written;  // when the block's writes arrive, by 16-byte chunk

Fiber& self() { return fibers[now.thread]; }

void suspend(State state) {
  self().state = state;
  switch_stack(&self().stack_pointer, scheduler);
}

void meet(void (*instruction)(Fiber*)) {
  self().instruction = instruction;
  suspend(State::AT_WARP);
}

void fiber_main() {
  kernel(kernel_args);
  if (!self().copies.empty()) fault = "a thread ended with copies in flight";
  suspend(State::DONE);
}

char* shared_chunk(u32 address) {
  static char nowhere[16];
  if (address % 16 == 0 && address >= SHARED_BASE && address - SHARED_BASE + 16 <= shared_size)
    return now.shared + (address - SHARED_BASE);
  fault = "a shared address is misaligned or out of range";
  return nowhere;
}

// Shared memory serves 16-byte accesses 8 at a time, in one pass if they fall in different banks.
void count_conflicts(const u32* addresses, int count) {
  int hits[8] = {};
  for (int i = 0; i < count; ++i) ++hits[addresses[i] / 16 % 8];
  if (count) counts->bank_conflicts += *std::max_element(hits, hits + 8) - 1;
}

// The lanes' n-th copies since they last met are taken to be one instruction.
void count_copy_conflicts(Fiber* lanes) {
  for (Fiber* eight = lanes; eight < lanes + 32; eight += 8) {
    for (size_t n = 0;; ++n) {
      u32 addresses[8];
      int count = 0;
      for (int i = 0; i < 8; ++i)
        if (n < eight[i].copy_targets.size()) addresses[count++] = eight[i].copy_targets[n];
      if (!count) break;
      count_conflicts(addresses, count);
    }
    for (int i = 0; i < 8; ++i) eight[i].copy_targets.clear();
  }
}

void align_clocks(Fiber* first, int count) {
  int latest = 0;
  for (int i = 0; i < count; ++i) latest = std::max(latest, first[i].clock);
  for (int i = 0; i < count; ++i) first[i].clock = latest;
}

// Runs a warp until all of it has ended or waits for the block.
void run_warp(int warp) {
  Fiber* lanes = fibers + 32 * warp;
  while (!fault) {
    const u32 random = generator(), stride = random >> 8 | 1;
    for (u32 i = 0; i < 32; ++i) {
      now.thread = 32 * warp + (random + i * stride) % 32;
      if (self().state == State::READY) switch_stack(&scheduler, self().stack_pointer);
    }
    count_copy_conflicts(lanes);
    const auto waits = [](const Fiber& lane) { return lane.state == State::AT_WARP; };
    if (std::none_of(lanes, lanes + 32, waits)) return;
    for (int i = 0; i < 32; ++i) {
      if (!waits(lanes[i]) || lanes[i].instruction != lanes[0].instruction)
        fault = "the lanes of a warp did not all reach the same warp instruction";
      lanes[i].state = State::READY;
    }
    align_clocks(lanes, 32);
    if (!fault) lanes[0].instruction(lanes);
  }
}

void run_block(int threads) {
  std::memset(now.shared, 0xff, shared_size);  // NaN in every type
  for (int i = 0; i < threads; ++i) {
    void** top = reinterpret_cast<void**>(stacks[i] + STACK_BYTES);
    ASAN_UNPOISON_MEMORY_REGION(top - 4096, 4096 * sizeof(void*));
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(fiber_main);
    fibers[i].stack_pointer = top - 8;
    fibers[i].state = State::READY;
    fibers[i].copies.clear();
    fibers[i].groups = fibers[i].clock = fibers[i].has_multiplied = 0;
  }
  written.clear();
  std::vector<int> warps(threads / 32);
  std::iota(warps.begin(), warps.end(), 0);
  while (!fault) {
    std::shuffle(warps.begin(), warps.end(), generator);
    for (int warp : warps) run_warp(warp);
    const int ended =
        std::count_if(fibers, fibers + threads, [](Fiber& f) { return f.state == State::DONE; });
    if (ended == threads || fault) return;
    if (ended) fault = "some threads ended while others wait at a barrier";
    align_clocks(fibers, threads);
    for (int i = 0; i < threads; ++i) fibers[i].state = State::READY;
  }
}

void do_load_matrices(Fiber* lanes) {
  for (u32 m = 0; m < lanes[0].count; ++m) {
    unsigned short matrix[8][8];
    u32 addresses[8];
    for (int row = 0; row < 8; ++row) {
      addresses[row] = lanes[8 * m + row].value;
      std::memcpy(matrix[row], shared_chunk(addresses[row]), 16);
    }
    count_conflicts(addresses, 8);
    // Four successive lanes receive a row, or with .trans a column.
    for (int lane = 0; lane < 32; ++lane) {
      const auto element = [&](int i) -> u32 {
        return lanes[0].flag ? matrix[lane % 4 * 2 + i][lane / 4]
                             : matrix[lane / 4][lane % 4 * 2 + i];
      };
      static_cast<u32*>(lanes[lane].output)[m] = element(0) | element(1) << 16;
    }
  }
}

// The rows and columns are those of "Matrix Fragments for mma.m16n8k16 with floating point type".
void do_mma(Fiber* lanes) {
  const bool bf16 = lanes[0].flag;
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      const int column = in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0);
      a[row][column] = decode(lanes[lane].a[i / 2] >> 16 * (i % 2), bf16);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const int row = in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0);
      b[row][group] = decode(lanes[lane].b[i / 2] >> 16 * (i % 2), bf16);
    }
  }
  for (int k = 0; k < 16; ++k)
    for (int m = 0; m < 16; ++m)
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i)
      static_cast<float*>(lanes[lane].output)[i] +=
          c[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
  ++counts->products;
  if (!lanes[0].has_multiplied) counts->trips = std::max<i64>(counts->trips, lanes[0].clock);
  lanes[0].has_multiplied = true;
}

}  // namespace

float decode(unsigned short element, bool bf16) {
  return bf16 ? __builtin_bit_cast(float, u32(element) << 16) : _cvtsh_ss(element);
}

u32 encode(float value, bool bf16) {
  if (value != value) return 0x7fff;
  const u32 bits = __builtin_bit_cast(u32, value);
  return bf16 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16
              : _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}

void sync_block() { suspend(State::AT_BLOCK); }
void sync_warp() {
  meet([](Fiber*) {});
}

bool any_lane(bool condition) {
  self().flag = condition;
  meet([](Fiber* lanes) {
    const bool any = std::any_of(lanes, lanes + 32, [](Fiber& lane) { return lane.flag; });
    for (int i = 0; i < 32; ++i) lanes[i].result = any;
  });
  return self().result;
}

u32 shuffle(u32 value, int source_lane) {
  self().value = value;
  self().source_lane = source_lane & 31;
  meet([](Fiber* lanes) {
    for (int i = 0; i < 32; ++i) lanes[i].result = lanes[lanes[i].source_lane].value;
  });
  return self().result;
}

int start_read(const void* address, int bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fault = "a global address is misaligned";
  counts->bytes_read += bytes;
  const auto write = written.find(reinterpret_cast<uintptr_t>(address) / 16);
  return std::max(self().clock, write == written.end() ? 0 : write->second) + 1;
}

void wait_until(int trip) { self().clock = std::max(self().clock, trip); }

void start_write(const void* address) {
  written[reinterpret_cast<uintptr_t>(address) / 16] = self().clock + 1;
}

void store_shared(u32 target, const void* chunk) {
  std::memcpy(shared_chunk(target), chunk, 16);
  self().copy_targets.push_back(target);
}

// The source is read at once, the target is garbage from now on, and the data arrive at the wait.
void copy_async(u32 target, const void* source, bool valid) {
  Copy copy{target, self().groups, 0, {}};
  if (valid) {
    copy.arrival = start_read(source, 16);
    std::memcpy(copy.bytes, source, 16);
  }
  std::memset(shared_chunk(target), 0xff, 16);
  self().copies.push_back(copy);
  self().copy_targets.push_back(target);
}

void commit_copies() { ++self().groups; }

void wait_copies(int pending) {
  auto& copies = self().copies;
  for (; !copies.empty() && copies.front().group < self().groups - pending; copies.pop_front()) {
    std::memcpy(shared_chunk(copies.front().target), copies.front().bytes, 16);
    wait_until(copies.front().arrival);
  }
}

void load_matrices(u32* registers, int count, bool transposed, u32 row) {
  Fiber& lane = self();
  lane.output = registers, lane.count = count, lane.flag = transposed, lane.value = row;
  meet(do_load_matrices);
}

void mma(float* c, const u32* a, const u32* b, bool bf16) {
  Fiber& lane = self();
  lane.output = c, lane.a = a, lane.b = b, lane.flag = bf16;
  meet(do_mma);
}

const char* launch(void (*thread)(const void*), const void* args, int grid_x, int grid_y,
                   int threads, int shared_bytes, u32 seed, Counts* totals) {
  if (grid_x < 1 || grid_y < 1 || grid_y > 65535 || threads > MAX_THREADS)
    return "a bad launch shape";
  kernel = thread, kernel_args = args, shared_size = shared_bytes, counts = totals, fault = nullptr;
  generator.seed(seed);
  ++counts->launches;
  now = {0, 0, 0, grid_x, grid_y, static_cast<char*>(std::aligned_alloc(128, shared_bytes))};
  std::vector<int> blocks(grid_x * grid_y);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), generator);
  for (int block : blocks) {
    now.block_x = block % grid_x, now.block_y = block / grid_x;
    if (!fault) run_block(threads);
  }
  std::free(now.shared);
  return fault;
}

}  // namespace shim
