// The epilogue. One vector of channels from each of a few rows goes through all the steps in registers, so those rows
// share the choice of each step and the load of its constants. The instruction set gives at_least(v, threshold), which
// returns a bit for each lane.
#pragma once

// A step that the epilogue lacks must not compile. Layer refuses the numbers that are no step.
#pragma GCC diagnostic error "-Wswitch"

// Channels come in order, so a byte's first lanes write it, and later ones add to it.
inline void put_bits(uint32_t* words, int channel, unsigned bits) {
  uint8_t* byte = reinterpret_cast<uint8_t*>(words) + channel / 8;
  if constexpr (kLanes < 8)
    *byte = channel % 8 ? *byte | bits << channel % 8 : bits;
  else
    std::memcpy(byte, &bits, kLanes / 8);
}

// Digit d of the number of thresholds that a value reaches changes at every 2^d-th.
template <int Count>
void put_digits(const EpilogueTile& tile, const Floats (&v)[Count], const float* thresholds, int row, int c) {
  const int planes = tile.layer.bits->planes(), words = tile.layer.bits->words();
  unsigned digits[Count];
  std::fill_n(digits, Count, tile.flips[c / 32] >> c % 32 & ((1 << kLanes) - 1));
  for (int plane = planes - 1; plane >= 0; --plane) {
    for (int number = 1 << plane; number < 1 << planes; number += 2 << plane) {
      const Floats threshold = load(thresholds + (number - 1) * tile.table.stride);
      for (int r = 0; r < Count; ++r) digits[r] ^= at_least(v[r], threshold);
    }
    for (int r = 0; r < Count; ++r) put_bits(tile.bits[row + r] + plane * words, c, digits[r]);
  }
}

template <int Count>
void finish_rows(const EpilogueTile tile, int row) {
  const Step *const steps = tile.layer.steps.data(), *const end = steps + tile.layer.steps.size();
  const int planes = tile.bits.data ? tile.layer.bits->planes() : 0, words = ceil_div(tile.layer.channels, 32);
  const bool positional = planes && tile.layer.bits->positional();
  for (int c = tile.columns.first; c < tile.columns.last; c += kLanes) {
    Floats v[Count];
    const auto each = [&](auto action) {
      BNNRT_UNROLL
      for (int r = 0; r < Count; ++r) action(v[r], row + r);
    };
    const Sums& sums = tile.sums;
    if (sums.offsets)
      each([&](Floats& x, int r) {
        x = __builtin_convertvector(load(sums.offsets[r] + c) - (load(sums.counts[r] + c) << sums.shift), Floats);
      });
    else
      each([&](Floats& x, int r) { x = load(sums.floats[r] + c); });

    const float* table = tile.table.data + c;
    const auto constants = [&] { return load((table += tile.table.stride) - tile.table.stride); };
    for (const Step* step = steps; step < end; ++step) switch (*step) {
        case Step::kScale:
          each([k = constants()](Floats& x, int) { x *= k; });
          break;
        case Step::kShift:
          each([k = constants()](Floats& x, int) { x += k; });
          break;
        case Step::kFloor:
          each([k = constants()](Floats& x, int) { x = k > x ? k : x; });
          break;
        case Step::kCeiling:
          each([k = constants()](Floats& x, int) { x = k < x ? k : x; });
          break;
        case Step::kPrelu:
          each([k = constants()](Floats& x, int) { x = x < 0 ? x * k : x; });
          break;
        case Step::kShortcut:
          each([&](Floats& x, int r) { x += load(tile.shortcut[r] + c); });
          break;
        case Step::kGate:
          each([&, one = tile.layer.gate->channels == 1](Floats& x, int r) {
            const float* gate = tile.gate[r / tile.gate_rows];
            x *= one ? splat(*gate) : load(gate + c);
          });
          break;
        case Step::kHardSwish:
        case Step::kSigmoid:
        case Step::kTanh:
        case Step::kSwish:
        case Step::kGelu:
        case Step::kGeluTanh: {
          Floats copy[Count];
          each([&](Floats x, int r) { copy[r - row] = x; });
          apply_curve(*step, copy, Count);
          each([&](Floats& x, int r) { x = copy[r - row]; });
          break;
        }
        case Step::kSign:
          if (positional) {
            Floats copy[Count];
            each([&](Floats x, int r) { copy[r - row] = x; });
            put_digits(tile, copy, table, row, c);
            table += ((1 << planes) - 1) * tile.table.stride;
          }
          for (int plane = 0; !positional && plane < planes; ++plane)
            each([&, k = constants(), flips = tile.flips[c / 32] >> c % 32 & ((1 << kLanes) - 1)](Floats x, int r) {
              put_bits(tile.bits[r] + plane * words, c, at_least(x, k) ^ flips);
            });
          table += 2 * tile.table.stride;
          break;
      }
    if (tile.values.data) each([&](Floats x, int r) { store(tile.values[r] + c, x); });
  }
}

inline void finish(const EpilogueTile& tile) {
  int row = 0;
  for (; row + 8 <= tile.rows; row += 8) finish_rows<8>(tile, row);
  for (; row < tile.rows; ++row) finish_rows<1>(tile, row);
}
