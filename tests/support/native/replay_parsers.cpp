// Gives the parsers one case for each line of standard input, and prints whether they took it. Whatever they take is
// then used, in buffers of just the promised size. tests/hosts/test_fuzz.py writes the cases and builds this with
// sanitizers.
#include <iostream>
#include <list>
#include <map>
#include <sstream>

#include "cpu/cpu_layer.h"
#include "executor/program.h"

using namespace bnnrt;

namespace {

constexpr int64_t kMaxWork = 1 << 22;

std::vector<int64_t> numbers(std::istream& in) {
  size_t count = 0;
  in >> count;
  std::vector<int64_t> all(count);
  for (int64_t& number : all) in >> number;
  return all;
}

void try_program(std::istream& in) {
  const std::vector<int64_t> words = numbers(in);
  const Program program({words.begin(), words.end()});
  std::vector<TensorType> given;
  for (const Sample& input : program.inputs)
    given.push_back(program.expressions.empty() ? input.at(Sizes(program.max_batch.code))
                                                : TensorType{input.element, numbers(in)});
  given.push_back({Element::kInt32, {program.constant_words}});
  const Sizes run = program.sizes_of(given);
  if (program.workspace_bytes(run) < 0) std::abort();
  for (const Sample& output : program.outputs) product(output.at(run).shape);
  for (const Target& target : program.targets)
    for (const Launch& launch : target.launches) {
      std::string(target.cubins.at(launch.kernel));
      if (!launch.takes(run)) continue;
      for (Field size : launch.sizes) run.within(size, 0, INT32_MAX);
      for (const Pointer& pointer : launch.pointers) run.within(pointer.position, 0, INT64_MAX);
    }
}

void try_layer(const std::string& op, std::istream& in) {
  std::map<std::string, std::vector<int64_t>> attributes;
  for (std::string name; in >> name;) attributes[name] = numbers(in);
  const Layer parsed(op, [&](const char* name) { return attributes[name]; });
  std::vector<Tensor> shapes;
  for (Port port : parsed.operands()) {
    const std::vector<int64_t>& sizes = attributes["sizes"];  // no attribute: a height and a width for each operand
    const auto given = [&](size_t index) { return index < sizes.size() ? sizes[index] : 1; };
    std::vector<int64_t> shape{1, given(2 * shapes.size()), given(2 * shapes.size() + 1)};
    shape.insert(port.channels_last ? shape.end() : shape.begin() + 1, port.depth());
    shapes.push_back({{port.element(), shape}, nullptr});
  }
  const Layer layer = parsed.varies ? parsed.sized(shapes) : parsed;

  std::list<std::vector<char>> memory;
  const auto tensor = [&](Element element, std::vector<int64_t> shape) {
    require(product(shape) < kMaxWork, "too large to try");
    return Tensor{{element, shape}, memory.emplace_back(product(shape) * element_bytes(element), 0x35).data()};
  };
  const int64_t taps = layer.window.taps() + layer.pool.taps() + (layer.shortcut ? layer.shortcut->window.taps() : 0);
  require(product({layer.height, layer.width, taps, layer.filters() + layer.inputs[0].channels}) < kMaxWork,
          "too large to try");
  std::vector<Tensor> constants, operands;
  std::vector<void*> results;
  if (layer.has_weights())
    constants.push_back(
        tensor(Element::kInt32, {layer.filters(), layer.window.y.size, layer.window.x.size,
                                 layer.coding.planes() * ceil_div(layer.inputs[0].channels / layer.groups, 32)}));
  if (layer.has_zero_points)
    constants.push_back(
        tensor(Element::kFloat32, {layer.core == Core::kBinary ? 1 + layer.filters() : layer.inputs[0].channels}));
  if (layer.table_rows()) constants.push_back(tensor(Element::kFloat32, {layer.table_rows(), layer.channels}));
  for (const Port& port : layer.operands()) operands.push_back(tensor(port.element(), {port.elements()}));
  for (const TensorType& type : layer.results(1)) results.push_back(tensor(type.element, type.shape).data);
  CpuLayer(parsed, constants).run(layer, operands, results, 1, [](size_t count, const auto& body) {
    for (size_t i = 0; i < count; ++i) body(i);
  });
}

}  // namespace

int main() {
  for (std::string line, kind; std::getline(std::cin, line);) {
    std::istringstream in(line);
    in >> kind;
    try {
      kind == "program" ? try_program(in) : try_layer(kind, in);
      std::cout << "taken" << std::endl;
    } catch (const std::runtime_error& error) {
      std::cout << error.what() << std::endl;
    }
  }
}
