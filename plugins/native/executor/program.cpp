#include "executor/program.h"

#include <array>
#include <climits>

namespace bnnrt {
namespace {

constexpr int32_t kMagic = 0x54524E42;  // "BNRT"
constexpr size_t kHeaderWords = 3;      // magic, version, checksum
constexpr int64_t kMostBytes = int64_t(1) << 40;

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

  // A number within those bounds, or one of the expressions read so far. Its value is checked for each run.
  Field field(int least) { return checked(*take(1), least, INT_MAX); }
  Field wide_field(int64_t least, int64_t most) { return checked(wide(INT_MIN, INT64_MAX), least, most); }

  Expression expression() {
    const auto operation = Expression::Operation(number(0, int(Expression::Operation::kGcd)));
    const Expression read = operation == Expression::Operation::kAxis
                                ? Expression{operation, {wide(0, INT_MAX)}, {wide(Expression::kElements, 6)}}
                                : Expression{operation, wide_field(0, INT64_MAX), wide_field(0, INT64_MAX)};
    return ++expressions_, read;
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

  Field checked(int64_t code, int64_t least, int64_t most) const {
    return {code < 0 ? bounded(code, -expressions_, -1) : bounded(code, least, most)};
  }

  const int32_t* take(ptrdiff_t count) {
    require(count <= end_ - next_, "the program is truncated");
    return (next_ += count) - count;
  }

  const int32_t *next_, *end_;
  int64_t expressions_ = 0;
};

Sample read_type(Reader& in, bool may_be_uint8) {
  const auto element = Element(in.number(0));
  require(element == Element::kFloat32 || element == Element::kFloat16 || element == Element::kInt32 ||
              (element == Element::kUint8 && may_be_uint8),
          "the program is damaged: unknown element type");
  const Sample type{element, in.list(0, 7, [&] { return in.field(1); })};
  int64_t elements = 1;
  for (Field size : type.shape)
    require((elements *= size.varies() ? 1 : size.code) <= INT_MAX, "the program is damaged: a sample is too large");
  return type;
}

Pointer read_pointer(Reader& in, const Program& program) {
  const Field workspace = program.workspace_per_sample;
  const int64_t ends[] = {1, int64_t(program.inputs.size()), int64_t(program.outputs.size()),
                          4 * program.constant_words, workspace.varies() ? kMostBytes : workspace.code};
  const auto space = Pointer::Space(in.number(0, std::size(ends) - 1));
  const int64_t last = ends[int(space)] - 1;
  return {space, space == Pointer::Space::kWorkspace ? in.wide_field(0, last) : Field{in.wide(0, last)}};
}

Launch read_launch(Reader& in, const Program& program, int kernels) {
  return {in.number(0, kernels - 1),
          in.field(1),
          in.field(1),
          in.number(1, 1024),
          in.number(0, 1 << 20),
          in.wide_field(1, INT_MAX),
          in.field(1),
          in.number(1, 65535),
          in.number(0, 32),
          in.list(0, Launch::kMaxPointers, [&] { return read_pointer(in, program); }),
          program.words()[1] >= 2 ? in.list(0, Launch::kMaxSizes, [&] { return in.field(0); }) : std::vector<Field>()};
}

}  // namespace

Program::Program(std::vector<int32_t> words) : words_(std::move(words)) {
  require(words_.size() > kHeaderWords && words_[0] == kMagic, "attribute 'program' is not a bnnrt program");
  require(words_[1] >= 1 && words_[1] <= kVersion, "the program has format version ", words_[1],
          " and this library reads up to ", kVersion, ": upgrade bnnrt");
  require(uint32_t(words_[2]) == checksum(&words_[kHeaderWords], words_.size() - kHeaderWords),
          "the program is damaged or truncated: its checksum is wrong");

  Reader in(&words_[kHeaderWords], words_.data() + words_.size());
  if (words_[1] >= 2) {
    cuda = in.number(12);
    expressions = in.list(0, INT_MAX, [&] { return in.expression(); });
    checks = in.list(0, INT_MAX, [&] { return Check{in.field(1), in.number(0, 1) != 0, in.bytes()}; });
  }
  inputs = in.list(1, INT_MAX, [&] { return read_type(in, words_[1] >= 2); });
  outputs = in.list(1, INT_MAX, [&] { return read_type(in, false); });
  for (const auto& [operation, input, _] : expressions)
    require(operation != Expression::Operation::kAxis || size_t(input.code) < inputs.size(),
            "the program is damaged: a size is that of no input");
  constant_words = in.wide(1, kMostBytes);
  workspace_per_sample = in.wide_field(0, kMostBytes);
  max_batch = in.field(1);
  if (expressions.empty()) workspace_bytes(Sizes(max_batch.code));
  targets = in.list(1, 64, [&] {
    Target target{in.number(1), in.list(1, INT_MAX, [&] { return in.bytes(); }), {}};
    target.launches = in.list(1, INT_MAX, [&] { return read_launch(in, *this, target.cubins.size()); });
    return target;
  });
  require(in.done(), "the program is damaged: it has words left over");
}

TensorType Sample::at(const Sizes& run) const {
  TensorType type{element, {run.batch}};
  for (Field size : shape) type.shape.push_back(run.within(size, 1, INT_MAX));
  return type;
}

Sizes Program::sizes_of(int batch) const {
  require(expressions.empty(), "the model's sizes vary, so a run needs its inputs' shapes");
  require(batch >= 0 && batch <= max_batch.code, "a batch of ", batch, " is past this model's limit of ",
          max_batch.code);
  return Sizes(batch);
}

Sizes Program::sizes_of(const std::vector<TensorType>& given, bool only_limits) const {
  require(given.size() == inputs.size() + 1, "the node has ", given.size(), " inputs, not ", inputs.size() + 1);
  require(given.back().element == Element::kInt32 && product(given.back().shape) == constant_words,
          "the weights are not the ", constant_words, " int32 words that the program was compiled with");
  require(!given[0].shape.empty(), "input 0 has no batch axis");
  const int64_t batch = given[0].shape[0];
  const Sizes run(batch, expressions, given);
  for (const Check& check : checks) require(run[check.holds] || (only_limits && !check.is_limit), check.fault);
  const int64_t most = run.within(max_batch, 0, INT_MAX);
  require(batch >= 0 && batch <= most, "a batch of ", batch, " is past this model's limit of ", most,
          expressions.empty() ? "" : " at this size");
  for (size_t i = 0; i < inputs.size(); ++i)
    require_samples(given[i], i, batch, inputs[i].element, product(inputs[i].at(run).shape, 1));
  run.within(workspace_per_sample, 0, kMostBytes);
  return run;
}

}  // namespace bnnrt
