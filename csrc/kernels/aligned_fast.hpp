// The aligned block sum for operands of ordinary size, in float32 and int32 lanes.
//
// A product of two short significands is exact in float32. Scaled by its output's power of two and
// converted with truncation, it is the very integer that the hardware adds. Converting the sum
// back, with the CPU in the unit's rounding mode, is the unit's rounding.
#pragma once

#include "narrow.hpp"
#include "survey.hpp"

namespace samebits {
namespace {

// Sums that may pass 31 bits keep a second count, of their bits from this place up.
constexpr int high_place = 12;

// The finest bit that the fast path takes: below it, a block's scale would leave float32's range.
constexpr int finest_bit(const AlignedSum& sum) { return sum.alignment_bits - 126; }

// A bound on a block's sum, in units of its last kept bit, when B's significands add up to `weight`.
inline double sum_bound(const AlignedSum& sum, double weight) {
  return (2 * weight + 2) * double(int64_t(1) << sum.alignment_bits);
}

// Whether every step on this tile is exact: nothing can overflow or reach float32's subnormals.
bool is_ordinary(const Unit& unit, const Tile& tile) {
  const AlignedSum& sum = unit.sum;
  const Survey &a = tile.a_survey, &b = tile.b_survey;
  const int fraction_bits = unit.a.fraction_bits + unit.b.fraction_bits;
  const bool unit_fits = fraction_bits <= 22 && sum.alignment_bits >= 2 && sum.alignment_bits <= 29 &&
                         sum_bound(sum, 2 * sum.block) < 0x1p23 * (1 << high_place) && sum.exponent_floor <= 80 &&
                         sum.result_bits != 22 && sum.rounding != Rounding::nearest_away;
  const bool operands_fit = min(a.low, b.low) >= -reach && max(a.high, b.high) <= reach &&
                            a.low + b.low - fraction_bits >= finest_bit(sum) && a.high + b.high <= 80;
  if (!unit_fits || !operands_fit) return false;

  Ints odd{};
  for (int i = 0; i < tile.rows * width; i += lanes) {
    const Ints size = load<Ints>(tile.c + i) & magnitude_bits;
    odd |= (size > 0) & (size < power_of_two(finest_bit(sum) + 23));
    odd |= (size >= power_of_two(100)) & (size < exponent_field);
  }
  return greatest(Words(odd)) == 0;
}

// The neighbour of an inexact x + error whose last bit is odd: rounding it again is then harmless.
inline Floats round_to_odd(Floats x, Floats error) {
  const Ints toward_zero = Ints(x) + ((Ints(x) ^ Ints(error)) >> 31);
  return error != 0 ? Floats(toward_zero | 1) : x;
}

// wide: a sum may not fit int32. narrow: the result has fewer bits than float32. used: strips that
// hold columns.
template <bool wide, bool narrow, int used> class FastBlock {
 public:
  FastBlock(const Unit& unit, int block)
      : block_(block),
        group_(wide ? 1 << (29 - unit.sum.alignment_bits) : block_),
        bits_(unit.sum.alignment_bits << 23),
        farthest_(Bytes{} + uint8_t(2 * reach - max(unit.sum.exponent_floor, finest_bit(unit.sum)))),
        round_(unit.accumulator, unit.sum.result_bits) {}

  // One block for one row of the tile.
  void operator()(uint32_t* c, const uint32_t* a, const uint32_t* a_exponents, const uint32_t* b,
                  const uint32_t* b_exponents) const {
    const Words fields = product_exponents(a_exponents, b_exponents);
    Floats scale[strips];
    Words sum[strips];
    Ints high[strips];
    UNROLL for (int s = 0; s < used; ++s) {
      const Ints before = load<Ints>(c + s * lanes);
      Ints own = before & exponent_field;
      if (narrow) own = own == 0 ? own : max(own, round_.smallest_normal);
      const Ints products = Ints(s < 3 ? fields << (23 - 8 * s) : fields >> 1) & exponent_field;
      scale[s] = Floats((one_over + bits_) - Words(max(own, products)));
      sum[s] = Words(truncate(Floats(before) * scale[s]));
      if (wide) high[s] = Ints(sum[s]) >> high_place;
    }

    if (wide) {
      for (int first = 0; first < block_; first += group_) {
        Words part[strips] = {};
        add_products(part, scale, a + first, b + first * width, min(group_, block_ - first));
        UNROLL for (int s = 0; s < used; ++s) sum[s] += part[s], high[s] += Ints(part[s]) >> high_place;
      }
    } else {
      add_products(sum, scale, a, b, block_);
    }

    UNROLL for (int s = 0; s < used; ++s) {
      Floats after = (wide ? join(high[s], sum[s]) : convert(Ints(sum[s]))) * Floats(one_over - Words(scale[s]));
      if (narrow) after = round_(after);
      const Ints before = load<Ints>(c + s * lanes);  // an Inf or NaN stays
      store(c + s * lanes, (before & exponent_field) == exponent_field ? before : Ints(after));
    }
  }

 private:
  static constexpr uint32_t one_over = 254u << 23;  // less the bits of 2^e, it gives those of 2^-e

  // The largest exponent among each output's products, or the floor, as a float32 exponent field.
  Words product_exponents(const uint32_t* a, const uint32_t* b) const {
    Bytes nearest = farthest_;
    _Pragma("GCC unroll 4") for (int k = 0; k < block_; ++k)
      nearest = min(nearest, saturating_add(Bytes(Words{} + a[k]), load<Bytes>(b + k * lanes)));
    return Words(uint8_t(2 * reach + 127) - nearest);
  }

  static void add_products(Words* sum, const Floats* scale, const uint32_t* a, const uint32_t* b, int count) {
    _Pragma("GCC unroll 4") for (int k = 0; k < count; ++k) {
      const Floats x = Floats(Words{} + a[k]);
      UNROLL for (int s = 0; s < used; ++s)
        sum[s] += Words(truncate(x * load<Floats>(b + k * width + s * lanes) * scale[s]));
    }
  }

  static Floats convert(Ints sum) {
    const Floats x = to_floats(sum);
    return narrow ? round_to_odd(x, to_floats(Ints(Words(sum) - Words(truncate(x))))) : x;
  }

  // The sum from its high count and its value modulo 2^32: two exact floats, added with one rounding.
  static Floats join(Ints high, Words wrapped) {
    const Floats upper = to_floats(high) * float(1 << high_place);
    const Floats lower = to_floats(Ints(wrapped - (Words(high) << high_place))), x = upper + lower;
    return narrow ? round_to_odd(x, lower - (x - upper)) : x;
  }

  int block_, group_;  // `group_` products always fit int32
  uint32_t bits_;
  Bytes farthest_;
  Narrowing round_;
};

// Rows are the inner loop: they are independent, so the CPU overlaps one's latency with the next.
template <bool wide, bool narrow, int used, int known_block = 0>
__attribute__((noinline, flatten)) void run_blocks(const Unit& unit, const Tile& tile) {
  const int block = known_block ? known_block : unit.sum.block;
  const FastBlock<wide, narrow, used> step(unit, block);
  const Tile t = tile;
  for (int k = 0; k < t.depth; k += block)
    for (int row = 0; row < t.rows; ++row) {
      const int at = row * t.a_pitch + k;
      step(t.c + row * width, t.a + at, t.a_exponents + at, t.b + k * width, t.b_exponents + k * lanes);
    }
}

template <bool wide, bool narrow> void run_variant(const Unit& unit, const Tile& tile) {
  with_strips(tile.columns, [&](auto used) {
    if constexpr (!wide && used.value == strips) {  // the common sizes gain from loops of known length
      if (unit.sum.block == 4) return run_blocks<wide, narrow, strips, 4>(unit, tile);
      if (unit.sum.block == 8) return run_blocks<wide, narrow, strips, 8>(unit, tile);
      if (unit.sum.block == 16) return run_blocks<wide, narrow, strips, 16>(unit, tile);
    }
    run_blocks<wide, narrow, used.value>(unit, tile);
  });
}

void chain_fast(const Unit& unit, const Tile& tile) {
  const bool wide = sum_bound(unit.sum, tile.b_survey.weight) > 0x1p31 - 0x1p8, narrow = unit.sum.result_bits < 23;
  const FpState state(unit.sum.rounding);
  if (wide) narrow ? run_variant<true, true>(unit, tile) : run_variant<true, false>(unit, tile);
  else narrow ? run_variant<false, true>(unit, tile) : run_variant<false, false>(unit, tile);

  for (int i = 0; i < tile.rows * width; i += lanes) {
    const Ints c = load<Ints>(tile.c + i);
    store(tile.c + i, is_nan(c) ? splat(nan_word) : c == sign_bit ? Ints{} : c);
  }
}

}  // namespace
}  // namespace samebits
