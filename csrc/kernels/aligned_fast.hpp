// The aligned block sum for operands of ordinary size, in float32 and int32 lanes.
//
// A product of two short significands is exact in float32. Scaled by its output's power of two and
// converted with truncation, it is the very integer that the hardware adds. Converting the sum
// back, with the CPU in the unit's rounding mode, is the unit's rounding.
#pragma once

#include "fast.hpp"

namespace samebits {
namespace {

// Sums that may pass 31 bits keep a second count, of their bits from this place up.
constexpr int high_place = 16;

// The finest bit that this path takes: below it, a block's scale would leave float32's range.
constexpr int finest_bit(const Unit& unit) { return unit.alignment_bits - 126; }

// A bound on a block's sum, in units of its last kept bit, when B's significands add up to `weight`.
inline double sum_bound(const Unit& unit, double weight) {
  return (2 * weight + 2) * double(int64_t(1) << unit.alignment_bits);
}

// wide: a sum may not fit int32. narrow: the CPU's conversion is not the whole rounding. used: strips
// that hold columns.
template <bool wide, bool narrow, int used, int known_block = 0> class AlignedBlock {
 public:
  const int block;

  explicit AlignedBlock(const Unit& unit)
      : block(known_block ? known_block : unit.block),
        group_(wide ? 1 << (29 - unit.alignment_bits) : block),
        bits_(unit.alignment_bits << 23),
        away_(unit.rounding == Rounding::nearest_away),
        full_(unit.result_bits == 23),
        floor_(distance_of(max(unit.exponent_floor, finest_bit(unit)))),
        round_(unit.accumulator, unit.result_bits) {}

  void operator()(Place at) const {
    const Words fields = product_exponents(at.a_exponents, at.b_exponents, block, floor_);
    Floats scale[strips];
    Words sum[strips];
    Ints high[strips];
    UNROLL for (int s = 0; s < used; ++s) {
      const Ints before = load<Ints>(at.c + s * lanes);
      Ints own = before & exponent_field;
      if (narrow) own = own == 0 ? own : max(own, round_.smallest_normal);
      scale[s] = Floats((one_over + bits_) - Words(max(own, strip_powers(fields, s))));
      sum[s] = Words(truncate(Floats(before) * scale[s]));
      if (wide) high[s] = Ints(sum[s]) >> high_place;
    }

    if (wide) {
      for (int first = 0; first < block; first += group_) {
        Words part[strips] = {};
        add_products(part, scale, at.a + first, at.b + first * width, min(group_, block - first));
        UNROLL for (int s = 0; s < used; ++s) sum[s] += part[s], high[s] += Ints(part[s]) >> high_place;
      }
    } else {
      add_products(sum, scale, at.a, at.b, block);
    }

    UNROLL for (int s = 0; s < used; ++s) {
      Floats x, error;  // the sum in the current rounding, and what that lost
      if (wide) {       // from its high count and its value modulo 2^32, as two exact floats
        const Floats upper = to_floats(high[s]) * float(1 << high_place);
        const Floats lower = to_floats(Ints(sum[s] - (Words(high[s]) << high_place)));
        x = upper + lower, error = lower - (x - upper);
      } else {
        x = to_floats(Ints(sum[s])), error = to_floats(Ints(sum[s] - Words(truncate(x))));
      }
      const Floats step = Floats(one_over - Words(scale[s]));
      replace_finite(at.c + s * lanes, narrow ? finish(x, error, step) : x * step);
    }
  }

 private:
  static void add_products(Words* sum, const Floats* scale, const uint32_t* a, const uint32_t* b, int count) {
    _Pragma("GCC unroll 4") for (int k = 0; k < count; ++k) UNROLL for (int s = 0; s < used; ++s) sum[s] +=
        Words(truncate(broadcast(a[k]) * load<Floats>(b + k * width + s * lanes) * scale[s]));
  }

  Floats finish(Floats x, Floats error, Floats step) const {
    if (!away_) return round_(round_to_odd(x, error) * step);
    if (!full_) return round_(x == 0 ? x : Floats(Ints(round_to_odd(x, error) * step) | 1));  // just past any tie
    const Floats other = x + 2 * error;                                                       // exact only at a tie
    return ((other - x == 2 * error) & ((Ints(x) ^ Ints(error)) >= 0) ? other : x) * step;
  }

  int group_;  // this many products always fit int32
  uint32_t bits_;
  bool away_, full_;
  Bytes floor_;
  Narrowing round_;
};

template <bool wide, bool narrow> void run_aligned(const Unit& unit, const Tile& tile) {
  with_strips(tile.columns, [&](auto used) {
    if constexpr (!wide && used.value == strips) {  // the common sizes gain from loops of known length
      if (unit.block == 4) return run_blocks<AlignedBlock<wide, narrow, strips, 4>>(unit, tile);
      if (unit.block == 8) return run_blocks<AlignedBlock<wide, narrow, strips, 8>>(unit, tile);
      if (unit.block == 16) return run_blocks<AlignedBlock<wide, narrow, strips, 16>>(unit, tile);
    }
    run_blocks<AlignedBlock<wide, narrow, used.value>>(unit, tile);
  });
}

bool try_aligned(const Unit& unit, const Tile& tile) {
  if (!sums_in_integers(unit) || unit.alignment_rounding != Rounding::toward_zero || unit.alignment_bits < 2 ||
      unit.alignment_bits > 29 || sum_bound(unit, 2 * unit.block) >= 0x1p22 * (1 << high_place) ||
      unit.exponent_floor > 80 || !is_ordinary(unit, tile, finest_bit(unit), 80))
    return false;
  const bool wide = sum_bound(unit, tile.b_survey.weight) > 0x1p31 - 0x1p8;
  const bool narrow = unit.result_bits < 23 || unit.rounding == Rounding::nearest_away;
  const FpState state(unit.rounding);
  if (wide) narrow ? run_aligned<true, true>(unit, tile) : run_aligned<true, false>(unit, tile);
  else narrow ? run_aligned<false, true>(unit, tile) : run_aligned<false, false>(unit, tile);
  settle(unit, tile);
  return true;
}

}  // namespace
}  // namespace samebits
