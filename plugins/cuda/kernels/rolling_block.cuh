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
  static constexpr int kCrewThreads = 128 * Tile::teams, kCount = sizeof...(Layers);
  static constexpr int kConstantBytes = (sizeof(RollingConstants<Tile, Layers>) + ...);
  static constexpr int kCrewsEnd = kConstantBytes + Tile::crews * Tile::crew_bytes;

  struct Barriers {
    Barrier of_layers[Tile::crews][kCount];
    BlockCopy copy;
  };
  static_assert(kCrewsEnd + sizeof(Barriers) <= Block::shared_bytes);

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
  static __forceinline__ void run(const FusedArguments<kCount>& arguments) {
    extern __shared__ __align__(128) char memory[];
    const auto each_layer = [&](auto body) BNNRT_INLINE {
      char* next = memory;
      ((body(Layers{}, Arguments<1>{arguments, arguments.layers[Layers::index]},
             *reinterpret_cast<RollingConstants<Tile, Layers>*>(next)),
        next += sizeof(RollingConstants<Tile, Layers>)),
       ...);
    };
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), team = warp / 4 % Tile::teams;
    const int crew = Tile::crews > 1 ? warp / 4 / Tile::teams : 0;
    const Segment<Tile> segment(arguments.batch, crew * gridDim.x + blockIdx.x, Tile::crews * gridDim.x);
    Turn<Tile> turn{memory + kConstantBytes + crew * Tile::crew_bytes,
                    segment,
                    segment.first,
                    crew,
                    team % Tile::across,
                    u32(team / Tile::across * 4 + warp % 4) * Strip<Tile>::kRows,
                    threadIdx.x % kCrewThreads,
                    0};

    release_next_kernel();
    Barriers& barriers = *reinterpret_cast<Barriers*>(memory + kCrewsEnd);
    barriers.copy.start(memory, arguments.layers[0].filters + blockIdx.y * kConstantBytes,
                        kConstantBytes);  // of all the layers
    (fill_with_padding<Layers::input_ring>(turn.memory, turn.thread, kCrewThreads), ...);
    if constexpr (Block::cluster > 1) {
      if (turn.thread < kCount) barriers.of_layers[crew][turn.thread].initialise(4 * Tile::teams * Block::cluster);
      sync_cluster();
    } else {
      __syncthreads();
    }
    await_previous_kernel();
    each_layer([&](auto layer, const auto& own, const auto&)
                   BNNRT_INLINE { stage<decltype(layer)>(own, turn, turn.band); });
    barriers.copy.wait();

#pragma unroll 1
    for (; turn.number < segment.turns; ++turn.number, turn.band += Tile::band) {
      pin(turn.thread), pin(turn.home);  // or all that each layer derives from them would be kept from turn to turn
      await_copies_soon();
      (complete_staging<Layers>(turn), ...);
      turn.meet();
      Streams streams;
      Strip<Tile> strip(turn.band, turn.home);
      const auto stage_next = [&](int index) BNNRT_INLINE {
        if (turn.number + 1 < segment.turns)
          ((Layers::index == index ? stage<Layers>({arguments, arguments.layers[index]}, turn, turn.band + Tile::band)
                                   : void()),
           ...);
      };
      each_layer([&](auto layer, const auto& own, const auto& constants) BNNRT_INLINE {
        using Layer = decltype(layer);
        take_band<Layer>(own, constants, turn, strip, streams, barriers.of_layers[crew],
                         [&]() BNNRT_INLINE { stage_next(Layer::index - 1); });
      });
      stage_next(kCount - 1);
    }
    await_copies_soon();
    if constexpr (Block::cluster > 1) sync_cluster();  // the other blocks may yet arrive at this one's barriers
  }

 private:
  // In a cluster, a layer's barrier says that its bits have been written everywhere. The last layer's says that the
  // turn's bits have all been read, which those of the next turn wait for.
  template <class Layer>
  static __forceinline__ void take_band(const Arguments<1>& arguments, const auto& constants, const Turn<Tile>& turn,
                                        Strip<Tile>& strip, Streams& streams, Barrier (&barriers)[kCount],
                                        auto meanwhile) {
    constexpr bool kPublishes = Block::cluster > 1 && Layer::bits_ring.present();
    const u32 lane = threadIdx.x % 32;
    const auto during_products = [&]() BNNRT_INLINE {
      meanwhile();
      if constexpr (Block::cluster > 1 && Layer::index == 0)
        if (turn.number > 0) barriers[kCount - 1].wait(turn.number - 1);
    };
    strip.follow(Layer::lag);
    const RollingTask<Block, Tile, Layer> task(arguments, constants, turn, strip);
    auto& values = made_by<Layer::index>(streams);
    if constexpr (Layer::shortcut_from >= 0)
      task.run(values, during_products, made_by<Layer::shortcut_from>(streams));
    else
      task.run(values, during_products);
    __syncwarp();
    if constexpr (kPublishes) {
      if (lane < Block::cluster) barriers[Layer::index].publish_in(lane);
      barriers[Layer::index].await_published(turn.number);
    } else if constexpr (Layer::meets) {
      turn.meet();
    }
    if constexpr (Block::cluster > 1 && Layer::index == kCount - 1)
      if (lane < Block::cluster) barriers[Layer::index].arrive_in(lane);
    if constexpr (Layer::pooled_values.present())
      StreamPool<Block, Tile, Layer>::run(arguments.values, values, turn, strip);
  }

  // Starts on what a layer will read from global memory in the turn that begins at `band`.
  template <class Layer>
  static __forceinline__ void stage(const Arguments<1>& arguments, const Turn<Tile>& turn, int band) {
    if constexpr (Layer::input_ring.staged) StagedRows<Tile, Layer>::request(arguments, turn, band - Layer::lag);
    if constexpr (!Layer::input_ring.present())
      request<Layer::input>(arguments, turn, arguments.inputs[0],
                            band - Layer::lag + (Layer::window.area() > 1) * Rows::kWidth);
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
        at = (u32(band) / Rows::kPerImage + byte / kPlaneBytes) * kPort.bytes() + i / kLines * kPlaneBytes +
             byte % kPlaneBytes;
      }
      if (i < kPlanes * kLines && at < arguments.batch * kPort.bytes()) prefetch_to_l2(tensor + at);
    }
  }
};
