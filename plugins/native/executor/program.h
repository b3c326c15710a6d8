// A compiled node's program: its signature, and for each GPU the code and the launches. docs/formats.md has the layout.
#pragma once

#include <string_view>

#include "executor/sizes.h"

namespace bnnrt {

// What one pointer among a kernel's arguments refers to.
struct Pointer {
  enum class Space { kNull, kInput, kOutput, kConstants, kWorkspace } space;
  Field position;  // which input or output; bytes into the constants; bytes a sample into the workspace
};

struct Launch {
  static constexpr int kMaxPointers = 72, kMaxSizes = 64;

  int kernel;
  Field min_batch, max_batch;  // it is left out of other batches
  int threads, shared_bytes;
  Field items;  // for each sample; grid.x = ceil(batch * items / items_per_block)
  Field items_per_block;
  int grid_y;
  int blocks_per_sm;  // the cap on a persistent grid, or 0
  std::vector<Pointer> pointers;
  std::vector<Field> sizes;  // of a general kernel

  bool takes(const Sizes& run) const { return run.batch >= run[min_batch] && run.batch <= run[max_batch]; }
};

// A condition on the inputs' sizes.
struct Check {
  Field holds;
  bool is_limit;  // if it holds, it holds at every smaller size
  std::string_view fault;
};

// A tensor, less its batch.
struct Sample {
  Element element;
  std::vector<Field> shape;

  TensorType at(const Sizes& run) const;  // with the batch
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
  // For these tensors: the inputs and then the constants. Throws unless they fit the program.
  Sizes sizes_of(const std::vector<TensorType>& given) const { return sizes_of(given, false); }
  // For the largest that a host may give, which need only be within the limits.
  Sizes bounds_of(const std::vector<TensorType>& largest) const { return sizes_of(largest, true); }
  // Where nothing else varies.
  Sizes sizes_of(int batch) const;
  // Samples count in eights here, which keeps every buffer aligned to 128 bytes.
  int64_t workspace_bytes(const Sizes& run) const {
    return product({round_up(run.batch, 8), run[workspace_per_sample]});
  }

  int cuda = 13;  // the major version that compiled it, which the driver must run
  std::vector<Expression> expressions;
  std::vector<Check> checks;
  std::vector<Sample> inputs, outputs;
  int64_t constant_words;
  Field workspace_per_sample, max_batch;
  std::vector<Target> targets;

 private:
  Sizes sizes_of(const std::vector<TensorType>& given, bool only_limits) const;

  std::vector<int32_t> words_;
};

}  // namespace bnnrt
