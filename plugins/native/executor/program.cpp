#include "executor/program.h"

#include <array>
#include <climits>

namespace bnnrt {
namespace {

constexpr int32_t kMagic = 0x54524E42;  // "BNRT"
constexpr size_t kHeaderWords = 3;      // magic, version, checksum

// zlib's CRC-32.
uint32_t checksum(const int32_t* words, size_t count) {
  static const auto table = [] {
    std::array<uint32_t, 256> remainders;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t r = byte;
      for (int i = 0; i < 8; ++i) r = r >> 1 ^ (r & 1 ? 0xEDB88320 : 0);
      remainders[byte] = r;
    }
    return remainders;
  }();
  uint32_t crc = ~0u;
  for (size_t i = 0; i < 4 * count; ++i)
    crc = crc >> 8 ^ table[(crc ^ reinterpret_cast<const uint8_t*>(words)[i]) & 255];
  return ~crc;
}

class Reader {
 public:
  Reader(const int32_t* next, const int32_t* end) : next_(next), end_(end) {}

  bool done() const { return next_ == end_; }

  int number(int least, int64_t most = INT_MAX) { return bounded(*take(1), least, most); }

  int64_t wide(int64_t least, int64_t most) {
    const int32_t* halves = take(2);
    return bounded(uint32_t(halves[0]) | uint64_t(uint32_t(halves[1])) << 32, least, most);
  }

  std::string_view bytes() {
    const size_t size = number(1);
    return {reinterpret_cast<const char*>(take(ceil_div(size, 4))), size};
  }

  template <class Read>
  auto list(int least, int most, Read read) {
    std::vector<decltype(read())> items;
    for (int count = number(least, most); count > 0; --count) items.push_back(read());
    return items;
  }

 private:
  static int64_t bounded(int64_t value, int64_t least, int64_t most) {
    require(value >= least && value <= most, "the program is damaged: a field is out of range");
    return value;
  }

  const int32_t* take(ptrdiff_t count) {
    require(count <= end_ - next_, "the program is truncated");
    return (next_ += count) - count;
  }

  const int32_t *next_, *end_;
};

TensorType read_type(Reader& in, bool may_be_uint8) {
  const auto element = Element(in.number(0));
  require(element == Element::kFloat32 || element == Element::kFloat16 || element == Element::kInt32 ||
              (element == Element::kUint8 && may_be_uint8),
          "the program is damaged: unknown element type");
  TensorType type{element, in.list(0, 7, [&]() -> int64_t { return in.number(1); })};
  require(product(type.shape) <= INT_MAX, "the program is damaged: a sample is too large");
  return type;
}

Pointer read_pointer(Reader& in, const Program& program) {
  const int64_t ends[] = {1, int64_t(program.inputs.size()), int64_t(program.outputs.size()),
                          4 * program.constant_words, program.workspace_per_sample};
  const int space = in.number(0, std::size(ends) - 1);
  return {Pointer::Space(space), in.wide(0, ends[space] - 1)};
}

Launch read_launch(Reader& in, const Program& program, int kernels) {
  return {in.number(0, kernels - 1),
          in.number(1),
          in.number(1),
          in.number(1, 1024),
          in.number(0, 1 << 20),
          in.wide(1, INT_MAX),
          in.number(1),
          in.number(1, 65535),
          in.number(0, 32),
          in.list(0, Launch::kMaxPointers, [&] { return read_pointer(in, program); })};
}

}  // namespace

Program::Program(std::vector<int32_t> words) : words_(std::move(words)) {
  require(words_.size() > kHeaderWords && words_[0] == kMagic, "attribute 'program' is not a bnnrt program");
  require(words_[1] >= 1 && words_[1] <= kVersion, "the program has format version ", words_[1],
          " and this library reads up to ", kVersion, ": upgrade bnnrt");
  require(uint32_t(words_[2]) == checksum(&words_[kHeaderWords], words_.size() - kHeaderWords),
          "the program is damaged or truncated: its checksum is wrong");

  Reader in(&words_[kHeaderWords], words_.data() + words_.size());
  inputs = in.list(1, INT_MAX, [&] { return read_type(in, words_[1] >= 2); });
  outputs = in.list(1, INT_MAX, [&] { return read_type(in, false); });
  constant_words = in.wide(1, int64_t(1) << 40);
  workspace_per_sample = in.wide(0, int64_t(1) << 40);
  max_batch = in.number(1);
  product({round_up(max_batch, 8), workspace_per_sample});
  targets = in.list(1, 64, [&] {
    Target target{in.number(1), in.list(1, INT_MAX, [&] { return in.bytes(); }), {}};
    target.launches = in.list(1, INT_MAX, [&] { return read_launch(in, *this, target.cubins.size()); });
    return target;
  });
  require(in.done(), "the program is damaged: it has words left over");
}

int Program::batch_of(const std::vector<TensorType>& given) const {
  require(given.size() == inputs.size() + 1, "the node has ", given.size(), " inputs, not ", inputs.size() + 1);
  require(given.back().element == Element::kInt32 && product(given.back().shape) == constant_words,
          "the weights are not the ", constant_words, " int32 words that the program was compiled with");
  require(!given[0].shape.empty(), "input 0 has no batch axis");
  const int64_t batch = given[0].shape[0];
  require(batch >= 0 && batch <= max_batch, "a batch of ", batch, " is past this model's limit of ", max_batch);
  for (size_t i = 0; i < inputs.size(); ++i)
    require_samples(given[i], i, batch, inputs[i].element, product(inputs[i].shape));
  return batch;
}

}  // namespace bnnrt
