// Indices, in the C++ that every target takes.

INLINE int floor_div(int x, int y) { return y ? x / y - (x % y != 0 && (x < 0) != (y < 0)) : 0; }

struct int32 {
  using Word = int;
};

template <int N> struct Place {
  int at[N];
};

// The orders of samebits.perf.orders. `place` gives the tile of the n-th block, in a grid `down` by `across`.

struct Cell {
  unsigned row, column;
};

template <unsigned HEIGHT> struct Grouped {
  static Cell place(unsigned n, unsigned down, unsigned across) {
    const unsigned top = n / across / HEIGHT * HEIGHT, within = n - top * across;
    const unsigned height = down - top < HEIGHT ? down - top : HEIGHT;
    return {top + within % height, within / height};
  }
};

using RowMajor = Grouped<1>;

// From the whole square down, n passes over each quarter's tiles in the curve's order until it is in one.
struct Hilbert {
  static unsigned inside(unsigned start, unsigned side, unsigned end) {
    return start >= end ? 0 : end - start < side ? end - start : side;
  }
  static Cell place(unsigned n, unsigned down, unsigned across) {
    unsigned side = 1, swapped = 0, flipped = 0;
    while (side < down || side < across) side *= 2;
    Cell corner{0, 0};
    for (side /= 2; side; side /= 2)
      for (unsigned quarter = 0;; quarter++) {
        const unsigned low = quarter / 2, right = (quarter ^ low) & 1;
        const unsigned row = corner.row + ((swapped ? right : low) ^ flipped) * side;
        const unsigned column = corner.column + ((swapped ? low : right) ^ flipped) * side;
        const unsigned count = inside(row, side, down) * inside(column, side, across);
        if (n < count || quarter == 3) {
          corner = {row, column};
          if (!right) swapped ^= 1, flipped ^= low;
          break;
        }
        n -= count;
      }
    return corner;
  }
};

template <unsigned WINDOW, unsigned CHUNK, unsigned CHIPLETS> struct Chiplet {
  static Cell place(unsigned n, unsigned down, unsigned across) {
    const unsigned DEAL = CHIPLETS * CHUNK;
    if (n < down * across / DEAL * DEAL) n = n / DEAL * DEAL + n % CHIPLETS * CHUNK + n / CHIPLETS % CHUNK;
    return Grouped<WINDOW>::place(n, down, across);
  }
};
