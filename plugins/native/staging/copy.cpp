#include "staging/copy.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <system_error>
#include <thread>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace bnnrt {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kChunkBytes = 32 << 10, kSharedBytes = 4 * kChunkBytes;
// Waking a thread takes longer than copying an image, so a helper stays awake for the next call.
constexpr std::chrono::microseconds kAwake{500};

// Past the caches, so that no line is read before it is written, and the GPU need not fetch it from a core.
void stream_out(char* to, const char* from, size_t bytes) {
  size_t done = 0;
#ifdef __SSE2__
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % 64);
  std::memcpy(to, from, done);
  for (; done + 64 <= bytes; done += 64)
    for (int i = 0; i < 4; ++i)
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done) + i));
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

// The caller takes chunks too, and waits only for those that were taken. So a helper that sleeps delays nothing.
class Copier {
 public:
  void copy(char* to, const char* from, size_t bytes, int threads) {
    const std::lock_guard lock(turn_);
    hire(threads - 1);
    to_ = to, from_ = from, bytes_ = bytes;
    const int64_t chunks = (bytes + kChunkBytes - 1) / kChunkBytes;
    chunks_ = chunks, unfinished_ = chunks;
    untaken_ = chunks;  // publishes the rest
    alarm_.notify_one();
    take_chunks();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  void hire(int helpers) try {
    for (; helpers_ < helpers; ++helpers_) std::thread([this] { help(); }).detach();
  } catch (const std::system_error&) {  // at the limit of threads, those that there are do the work
  }

  // Whether it took any. The copy cannot end, or its fields change, while a chunk that was taken is unfinished.
  bool take_chunks() {
    int64_t taken = 0;
    for (int64_t left; untaken_ > 0 && (left = untaken_--) > 0; ++taken) {
      const size_t first = (chunks_ - left) * kChunkBytes;
      stream_out(to_ + first, from_ + first, std::min(kChunkBytes, bytes_ - first));
    }
    if (taken) unfinished_ -= taken;
    return taken;
  }

  [[noreturn]] void help() {
    for (;;) {
      for (auto worked = Clock::now(); Clock::now() - worked < kAwake; std::this_thread::yield())
        if (take_chunks()) worked = Clock::now();
      {
        std::unique_lock lock(sleep_);
        alarm_.wait(lock);
      }
      if (untaken_ > 0) alarm_.notify_all();  // which spares the caller that time
    }
  }

  std::mutex turn_, sleep_;
  std::condition_variable alarm_;
  int helpers_ = 0;
  char* to_;
  const char* from_;
  size_t bytes_;
  int64_t chunks_;
  alignas(64) std::atomic<int64_t> untaken_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

}  // namespace

void copy_together(void* to, const void* from, size_t bytes, int threads) {
  static Copier& copier = *new Copier;  // never destroyed: its helpers last as long as the process
  if (bytes < kSharedBytes || threads < 2)
    std::memcpy(to, from, bytes);
  else
    copier.copy(static_cast<char*>(to), static_cast<const char*>(from), bytes, threads);
}

}  // namespace bnnrt
