// Arithmetic from IEEE operations and integers alone, for GPUs whose own forms of it were never recorded.

INLINE int maximum(int x, int y) { return x > y ? x : y; }
INLINE int minimum(int x, int y) { return x < y ? x : y; }
INLINE int magnitude(int x) { return x < 0 ? -x : x; }
INLINE unsigned high_product(unsigned x, unsigned y) { return unsigned(decltype(sizeof(0))(x) * y >> 32); }
INLINE float magnitude(float x) { return from_bits(to_bits(x) & 0x7fffffff); }

// Each choice is between values that are there already, so that it compiles to no branch.
INLINE float either(bool first, float x, float y) { return first ? x : y; }

INLINE float maximum(float x, float y) {
  return either(x == y, from_bits(to_bits(x) & to_bits(y)), either(x != x, x, either(x > y, x, y)));
}

INLINE float minimum(float x, float y) {
  return either(x == y, from_bits(to_bits(x) | to_bits(y)), either(x != x, x, either(x < y, x, y)));
}

// As polynomial_exp2 in maths.py.
INLINE float power_of_two(float x) {
  const float near = either(x >= -126.0f, either(x < 128.0f, x, 0.0f), 0.0f), whole = nearest_whole(near),
              rest = near - whole;
  float power = fused(rest, 0.000153264715f, 0.00133908074f);
  power = fused(power, rest, 0.00961850584f);
  power = fused(power, rest, 0.0555035993f);
  power = fused(power, rest, 0.240226477f);
  power = fused(power, rest, 0.693147182f);
  power = fused(power, rest, 1.0f);
  const float beyond = either(x < 0.0f, 0.0f, x + from_bits(0x7f800000));
  return either(near == x, from_bits(to_bits(power) + (unsigned(int(whole)) << 23)), beyond);
}

// Formats. `word` rounds to nearest even, and gives every NaN the same bits.

struct fp32 {
  using Word = unsigned;
  static INLINE float value(Word x) { return from_bits(x); }
  static INLINE Word word(float x) { return x == x ? to_bits(x) : 0x7fffffff; }
};

struct bf16 {
  using Word = unsigned short;
  static INLINE float value(Word x) { return from_bits(unsigned(x) << 16); }
  static INLINE Word word(float x) { return x == x ? (to_bits(x) + 0x7fff + (to_bits(x) >> 16 & 1)) >> 16 : 0x7fff; }
};

struct fp16 {
  using Word = unsigned short;
  static INLINE float value(Word x) { return from_half(x); }
  static INLINE Word word(float x) { return x == x ? to_half(x) : 0x7fff; }
};
