// The host's version of csrc/ptx.cuh. Each function does what the PTX ISA says of its instruction,
// at the least helpful moment that the ISA allows.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.h"

#define DEVICE inline
#define KERNEL(threads, blocks_per_sm) extern "C" void

using std::min;

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
inline float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

inline int thread_index() { return shim::now.thread; }
inline int block_x() { return shim::now.block_x; }
inline int block_y() { return shim::now.block_y; }
inline int grid_x() { return shim::now.grid_x; }
inline int grid_y() { return shim::now.grid_y; }

inline char* shared_memory() { return shim::now.shared; }
inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shim::now.shared + shim::SHARED_BASE;
}

using shim::any_lane;
using shim::commit_copies;
using shim::copy_async;
using shim::sync_block;
using shim::sync_warp;
inline int from_lane(int value, int lane) { return shim::shuffle(value, lane); }
inline float from_lane_xor(float value, int mask) {
  return float_of(shim::shuffle(bits_of(value), (thread_index() % 32) ^ mask));
}

template <class T>
T load_constant(const T* address) {
  shim::wait_until(shim::start_read(address, sizeof(T)));
  return *address;
}
template <class T>
T load_coherent(const T* address) { return load_constant(address); }
template <class T>
void store_coherent(T* address, T value) {
  shim::start_write(address);
  *address = value;
}

template <int WORDS>
class Pending {
 public:
  void start(const void* address, bool valid) {
    if (!valid) return;
    arrival = shim::start_read(address, sizeof(words));
    std::memcpy(words, address, sizeof(words));
  }
  u32 operator[](int word) const { return shim::wait_until(arrival), words[word]; }

 private:
  u32 words[WORDS] = {};
  int arrival = 0;
};

inline void store_shared(u32 target, uint4 chunk) { shim::store_shared(target, &chunk); }

inline u32 count_up(u32* counter, u32 last) {
  const u32 before = *counter;
  *counter = before >= last ? 0 : before + 1;
  return before;
}

template <int PENDING>
void wait_copies() { shim::wait_copies(PENDING); }

template <bool TRANSPOSED, int COUNT>
void load_matrices(u32 (&m)[COUNT], u32 row) { shim::load_matrices(m, COUNT, TRANSPOSED, row); }

inline void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) { shim::mma(c, a, b, BF16); }

inline u32 pack(float low, float high) {
  return shim::encode(low, BF16) | shim::encode(high, BF16) << 16;
}
inline float half_to_float(unsigned short half) { return shim::decode(half, false); }

inline u32 multiply_bf16_pairs(u32 a, u32 b) {
  const auto product = [&](int shift) {
    return shim::encode(shim::decode(a >> shift, true) * shim::decode(b >> shift, true), true);
  };
  return product(0) | product(16) << 16;
}

template <u32 SELECTOR>
u32 permute_bytes(u32 low, u32 high) {
  u32 bytes = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 nibble = SELECTOR >> 4 * i & 0xf;
    const u32 byte = (nibble & 4 ? high : low) >> 8 * (nibble & 3) & 0xff;
    bytes |= (nibble & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return bytes;
}

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }
inline float fast_exp2(float x) { return flushed(std::exp2(flushed(x))); }
inline float fast_rsqrt(float x) { return 1.f / std::sqrt(flushed(x)); }
inline float fast_reciprocal(float x) { return flushed(1.f / flushed(x)); }
