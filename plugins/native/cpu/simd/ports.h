// Between a host's tensors and rows of floats. The instruction set gives transpose_block, for a square of kBlock.
#pragma once

// to[c][r] = from[r][c]. The last block of an axis overlaps the one before it.
inline void transpose(Rows<const float> from, int rows, int columns, Rows<float> to) {
  if (rows < kBlock || columns < kBlock) {
    for (int r = 0; r < rows; ++r)
      for (int c = 0; c < columns; ++c) to[c][r] = from[r][c];
    return;
  }
  for (int row = 0; row < rows; row += kBlock)
    for (int column = 0; column < columns; column += kBlock) {
      const int r = std::min(row, rows - kBlock), c = std::min(column, columns - kBlock);
      transpose_block({from[r] + c, from.stride}, {to[c] + r, to.stride});
    }
}

inline void assign(float& to, float from) { to = from; }
inline void assign(float& to, uint8_t from) { to = from; }
inline void assign(float& to, uint16_t from) { to = from_half(from); }
inline void assign(uint16_t& to, float from) { to = to_half(from); }

template <class From, class To>
void convert(Rows<const From> from, int rows, int columns, Rows<To> to) {
  const bool dense = from.stride == columns && to.stride == columns;
  const int64_t length = dense ? int64_t(rows) * columns : columns;
  for (int r = 0; r < (dense ? 1 : rows); ++r) {
    const From* __restrict in = from[r];
    To* __restrict out = to[r];
    int64_t i = 0;
    if constexpr (std::is_same_v<From, To>)  // rows are often too short to pay for a call of memcpy
      for (; i + kLanes <= length; i += kLanes) store(out + i, load(in + i));
    for (; i < length; ++i) assign(out[i], in[i]);
  }
}

template <class From, class To>
void convert_transposed(Rows<const From> from, int rows, int columns, Rows<To> to) {
  if constexpr (std::is_same_v<From, To>) return transpose(from, rows, columns, to);
  for (int r = 0; r < rows; ++r)
    for (int c = 0; c < columns; ++c) assign(to[c][r], from[r][c]);
}

// Calls visit(element, row, count) for the part of the pixels that lies in each image of a channels-first tensor.
template <class Visit>
void for_images(const Port& port, Pixels pixels, Visit visit) {
  int64_t image = pixels.first / port.pixels(), place = pixels.first % port.pixels();
  for (int row = 0, count; row < pixels.count; row += count, ++image, place = 0) {
    count = std::min<int64_t>(pixels.count - row, port.pixels() - place);
    visit(image * port.elements() + place, row, count);
  }
}

template <class T>
void read_numbers(const Port& port, const T* tensor, Pixels pixels, Rows<float> to) {
  if (port.interleaved())
    return convert<T>({tensor + pixels.first * port.channels, port.channels}, pixels.count, port.channels, to);
  for_images(port, pixels, [&](int64_t element, int row, int count) {
    convert_transposed<T, float>({tensor + element, port.pixels()}, port.channels, count, {to[row], to.stride});
  });
}

inline void read_bits(const Port& port, const uint32_t* tensor, Pixels pixels, Rows<float> to) {
  Ints lane_bit;
  for (int lane = 0; lane < kLanes; ++lane) lane_bit[lane] = 1 << lane;
  const int channels = port.channels, depth = port.depth(), words = port.words(), planes = port.planes();
  const Floats low = splat(port.low());
  Floats gains[4];
  for (int plane = 0; plane < planes; ++plane) gains[plane] = splat(port.gain() << port.exponent(plane));
  for (int r = 0; r < pixels.count; ++r)
    for (int c = 0; c < channels; c += kLanes) {
      const uint32_t* word = tensor + (pixels.first + r) * depth + c / 32;
      Floats levels = low;
      for (int plane = 0; plane < planes; ++plane)
        levels += (int32_t(word[plane * words] >> c % 32) & lane_bit) == 0 ? Floats{} : gains[plane];
      if (c + kLanes <= channels)
        store(to[r] + c, levels);
      else
        for (int lane = 0; c + lane < channels; ++lane) to[r][c + lane] = levels[lane];
    }
}

inline void read(const Port& port, const void* tensor, Pixels pixels, Rows<float> to) {
  if (port.packed()) return read_bits(port, static_cast<const uint32_t*>(tensor), pixels, to);
  if (port.encoding == Encoding::kUint8) return read_numbers(port, static_cast<const uint8_t*>(tensor), pixels, to);
  if (port.encoding == Encoding::kFloat16) return read_numbers(port, static_cast<const uint16_t*>(tensor), pixels, to);
  read_numbers(port, static_cast<const float*>(tensor), pixels, to);
}

template <class T>
void write_numbers(const Port& port, T* tensor, Pixels pixels, Columns columns, Rows<const float> from) {
  const int first = columns.first, width = columns.last - first;
  if (port.interleaved())
    return convert<float, T>(from.from(first), pixels.count, width,
                             {tensor + pixels.first * port.channels + first, port.channels});
  for_images(port, pixels, [&](int64_t element, int row, int count) {
    convert_transposed<float, T>({from[row] + first, from.stride}, count, width,
                                 {tensor + element + first * port.pixels(), port.pixels()});
  });
}

inline void write(const Port& port, void* tensor, Pixels pixels, Columns columns, Rows<const float> from) {
  if (port.encoding == Encoding::kFloat16)
    return write_numbers(port, static_cast<uint16_t*>(tensor), pixels, columns, from);
  write_numbers(port, static_cast<float*>(tensor), pixels, columns, from);
}
