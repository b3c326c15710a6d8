// Binary attention in one launch: queries times keys, what makes bits of those scores, and their product with the
// values. No score reaches memory.
//
// Mapping: a block takes one head of one sample for 64 queries, and a warp sixteen of those. The keys pass through
// shared memory, 128 at a time. Both products are of trits: a slice is 128 places of +1 and then those of -1, so one
// product counts the signs that agree, and another with the halves swapped those that differ. Key 32t + 2j + e is
// column 2t + e of block j, which leaves lane t with just the scores that make its word of the second product. Values
// are packed along their channels, and are transposed on their way in.
// Bound: the five or so instructions that each score takes. A softmax computes them all again for each of its passes.
#pragma once

#include "epilogue/line_softmax.cuh"
#include "kernels/bit_product.cuh"
#include "ptx/mma_sync.cuh"

// The three operands may lie in one tensor, each from a whole word on. `mask` is planar.
BNNRT_CONCEPT(AttentionShape, Its::queries, Its::keys, Its::values, Its::mask, Its::softmax, Its::reduce, Its::tiles,
              Its::chunks);

// The scores, the softmax if there is one, and the product with the values.
template <int Layers>
struct AttentionArguments : Batch {
  Buffers<2> layers[Layers];
};

// `Compared` is the layer that makes the bits: the softmax, or else the scores again.
template <BlockShape Block, AttentionShape Shape, BitProductLayer Scores, EpilogueLayer Compared, BitProductLayer Mix>
class Attention {
  static constexpr int kHeads = Scores::channels;
  static constexpr Size kQueries{Scores::height}, kKeys{Scores::width}, kTiles{Shape::tiles}, kChunks{Shape::chunks};
  static constexpr bool kStagesOnce = same(kChunks, 1);
  static constexpr int kGroups = ceil_div(Mix::depth, 32), kPlanes = Compared::bits.planes(),
                       kLast = 1 + Shape::softmax;
  static_assert(Block::threads == 128 && Scores::depth <= 128 && Mix::depth % 8 == 0);

  using Arguments = AttentionArguments<kLast + 1>;
  using Totals = LineTotals<Shape::reduce>;
  using Run = EightChannels[4];  // this lane's 32 keys of one row

  // Fragments are in the order of the lanes. A table's row has the head's entry eight times, so that the epilogue's
  // steps can take eight keys for eight channels.
  struct alignas(16) Shared {
    float scores_table[most(1, kTableRows<Scores>)][8], softmax_table[most(1, kTableRows<Compared>)][8];
    Trits keys[16][32], values[kGroups][4][32];
  };

 public:
  static __forceinline__ void run(const Arguments& arguments) {
    __shared__ Shared shared;
    release_next_kernel();
    Attention(arguments, shared).attend();
  }

 private:
  __forceinline__ Attention(const Arguments& arguments, Shared& shared)
      : arguments_(arguments),
        shared_(shared),
        image_(blockIdx.x / kTiles / kHeads),
        head_(blockIdx.x / kTiles % kHeads),
        query_(blockIdx.x % kTiles * 64 + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) {}

  __forceinline__ void attend() {
    spread_table<Scores>(shared_.scores_table, arguments_.layers[0].table);
    if constexpr (Shape::softmax) spread_table<Compared>(shared_.softmax_table, arguments_.layers[1].table);
    const u32 flips = spread_bit(arguments_.layers[kLast - 1].masks[head_ / 32], head_ % 32);
    await_previous_kernel();
    for (int half = 0; half < 2; ++half) set(queries_, half, read_head<Shape::queries>(0, query(half)));
    if constexpr (kStagesOnce) stage(0, true);

    Totals totals[2];
    if constexpr (Shape::softmax) {
      each_score([&](int half, float x) BNNRT_INLINE { totals[half].compare(x); });
      for (Totals& own : totals) own.share_largest();
      if constexpr (Totals::kSums) {
        each_score([&](int half, float x) BNNRT_INLINE { totals[half].add(x); });
        for (Totals& own : totals) own.share_sum();
      }
    }

    EightChannels sums[kGroups][2] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Run scores[2];
      u32 signs[2][kPlanes] = {}, attention[4];
      score(scores, signs, chunk, true);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (Shape::softmax) compare_shares(signs[half], scores[half], totals[half]);
        set(attention, half,
            as_trits<Compared::bits.encoding>(signs[half][0] ^ flips, signs[half][kPlanes - 1] ^ flips));
      }
#pragma unroll
      for (int block = 0; block < 4 * kGroups; ++block) {
        const float4 d = multiply(attention, shared_.values[block / 4][block % 4][threadIdx.x % 32]);
        for (int i = 0; i < 4; ++i) sums[block / 4][i / 2][block % 4 * 2 + i % 2] += (&d.x)[i];
      }
    }

    const Site sites[] = {{image_, 0, query(0)}, {image_, 0, query(1)}};
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      if (const int channel = 32 * group + threadIdx.x % 4 * 8; channel < Mix::depth)
        finish_eight<Mix>(arguments_.layers[kLast], sums[group], sites, {query_ < kQueries, query_ + 8 < kQueries},
                          (head_ * Mix::depth + channel) / 8);
  }

  int query(int half) const { return min(query_ + 8 * half, kQueries - 1); }
  static void set(u32 (&a)[4], int half, Trits word) { a[half] = word.plus, a[2 + half] = word.minus; }

  template <class Layer, int Rows>
  __forceinline__ void spread_table(float (&to)[Rows][8], const float* from) const {
    for (int i = threadIdx.x; i < 8 * kTableRows<Layer>; i += Block::threads)
      to[i / 8][i % 8] = from[i / 8 * Layer::columns + head_];
  }

  // This lane's word of a query or a key.
  template <Source kSource>
  __forceinline__ Trits read_head(int input, int token) const {
    const int at = threadIdx.x % 4 * 32;
    return read_trits<kSource.port, Scores::depth>(arguments_.layers[0].inputs[input], {image_, 0, token},
                                                   kSource.first + head_ * Scores::depth + at, Scores::depth - at);
  }

  // Values past the last key are zero, so its scores need no care but in a softmax.
  __forceinline__ void stage(int chunk, bool with_values) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, key = 128 * chunk + threadIdx.x;
    Trits keys[4], values[kGroups] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      keys[i] =
          read_head<Shape::keys>(1, min(128 * chunk + lane / 8 * 32 + 8 * warp + 2 * i + lane / 4 % 2, kKeys - 1));
#pragma unroll
    for (int group = 0; group < kGroups && with_values; ++group)
      values[group] = read_trits<Shape::values.port, Mix::depth>(
          arguments_.layers[kLast].inputs[1], {image_, 0, min(key, kKeys - 1)},
          Shape::values.first + head_ * Mix::depth + 32 * group, key < kKeys ? 32 : 0);
    if constexpr (!kStagesOnce) __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) shared_.keys[4 * warp + i][lane] = keys[i];
#pragma unroll
    for (int group = 0; group < kGroups && with_values; ++group)  // channel 8t + 2j + e is column 2t + e of block j
      shared_.values[group][lane % 8 / 2][lane / 8 * 8 + lane % 2 * 4 + warp] = {transposed(values[group].plus),
                                                                                 transposed(values[group].minus)};
    __syncthreads();
  }

  // The counts are added to the significand of 2^23, so their difference as floats needs no conversion.
  static __forceinline__ float4 multiply(const u32 (&a)[4], Trits b) {
    u32 agree[4], differ[4];
    for (int i = 0; i < 4; ++i) agree[i] = differ[i] = __float_as_uint(0x1p23f);
    mma_sync<Block::unit, Math::kBits>(agree, a, b.plus, b.minus);
    mma_sync<Block::unit, Math::kBits>(differ, a, b.minus, b.plus);
    float4 d;
    for (int i = 0; i < 4; ++i) (&d.x)[i] = __uint_as_float(agree[i]) - __uint_as_float(differ[i]);
    return d;
  }

  // One chunk's scores, through their layer's steps. Those take eight keys at a time, which spares registers.
  __forceinline__ void score(Run (&v)[2], u32 (&signs)[2][kPlanes], int chunk, bool with_values) {
    if constexpr (!kStagesOnce) stage(chunk, with_values);
    u32 own[2][Scores::bits.planes()] = {};
#pragma unroll
    for (int eight = 3; eight >= 0; --eight) {
      EightChannels scores[2][1];
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        const float4 d = multiply(queries_, shared_.keys[4 * eight + block][threadIdx.x % 32]);
        for (int i = 0; i < 4; ++i) scores[i / 2][0][2 * block + i % 2] = (&d.x)[i];
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto mask = [&](int, EightChannels& added) BNNRT_INLINE {
          if constexpr (Shape::mask.present()) read_mask(added, query(half), first_key(chunk) + 8 * eight);
          return uint4{};
        };
        uint4 halves[1];
        apply_steps<Scores, 8>(scores[half], halves, own[half], shared_.scores_table[0], mask);
        for (int i = 0; i < 8; ++i) v[half][eight][i] = scores[half][0][i];
      }
    }
    for (int i = 0; i < 2 * kPlanes && !Shape::softmax; ++i) signs[i % 2][i / 2] = own[i % 2][i / 2];
  }

  // For eight keys. Past the last, it reads others.
  __forceinline__ void read_mask(EightChannels& to, int query, int key) const {
    constexpr Port kMask = Shape::mask, kEight{kMask.encoding, 8};
    const Site first{image_, same(kMask.height, 1) ? 0 : query, 0};
    const char* line = arguments_.layers[0].shortcut + offset_of<kMask>(first, kMask.channels > 1 ? head_ : 0);
    if (kKeys % 8 == 0) {
      StoredEight<kEight> stored;
      stored.load(line, {0, 0, 0}, min(key, kKeys - 8));
      stored.read(to);
    } else {
      for (int i = 0; i < 8; ++i) to[i] = read_value<kEight>(line, {0, 0, 0}, min(key + i, kKeys - 1));
    }
  }

  static int first_key(int chunk) { return 128 * chunk + threadIdx.x % 4 * 32; }

  template <class Take>
  __forceinline__ void each_score(Take take) {
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Run v[2];
      u32 unused[2][kPlanes];
      score(v, unused, chunk, false);
#pragma unroll
      for (int i = 0; i < 64; ++i)
        if (is_multiple(kKeys, 128) || first_key(chunk) + i / 2 < kKeys) take(i % 2, v[i % 2][i / 16][i / 2 % 8]);
    }
  }

  __forceinline__ void compare_shares(u32 (&signs)[kPlanes], Run& v, const Totals& totals) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) v[i / 8][i % 8] = totals.share_of(v[i / 8][i % 8]);
    uint4 halves[4];
    apply_steps<Compared, 8>(v, halves, signs, shared_.softmax_table[0], [](int, auto&) { return uint4{}; });
  }

  const Arguments& arguments_;
  Shared& shared_;
  int image_, head_, query_;  // this lane's first row
  u32 queries_[4];
};
