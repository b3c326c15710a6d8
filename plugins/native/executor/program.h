// A compiled node's program: its signature, and for each GPU the code and the launches. docs/formats.md has the layout.
#pragma once

#include <string_view>

#include "tensor.h"

namespace bnnrt {

// What one pointer among a kernel's arguments refers to.
struct Pointer {
  enum class Space { kNull, kInput, kOutput, kConstants, kWorkspace } space;
  int64_t position;  // which input or output; bytes into the constants; bytes a sample into the workspace
};

struct Launch {
  static constexpr int kMaxPointers = 72;

  int kernel;
  int min_batch, max_batch;  // it is left out of other batches
  int threads, shared_bytes;
  int64_t items;  // for each sample; grid.x = ceil(batch * items / items_per_block)
  int items_per_block;
  int grid_y;
  int blocks_per_sm;  // the cap on a persistent grid, or 0
  std::vector<Pointer> pointers;
};

struct Target {
  int sm;
  std::vector<std::string_view> cubins;
  std::vector<Launch> launches;
};

class Program {
 public:
  static constexpr int kVersion = 2;  // the newest

  // Throws unless the words are a whole program of a version that this library knows.
  explicit Program(std::vector<int32_t> words);
  Program(const Program&) = delete;

  const std::vector<int32_t>& words() const { return words_; }
  // Samples count in eights here, which keeps every buffer aligned to 128 bytes.
  int64_t workspace_bytes(int64_t batch) const { return round_up(batch, 8) * workspace_per_sample; }
  // The batch of these tensors: the inputs and then the constants. Throws unless they fit the program.
  int batch_of(const std::vector<TensorType>& given) const;

  std::vector<TensorType> inputs, outputs;  // shapes lack the batch
  int64_t constant_words, workspace_per_sample;
  int max_batch;
  std::vector<Target> targets;

 private:
  std::vector<int32_t> words_;
};

}  // namespace bnnrt
