// One function for each PTX instruction that C++ cannot express, but for the matrix products (mma.cuh).
#pragma once

namespace bnnrt {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 kWholeWarp = ~0u;

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Programmatic dependent launch. A kernel lets the next one start at once; that one may read its constants, but must
// wait here before it touches an activation.
inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Loads Bytes bytes if `flags & bit`, else zeros. The test is part of the statement so that the compiler keeps one
// register of flags, rather than hoisting a predicate for each load out of the loop.
template <int Bytes>
__forceinline__ void load_if(u32* to, const void* from, u32 flags, u32 bit) {
#define BNNRT_IF(flags, bit) "{ .reg .pred p; .reg .b32 t; and.b32 t, " flags ", " bit "; setp.ne.b32 p, t, 0; @p "
  for (int i = 0; i < (Bytes + 3) / 4; ++i) to[i] = 0;
  if constexpr (Bytes == 2)
    asm volatile(BNNRT_IF("%2", "%3") "ld.global.u16 %0, [%1]; }" : "+r"(to[0]) : "l"(from), "r"(flags), "r"(bit));
  else if constexpr (Bytes == 4)
    asm volatile(BNNRT_IF("%2", "%3") "ld.global.b32 %0, [%1]; }" : "+r"(to[0]) : "l"(from), "r"(flags), "r"(bit));
  else if constexpr (Bytes == 8)
    asm volatile(BNNRT_IF("%3", "%4") "ld.global.v2.b32 {%0, %1}, [%2]; }"
                 : "+r"(to[0]), "+r"(to[1])
                 : "l"(from), "r"(flags), "r"(bit));
  else
    asm volatile(BNNRT_IF("%5", "%6") "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
                 : "l"(from), "r"(flags), "r"(bit));
#undef BNNRT_IF
}

template <int Bytes>
__forceinline__ void load(u32* to, const void* from) {
  load_if<Bytes>(to, from, 1, 1);
}

// A branch that is never taken, which the assembler cannot schedule across and for which it must have `count` ready.
// Without it, ptxas hoists the loads of many stages and defers their population counts, and then spills.
inline void end_basic_block(int count) {
  asm volatile("{ .reg .pred p; setp.lt.s32 p, %0, 0; @p trap; }" ::"r"(count));
}

// Four 8x8 matrices of 16-bit elements; each lane gives the address of one row.
inline void load_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

// The top bit of each 16-bit half of a and of b, spread over one byte each.
inline u32 top_bits_as_bytes(u32 a, u32 b) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, 0xFDB9;" : "=r"(bytes) : "r"(a), "r"(b));
  return bytes;
}

inline u32 to_halves(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

inline float from_half(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// One copy from global to shared memory for a whole block: by the copy engine where there is one.
class BlockCopy {
 public:
  // All threads call this, and then __syncthreads().
  void start(void* to, const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x != 0) return;
    const u32 barrier = shared_address(&barrier_);
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
#else
#pragma unroll 8
    for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x)
      static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
#endif
  }

  void wait() const {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }" ::"r"(
            shared_address(&barrier_))
        : "memory");
#endif
  }

 private:
  u64 barrier_;
};

}  // namespace bnnrt
