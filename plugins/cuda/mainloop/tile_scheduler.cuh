// How the teams of a persistent grid share the tiles of rows.
//
// Tiles kPeriod apart cover the same pixels of images that are Raster::image_stride apart. A team that walks such a run
// of tiles keeps its addresses, padding flags and border offsets in registers, and does no index arithmetic but to move
// to the next image. Teams that work side by side take neighbouring pixels of the same images, so the lines they share
// meet in the L2 cache.
#pragma once

#include "mainloop/rows.cuh"

template <class Layer>
class TileScheduler {
  static constexpr int kRows = 64;
  static constexpr Size kPeriod = Layer::raster.period;

 public:
  struct Run {
    u32 first_row;
    int tiles;
  };

  // Aims at no more than `wanted` runs of even length.
  TileScheduler(int batch, u32 wanted) : tiles_((u32(batch) * Layer::raster.rows + kRows - 1) / kRows) {
    const u32 rounds = (tiles_ + kPeriod - 1) / kPeriod, segments = max(1u, wanted / kPeriod);
    length_ = (rounds + segments - 1) / segments;
  }

  // Runs past the last have no tiles.
  Run run(u32 index) const {
    const u32 first = index / kPeriod * length_ * kPeriod + index % kPeriod;
    return {first * kRows, first < tiles_ ? int(min(length_, (tiles_ - first + kPeriod - 1) / kPeriod)) : 0};
  }

 private:
  u32 tiles_, length_;
};
