// AMD's grouped and ones' complement sums for operands of ordinary size, in int32 lanes.
#pragma once

#include "fast.hpp"

namespace samebits {
namespace {

// A narrower window than the aligned sum's: a tiny term must still scale to a nonzero float, since
// its sign alone can count.
constexpr int amd_finest = -76, amd_highest = 40, amd_floor = -90;

constexpr int c_bits = 29;  // c can have this many bits below its exponent, and leave room in int32

inline Ints shift_down(Ints x, Ints power_ratio) { return x >> min(power_ratio >> 23, splat(31)); }

template <int groups, int known_group> class GroupedBlock {
 public:
  const int block;

  explicit GroupedBlock(const Unit& unit)
      : block(groups * (known_group ? known_group : unit.group)),
        bits_(unit.alignment_bits << 23),
        sum_bits_(min(unit.sum_bits, c_bits) << 23),
        reach_(unit.c_reach << 23),
        floors_(unit.alignment_rounding == Rounding::down),
        joined_(unit.joined || groups == 1),
        long_(unit.sum_bits > c_bits),
        accumulate_(unit) {}

  void operator()(Place at) const {
    const int group = block / groups;
    Ints grid[groups][strips], sum[groups][strips] = {};
    UNROLL for (int g = 0; g < groups; ++g) {
      const int first = g * group;
      const Words fields =
          product_exponents(at.a_exponents + first, at.b_exponents + first * lanes, group, distance_of(amd_floor));
      UNROLL for (int s = 0; s < strips; ++s) grid[g][s] = strip_powers(fields, s) - bits_;
      const auto add_products = [&](auto cut) {
        _Pragma("GCC unroll 4") for (int k = first; k < first + group; ++k) UNROLL for (int s = 0; s < strips; ++s)
            sum[g][s] +=
            cut(broadcast(at.a[k]) * load<Floats>(at.b + k * width + s * lanes) * Floats(one_over - Words(grid[g][s])));
      };
      if (floors_) add_products([](Floats x) { return floor_to_ints(x); });
      else add_products([](Floats x) { return truncate(x); });
    }

    UNROLL for (int s = 0; s < strips; ++s) {
      const Ints c = load<Ints>(at.c + s * lanes), own = max(c & exponent_field, accumulate_.smallest_normal());
      const Ints finest = max(grid[0][s], grid[groups - 1][s]), step = max(finest, own - sum_bits_);
      Ints kept = floor_to_ints(Floats(c) * Floats(one_over - Words(step))), products = sum[0][s];
      if (reach_) kept = own - bits_ < finest - reach_ ? Ints{} : kept;
      if (groups == 2) {
        const Ints onto = joined_ ? finest : step;
        products =
            shift_down(sum[0][s], onto - grid[0][s]) + shift_down(sum[groups - 1][s], onto - grid[groups - 1][s]);
      }
      const Ints total = long_ ? long_total(products, kept, (step - finest) >> 23)
                               : plus(joined_ ? shift_down(products, step - finest) : products, kept);
      replace_finite(at.c + s * lanes, accumulate_(total, Floats(step)));
    }
  }

 private:
  static Ints plus(Ints x, Ints y) { return Ints(Words(x) + Words(y)); }  // an Inf in c gives any bits

  // CDNA3 keeps 3 more bits than int32 has room for, and then cuts the total to 31. They can only
  // break a tie, so one sticky bit stands for those that the cut leaves.
  static Ints long_total(Ints products, Ints c, Ints shift) {
    const Ints three = splat(3), spare = min(shift, three), fine = products >> min(shift - spare, splat(31));
    const Ints total = plus(fine >> spare, c), below = Ints(Words(fine) << Words(three - spare)) & 7;
    const Ints cut = min(Ints(Words(total ^ total >> 31) >> 29), splat(2));
    return total | min(below >> cut, splat(1));
  }

  int32_t bits_, sum_bits_, reach_;
  bool floors_, joined_, long_;
  Accumulate accumulate_;
};

class ComplementBlock {
 public:
  static constexpr int block = 2;

  explicit ComplementBlock(const Unit& unit)
      : bits_(unit.alignment_bits << 23), sum_bits_(unit.sum_bits << 23), accumulate_(unit) {}

  void operator()(Place at) const {
    const Words fields = product_exponents(at.a_exponents, at.b_exponents, block, distance_of(amd_floor));
    UNROLL for (int s = 0; s < strips; ++s) {
      const Ints c = load<Ints>(at.c + s * lanes), sign = c & sign_bit;
      const Ints own = max(c & exponent_field, accumulate_.smallest_normal()), products = strip_powers(fields, s);
      const Ints step = max(products - bits_, own - sum_bits_);
      const Floats scale = Floats(Ints(one_over - Words(step)) | sign);
      Words sum = Words(truncate(Floats(c) * scale));
      _Pragma("GCC unroll 2") for (int k = 0; k < block; ++k) {
        const Floats x = broadcast(at.a[k]) * load<Floats>(at.b + k * width + s * lanes) * scale;
        sum += Words(truncate(x)) + Words(Ints(x) >> 31);
      }
      const Floats d = accumulate_(Ints(sum), Floats(step | sign));
      const Ints empty = (products == power_of_two(amd_floor)) & (c == sign);  // every term is zero
      replace_finite(at.c + s * lanes, empty ? Floats{} : d + 0.0f);
    }
  }

 private:
  int32_t bits_, sum_bits_;
  Accumulate accumulate_;
};

// Whether the products of a block, at their largest, leave room in int32 for c.
inline bool fits_int32(const Unit& unit) {
  const auto top = [](const Format& f) { return 2 - 1.0 / (1 << f.fraction_bits); };
  return sums_in_integers(unit) && unit.rounding == Rounding::nearest_even && unit.alignment_bits <= 26 &&
         unit.block * (top(unit.a) * top(unit.b) * (1 << unit.alignment_bits) + 1) <= 0x1p30 - 0x1p26;
}

bool try_grouped(const Unit& unit, const Tile& tile) {
  const int groups = unit.block / unit.group;
  const bool is_short = unit.sum_bits <= c_bits && !unit.total_bits;
  const bool is_long = unit.sum_bits == 32 && unit.total_bits == 31 && (unit.joined || groups == 1) &&
                       unit.accumulator.fraction_bits == 23;
  const bool cuts = unit.alignment_rounding == Rounding::toward_zero || unit.alignment_rounding == Rounding::down;
  if (!(is_short || is_long) || !cuts || groups > 2 || unit.alignment_bits < 14 || !fits_int32(unit) ||
      !is_ordinary(unit, tile, amd_finest, amd_highest))
    return false;
  if (groups == 1 && unit.group == 4) run_blocks<GroupedBlock<1, 4>>(unit, tile);
  else if (groups == 1) run_blocks<GroupedBlock<1, 0>>(unit, tile);
  else if (unit.group == 2) run_blocks<GroupedBlock<2, 2>>(unit, tile);
  else run_blocks<GroupedBlock<2, 0>>(unit, tile);
  settle(unit, tile);
  return true;
}

bool try_complement(const Unit& unit, const Tile& tile) {
  // With fewer bits for the sum, zero products of the other sign could wear c down into subnormals.
  if (unit.alignment_bits != 24 || unit.sum_bits != 26 || unit.block != 2 || !fits_int32(unit) ||
      !is_ordinary(unit, tile, amd_finest + 14, amd_highest))
    return false;
  run_blocks<ComplementBlock>(unit, tile);
  settle(unit, tile);
  return true;
}

}  // namespace
}  // namespace samebits
