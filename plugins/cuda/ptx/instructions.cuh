// One function for each PTX instruction that C++ cannot express, but for the matrix products (mma.cuh).
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 kWholeWarp = ~0u;

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A word of the kernel's second parameter, from anywhere in it. Given a constant, ptxas makes this a plain operand.
__forceinline__ u32 second_parameter(u64 offset) {
  u32 word;
  asm("{ .reg .b64 at; mov.b64 at, bnnrt_kernel_param_1; add.s64 at, at, %1; ld.param.b32 %0, [at]; }"
      : "=r"(word)
      : "l"(offset));
  return word;
}

// Programmatic dependent launch. A kernel lets the next one start at once; that one may read its constants, but must
// wait here before it touches an activation.
inline void release_next_kernel() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

inline void await_previous_kernel() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Loads Bytes bytes if `flags & bit`, and else leaves `to` alone. A 32-bit address is of shared memory. The test is
// part of the statement so that the compiler keeps one register of flags, rather than hoisting a predicate for each
// load.
#define BNNRT_LOAD(type, targets, from, flags, bit, ...)                 \
  asm volatile("{ .reg .pred p; .reg .b32 t; and.b32 t, " flags ", " bit \
               "; setp.ne.b32 p, t, 0;"                                  \
               "@p ld." type " " targets ", [" from "]; }"               \
               : __VA_ARGS__)
#define BNNRT_DEFINE_LOAD(Address, space, constraint)                                                          \
  template <int Bytes>                                                                                         \
  __forceinline__ void load_over(u32* to, Address from, u32 flags, u32 bit) {                                  \
    if constexpr (Bytes == 1)                                                                                  \
      BNNRT_LOAD(space ".u8", "%0", "%1", "%2", "%3", "+r"(to[0]) : constraint(from), "r"(flags), "r"(bit));   \
    else if constexpr (Bytes == 2)                                                                             \
      BNNRT_LOAD(space ".u16", "%0", "%1", "%2", "%3", "+r"(to[0]) : constraint(from), "r"(flags), "r"(bit));  \
    else if constexpr (Bytes == 4)                                                                             \
      BNNRT_LOAD(space ".b32", "%0", "%1", "%2", "%3", "+r"(to[0]) : constraint(from), "r"(flags), "r"(bit));  \
    else if constexpr (Bytes == 8)                                                                             \
      BNNRT_LOAD(space ".v2.b32", "{%0, %1}", "%2", "%3", "%4", "+r"(to[0]), "+r"(to[1]) : constraint(from),   \
                 "r"(flags), "r"(bit));                                                                        \
    else                                                                                                       \
      BNNRT_LOAD(space ".v4.b32", "{%0, %1, %2, %3}", "%4", "%5", "%6", "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), \
                 "+r"(to[3]) : constraint(from), "r"(flags), "r"(bit));                                        \
  }
BNNRT_DEFINE_LOAD(const void*, "global", "l")
BNNRT_DEFINE_LOAD(u32, "shared", "r")

// Zeros unless `flags & bit`.
template <int Bytes, class Address>
__forceinline__ void load_if(u32* to, Address from, u32 flags, u32 bit) {
  for (int i = 0; i < (Bytes + 3) / 4; ++i) to[i] = 0;
  load_over<Bytes>(to, from, flags, bit);
}

template <int Bytes, class Address>
__forceinline__ void load(u32* to, Address from) {
  load_if<Bytes>(to, from, 1, 1);
}

// For memory that nothing reads again. The L2 cache drops these lines first, and so keeps what later layers need.
inline uint4 load_once(const void* from) {
#if __CUDA_ARCH__ >= 800
  uint4 words;
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], policy; }"
      : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
      : "l"(from));
  return words;
#else
  return *static_cast<const uint4*>(from);
#endif
}

inline void store_if(u32* to, u32 word, bool condition) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(to), "r"(word),
               "r"(+condition));
}

inline void store_shared(u32 to, uint4 words) { *static_cast<uint4*>(__cvta_shared_to_generic(to)) = words; }

template <int Words>
__forceinline__ void store_words(u32* to, const u32* words) {
  if constexpr (Words == 4)
    *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
  else if constexpr (Words == 2)
    *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
  else
    *to = words[0];
}

// A load and a store would need two more registers.
inline void exchange_in_shared(u32 address, u32& low, u32& high) {
  asm volatile(
      "{ .reg .b64 both; mov.b64 both, {%0, %1}; atom.shared.exch.b64 both, [%2], both; mov.b64 {%0, %1}, both; }"
      : "+r"(low), "+r"(high)
      : "r"(address));
}

inline void prefetch_to_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// sm_90a: a team gives up registers, or waits for those that another gave up, until each of its threads has `Count`.
template <int Count>
void shed_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Makes the compiler keep a value, rather than work it out again in a loop or fold it into later arithmetic.
inline void pin(u32& value) { asm volatile("" : "+r"(value)); }
inline void pin(int& value) { asm volatile("" : "+r"(value)); }
template <class Element>
void pin(Element*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// A barrier for one of a block's parts, which each have that many threads.
template <int Threads>
void sync_threads(int part) {
  asm volatile("bar.sync %0, %1;" ::"r"(part + 1), "n"(Threads) : "memory");
}

// Counts towards that barrier, without waiting at it.
template <int Threads>
void arrive_among(int part) {
  asm volatile("bar.arrive %0, %1;" ::"r"(part + 1), "n"(Threads) : "memory");
}

// Team `team` waits until the one before it has called pass_baton().
inline void await_baton(int team) { asm volatile("bar.sync %0, 256;" ::"r"(team + 8) : "memory"); }
inline void pass_baton(int team) { asm volatile("bar.arrive %0, 256;" ::"r"(team + 9) : "memory"); }

// A branch that is never taken, which the assembler cannot schedule across and for which it must have `count` ready.
// Without it, ptxas hoists the loads of many stages and defers their population counts, and then spills.
inline void end_basic_block(int count) {
  asm volatile("{ .reg .pred p; setp.lt.s32 p, %0, 0; @p trap; }" ::"r"(count));
}

// Unlike __shfl_sync, it goes if nothing uses its result.
inline u32 pure_shuffle(u32 value, int lane) {
  asm("shfl.sync.idx.b32 %0, %0, %1, 0x1F, 0xFFFFFFFF;" : "+r"(value) : "r"(lane));
  return value;
}

inline u32 largest_in_warp(u32 value) {
  for (int distance = 16; distance; distance /= 2) value = max(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

// Four 8x8 matrices of 16-bit elements; each lane gives the address of one row.
inline void load_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

// All ones if the bit is set, and else zero.
inline u32 spread_bit(u32 word, int bit) {
  asm("bfe.s32 %0, %0, %1, 1;" : "+r"(word) : "r"(bit));
  return word;
}

// The top bit of each 16-bit half of a and of b, spread over one byte each.
inline u32 top_bits_as_bytes(u32 a, u32 b) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, 0xFDB9;" : "=r"(bytes) : "r"(a), "r"(b));
  return bytes;
}

// Of each unsigned 16-bit half.
inline u32 larger_shorts(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return max(a, b) & 0xFFFF0000 | max(a & 0xFFFF, b & 0xFFFF);
#endif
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

// NaN counts as the largest.
inline float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return b > a || b != b ? b : a;
#endif
}

inline float rounded_to_half(float value) { return from_half(to_halves(value, 0)); }
