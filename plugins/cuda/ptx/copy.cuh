// Asynchronous copies from global to shared memory: a thread's own from sm_80, and from sm_90 the copy engine's, with
// the barriers that they complete.
#pragma once

#include "ptx/instructions.cuh"

inline void copy_16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
// Zeros, and no read, unless it is `present`.
inline void copy_16_or_clear(u32 to, const void* from, bool present) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
               :
               : "r"(to), "l"(from), "r"(+present)
               : "memory");
}
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// All but this thread's last `Pending` commits.
template <int Pending>
void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// A thread's copy on any GPU. Before sm_80 it has arrived at once.
template <int Bytes>
__forceinline__ void copy_soon(void* to, const void* from) {
  if constexpr (__CUDA_ARCH__ >= 800) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(Bytes)
                 : "memory");
  } else {
    u32 words[Bytes / 4];
    load<Bytes>(words, from), store_words<Bytes / 4>(static_cast<u32*>(to), words);
  }
}

inline void await_copies_soon() {
  if constexpr (__CUDA_ARCH__ >= 800) asm volatile("cp.async.wait_all;" ::: "memory");
}

// sm_90: asks the L2 cache for a range, whose address and size are multiples of 16.
inline void prefetch_range(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// sm_90: what this thread has written to shared memory may then be read by wgmma or the copy engine.
inline void publish_to_engines() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

class Barrier {
 public:
  // By one thread. A __syncthreads(), or a cluster's barrier, must follow.
  void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    publish_to_engines();
  }

  void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // The barrier will not complete before those that this thread has started have landed.
  void expect_own_copies() { asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory"); }

  // At this barrier's namesake in a block of the cluster.
  void arrive_in(u32 block) {
    asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                 :
                 : "r"(address()), "r"(block)
                 : "memory");
  }

  // Until the barrier has completed for the time numbered `round`, from 0.
  void wait(u32 round) const {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :
                 : "r"(address()), "r"(round % 2)
                 : "memory");
  }

  // The bytes count towards what the barrier expects. Addresses and size are multiples of 16.
  void copy(void* to, const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(address())
                 : "memory");
  }

  // To the same place, and the same barrier, in both blocks of a cluster.
  void copy_to_pair(void* to, const void* from, u32 bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
        :
        : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(address()), "h"(u16(3))
        : "memory");
  }

  // To the same place in a block of the cluster, where the bytes count towards this barrier's namesake. Plain stores
  // would need a fence, which waits for every store to global memory too.
  template <int Words>
  __forceinline__ void send(u32 block, const void* to, const u32* words) const {
#define BNNRT_SEND(type, values, ...)                                                                           \
  asm volatile(                                                                                                 \
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;" \
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" type " [to], " values ", [barrier]; }"       \
      :                                                                                                         \
      : "r"(block), "r"(shared_address(to)), "r"(address()), __VA_ARGS__                                        \
      : "memory")
    if constexpr (Words == 4)
      BNNRT_SEND(".v4.b32", "{%3, %4, %5, %6}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    else if constexpr (Words == 2)
      BNNRT_SEND(".v2.b32", "{%3, %4}", "r"(words[0]), "r"(words[1]));
    else
      BNNRT_SEND(".b32", "%3", "r"(words[0]));
#undef BNNRT_SEND
  }

 private:
  u32 address() const { return shared_address(&state_); }

  u64 state_;
};

inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
inline void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
inline void sync_cluster() { arrive_in_cluster(), await_cluster(); }

// Copies for a whole block, on any GPU. All threads call start(), then __syncthreads(), and wait() before they read.
class BlockCopy {
 public:
#if __CUDA_ARCH__ >= 900
  void start(void* to, const void* from, int bytes, u32 round = 0) {
    if (threadIdx.x != 0) return;
    if (round == 0) arrived_.initialise(1);
    arrived_.arrive_expecting(bytes);
    arrived_.copy(to, from, bytes);
  }

  void wait(u32 round = 0) const { arrived_.wait(round); }

 private:
  Barrier arrived_;
#else
  void start(void* to, const void* from, int bytes, u32 = 0) {
#pragma unroll 8
    for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x)
      static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
  }

  void wait(u32 = 0) const {}
#endif
};
