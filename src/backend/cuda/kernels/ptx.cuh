#pragma once

// Names for the PTX instructions that the kernels use. wgmma has a file of its own.

#include <cuda_bf16.h>

#include <cstddef>
#include <cstdint>
#include <cuda/std/bit>

namespace treadle::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr float kLog2E = 1.44269504f;

__device__ inline int lane_id() { return threadIdx.x % 32; }

/// Tells the compiler that a value is the same in every lane, which frees registers and issue
/// slots.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_id() { return uniform(threadIdx.x / 32); }

__device__ inline unsigned multiprocessor_id() {
  unsigned id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

__device__ inline uint32_t nanoseconds() {
  uint32_t now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

/// Reads 16 bytes that another kernel wrote, past the L1 cache.
template <class T>
__device__ inline T load_fresh(const T* from) {
  static_assert(sizeof(T) == 16 && alignof(T) == 16);
  const uint4 bits = __ldcg(reinterpret_cast<const uint4*>(from));
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/// Stores that never branch.
#define TREADLE_STORE_IF(store, ...)                                                     \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global" store \
               "; }" ::"r"(int{wanted}),                                                 \
               "l"(to), __VA_ARGS__                                                      \
               : "memory")

__device__ inline void store_if(bool wanted, void* to, uint16_t value) {
  TREADLE_STORE_IF(".b16 [%1], %2", "h"(value));
}
__device__ inline void store_if(bool wanted, void* to, uint32_t value) {
  TREADLE_STORE_IF(".b32 [%1], %2", "r"(value));
}
__device__ inline void store_if(bool wanted, void* to, float2 value) {
  TREADLE_STORE_IF(".v2.f32 [%1], {%2, %3}", "f"(value.x), "f"(value.y));
}
__device__ inline void store_if(bool wanted, void* to, const uint4& value) {
  TREADLE_STORE_IF(".v4.b32 [%1], {%2, %3, %4, %5}", "r"(value.x), "r"(value.y), "r"(value.z),
                   "r"(value.w));
}

/// Gives zeros if it is not wanted.
__device__ inline float2 load_if(bool wanted, const void* from) {
  float2 value;
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; mov.b32 %0, 0; mov.b32 %1, 0; @wanted "
      "ld.global.v2.f32 {%0, %1}, [%3]; }"
      : "=f"(value.x), "=f"(value.y)
      : "r"(int{wanted}), "l"(from)
      : "memory");
  return value;
}

/// Keeps the compiler from taking a value apart again wherever it is used.
__device__ inline int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Arithmetic.

__device__ inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

__device__ inline __nv_bfloat162 as_bf16(uint32_t pair) {
  return reinterpret_cast<const __nv_bfloat162&>(pair);
}

/// a & mask | b. The compiler would take two instructions where both are constants.
__device__ inline uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

/// Extends the sign of the low or the high byte of each half.
__device__ inline uint32_t extend_bytes(uint32_t word, bool high) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(high ? 0xb391 : 0xa280));
  return word;
}

__device__ inline uint32_t multiply_bf16(uint32_t a, __nv_bfloat162 b) {
  const __nv_bfloat162 product = __hmul2(as_bf16(a), b);
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// sums[0..3] += a (16 x 16) * b (16 x 8). Lane 4g + t holds rows g and g + 8, columns 2t, 2t + 1.
__device__ inline void mma(float* sums, const uint4& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/// Transposes an 8 x 8 matrix of 16-bit values.
__device__ inline uint32_t transpose(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Transposes the 4 x 4 words that each four adjacent lanes hold.
__device__ inline uint4 transpose_in_quad(uint4 v) {
  const auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = lane_id() & distance;
    const uint32_t other = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? other : low;
    high = upper ? high : other;
  };
  trade(v.x, v.y, 1);
  trade(v.z, v.w, 1);
  trade(v.x, v.z, 2);
  trade(v.y, v.w, 2);
  return v;
}

// Shared memory, by 32-bit address.

/// The start of the block's dynamic shared memory. Opaque, or the compiler derives it again inside
/// loops, from a special register that is slow to read.
__device__ inline uint32_t dynamic_shared() {
  extern __shared__ __align__(1024) std::byte shared[];
  return __shfl_sync(kAllLanes, static_cast<uint32_t>(__cvta_generic_to_shared(shared)), 0);
}

__device__ inline uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ inline void store_shared_word(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

__device__ inline uint2 load_shared_pair(uint32_t address) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

__device__ inline uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ inline void store_shared(uint32_t address, const uint4& v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ inline float4 load_shared_floats(uint32_t address) {
  return ::cuda::std::bit_cast<float4>(load_shared(address));
}

__device__ inline void store_shared_floats(uint32_t address, const float4& v) {
  store_shared(address, ::cuda::std::bit_cast<uint4>(v));
}

/// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the rows of matrix i.
template <bool kTransposed = false>
__device__ inline uint4 load_matrices(uint32_t row_address) {
  uint4 v;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(row_address)
                 : "memory");
  }
  return v;
}

// Asynchronous copies by one thread.

/// Copies 8 or 16 bytes, or writes as many zeros and reads nothing.
template <int kBytes>
__device__ inline void copy_async(uint32_t to, const void* from, bool real = true) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
                 "r"(real ? 8 : 0)
                 : "memory");
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The block's numbered barriers. Number 0 is __syncthreads'.

__device__ inline void meet(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Counts towards a `meet` without waiting for it.
__device__ inline void pass_by(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Barriers in shared memory.

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_arrive(uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

__device__ inline void barrier_arrive_once_a_warp(uint32_t barrier) {
  __syncwarp();
  if (lane_id() == 0) barrier_arrive(barrier);
}

/// Arrives when this thread's `copy_async` calls so far have landed.
__device__ inline void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define TREADLE_BARRIER_POLL "mbarrier.try_wait"
#else
#define TREADLE_BARRIER_POLL "mbarrier.test_wait"
#endif

__device__ inline void barrier_wait(uint32_t barrier, int parity) {
  asm volatile("{ .reg .pred done; poll: " TREADLE_BARRIER_POLL
               ".parity.shared.b64 done, [%0], %1; @!done bra poll; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

/// Whether `barrier_wait` would return at once. The answer is slow to come, but can be asked for
/// early.
__device__ inline bool barrier_passed(uint32_t barrier, int parity) {
  int passed;
  asm volatile(
      "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.b32 %0, 1, 0, "
      "done; }"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed;
}

// Hopper's copy engine. These compile to nothing for older cards, which never run them.

#if __CUDA_ARCH__ >= 900
inline constexpr bool kCompilingForHopper = true;
#define TREADLE_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool kCompilingForHopper = false;
#define TREADLE_HOPPER_ASM(...)
#endif

/// Arrives, and holds the barrier until bulk copies have brought this many bytes.
__device__ inline void barrier_expect(uint32_t barrier, int bytes) {
  TREADLE_HOPPER_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                     "r"(bytes) : "memory");
}

/// Priorities in the L2 cache.
inline constexpr uint64_t kEvictNormally = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12f0000000000000;

__device__ inline void copy_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier,
                                 uint64_t eviction) {
  TREADLE_HOPPER_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(eviction) : "memory");
}

/// To the same address, and the same barrier, in each of the cluster's first `blocks` blocks.
__device__ inline void multicast_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier,
                                      int blocks) {
  TREADLE_HOPPER_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(uint16_t((1 << blocks) - 1)) : "memory");
}

/// Arrives at this barrier in each of the cluster's first `blocks` blocks.
__device__ inline void barrier_arrive_in_cluster(uint32_t barrier, int blocks) {
  __syncwarp();
  if (lane_id() >= blocks) return;
  TREADLE_HOPPER_ASM(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(lane_id()) : "memory");
}

__device__ inline void sync_cluster() {
  TREADLE_HOPPER_ASM("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory");
}

__device__ inline void prefetch_bulk(const void* from, int bytes) {
  TREADLE_HOPPER_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/// Orders ordinary writes to shared memory before its use by the copy engine or by wgmma.
__device__ inline void fence_async_proxy() {
  TREADLE_HOPPER_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

}  // namespace treadle::cuda
