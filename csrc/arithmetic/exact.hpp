// Exact operations on float64 lanes, which hold every product and power of two that a unit meets.
// The floating-point state must round to nearest.
#pragma once

#include "codes.hpp"

namespace samebits {
namespace {

INLINE Doubles from_bits(int64_t bits) { return as<Doubles>(Longs(Longs{} + bits)); }
INLINE Doubles two_to(int exponent) { return from_bits(int64_t(exponent + 1023) << 52); }
INLINE Doubles infinity() { return two_to(1024); }
INLINE Doubles inverse(Doubles power) { return as<Doubles>(Longs((int64_t(2046) << 52) - as<Longs>(power))); }

// A normal float32 or a NaN, payload and all.
INLINE Doubles from_word(uint32_t word) {
  const uint64_t size = word & magnitude_bits, rebias = size >= exponent_field ? 2047 - 255 : 1023 - 127;
  return from_bits(int64_t(uint64_t(word >> 31) << 63 | ((size << 29) + (rebias << 52))));
}

// 2 to the exponent of x, between `floor` and `cap`. A cap lets Inf and NaN through any scaling.
INLINE Doubles leading_power(Doubles x, Doubles floor, int cap = 600) {
  return min(max(as<Doubles>(Longs(as<Longs>(x) & int64_t(0x7ff) << 52)), floor), two_to(cap));
}

INLINE Doubles round_whole(Doubles x, Rounding rounding) {
  if (rounding == Rounding::nearest_even) return nearest_whole(x);
  const Doubles whole = whole_part(x), outward = whole + with_sign_of(x, two_to(0));
  switch (rounding) {
    case Rounding::nearest_away: return magnitude(x - whole) >= 0.5 ? outward : whole;
    case Rounding::up: return x > whole ? outward : whole;
    case Rounding::down: return x < whole ? outward : whole;
    case Rounding::sticky: return x != whole ? whole + with_sign_of(x, two_to(-1)) : whole;
    default: return whole;
  }
}

INLINE Doubles to_multiple(Doubles x, Doubles power, Rounding rounding) {
  return round_whole(x * inverse(power), rounding) * power;
}

// x + y, rounded; `error` gets what the rounding lost (Knuth's two-sum).
INLINE Doubles two_sum(Doubles x, Doubles y, Doubles& error) {
  const Doubles sum = x + y, from_y = sum - x;
  error = (x - (sum - from_y)) + (y - from_y);
  return sum;
}

// The sum of first and term(0) to term(count - 1), rounded to odd: it then rounds to any shorter
// format as the exact sum does. `parts` has room for count + 1.
template <class Terms> INLINE Doubles exact_sum(Doubles first, Terms term, int count, Doubles* parts) {
  Doubles plain = first, lost{}, error;
  for (int k = 0; k < count; ++k) plain = two_sum(plain, term(k), error), lost += magnitude(error);
  const auto inexact = lost > 0;  // false beside Inf and NaN, where the plain sum is right
  if (!any(inexact)) return plain;

  parts[0] = first;  // Shewchuk's expansion: rising parts whose bits do not overlap
  for (int k = 0; k < count; ++k) {
    Doubles carried = term(k);
    for (int i = 0; i <= k; ++i) carried = two_sum(carried, parts[i], parts[i]);
    parts[k + 1] = carried;
  }
  Doubles sum = parts[count], rest{};
  for (int i = count - 1; i >= 0; --i) {
    const Doubles next = two_sum(sum, parts[i], error);
    sum = rest == 0 ? next : sum;
    rest = rest == 0 ? error : rest;
  }
  const Longs bits = as<Longs>(sum), inward = bits + ((bits ^ as<Longs>(rest)) >> 63);
  return inexact ? rest == 0 ? sum : as<Doubles>(Longs(inward | 1)) : plain;
}

}  // namespace
}  // namespace samebits
