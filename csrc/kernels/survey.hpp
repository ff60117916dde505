// The exponents of packed operands, in the form that the fast path reads.
//
// An exponent e is stored as its distance below `reach`, and a zero as 255. A saturating byte add
// then gives a product's distance below 2 * reach, or 255 if the product is zero.
#pragma once

#include "simd.hpp"

namespace samebits {
namespace {

constexpr int reach = 63;  // the fast path takes exponents from -reach to reach

template <int n> struct Count {
  static constexpr int value = n;
};

// Calls `visit` with the number of strips, 1, 2 or all, that so many columns need.
template <class Visit> auto with_strips(int columns, Visit visit) {
  if (columns <= lanes) return visit(Count<1>{});
  if (columns <= 2 * lanes) return visit(Count<2>{});
  return visit(Count<strips>{});
}

class Surveyor {
 public:
  explicit Surveyor(const Format& format) : floor_(Bytes{} + uint8_t(min_exponent(format) + 127)) {}

  // Each value's exponent field in its top byte, and zeros below.
  Words field(Words value) {
    const Words size = value + value;
    low_ = min(low_, size - 1);  // a zero wraps to the top
    return size & 0xff000000;
  }

  // A float32 subnormal passes for zero here, but it is far out of reach and `low_` has seen it.
  Words distances(Words fields) {
    const Bytes bytes = Bytes(fields);
    high_ = max(high_, bytes);
    return Words(bytes == 0 ? ~Bytes{} : uint8_t(reach + 127) - max(bytes, floor_));
  }

  Survey result(float weight) const {
    const uint32_t low = ~greatest(~low_);
    if (low == UINT32_MAX) return {reach, -reach, 0};
    Bytes high = max(high_, Bytes(Words(high_) << 16));
    high = max(high, Bytes(Words(high) << 8));
    const int floor = floor_[0];
    return {max(int((low + 1) >> 24), floor) - 127, max(int(greatest(Words(high)) >> 24), floor) - 127, weight};
  }

 private:
  Bytes floor_, high_{};
  Words low_ = ~Words{};
};

// Each byte four times over, so that a plain 32-bit broadcast fills a byte vector.
Survey survey_a(const Unit& unit, const uint32_t* a, uint32_t* exponents, int count) {
  Surveyor surveyor(unit.a);
  for (int i = 0; i < count; i += lanes) {
    Words fields = surveyor.field(load<Words>(a + i));
    fields |= fields >> 8;
    store(exponents + i, surveyor.distances(fields | fields >> 16));
  }
  return surveyor.result(0);
}

// Byte s of lane i belongs to lane i of strip s.
Survey survey_b(const Unit& unit, const uint32_t* b, uint32_t* exponents, int depth, int columns) {
  return with_strips(columns, [=, &unit](auto used) {
    Surveyor surveyor(unit.b);
    const int block = unit.block;
    Words heaviest{};
    for (int first = 0; first < depth; first += block) {
      Words fractions[strips] = {};
      for (int k = first; k < first + block; ++k) {
        Words fields{};
        UNROLL for (int s = 0; s < used.value; ++s) {
          const Words value = load<Words>(b + k * width + s * lanes);
          fields |= surveyor.field(value) >> (24 - 8 * s);
          fractions[s] += value & 0x7fffff;
        }
        store(exponents + k * lanes, surveyor.distances(fields));
      }
      UNROLL for (int s = 0; s < used.value; ++s) heaviest = max(heaviest, fractions[s]);
    }
    const bool wrapped = block > 512;
    return surveyor.result(wrapped ? 2.0f * block : block + float((greatest(heaviest) >> 16) + 1) * 0x1p-7f);
  });
}

}  // namespace
}  // namespace samebits
