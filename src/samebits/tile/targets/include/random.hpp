// Random numbers, as `uniform` in maths.py gives them. The target defines `high_product`.

// One of the four numbers that a row's quartet of columns gets. Calls for the same quartet share their rounds.
INLINE float random_of_four(unsigned seed, unsigned row, unsigned quartet, unsigned which) {
  unsigned a = quartet, b = 0, c = row, d = 0;
  UNROLLED for (unsigned round = 0; round < 10; round++) {
    const unsigned old_a = a, old_c = c;
    a = high_product(old_c, 0xCD9E8D57u) ^ b ^ (seed + round * 0x9E3779B9u), b = old_c * 0xCD9E8D57u;
    c = high_product(old_a, 0xD2511F53u) ^ d ^ (round * 0xBB67AE85u), d = old_a * 0xD2511F53u;
  }
  const unsigned word = which & 2 ? (which & 1 ? d : c) : (which & 1 ? b : a);
  return float(word >> 8) * (1.0f / 16777216);
}

INLINE float random_number(unsigned seed, unsigned row, unsigned column) {
  return random_of_four(seed, row, column / 4, column % 4);
}
