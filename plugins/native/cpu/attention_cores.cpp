// The products of two packed activations, and the softmax between them. Scores are an image with a line for each query,
// a pixel of it for each key, and a channel for each head.
#include <utility>

#include "cpu/core.h"

namespace bnnrt {
namespace {

// From one word of each of a port's planes.
Trits trits_of(const Port& port, uint64_t first, uint64_t last, uint64_t present) {
  if (port.encoding == Encoding::kFlags) return {first & present, 0};
  return {(~first | last) & present, ~first & present};
}

uint64_t lowest(int count) { return count < 64 ? (uint64_t(1) << count) - 1 : ~uint64_t(0); }

// Up to 64 bits from bit `first` on, and perhaps others above them.
uint64_t bits_at(const uint32_t* words, int first, int count) {
  words += first / 32, first %= 32;
  uint64_t bits = words[0] >> first;
  for (int got = 32 - first; got < count; got += 32) bits |= uint64_t(*++words) << got;
  return bits;
}

// [pixel][head][word], along the channels.
void read_heads(const Port& port, const uint32_t* tensor, int pixels, int heads, Trits* to) {
  const int depth = port.channels / heads, last = port.depth() - port.words();
  for (int pixel = 0; pixel < pixels; ++pixel, tensor += port.depth())
    for (int head = 0; head < heads; ++head)
      for (int done = 0; done < depth; done += 64) {
        const int first = head * depth + done, count = std::min(64, depth - done);
        *to++ = trits_of(port, bits_at(tensor, first, count), bits_at(tensor + last, first, count), lowest(count));
      }
}

// Two squares of 32 bits side by side, by swapping ever smaller quarters.
void transpose(uint64_t (&rows)[32]) {
  uint64_t mask = 0x0000FFFF0000FFFF;
  for (int size = 16; size > 0; size /= 2, mask ^= mask << size)
    for (int first = 0; first < 32; first += 2 * size)
      for (int row = first; row < first + size; ++row) {
        const uint64_t swapped = (rows[row] >> size ^ rows[row + size]) & mask;
        rows[row] ^= swapped << size, rows[row + size] ^= swapped;
      }
}

// [channel][word], along a line's pixels.
void read_columns(const Port& port, const uint32_t* line, Trits* to) {
  const int words = ceil_div(port.width, 64), planes = port.planes();
  for (int word = 0; word < words; ++word)
    for (int first = 0; first < port.channels; first += 32) {
      const int count = std::min(64, port.width - 64 * word);
      uint64_t columns[2][32] = {};
      for (int plane = 0; plane < planes; ++plane) {
        const uint32_t* from = line + int64_t(64) * word * port.depth() + plane * port.words() + first / 32;
        for (int i = 0; i < count; ++i) columns[plane][i % 32] |= uint64_t(from[i * port.depth()]) << (i & 32);
        transpose(columns[plane]);
      }
      for (int c = 0; c < std::min(32, port.channels - first); ++c)
        to[int64_t(first + c) * words + word] = trits_of(port, columns[0][c], columns[planes - 1][c], lowest(count));
    }
}

const uint32_t* sample_of(const Tensor& tensor, const Port& port, int64_t image) {
  return static_cast<const uint32_t*>(tensor.data) + image * port.elements();
}

class AttentionCore : public CpuCore {
 public:
  explicit AttentionCore(const Kernels& kernels) : kernels_(kernels) {}

 protected:
  const Kernels& kernels_;
};

class ScoresCore final : public AttentionCore {
 public:
  using AttentionCore::AttentionCore;

  Cost cost(const Layer& layer) const override {
    return {2. * layer.channels * (1 + words(layer)), 8 * kWidestVector, false};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Port &queries = layer.inputs[0], &keys = layer.inputs[1];
    const int64_t heads = layer.groups, words = ScoresCore::words(layer);
    const Rows<float> sums = rows_in(workspace.floats, tile, heads);
    Trits *const left = workspace.left.take(heads * words), *const right =
                                                                workspace.right.take(keys.width * heads * words);
    for (int line = 0; line < tile.images * tile.height; ++line) {
      const int64_t image = tile.image + line / tile.height, query = tile.y + line % tile.height;
      if (std::exchange(workspace.image, image) != image)
        read_heads(keys, sample_of(inputs[1], keys, image), keys.width, heads, right);
      read_heads(queries, sample_of(inputs[0], queries, image) + query * queries.depth(), 1, heads, left);
      for (int head = 0; head < heads; ++head)
        kernels_.dot(left + head * words, {right + (tile.x * heads + head) * words, heads * words}, words, tile.width,
                     {sums[line * tile.width] + head, sums.stride});
    }
    return {sums};
  }

 private:
  static int words(const Layer& layer) { return ceil_div(layer.inputs[0].channels / layer.groups, 64); }
};

class MixCore final : public AttentionCore {
 public:
  using AttentionCore::AttentionCore;

  Cost cost(const Layer& layer) const override {
    return {ceil_div(layer.inputs[0].width, 64) * (300. + 3 * layer.channels), 4 * layer.channels, false};
  }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const Port &attention = layer.inputs[0], &values = layer.inputs[1];
    const int64_t heads = layer.groups, depth = layer.channels / heads, words = ceil_div(values.width, 64);
    const Rows<float> sums = rows_in(workspace.floats, tile, layer.channels);
    Trits *const left = workspace.left.take(heads * words), *const right = workspace.right.take(layer.channels * words);
    for (int row = 0; row < tile.pixels.count; ++row) {
      const int64_t image = tile.image + row / tile.width, query = tile.x + row % tile.width;
      if (std::exchange(workspace.image, image) != image)
        read_columns(values, sample_of(inputs[1], values, image), right);
      read_columns(attention, sample_of(inputs[0], attention, image) + query * attention.width * attention.depth(),
                   left);
      for (int head = 0; head < heads; ++head)
        kernels_.dot(left + head * words, {right + head * depth * words, words}, words, depth,
                     {sums[row] + head * depth, 1});
    }
    return {sums};
  }
};

class LineSoftmaxCore final : public AttentionCore {
 public:
  using AttentionCore::AttentionCore;

  Cost cost(const Layer& layer) const override { return {6. * layer.channels, 8 * kWidestVector, false, true}; }

  Sums compute(const Layer& layer, const Tensor* inputs, const Tile& tile, Workspace& workspace) const override {
    const int heads = layer.channels, width = layer.width;
    const Rows<float> rows = rows_in(workspace.floats, tile, heads), line{workspace.line.take(heads * width), heads};
    for (int first = 0; first < tile.pixels.count; first += width) {
      kernels_.read(layer.inputs[0], inputs->data, {tile.pixels.first + first, width}, line);
      for (int head = 0; head < heads; ++head) {
        float top = line[0][head];
        for (int x = 1; x < width; ++x) top = std::max(top, line[x][head]);
        for (int x = 0; x < width; ++x) line[x][head] -= top;
      }
      kernels_.exponentiate(line.data, heads * width);
      for (int head = 0; head < heads; ++head) {
        double total = 0;
        for (int x = 0; x < width; ++x) total += line[x][head];
        const float scale = layer.reduce == Reduce::kMax ? total / total : 1 / total;  // one NaN makes all NaN
        for (int x = 0; x < width; ++x) rows[first + x][head] = line[x][head] * scale;
      }
    }
    return {rows};
  }
};

}  // namespace

std::unique_ptr<CpuCore> scores_core(const Kernels& kernels) { return std::make_unique<ScoresCore>(kernels); }
std::unique_ptr<CpuCore> mix_core(const Kernels& kernels) { return std::make_unique<MixCore>(kernels); }
std::unique_ptr<CpuCore> line_softmax_core(const Kernels& kernels) {
  return std::make_unique<LineSoftmaxCore>(kernels);
}

}  // namespace bnnrt
