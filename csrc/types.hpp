// Plain descriptions of formats and arithmetic, shared by the driver and every kernel build.
#pragma once

#include <cstdint>

namespace samebits {

enum class Rounding { nearest_even, nearest_away, toward_zero, up, down };

// Which codes are not numbers: IEEE's, only the all-ones NaN, or only the NaN in place of -0.
enum class Specials { ieee, fn, fnuz };

struct Format {
  int exponent_bits;
  int fraction_bits;
  int bias;
  int padding;  // unused low bits of the word
  Specials specials;
  int64_t max_code;  // of the largest finite value, without padding
};

// Blocks of products are aligned to their largest exponent, cut, summed with c and rounded once.
struct AlignedSum {
  int block;
  int alignment_bits;
  int exponent_floor;
  int result_bits;  // fraction bits that the rounding keeps
  Rounding rounding;
};

struct Unit {
  AlignedSum sum;
  Format a, b;  // as the adder sees them, which fixes the exponent of a subnormal
  Format accumulator;
  int k;  // K is padded with zeros to a multiple of this
  // When not 0, each instruction deals runs of this many products to its blocks in turn, sums them
  // from zero, and adds c last, to nearest even.
  int run;
};

}  // namespace samebits
