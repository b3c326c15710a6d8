// The vocabulary in which the specialiser describes a layer (see bnnrt/core/layers.py), and what every kernel is
// passed.
//
// Kernels are templates over structs of constants, which plugins/specialiser/source.py emits. NVRTC compiles each
// kernel alone and with -default-device, so nothing here needs a namespace or __device__.
#pragma once

#include "size.cuh"

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a > b ? a : b; }

template <int Value>
struct Index {
  constexpr operator int() const { return Value; }
};

// A loop whose index is a constant expression. Mark its body BNNRT_INLINE: a call would put registers in memory.
#define BNNRT_INLINE __attribute__((always_inline))
template <int Count, int First = 0, class Body>
__forceinline__ void unrolled(Body&& body) {
  if constexpr (Count == 1) {
    body(Index<First>{});
  } else if constexpr (Count > 1) {
    unrolled<Count / 2, First>(body);
    unrolled<Count - Count / 2, First + Count / 2>(body);
  }
}

template <bool Condition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool Condition, class Then, class Else>
using Choose = typename Choice<Condition, Then, Else>::Type;

// The members of a struct of constants, as its namesake in plugins/specialiser/kernels declares them. A concept that
// fails does not say which member is missing, so a variable reads them first. The concepts that it extends may follow.
constexpr bool declared(const auto&...) { return true; }
#define BNNRT_CONCEPT(Name, ...)                  \
  template <class Its>                            \
  constexpr bool k##Name = declared(__VA_ARGS__); \
  template <class Its>                            \
  concept Name = k##Name<Its> && requires { declared(__VA_ARGS__); }

enum class Unit { kWarpgroup, kWarp, kTuring };  // sm_90a; sm_80 and later; sm_75

BNNRT_CONCEPT(BlockShape, Its::threads, Its::unit, Its::shared_bytes, Its::blocks_per_sm, Its::cluster);

enum class Encoding { kFloat32, kFloat16, kSigns, kFlags, kTernary, kUint8, kUint2, kUint3, kUint4, kAbsent };
enum class Reduce { kMax, kMean, kMeanInside };
enum class Border { kConstant, kReflect, kEdge, kWrap };
// clang-format off
enum class Step { kScale, kShift, kFloor, kCeiling, kPrelu, kShortcut, kSign, kGate,
                  kHardSwish, kSigmoid, kTanh, kSwish, kGelu, kGeluTanh, kAffine, kRound, kEnd };
// clang-format on

struct Port {
  Encoding encoding = Encoding::kAbsent;
  int channels = 1;
  Size height{1}, width{1};
  bool channels_last = true;

  constexpr bool present() const { return encoding != Encoding::kAbsent; }
  constexpr bool packed() const { return encoding >= Encoding::kSigns && !uint8(); }
  constexpr bool uint8() const { return encoding == Encoding::kUint8; }
  constexpr bool half() const { return encoding == Encoding::kFloat16; }
  constexpr bool positional() const { return encoding >= Encoding::kUint2 && present(); }  // a plane for each digit
  constexpr int planes() const {
    return positional() ? 2 + int(encoding) - int(Encoding::kUint2) : encoding == Encoding::kTernary ? 2 : 1;
  }
  constexpr int thresholds() const { return positional() ? (1 << planes()) - 1 : planes(); }
  constexpr int low() const { return encoding == Encoding::kFlags || positional() ? 0 : -1; }
  constexpr int gain() const { return encoding == Encoding::kSigns ? 2 : 1; }
  constexpr int words() const { return ceil_div(channels, 32); }  // of one plane
  constexpr int depth() const { return packed() ? planes() * words() : channels; }
  constexpr int term_depth() const { return positional() ? words() : depth(); }  // that one product takes
  constexpr int element_bytes() const { return uint8() ? 1 : half() ? 2 : 4; }
  constexpr int pixel_bytes() const { return depth() * element_bytes(); }
  constexpr i64 bytes() const { return i64(height) * width * depth() * element_bytes(); }
  constexpr bool contains(int y, int x) const { return u32(y) < u32(height) && u32(x) < u32(width); }

  // Bytes from the start of a sample to element `c` of a pixel. It is linear in each argument.
  constexpr int offset(int y, int x, int c) const {
    return (channels_last ? (y * width + x) * depth() + c : (c * height + y) * width + x) * element_bytes();
  }
};

// One output pixel. Give all three: in a conditional expression, NVRTC 13.0 leaves the others undefined.
struct Site {
  int image, y, x;
};

// Where the pixels of a batch are numbered in order.
template <class Image>
__forceinline__ Site site_of_pixel(u32 pixel) {
  const u32 line = pixel / Image::width;
  return {int(line / Image::height), int(line % Image::height), int(pixel % Image::width)};
}

struct Slide {
  Size size{1};
  int stride = 1, dilation = 1;
  Size before{0}, after{0};

  constexpr int input(int output, int place) const { return output * stride + place * dilation - before; }
  constexpr bool padded() const { return !same(before, 0) || !same(after, 0); }
};

struct Window {
  Slide y, x;

  constexpr int area() const { return y.size * x.size; }
  constexpr bool one_tap() const { return same(y.size, 1) && same(x.size, 1); }
  constexpr bool padded() const { return y.padded() || x.padded(); }
};

// A tensor read value by value. After pooling, its channels repeat over output channels [first, first + span).
struct Source {
  Port port;
  int first = 0, span = 0;
  Window window;
  Reduce reduce = Reduce::kMax;
  bool read_once = false;  // by this layer, and by no other
  Border border = Border::kConstant;
};

template <int Inputs>
struct Buffers {
  const char* filters;
  union {
    const int* offsets;  // of a binary layer: [border class][Layer::columns]
    char* transformed;   // of a float one: a result in Winograd's domain, or the samples' ranges
  };
  const float* table;  // [row][Layer::columns]
  const u32* masks;    // [below, invert][Layer::columns / 32]
  char* values;
  u32* bits;
  const char* gate;
  const char* shortcut;
  const char* inputs[Inputs];
};

struct Batch {
  int batch;
};

// The executor fills the pointers in this order, from a launch's list.
template <int Inputs>
struct Arguments : Batch, Buffers<Inputs> {
  float* strips;  // the sums of the values, sixteen pixels at a time, for a launch that lists it
};

// For a kernel that does several layers.
template <int Layers>
struct FusedArguments : Batch {
  Buffers<1> layers[Layers];
};
