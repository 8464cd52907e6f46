// Everything that is particular to the GPU. The tests compile the other files with g++ against a
// host version of this one.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks_per_sm) \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)

using u32 = unsigned;
using i64 = long long;

// Volatile, or all that derives from it is computed once for every tile shape, and held in
// registers through the whole kernel.
DEVICE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
DEVICE int block_x() { return blockIdx.x; }
DEVICE int block_y() { return blockIdx.y; }
DEVICE int grid_x() { return gridDim.x; }
DEVICE int grid_y() { return gridDim.y; }

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}
DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }
DEVICE int from_lane(int value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE float from_lane_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Global memory that nothing writes during this launch.
template <class T>
DEVICE T load_constant(const T* address) { return __ldg(address); }

// The same, for a read that starts here and is waited for only where a word of it is used. Volatile,
// or the compiler may move it down to that place. Until a valid read has started, it holds zeros.
template <int WORDS>
class Pending {
 public:
  DEVICE void start(const void* address, bool valid) {
#define IF_VALID(load) "{ .reg .pred p; setp.ne.b32 p, " load "; }"
    if constexpr (WORDS == 1)
      asm volatile(IF_VALID("%2, 0; @p ld.global.nc.b32 %0, [%1]")
                   : "+r"(words[0]) : "l"(address), "r"(int(valid)));
    else if constexpr (WORDS == 2)
      asm volatile(IF_VALID("%3, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%2]")
                   : "+r"(words[0]), "+r"(words[1]) : "l"(address), "r"(int(valid)));
    else
      asm volatile(IF_VALID("%5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]")
                   : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                   : "l"(address), "r"(int(valid)));
  }
  DEVICE u32 operator[](int word) const { return words[word]; }

 private:
  u32 words[WORDS] = {};
};

// Global memory that another block wrote during this launch: L1 is not coherent, so skip it.
template <class T>
DEVICE T load_coherent(const T* address) { return __ldcg(address); }

// Its counterpart, in one instruction. The compiler splits a plain float4 assignment into four.
template <class T>
DEVICE void store_coherent(T* address, T value) { __stcg(address, value); }

// Returns the counter, and leaves it one higher, or 0 if it had reached `last`. It releases what
// the block wrote before its latest barrier, and acquires for what it reads after its next one.
DEVICE u32 count_up(u32* counter, u32 last) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

DEVICE void store_shared(u32 target, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :: "r"(target), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w) : "memory");
}

// Starts copying 16 bytes to shared memory. Unless `valid`, it reads nothing and writes zeros.
DEVICE void copy_async(u32 target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"(target), "l"(source), "r"(valid ? 16 : 0) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the latest `PENDING`.
template <int PENDING>
DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// Loads 8x8 matrices of 16-bit elements. Lanes 8i to 8i+7 give the row addresses of matrix i.
template <bool TRANSPOSED>
DEVICE void load_matrices(u32 (&m)[4], u32 row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}
template <bool TRANSPOSED>
DEVICE void load_matrices(u32 (&m)[2], u32 row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1]) : "r"(row) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1]) : "r"(row) : "memory");
}

#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

// c (16x8) += a (16x16) * b (16x8).
DEVICE void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Two elements in one register.
DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float half_to_float(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// Subnormals are kept. The addend is -0, as sm_80 has no plain bfloat16 multiplication.
DEVICE u32 multiply_bf16_pairs(u32 a, u32 b) {
  u32 product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
  return product;
}

// Nibble i of SELECTOR names the source of byte i. With 8 added, it gives eight copies of its sign.
template <u32 SELECTOR>
DEVICE u32 permute_bytes(u32 low, u32 high) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "n"(SELECTOR));
  return bytes;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
