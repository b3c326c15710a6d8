// Layers of one size in one launch, whose residual stream stays in registers and whose bits stay in shared memory.
//
// Mapping: a crew of Tile::teams rolls down its segment of the batch (see rolling.cuh), and in a turn each layer takes
// one band. Tile::across teams share each row's channels, and so do the blocks of a cluster, each of which then keeps
// only its own channels' filters, and writes its bits to them all. The crews of a block share only the constants, and
// drift apart, so that one's epilogues fill the other's waits.
// Bound: the epilogue's instructions where K is shallow, and where it is deep, shared memory's bandwidth.
#pragma once

#include "epilogue/rolling_task.cuh"

template <BlockShape Block, RollingTile Tile, RollingLayer... Layers>
class RollingBlock {
  using Rows = BatchRows<Tile>;
  static constexpr int kCrewThreads = 128 * Tile::teams;
  static constexpr int kConstantBytes = (sizeof(RollingConstants<Tile, Layers>) + ...);
  static constexpr int kCrewsEnd = kConstantBytes + Tile::crews * Tile::crew_bytes;
  static_assert(kCrewsEnd + sizeof(BlockCopy) <= Block::shared_bytes && (Block::cluster == 1 || Tile::crews == 1));

  template <int Index, class Values>
  struct Made {
    Values values;
  };
  struct Streams : Made<Layers::index, typename RollingTask<Block, Tile, Layers>::Values>... {};

  template <int Index, class Values>
  static __forceinline__ Values& made_by(Made<Index, Values>& made) {
    return made.values;
  }

 public:
  static __forceinline__ void run(const FusedArguments<sizeof...(Layers)>& arguments) {
    extern __shared__ __align__(128) char memory[];
    const auto each_layer = [&](auto body) BNNRT_INLINE {
      char* next = memory;
      ((body(Layers{}, Arguments<1>{arguments, arguments.layers[Layers::index]}, *reinterpret_cast<RollingConstants<Tile, Layers>*>(next)),
        next += sizeof(RollingConstants<Tile, Layers>)),
       ...);
    };
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), team = warp / 4 % Tile::teams;
    const int crew = Tile::crews > 1 ? warp / 4 / Tile::teams : 0;
    const Segment<Tile> segment(arguments.batch, crew * gridDim.x + blockIdx.x, Tile::crews * gridDim.x);
    Turn<Tile> turn{memory + kConstantBytes + crew * Tile::crew_bytes, segment, segment.first, crew, team % Tile::across,
                    u32(team / Tile::across * 4 + warp % 4) * Strip<Tile>::kRows, threadIdx.x % kCrewThreads, team};

    release_next_kernel();
    BlockCopy& copy = *reinterpret_cast<BlockCopy*>(memory + kCrewsEnd);
    copy.start(memory, arguments.layers[0].filters + blockIdx.y * kConstantBytes, kConstantBytes);  // of all the layers
    (fill_with_padding<Layers::input_ring>(turn.memory, turn.thread, kCrewThreads), ...);
    meet_everyone();
    await_previous_kernel();
    if (segment.begin < segment.end)
      each_layer([&](auto layer, const auto& own, const auto&) BNNRT_INLINE { stage<decltype(layer)>(own, turn, turn.band); });
    copy.wait();
    if (segment.begin == segment.end) return;

#pragma unroll 1
    for (; turn.band - Tile::lag < segment.end; turn.band += Tile::band) {
      pin(turn.thread), pin(turn.home);  // or all that each layer derives from them would be kept from turn to turn
      await_copies_soon();
      (complete_staging<Layers>(turn), ...);
      turn.meet();
      if constexpr (Block::cluster > 1) keep_pace_in_cluster();  // nothing of the turn before is still being read
      Streams streams;
      Strip<Tile> strip(turn.band, turn.home);
      const auto stage_next = [&](int index) BNNRT_INLINE {
        if (const int next = turn.band + Tile::band; next - Tile::lag < segment.end)
          ((Layers::index == index ? stage<Layers>({arguments, arguments.layers[index]}, turn, next) : void()), ...);
      };
      each_layer([&](auto layer, const auto& own, const auto& constants) BNNRT_INLINE {
        take_band<decltype(layer)>(own, constants, turn, strip, streams, [&]() BNNRT_INLINE { stage_next(layer.index - 1); });
      });
      stage_next(sizeof...(Layers) - 1);
    }
  }

 private:
  static __forceinline__ void meet_everyone() {
    if constexpr (Block::cluster > 1)
      sync_cluster();
    else
      __syncthreads();
  }

  template <class Layer>
  static __forceinline__ void take_band(const Arguments<1>& arguments, const auto& constants, const Turn<Tile>& turn,
                                        Strip<Tile>& strip, Streams& streams, auto meanwhile) {
    strip.follow(Layer::lag);
    const RollingTask<Block, Tile, Layer> task(arguments, constants, turn, strip);
    auto& values = made_by<Layer::index>(streams);
    if constexpr (Layer::shortcut_from >= 0)
      task.run(values, meanwhile, made_by<Layer::shortcut_from>(streams));
    else
      task.run(values, meanwhile);
    if constexpr (Block::cluster > 1 && Layer::bits_ring.present())
      sync_cluster();
    else if constexpr (Layer::meets)
      turn.meet();
    else
      __syncwarp();
    if constexpr (Layer::pooled_values.present()) StreamPool<Block, Tile, Layer>::run(arguments.values, values, turn, strip);
  }

  // Starts on what a layer will read from global memory in the turn that begins at `band`.
  template <class Layer>
  static __forceinline__ void stage(const Arguments<1>& arguments, const Turn<Tile>& turn, int band) {
    if constexpr (Layer::input_ring.staged) StagedRows<Tile, Layer>::request(arguments, turn, band - Layer::lag);
    if constexpr (!Layer::input_ring.present()) request<Layer::input>(arguments, turn, arguments.inputs[0], band - Layer::lag + (Layer::window.area() > 1) * Rows::kWidth);
    if constexpr (Layer::shortcut.port.present() && Layer::shortcut_from < 0)
      request<Layer::shortcut.port>(arguments, turn, arguments.shortcut, band - Layer::lag);
  }

  template <class Layer>
  static __forceinline__ void complete_staging(const Turn<Tile>& turn) {
    if constexpr (Layer::input_ring.staged) StagedRows<Tile, Layer>::complete(turn);
  }

  // Asks the L2 cache for about the part of a tensor that lies under a band.
  template <Port kPort>
  static __forceinline__ void request(const Batch& arguments, const Turn<Tile>& turn, const char* tensor, int band) {
    constexpr int kPlanes = kPort.channels_last ? 1 : kPort.channels, kPlaneBytes = kPort.bytes() / kPlanes;
    constexpr int kRowBytes = ceil_div(kPlaneBytes, Rows::kPerImage), kLines = ceil_div(Tile::band * kRowBytes, 128);
    constexpr int kThreads = Block::cluster * kCrewThreads;
#pragma unroll 4
    for (int first = 0; first < kPlanes * kLines; first += kThreads) {
      const u32 i = first + (Block::cluster > 1 ? blockIdx.y * kCrewThreads : 0) + turn.thread;
      u64 at = u64(u32(band)) * kRowBytes + i * 128;
      if constexpr (kPlanes > 1) {
        const u32 byte = u32(band) % Rows::kPerImage * kRowBytes + i % kLines * 128;
        at = (u32(band) / Rows::kPerImage + byte / kPlaneBytes) * kPort.bytes() + i / kLines * kPlaneBytes + byte % kPlaneBytes;
      }
      if (i < kPlanes * kLines && at < arguments.batch * kPort.bytes()) prefetch_to_l2(tensor + at);
    }
  }
};
