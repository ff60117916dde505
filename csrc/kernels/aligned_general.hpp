// The aligned block sum for any values, in float64 lanes.
//
// Products, their scaling and the sum of their whole parts are all exact in float64, and IEEE
// arithmetic carries Inf and NaN just as the hardware does.
#pragma once

#include "narrow.hpp"

namespace samebits {
namespace {

constexpr int half_lanes = lanes / 2, half_strips = 2 * strips;

// A value and 2 to its exponent, which is 0 for a zero: the largest exponent is then a max of products.
struct Term {
  Doubles value, power;
};

inline Doubles splat_power(int exponent) { return Doubles(Longs{} + (int64_t(exponent + 1023) << 52)); }

inline Doubles widen(const uint32_t* floats) { return __builtin_convertvector(load<HalfFloats>(floats), Doubles); }

// The cap gives Inf and NaN a finite power, so that scaling leaves them what they are.
inline Doubles leading_power(Doubles x, Doubles floor) {
  return min(max(Doubles(Longs(x) & int64_t(0x7ff) << 52), floor), splat(0x1p300));
}

inline Term term(Doubles x, Doubles smallest_normal) {
  return {x, x == 0 ? Doubles{} : leading_power(x, smallest_normal)};
}

// Rounds a count of last places to a whole number.
inline Doubles round_whole(Doubles x, Rounding rounding) {
  const Doubles whole = whole_part(x), rest = magnitude(x - whole), half = whole * 0.5;
  Longs outward{};
  switch (rounding) {
    case Rounding::nearest_even: outward = (rest > 0.5) | ((rest == 0.5) & (whole_part(half) != half)); break;
    case Rounding::nearest_away: outward = rest >= 0.5; break;
    case Rounding::toward_zero: return whole;
    case Rounding::up: outward = x > whole; break;
    case Rounding::down: outward = x < whole; break;
  }
  return whole + with_sign_of(x, Doubles(outward & Longs(splat(1.0))));
}

class GeneralBlock {
 public:
  explicit GeneralBlock(const Unit& unit)
      : sum_(unit.sum),
        smallest_normal_(splat_power(min_exponent(unit.accumulator))),
        limit_(splat(double(Floats(splat(largest(unit.accumulator)))[0]))) {}

  // One block for one row. a(k, s) is A's term for strip s.
  template <class A> void operator()(uint32_t* c, A a, const Term* b) const {
    Doubles scale[half_strips], sum[half_strips];
    UNROLL for (int s = 0; s < half_strips; ++s)
      scale[s] = max(term(widen(c + s * half_lanes), smallest_normal_).power, splat_power(sum_.exponent_floor));
    for (int k = 0; k < sum_.block; ++k)
      UNROLL for (int s = 0; s < half_strips; ++s) scale[s] = max(scale[s], a(k, s).power * b[k * half_strips + s].power);

    UNROLL for (int s = 0; s < half_strips; ++s) {
      scale[s] = inverse(scale[s]) * splat_power(sum_.alignment_bits);
      sum[s] = whole_part(widen(c + s * half_lanes) * scale[s]);
    }
    for (int k = 0; k < sum_.block; ++k)
      UNROLL for (int s = 0; s < half_strips; ++s) sum[s] += whole_part(a(k, s).value * b[k * half_strips + s].value * scale[s]);

    UNROLL for (int s = 0; s < half_strips; ++s)
      store(c + s * half_lanes, __builtin_convertvector(round(sum[s] * inverse(scale[s])), HalfFloats));
  }

 private:
  static Doubles inverse(Doubles power) { return Doubles((int64_t(2046) << 52) - Longs(power)); }

  Doubles round(Doubles x) const {
    const Doubles place = leading_power(x, smallest_normal_) * splat_power(-sum_.result_bits);
    const Doubles rounded = round_whole(x * inverse(place), sum_.rounding) * place + 0.0;  // -0 becomes +0
    return magnitude(rounded) > limit_ ? with_sign_of(x, splat(__builtin_inf())) : rounded;
  }

  AlignedSum sum_;
  Doubles smallest_normal_, limit_;
};

void spread(const Format& format, const uint32_t* panel, int block, Term* terms) {
  const Doubles smallest_normal = splat_power(min_exponent(format));
  for (int i = 0; i < block * half_strips; ++i) terms[i] = term(widen(panel + i * half_lanes), smallest_normal);
}

template <bool pairs> __attribute__((flatten)) void chain_general(const Unit& unit, const Tile& tile) {
  const GeneralBlock step(unit);
  const int block = unit.sum.block;
  const Doubles a_normal = splat_power(min_exponent(unit.a));
  Term *const b = reinterpret_cast<Term*>(tile.scratch), *const a = b + block * half_strips;
  for (int first = 0; first < tile.depth; first += block) {
    spread(unit.b, tile.b + first * width, block, b);
    if (pairs) {
      spread(unit.a, tile.a + first * width, block, a);
      step(tile.c, [a](int k, int s) { return a[k * half_strips + s]; }, b);
      continue;
    }
    for (int row = 0; row < tile.rows; ++row) {
      const uint32_t* values = tile.a + row * tile.a_pitch + first;
      for (int k = 0; k < block; ++k) a[k] = term(splat(double(load<float>(values + k))), a_normal);
      step(tile.c + row * width, [a](int k, int) { return a[k]; }, b);
    }
  }
  for (int i = 0; i < tile.rows * width; i += lanes) {
    const Ints c = load<Ints>(tile.c + i);
    store(tile.c + i, is_nan(c) ? splat(nan_word) : c);
  }
}

}  // namespace
}  // namespace samebits
