#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/simd/target.h"

namespace bnnrt {
namespace {
BNNRT_BEGIN_TARGET("avx2,fma")

constexpr int kLanes = 8, kFloatVectors = 2;

#include "cpu/simd/vectors.h"

Floats add_exact(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
unsigned at_least(Floats v, Floats threshold) { return _mm256_movemask_ps(_mm256_cmp_ps(v, threshold, _CMP_GE_OQ)); }

#include "cpu/simd/avx_blocks.h"
#include "cpu/simd/curves.h"
#include "cpu/simd/floats.h"
#include "cpu/simd/nibbles.h"
#include "cpu/simd/planes.h"
#include "cpu/simd/ports.h"
#include "cpu/simd/steps.h"

BNNRT_END_TARGET
}  // namespace

const Kernels kAvx2Kernels{"avx2", kFloatPanel, read, write,        multiply, multiply_depthwise, pool, arrange,
                           count,  combine,     dot,  exponentiate, finish};

}  // namespace bnnrt
#endif
