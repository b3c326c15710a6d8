// The transposition that AVX2 and AVX-512 share.
#pragma once

constexpr int kBlock = 8;

// The loads exchange the halves of the rows, which leaves two rounds of shuffles within halves.
inline void transpose_block(Rows<const float> from, Rows<float> to) {
  BNNRT_UNROLL
  for (int half = 0; half < 8; half += 4) {
    __m256 r[4];
    BNNRT_UNROLL
    for (int i = 0; i < 4; ++i) r[i] = _mm256_loadu2_m128(from[i + 4] + half, from[i] + half);
    const __m256 low01 = _mm256_unpacklo_ps(r[0], r[1]), high01 = _mm256_unpackhi_ps(r[0], r[1]);
    const __m256 low23 = _mm256_unpacklo_ps(r[2], r[3]), high23 = _mm256_unpackhi_ps(r[2], r[3]);
    store(to[half], _mm256_shuffle_ps(low01, low23, 0x44));
    store(to[half + 1], _mm256_shuffle_ps(low01, low23, 0xEE));
    store(to[half + 2], _mm256_shuffle_ps(high01, high23, 0x44));
    store(to[half + 3], _mm256_shuffle_ps(high01, high23, 0xEE));
  }
}
