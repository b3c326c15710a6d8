#include "cpu/kernels.h"

#include <cstdlib>
#include <string_view>
#include <utility>

namespace bnnrt {

const Kernels& cpu_kernels() {
  using Set = std::pair<const Kernels*, bool>;  // and whether this CPU runs it
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vpopcntdq");
  const Set sets[] = {{&kAvx512Kernels, avx512}, {&kAvx2Kernels, avx2}, {&kPortableKernels, true}};
  const char* names = "one of avx512, avx2 and portable that this CPU runs";
#elif defined(__AARCH64EL__)
  const Set sets[] = {{&kNeonKernels, true}};
  const char* names = "neon, which alone this CPU runs";
#else
#error "The CPU must be x86-64, or little-endian aarch64"
#endif
  const char* wanted = std::getenv("BNNRT_CPU");
  for (auto [kernels, runs] : sets)
    if (runs && (!wanted || !*wanted || std::string_view(wanted) == kernels->name)) return *kernels;
  fail("BNNRT_CPU=", wanted, " is not ", names);
}

}  // namespace bnnrt
