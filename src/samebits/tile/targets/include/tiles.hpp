// What CUDA and HIP kernels share. The kernel defines its schedule first: ROWS, COLUMNS, WARPS_DOWN, CLUSTER_DOWN,
// CLUSTER_ACROSS and FOLDED. Its target's header defines the formats, and which elements a thread holds.

#include "indices.hpp"
#include "random.hpp"

// A value for each of a thread's rows r and columns c.
#define EACH [&](int r, int c) __attribute__((always_inline))

template <class Format> INLINE float rounded(float x) { return Format::value(Format::word(x)); }

// Global memory

// The axis UNIT, if there is one, has a stride of 1.
template <class Format, int N, int UNIT> struct Array {
  typename Format::Word* data;
  long long stride[N];
  int size[N];

  INLINE bool has(Place<N> place) const {
    bool inside = true;
    UNROLLED for (int i = 0; i < N; i++) inside &= unsigned(place.at[i]) < unsigned(size[i]);
    return inside;
  }
  INLINE auto* address(Place<N> place) const {
    auto* found = data;
    UNROLLED for (int i = 0; i < N; i++) found += place.at[i] * (i == UNIT ? 1 : stride[i]);
    return found;
  }
  INLINE float read(Place<N> place) const { return Format::value(READ_IF(has(place), address(place))); }
};

template <int N, int UNIT> INLINE int integer_at(const Array<int32, N, UNIT>& array, Place<N> place) {
  return READ_IF(array.has(place), array.address(place));
}

// The grid. A cluster takes tiles of the order in turn with the others. Where the work grows with the row, a FOLDED
// grid gives it a low tile and a high one together.

constexpr int CLUSTER = CLUSTER_DOWN * CLUSTER_ACROSS;

template <class Order> struct Grid {
  int batch, row, column;
  unsigned count, down, across, item = block_index() / CLUSTER;
  bool second = false;

  INLINE Grid(int batches, int rows, int columns)
      : count(batches),
        down((rows - 1u) / (ROWS * CLUSTER_DOWN) + 1),
        across((columns - 1u) / (COLUMNS * CLUSTER_ACROSS) + 1) {}

  INLINE bool next() {
    const unsigned height = FOLDED ? (down + 1) / 2 : down, place = item % (height * across);
    if (item >= count * height * across) return false;
    const unsigned rank = block_index() % CLUSTER;
    auto [i, j] = Order::place(place, height, across);
    batch = item / (height * across);
    if (FOLDED) {
      second = !second && 2 * i + 1 != down;
      if (second) i = down - 1 - i;
    }
    if (!second) item += block_count() / CLUSTER;
    row = (i * CLUSTER_DOWN + rank % CLUSTER_DOWN) * ROWS;
    column = (j * CLUSTER_ACROSS + rank / CLUSTER_DOWN) * COLUMNS;
    return true;
  }
};

// Registers

#ifdef LONG_ROWS
constexpr int ROW_LANES = 32;
#else
constexpr int ROW_LANES = 4;
#endif

template <class T, int R, int C> struct Tile {
  T at[R][C];

  INLINE Tile() {}
  template <class F> INLINE Tile(F value) {
    UNROLLED for (int c = 0; c < C; c++) UNROLLED for (int r = 0; r < R; r++) at[r][c] = value(r, c);
  }
  INLINE T operator()(int r, int c) const { return at[R > 1 ? r : 0][C > 1 ? c : 0]; }
};

// 16-bit values in pairs, as the matrix unit takes them.
template <class Format, int R, int C> struct Packed {
  unsigned at[R][C / 2];

  INLINE Packed() {}
  template <class F> INLINE Packed(F value) {
    UNROLLED for (int c = 0; c < C; c += 2) UNROLLED for (int r = 0; r < R; r++) at[r][c / 2] =
        pair<Format>(value(r, c), value(r, c + 1));
  }
  INLINE float operator()(int r, int c) const { return Format::value(at[R > 1 ? r : 0][c / 2] >> c % 2 * 16); }
};

template <int R, int C, class Join, class F> INLINE Tile<float, R, 1> reduced(Join join, F value) {
  Tile<float, R, 1> total(value);
  UNROLLED for (int c = 1; c < C; c++) UNROLLED for (int r = 0; r < R; r++) total.at[r][0] =
      join(total(r, 0), value(r, c));
  UNROLLED for (int apart = 1; apart < ROW_LANES; apart *= 2) UNROLLED for (int r = 0; r < R; r++) total.at[r][0] =
      join(total(r, 0), along_row(total(r, 0), apart));
  return total;
}

template <int R, int C, class F> INLINE Tile<float, R, 1> sum(F value) {
  return reduced<R, C>([](float x, float y) { return x + y; }, value);
}

template <int R, int C, class F> INLINE Tile<float, R, 1> amax(F value) {
  return reduced<R, C>([](float x, float y) { return maximum(x, y); }, value);
}

template <int R, int C, bool PAIRS, class Format, int N, int UNIT, class Where, class F>
INLINE void store(const Array<Format, N, UNIT>& array, Where place, F value) {
  UNROLLED for (int c = 0; c < C; c += 1 + PAIRS) UNROLLED for (int r = 0; r < R; r++) {
    if constexpr (PAIRS) {
      auto both = pair<Format>(value(r, c), value(r, c + 1));
      if (array.has(place(r, c))) *reinterpret_cast<decltype(both)*>(array.address(place(r, c))) = both;
    } else {
      const auto one = Format::word(value(r, c));
      if (array.has(place(r, c))) *array.address(place(r, c)) = one;
    }
  }
}

// A shared tile as `multiply` reads it: from a row of a or a column of b on, with K along its lines or across them.
template <bool ALONG_K, class S> struct Operand {
  S tile;
  int first;
};

template <bool ALONG_K, class S> INLINE Operand<ALONG_K, S> operand(S tile, int first) { return {tile, first}; }
