// Copies to and from pinned memory. One thread moves a fraction of what the GPU's link does, so several share a copy.
#pragma once

#include <cstddef>

namespace bnnrt {

// On at most `threads` threads, the caller's among them. Large copies take turns.
void copy_together(void* to, const void* from, size_t bytes, int threads);

}  // namespace bnnrt
