// Memory for vectors.
#pragma once

#include <new>
#include <vector>

namespace bnnrt {

template <class T>
struct LineAligned {
  using value_type = T;
  static constexpr std::align_val_t kLine{64};

  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kLine)); }
  void deallocate(T* data, size_t) { operator delete(data, kLine); }
  bool operator==(LineAligned) const { return true; }
  bool operator!=(LineAligned) const { return false; }
};

template <class T>
using Buffer = std::vector<T, LineAligned<T>>;

// One task's working memory. A kernel may read or write a cache line past what was asked for.
template <class T>
class Scratch {
 public:
  T* take(size_t count) {
    count += 64 / sizeof(T);
    if (count > buffer_.size()) buffer_ = Buffer<T>(count);
    return buffer_.data();
  }

 private:
  Buffer<T> buffer_;
};

}  // namespace bnnrt
