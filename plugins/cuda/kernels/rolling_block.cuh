// Layers of one size in one launch, whose residual stream stays in registers and whose bits stay in shared memory.
//
// Mapping: a crew of Tile::teams rolls down its segment of the batch (see rolling.cuh), and in a turn each layer takes
// one band. Tile::across teams share each row's channels, and so do the blocks of a cluster, each of which then keeps
// only its own channels' filters, and writes its bits to them all. The crews of a block share only the constants.
// Bound: shared memory's bandwidth, for both operands and for the table, whose every load takes four passes; and with
// two or three warps to a scheduler, the latency of those loads.
#pragma once

#include "epilogue/rolling_task.cuh"

template <BlockShape Block, RollingTile Tile, RollingLayer... Layers>
class RollingBlock {
  using Rows = BatchRows<Tile>;
  static constexpr int kCrewThreads = 128 * Tile::teams, kCount = sizeof...(Layers), kLast = kCount - 1;
  static constexpr int kConstantBytes = (sizeof(RollingConstants<Tile, Layers>) + ...);
  static constexpr int kCrewsEnd = kConstantBytes + Tile::crews * Tile::crew_bytes;

  // In a cluster, a layer's barrier says that the other blocks' bits have arrived. The last layer's says that every
  // block has read the turn's bits, which those of the next turn wait for.
  struct Barriers {
    Barrier of_layers[Tile::crews][kCount];
    BlockCopy constants;
  };
  static_assert(kCrewsEnd + sizeof(Barriers) <= Block::shared_bytes);

  template <int Index, class Values>
  struct Made {
    Values values;
  };
  struct Streams : Made<Layers::index, typename RollingTask<Block, Tile, Layers>::Values>... {};

 public:
  static __forceinline__ void run(const FusedArguments<kCount>& arguments) {
    extern __shared__ __align__(128) char memory[];
    release_next_kernel();
    RollingBlock block(arguments, memory);
    block.prepare();
    block.roll();
  }

 private:
  __forceinline__ RollingBlock(const FusedArguments<kCount>& arguments, char* memory)
      : arguments_(arguments),
        memory_(memory),
        barriers_(*reinterpret_cast<Barriers*>(memory + kCrewsEnd)),
        turn_(memory + kConstantBytes, arguments.batch, __shfl_sync(kWholeWarp, threadIdx.x / 32, 0)) {}

  __forceinline__ void prepare() {
    barriers_.constants.start(memory_, arguments_.layers[0].filters + blockIdx.y * kConstantBytes, kConstantBytes);
    (fill_with_padding<Layers::input_ring>(turn_.memory, turn_.thread, kCrewThreads), ...);
    if constexpr (Block::cluster > 1) {
      if (const u32 layer = turn_.thread; layer < kCount)
        barrier(layer).initialise(4 * Tile::teams * (layer < kLast ? 1 : Block::cluster));
      sync_cluster();
    } else {
      __syncthreads();
    }
    await_previous_kernel();
    if (turn_.segment.turns > 0) (stage<Layers>(turn_.band), ...);
    barriers_.constants.wait();
  }

  __forceinline__ void roll() {
#pragma unroll 1
    for (; turn_.number < turn_.segment.turns; ++turn_.number, turn_.band += Tile::band) {
      pin(turn_.thread), pin(turn_.home);  // or all that each layer derives from them is kept from turn to turn
      await_copies_soon();
      (complete_staging<Layers>(), ...);
      turn_.meet();
      Streams streams;
      Strip<Tile> strip(turn_.band, turn_.home);
      (take_band<Layers>(strip, streams), ...);
      stage_next_turn(kLast);
    }
    await_turn_before();  // or the other blocks might yet arrive at this one's barrier
  }

  template <class Layer>
  __forceinline__ void take_band(Strip<Tile>& strip, Streams& streams) const {
    const Arguments<1> arguments = arguments_of<Layer>();
    const auto& constants = *reinterpret_cast<const RollingConstants<Tile, Layer>*>(memory_ + Layer::constants_offset);
    const auto meanwhile = [&]()
                               BNNRT_INLINE { Layer::index ? stage_next_turn(Layer::index - 1) : await_turn_before(); };
    strip.follow(Layer::lag);
    const RollingTask<Block, Tile, Layer> task(arguments, constants, turn_, strip, barrier(Layer::index));
    auto& values = made_by<Layer::index>(streams);
    if constexpr (Layer::shortcut_from >= 0)
      task.run(values, meanwhile, made_by<Layer::shortcut_from>(streams));
    else
      task.run(values, meanwhile);

    __syncwarp();
    if constexpr (Layer::meets) turn_.meet();
    if constexpr (Block::cluster > 1 && Layer::bits_ring.present()) barrier(Layer::index).wait(turn_.number);
    if constexpr (Block::cluster > 1 && Layer::index == kLast)
      if (const u32 lane = threadIdx.x % 32; lane < Block::cluster) barrier(kLast).arrive_in(lane);
    if constexpr (Layer::pooled_values.present())
      StreamPool<Block, Tile, Layer>::run(arguments.values, values, turn_, strip);
  }

  template <int Index, class Values>
  static __forceinline__ Values& made_by(Made<Index, Values>& made) {
    return made.values;
  }

  template <class Layer>
  __forceinline__ Arguments<1> arguments_of() const {
    return {arguments_, arguments_.layers[Layer::index]};
  }

  __forceinline__ Barrier& barrier(int layer) const { return barriers_.of_layers[turn_.crew][layer]; }

  __forceinline__ void await_turn_before() const {
    if constexpr (Block::cluster > 1)
      if (turn_.number > 0) barrier(kLast).wait(turn_.number - 1);
  }

  __forceinline__ void stage_next_turn(int layer) const {
    if (turn_.number + 1 < turn_.segment.turns)
      ((Layers::index == layer ? stage<Layers>(turn_.band + Tile::band) : void()), ...);
  }

  // Starts on what a layer will read from global memory in the turn that begins at `band`.
  template <class Layer>
  __forceinline__ void stage(int band) const {
    const Arguments<1> arguments = arguments_of<Layer>();
    const int own = band - Layer::lag;
    if constexpr (Layer::input_ring.staged) StagedRows<Tile, Layer>::request(arguments, turn_, own);
    if constexpr (!Layer::input_ring.present())
      request<Layer, Layer::input>(arguments.inputs[0], own + (Layer::window.area() > 1) * Rows::kWidth);
    if constexpr (Layer::shortcut.port.present() && Layer::shortcut_from < 0)
      request<Layer, Layer::shortcut.port>(arguments.shortcut, own);
  }

  template <class Layer>
  __forceinline__ void complete_staging() const {
    if constexpr (Layer::input_ring.staged) StagedRows<Tile, Layer>::complete(turn_);
  }

  // Asks the L2 cache for about the part of a tensor that lies under a band.
  template <class Layer, Port kTensor>
  __forceinline__ void request(const char* tensor, int band) const {
    constexpr Port kPort = kTensor;
    if constexpr (!Rows::kGeneral)
      request<kPort, ceil_div(kPort.bytes() / (kPort.channels_last ? 1 : kPort.channels), Rows::kPerImage)>(tensor,
                                                                                                            band);
    else if constexpr (kPort.channels_last && same(kPort.height, Layer::height) && same(kPort.width, Layer::width))
      request<kPort, kPort.pixel_bytes()>(tensor, band);
  }

  // Each row has so many bytes in each plane.
  template <Port kTensor, int RowBytes>
  __forceinline__ void request(const char* tensor, int band) const {
    constexpr Port kPort = kTensor;
    constexpr int kPlanes = kPort.channels_last ? 1 : kPort.channels, kLines = ceil_div(Tile::band * RowBytes, 128);
    constexpr int kThreads = Block::cluster * kCrewThreads;
#pragma unroll 4
    for (int first = 0; first < kPlanes * kLines; first += kThreads) {
      const u32 i = first + (Block::cluster > 1 ? blockIdx.y * kCrewThreads : 0) + turn_.thread;
      u64 at = u64(u32(band)) * RowBytes + i * 128;
      if constexpr (kPlanes > 1) {
        constexpr int kPlaneBytes = kPort.bytes() / kPlanes;
        const u32 byte = u32(band) % Rows::kPerImage * RowBytes + i % kLines * 128;
        at = (u32(band) / Rows::kPerImage + byte / kPlaneBytes) * kPort.bytes() + i / kLines * kPlaneBytes +
             byte % kPlaneBytes;
      }
      if (i < kPlanes * kLines && at < arguments_.batch * kPort.bytes()) prefetch_to_l2(tensor + at);
    }
  }

  const FusedArguments<kCount>& arguments_;
  char* memory_;
  Barriers& barriers_;
  Turn<Tile> turn_;
};
