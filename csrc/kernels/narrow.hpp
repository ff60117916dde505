// Rounding of float32 lanes to fewer bits, and the plain arithmetic between chains.
#pragma once

#include "../fp_state.hpp"
#include "simd.hpp"

namespace samebits {
namespace {

// Rounds in the current mode to `bits` fraction bits (at most 21) in a format's range, by adding a
// power of two so large that the float32 sum has no finer bits. Finite values must be below 2^104.
struct Narrowing {
  Narrowing(const Format& format, int bits)
      : smallest_normal(splat(power_of_two(min_exponent(format)))),
        lift((23 - bits) << 23),
        limit(largest(format)),
        is_half(format.exponent_bits == 5 && bits == 10) {}

  Floats operator()(Floats x) const {
    const Ints sign = Ints(x) & sign_bit;
    const Words power = Words(max(Ints(x) & exponent_field, smallest_normal));
    const Floats big = Floats(Ints(power + lift) | sign), rounded = (x + big) - big;
    return (Ints(rounded) & magnitude_bits) > limit ? Floats(sign | exponent_field) : rounded;
  }

  // The same, when the mode is to nearest. A zero keeps the sign of x.
  Floats to_nearest(Floats x) const {
#if defined(SAMEBITS_HALVES)
    if (is_half) return to_half(x);
#endif
    return Floats(Ints((*this)(x)) | (Ints(x) & sign_bit));
  }

  Ints smallest_normal;
  uint32_t lift;
  int32_t limit;
  bool is_half;
};

// The neighbour of an inexact x + error whose last bit is odd: rounding it again is then harmless.
inline Floats round_to_odd(Floats x, Floats error) {
  const Ints toward_zero = Ints(Words(x) + Words((Ints(x) ^ Ints(error)) >> 31));
  return error != 0 ? Floats(toward_zero | 1) : x;
}

inline Ints is_nan(Ints bits) { return (bits & magnitude_bits) > exponent_field; }

void narrow(const Format& format, uint32_t nan, uint32_t* c, int count) {
  const FpState state;
  const bool is_bf16 = format.exponent_bits == 8;
  const Narrowing round(narrow_format(0), narrow_format(0).fraction_bits);
  for (int i = 0; i < count; i += lanes) {
    const Words x = load<Words>(c + i);
    const Words capped = (x & sign_bit) | min(x & magnitude_bits, Words{} + power_of_two(100));
    const Ints near =
        is_bf16 ? Ints((x + 0x7fff + (x >> 16 & 1)) & 0xffff0000) : Ints(round.to_nearest(Floats(capped)));
    store(c + i, is_nan(Ints(x)) ? splat(int32_t(nan)) : near);
  }
}

// Rounding first to float32 does no harm to a sum of two values with 11 significant bits or fewer.
void add(const Format& format, uint32_t nan, uint32_t* c, const uint32_t* x, int count) {
  const FpState state;
  for (int i = 0; i < count; i += lanes) {
    const Ints sum = Ints(load<Floats>(c + i) + load<Floats>(x + i));
    store(c + i, is_nan(sum) ? splat(int32_t(nan)) : sum);
  }
  if (format.fraction_bits < 23) narrow(format, nan, c, count);
}

void multiply(uint32_t nan, uint32_t* c, const uint32_t* x, int count) {
  const FpState state;
  for (int i = 0; i < count; i += lanes) {
    const Ints product = Ints(load<Floats>(c + i) * load<Floats>(x + i));
    store(c + i, is_nan(product) ? splat(int32_t(nan)) : product);
  }
}

}  // namespace
}  // namespace samebits
