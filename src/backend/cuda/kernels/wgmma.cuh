#pragma once

// Hopper's warpgroup matrix product, with A in registers. Given the same operands in the same order
// along K, it gives the same bits as `mma`, and each warp holds its 16 rows the same way.

#include "backend/cuda/kernels/ptx.cuh"

namespace treadle::cuda {

/// Describes B in shared memory: rows of 128 swizzled bytes, from a 1,024-byte boundary. Where B is
/// transposed, each further 64 columns lie `slab_bytes` on.
__device__ inline uint64_t describe_operand(uint32_t address, int slab_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | (slab_bytes / 16 << 16 | (address & 0x3ffff) / 16);
}

__device__ inline uint64_t advance_operand(uint64_t operand, int bytes) {
  return (operand & ~0xffffffffULL) | (static_cast<uint32_t>(operand) + bytes / 16);
}

// clang-format off
// The sums of each width are those of the one before, and some more.
#define TREADLE_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TREADLE_NAMES_32 TREADLE_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TREADLE_NAMES_48 TREADLE_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TREADLE_NAMES_64 TREADLE_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TREADLE_NAMES_128 TREADLE_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TREADLE_NAMES_192 TREADLE_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TREADLE_NAMES_256 TREADLE_NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"
#define TREADLE_SUMS_16(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
  "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define TREADLE_SUMS_32(i) TREADLE_SUMS_16(i), TREADLE_SUMS_16(i + 8)
#define TREADLE_SUMS_48(i) TREADLE_SUMS_32(i), TREADLE_SUMS_16(i + 16)
#define TREADLE_SUMS_64(i) TREADLE_SUMS_32(i), TREADLE_SUMS_32(i + 16)
#define TREADLE_SUMS_128(i) TREADLE_SUMS_64(i), TREADLE_SUMS_64(i + 32)
#define TREADLE_SUMS_192(i) TREADLE_SUMS_128(i), TREADLE_SUMS_64(i + 64)
#define TREADLE_SUMS_256(i) TREADLE_SUMS_128(i), TREADLE_SUMS_128(i + 64)
#define TREADLE_WGMMA(n, a_and_b, adding, transposed) \
  if constexpr (kColumns == n) { \
    TREADLE_HOPPER_ASM("{ .reg .pred adds; setp.ne.b32 adds, " adding ", 0; " \
                       "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " \
                       "{" TREADLE_NAMES_##n "}, " a_and_b ", adds, 1, 1, " transposed "; }" \
                       : TREADLE_SUMS_##n(0) \
                       : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int{adds}), \
                         "n"(int{kTransposed})); \
  }
// clang-format on

/// Starts sums (+)= a (64 x 16) * b (16 x kColumns). A row of B's storage is one of its columns,
/// unless it is transposed.
template <int kColumns, bool kTransposed = false>
__device__ inline void wgmma(float* sums, const uint4& a, uint64_t b, bool adds = true) {
  static_assert(kColumns % (kColumns <= 64 ? 16 : 64) == 0 && kColumns <= 256);
  TREADLE_WGMMA(16, "{%8, %9, %10, %11}, %12", "%13", "%14")
  TREADLE_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21", "%22")
  TREADLE_WGMMA(48, "{%24, %25, %26, %27}, %28", "%29", "%30")
  TREADLE_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37", "%38")
  TREADLE_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69", "%70")
  TREADLE_WGMMA(192, "{%96, %97, %98, %99}, %100", "%101", "%102")
  TREADLE_WGMMA(256, "{%128, %129, %130, %131}, %132", "%133", "%134")
}

/// The same for 64 columns, with `a` in shared memory too, stored like B.
__device__ inline void wgmma_from_shared(float* sums, uint64_t a, uint64_t b, bool adds) {
  TREADLE_HOPPER_ASM(
      "{ .reg .pred adds; setp.ne.b32 adds, %34, 0; "
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" TREADLE_NAMES_64
      "}, %32, %33, adds, 1, 1, 0, 0; }" : TREADLE_SUMS_64(0) : "l"(a),
      "l"(b), "r"(int{adds}));
}

/// Keeps the compiler from moving reads or writes of these registers across this point.
template <int kCount>
__device__ inline void pin(float* values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
__device__ inline void pin(uint4 (&values)[kCount]) {
#pragma unroll
  for (uint4& v : values) asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)::"memory");
}

__device__ inline void wgmma_begin() {
  TREADLE_HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory");
}

__device__ inline void wgmma_commit() {
  TREADLE_HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory");
}

template <int kPending = 0>
__device__ inline void wgmma_wait() {
  TREADLE_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <int kRegisters>
__device__ inline void release_registers() {
  TREADLE_HOPPER_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void claim_registers() {
  TREADLE_HOPPER_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace treadle::cuda
