#include "cpu/kernels.h"

#include <cstdlib>
#include <string_view>
#include <utility>

namespace bnnrt {

const Kernels& cpu_kernels() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vpopcntdq");
  const char* wanted = std::getenv("BNNRT_CPU");
  for (auto [kernels, runs] : {std::pair(&kAvx512Kernels, avx512), {&kAvx2Kernels, avx2}, {&kPortableKernels, true}})
    if (runs && (!wanted || !*wanted || std::string_view(wanted) == kernels->name)) return *kernels;
  fail("BNNRT_CPU=", wanted, " is not one of avx512, avx2 and portable that this CPU runs");
}

}  // namespace bnnrt
