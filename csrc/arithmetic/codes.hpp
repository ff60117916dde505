// Between the codes of any format and float32 or float64, for one vector of lanes or for one value.
// The includer defines the lane types (kernels/simd.hpp or cuda/scalar.cuh).
#pragma once

namespace samebits {
namespace {

// Fields of a float32.
constexpr int32_t sign_bit = -0x7fffffff - 1;
constexpr int32_t magnitude_bits = 0x7fffffff;
constexpr int32_t exponent_field = 0x7f800000;
constexpr int32_t quiet_bit = 0x00400000;

constexpr int32_t power_of_two(int exponent) { return (exponent + 127) << 23; }

constexpr int min_exponent(const Format& format) { return (format.fraction_bits > 0) - format.bias; }

// The float32 bits of a format's largest finite value.
constexpr int32_t largest(const Format& format) {
  return int32_t(format.max_code << (23 - format.fraction_bits)) + power_of_two(-format.bias);
}

// The float32 bits of a code's value.
INLINE Words decode(const Format& f, Words code) {
  const Ints zero{}, nan = zero + magnitude_bits;
  if (f.fraction_bits == 0) return Words(code == 255 ? nan : code == 0 ? zero + quiet_bit : Ints(code << 23));
  if (f.exponent_bits == 8) return code >> f.padding << (23 - f.fraction_bits);  // float32 cut short
  const int sign_place = f.exponent_bits + f.fraction_bits;
  const Ints smallest_normal = zero + power_of_two(min_exponent(f));
  const Ints size = Ints(code) & ((1 << sign_place) - 1), fields = size << (23 - f.fraction_bits);
  const Ints subnormal = as<Ints>(as<Floats>(fields | smallest_normal) - as<Floats>(smallest_normal));
  Ints value = fields < (1 << 23) ? subnormal : fields + power_of_two(-f.bias);
  value = size > int32_t(f.max_code) ? fields | exponent_field : value;
  value |= Ints(code >> sign_place << 31);
  return Words(Ints(code) == (f.specials == Specials::fnuz ? 1 << sign_place : -1) ? nan : value);
}

// An operand of a unit that flushes its inputs. In a tree every zero becomes +0.
INLINE Words flush_operand(const Unit& unit, const Format& format, Words x) {
  const Words zero = x & (unit.kind == Kind::tree ? 0u : uint32_t(sign_bit));
  return (Ints(x) & magnitude_bits) < power_of_two(min_exponent(format)) ? zero : x;
}

// One rounding, in integers alone. The source has at least the range and the precision of the format.
template <class Int, int source_fraction, int source_bias, class V, class Unsigned>
INLINE Unsigned encode_from(const Format& f, Rounding rounding, bool saturate, V bits) {
  constexpr Int hidden = Int(1) << source_fraction, source_inf = (2 * source_bias + 1) * hidden;
  const int dropped = source_fraction - f.fraction_bits;
  const V zero{}, one = zero + 1, max_code = zero + Int(f.max_code);
  const V beyond = max_code + 1;  // Inf, or the NaN of a format that has no Inf

  const V size = bits & (source_inf | (hidden - 1)), fraction = size & (hidden - 1);
  const V negative = bits < 0 ? ~zero : zero, significand = size < hidden ? fraction : fraction | hidden;
  const V exponent = max(V(size >> source_fraction), one) + (f.bias - source_bias);
  const V shift = min(V(max(V(1 - exponent), zero) + dropped), V(zero + (source_fraction + 2)));
  const V lost = (one << shift) - 1;

  V push = zero, inward = zero;  // inward lanes overflow to the largest finite value
  switch (rounding) {
    case Rounding::nearest_even: push = (lost + (significand >> shift & 1)) >> 1; break;
    case Rounding::nearest_away: push = (lost + 1) >> 1; break;
    case Rounding::up: inward = negative, push = lost & ~negative; break;
    case Rounding::down: inward = ~negative, push = lost & negative; break;
    default: inward = ~zero;
  }
  V code = ((max(exponent, one) - 1) << f.fraction_bits) + ((significand + push) >> shift);
  V overflow = (inward != 0) & (size < source_inf) ? max_code : beyond;
  if (saturate || f.specials == Specials::none) overflow = max_code;
  code = code > max_code ? overflow : code;

  V nan = beyond;
  if (f.specials == Specials::ieee) nan |= (fraction | hidden >> 1) >> dropped;
  code = size > source_inf ? nan : code;
  V sign = negative & V(Unsigned(one) << (f.exponent_bits + f.fraction_bits));
  if (f.specials == Specials::fnuz) sign = code == 0 ? zero : sign;
  return Unsigned(code | sign) << f.padding;
}

INLINE Words encode(const Format& f, Rounding rounding, bool saturate, Words float32) {
  return encode_from<int32_t, 23, 127, Ints, Words>(f, rounding, saturate, Ints(float32));
}

INLINE LongWords encode(const Format& f, Rounding rounding, bool saturate, LongWords float64) {
  return encode_from<int64_t, 52, 1023, Longs, LongWords>(f, rounding, saturate, Longs(float64));
}

}  // namespace
}  // namespace samebits
