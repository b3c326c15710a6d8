// Layers of one size in one launch, whose bits and residual stream stay in shared memory.
//
// Mapping: a crew of Tile::teams rolls down its segment of the batch (see rolling.cuh), Tile::band rows at a turn. In
// a turn each layer takes one band, Layer::lag rows behind the first layer's, so that all its windows are ready. The
// teams share a band in tasks, and meet at a barrier before the next layer. The crews of a block share only the
// constants, and drift apart, so that one's epilogues fill the other's waits.
// Bound: shared memory's bandwidth for the rings and tables, and the latency between a task's products and epilogue.
#pragma once

#include "epilogue/rolling_task.cuh"
#include "ptx/copy.cuh"

template <BlockShape Block, RollingTile Tile, RollingLayer... Layers>
class RollingBlock {
  using Rows = PaddedRows<Tile>;
  static constexpr int kCrewThreads = 128 * Tile::teams, kConstantBytes = (sizeof(RollingConstants<Layers>) + ...);
  static constexpr int kRingsEnd = kConstantBytes + Tile::crews * Tile::crew_bytes;
  static_assert(kRingsEnd + sizeof(BlockCopy) <= Block::shared_bytes);

 public:
  static __forceinline__ void run(const FusedArguments<sizeof...(Layers)>& arguments) {
    extern __shared__ __align__(128) char memory[];
    const auto each_layer = [&](auto body) BNNRT_INLINE {
      char* next = memory;
      int index = 0;
      ((body(Arguments<1>{arguments, arguments.layers[index++]}, *reinterpret_cast<RollingConstants<Layers>*>(next)),
        next += sizeof(RollingConstants<Layers>)),
       ...);
    };
    release_next_kernel();
    BlockCopy& copy = *reinterpret_cast<BlockCopy*>(memory + kRingsEnd);
    copy.start(memory, arguments.layers[0].filters, kConstantBytes);  // of all the layers
    __syncthreads();
    copy.wait();

    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), crew = warp / (4 * Tile::teams);
    const Segment<Tile> segment(arguments.batch, crew * gridDim.x + blockIdx.x, Tile::crews * gridDim.x);
    if (segment.begin == segment.end) return;
    const int first = segment.first(Tile::lag);
    Turn turn{memory + kConstantBytes + crew * Tile::crew_bytes, segment, first - Tile::lag, first, crew, warp};
    await_previous_kernel();
#pragma unroll 1
    for (; turn.row - Tile::lag < segment.end; turn.row += Tile::band)
      each_layer([&](const auto& own, const auto& constants) BNNRT_INLINE { take_band(own, constants, turn); });
  }

 private:
  struct Turn {
    char* rings;
    Segment<Tile> segment;
    int origin;  // the row at place 0 of each ring
    int row;     // the first of the first layer's band
    int crew, warp;

    void meet() const { sync_threads<kCrewThreads>(crew); }
  };

  template <class Layer>
  static __forceinline__ void take_band(const Arguments<1>& arguments, const RollingConstants<Layer>& constants,
                                        const Turn& turn) {
    using Task = RollingTask<Block, Tile, Layer>;
    constexpr int kAcross = ceil_div(Layer::channels, Layer::task_columns), kHalo = Tile::lag - Layer::lag;
    static_assert(Tile::band % Task::kRows == 0 && Layer::lag % (Task::kRows / 4) == 0);
    const int band = turn.row - Layer::lag;
    if constexpr (!Layer::input_ring.present()) request<Layer::input>(arguments, arguments.inputs[0], band);
    if constexpr (Layer::shortcut.port.present() && !Layer::shortcut_ring.present())
      request<Layer::shortcut.port>(arguments, arguments.shortcut, band);
#pragma unroll 1
    for (u32 index = turn.warp / 4 % Tile::teams; index < Tile::band / Task::kRows * kAcross; index += Tile::teams) {
      const int first = band + index / kAcross * Task::kRows, row = first + turn.warp % 4 * (Task::kRows / 4);
      if (first + Task::kRows > turn.segment.first(kHalo) && first < turn.segment.last(kHalo))
        Task(arguments, constants, turn.rings, turn.segment, row, row - turn.origin)
            .run(index % kAcross * Layer::task_columns);
    }
    turn.meet();
    if constexpr (Layer::pooled_values.present()) store_pooled<Layer>(arguments, turn, band), turn.meet();
  }

  // Asks the L2 cache for about the part of a tensor that the next band reads.
  template <Port kPort>
  static __forceinline__ void request(const Batch& arguments, const char* tensor, int band) {
    constexpr int kPlanes = kPort.channels_last ? 1 : kPort.channels, kPlaneBytes = kPort.bytes() / kPlanes;
    constexpr int kRowBytes = ceil_div(kPlaneBytes, Tile::height * Tile::width);
    constexpr int kLines = ceil_div(Tile::band * kRowBytes, 128);
    const auto [image, y, x] = Rows::site_of(band + Tile::band + Rows::kPitch);
    for (u32 i = threadIdx.x % kCrewThreads; i < kPlanes * kLines; i += kCrewThreads) {
      const u32 byte = (max(y, 0) * Tile::width + max(x, 0)) * kRowBytes + i % kLines * 128;
      if (const u32 own = image + byte / kPlaneBytes; own < arguments.batch)
        prefetch_to_l2(tensor + own * kPort.bytes() + i / kLines * kPlaneBytes + byte % kPlaneBytes);
    }
  }

  // The 2x2 windows that end in the band, just as a reader would have pooled the stored values.
  template <class Layer>
  static __forceinline__ void store_pooled(const Arguments<1>& arguments, const Turn& turn, int band) {
    constexpr Port kPooled = Layer::pooled_values;
    constexpr u32 kEach = ceil_div(Layer::channels, 8), kPlaces = Layer::values_ring.rows;
    const int first = Rows::windows_before(max(band, turn.segment.begin));
    const int count = Rows::windows_before(min(band + Tile::band, turn.segment.end)) - first;
#pragma unroll 1
    for (int item = threadIdx.x % kCrewThreads; item < count * int(kEach); item += kCrewThreads) {
      const u32 window = first + item / kEach, line = window / kPooled.width, channel = item % kEach * 8;
      const Site site{int(line / kPooled.height), int(line % kPooled.height), int(window % kPooled.width)};
      const u32 corner = Rows::row_of({site.image, 2 * site.y, 2 * site.x}) - turn.origin;
      EightChannels pooled, seen;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 place = (corner + i / 2 * Rows::kPitch + i % 2) % kPlaces;
        FloatRing<Layer::values_ring, Layer::values>(turn.rings, place, channel).read(i ? seen : pooled, 0);
        for (int c = 0; c < 8 * (i > 0); ++c)
          pooled[c] = Layer::pooled_by == Reduce::kMax ? larger(pooled[c], seen[c]) : pooled[c] + seen[c];
      }
      if constexpr (Layer::pooled_by != Reduce::kMax)
        for (float& value : pooled) value /= 4;
      write_eight<kPooled>(arguments.values, site, channel, pooled, as_halves(pooled));
    }
  }
};
