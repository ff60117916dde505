// Between the codes of any format and float32 or float64.
#pragma once

#include "simd.hpp"

namespace samebits {
namespace {

class Decoder {
 public:
  explicit Decoder(const Format& format)
      : f_(format),
        sign_place_(f_.exponent_bits + f_.fraction_bits),
        lone_nan_(f_.specials == Specials::fnuz ? 1 << sign_place_ : -1) {}

  Words operator()(Words code) const {
    if (f_.exponent_bits == 8) return code >> f_.padding << (23 - f_.fraction_bits);  // float32 cut short
    const Ints smallest_normal = splat(power_of_two(min_exponent(f_)));
    const Ints size = Ints(code) & ((1 << sign_place_) - 1), fields = size << (23 - f_.fraction_bits);
    const Ints subnormal = Ints(Floats(fields | smallest_normal) - Floats(smallest_normal));
    Ints value = fields < (1 << 23) ? subnormal : fields + power_of_two(-f_.bias);
    value = size > int32_t(f_.max_code) ? fields | exponent_field : value;
    value |= Ints(code >> sign_place_ << 31);
    return Words(Ints(code) == lone_nan_ ? splat(nan_word) : value);
  }

 private:
  Format f_;
  int sign_place_;
  int32_t lone_nan_;
};

void decode(const Format& format, uint32_t* words, int count) {
  const Decoder decoder(format);
  for (int i = 0; i < count; i += lanes) store(words + i, decoder(load<Words>(words + i)));
}

// One rounding, in integers alone. V is the signed vector of the source's words, and the source has
// at least the range and the precision of the format.
template <class V, class Unsigned, int source_fraction, int source_bias, class Word>
void encode(const Format& format, Rounding rounding, bool saturate, Word* words, int count) {
  using Int = decltype(+V{}[0]);
  const Format f = format;
  constexpr Int hidden = Int(1) << source_fraction, source_inf = (2 * source_bias + 1) * hidden;
  const int dropped = source_fraction - f.fraction_bits, sign_place = f.exponent_bits + f.fraction_bits;
  const V zero{}, one = zero + 1, max_code = zero + Int(f.max_code);
  const V sign = V(Unsigned(one) << sign_place);
  const V beyond = max_code + 1;  // Inf, or the NaN of a format that has no Inf

  for (int i = 0; i < count; i += int(sizeof(V) / sizeof(Word))) {
    const V bits = load<V>(words + i), size = bits & (source_inf | (hidden - 1));
    const V negative = bits < 0, fraction = size & (hidden - 1);
    const V significand = size < hidden ? fraction : fraction | hidden;
    const V exponent = max(size >> source_fraction, one) + (f.bias - source_bias);
    const V shift = min(max(1 - exponent, zero) + dropped, zero + (source_fraction + 2));
    const V lost = (one << shift) - 1;

    V push = zero, inward = zero;  // inward lanes overflow to the largest finite value
    switch (rounding) {
      case Rounding::nearest_even: push = (lost + (significand >> shift & 1)) >> 1; break;
      case Rounding::nearest_away: push = (lost + 1) >> 1; break;
      case Rounding::toward_zero: inward = ~zero; break;
      case Rounding::up: inward = negative, push = lost & ~negative; break;
      case Rounding::down: inward = ~negative, push = lost & negative; break;
    }
    V code = ((max(exponent, one) - 1) << f.fraction_bits) + ((significand + push) >> shift);
    const V overflow = saturate ? max_code : (inward & (size < source_inf)) ? max_code : beyond;
    code = code > max_code ? overflow : code;

    V nan = beyond;
    if (f.specials == Specials::ieee) nan |= (fraction | hidden >> 1) >> dropped;
    code = size > source_inf ? nan : code;
    const V signs = f.specials == Specials::fnuz ? negative & (code != 0) : negative;
    store(words + i, Unsigned(code | (signs & sign)) << f.padding);
  }
}

}  // namespace
}  // namespace samebits
