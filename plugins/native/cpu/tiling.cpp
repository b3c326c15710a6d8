#include "cpu/tiling.h"

namespace bnnrt {
namespace {

constexpr int64_t kTileBytes = 32 << 10;  // about an L1 cache
constexpr int64_t kMostPixels = 256, kPixelsForPanels = 24;
constexpr int64_t kMostTasks = 256;
constexpr double kTaskCycles = 3000;  // to hand one to a thread, and to make its scratch memory

}  // namespace

int64_t tasks_for(double cycles) {
  int64_t tasks = 1;
  while (tasks < kMostTasks && 4 * tasks * tasks * kTaskCycles <= cycles) tasks *= 2;
  return tasks;
}

Tiling::Tiling(const Layer& layer, int64_t batch, Cost cost) : channels_(layer.channels) {
  const int64_t image = int64_t(layer.height) * layer.width, total = batch * image;
  const int64_t units = ceil_div(channels_, kColumnUnit), least = cost.has_panels ? kPixelsForPanels : 1;
  tasks_ = tasks_for(cost.cycles * total);
  columns_ = {units, cost.has_panels ? std::min(units, ceil_div(tasks_ * least, total)) : 1};
  const int64_t share = ceil_div(total * columns_.parts, tasks_);
  const int64_t wanted = std::clamp(std::min(kTileBytes / cost.bytes, share), least, kMostPixels);
  // The nearest count, so a tile may be half as large again as was wanted.
  const auto cut = [&](int64_t length, int64_t each) {
    return Cut{length, std::clamp<int64_t>((length * each + wanted / 2) / wanted, 1, length)};
  };
  images_ = cut(batch, image);
  lines_ = cut(layer.height, layer.width);
  pixels_ = cost.whole_lines ? Cut{layer.width, 1} : cut(layer.width, 1);
  if (pixels_.parts > 1) lines_.parts = lines_.length;
  if (lines_.parts > 1 || pixels_.parts > 1) images_.parts = batch;
}

Tile Tiling::operator[](int64_t index) const {
  const int64_t x = index % pixels_.parts, y = (index /= pixels_.parts) % lines_.parts;
  const int64_t image = (index /= lines_.parts) % images_.parts, part = index / images_.parts;
  const auto column = [&](int64_t part) {
    return int(std::min<int64_t>(kColumnUnit * columns_.start(part), channels_));
  };
  Tile tile{images_.start(image),
            int(lines_.start(y)),
            int(pixels_.start(x)),
            images_.size(image),
            lines_.size(y),
            pixels_.size(x),
            {},
            {column(part), column(part + 1)}};
  tile.pixels = {(tile.image * lines_.length + tile.y) * pixels_.length + tile.x,
                 tile.images * tile.height * tile.width};
  return tile;
}

}  // namespace bnnrt
