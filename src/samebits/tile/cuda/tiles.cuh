// What every generated kernel uses. It needs --fmad=false, so that a * b + c rounds twice.
// The kernel defines its schedule first: ROWS, COLUMNS, WARPS_DOWN, CLUSTER_DOWN, CLUSTER_ACROSS and FOLDED.

#include "orders.cuh"

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
// A value for each of a thread's rows r and columns c.
#define EACH [&](int r, int c) __attribute__((always_inline))

INLINE int floor_div(int x, int y) { return y ? x / y - (x % y != 0 && (x < 0) != (y < 0)) : 0; }
INLINE int maximum(int x, int y) { return max(x, y); }
INLINE int minimum(int x, int y) { return min(x, y); }
INLINE int magnitude(int x) { return abs(x); }
INLINE float magnitude(float x) { return fabsf(x); }

INLINE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(y));
  return x;
}

INLINE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(y));
  return x;
}

// x, by a way that the compiler cannot see through.
INLINE float opaque(float x) { return __uint_as_float(__float_as_uint(x) ^ (gridDim.y - 1)); }

INLINE float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

// Formats. `pair` rounds two values to nearest even, and gives every NaN the same bits.

struct fp32 {
  using Word = unsigned;
  static INLINE float value(Word x) { return __uint_as_float(x); }
  static INLINE Word word(float x) { return x == x ? __float_as_uint(x) : 0x7fffffff; }
  static INLINE uint2 pair(float x, float y) { return {word(x), word(y)}; }
};

struct bf16 {
  using Word = unsigned short;
  static INLINE float value(Word x) { return __uint_as_float(unsigned(x) << 16); }
  static INLINE Word word(float x) { return pair(x, 0); }
  static INLINE unsigned pair(float x, float y) {
    unsigned both;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(x), "f"(y));
    return both;
  }
};

struct fp16 {
  using Word = unsigned short;
  static INLINE float value(Word x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
  }
  static INLINE Word word(float x) { return pair(x, 0); }
  static INLINE unsigned pair(float x, float y) {
    unsigned both;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(x), "f"(y));
    return both;
  }
};

struct e4m3 {
  using Word = unsigned char;
};
using e5m2 = e4m3;

template <class Format> INLINE float rounded(float x) { return Format::value(Format::word(x)); }

// Global memory

template <int N> struct Place {
  int at[N];
};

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
  INLINE float read(Place<N> place) const { return Format::value(has(place) ? *address(place) : 0); }
};

// The grid. A cluster takes every gridDim.x / CLUSTER-th tile of the order. Where the work grows with the row, a FOLDED
// grid gives it a low tile and a high one together.

constexpr int CLUSTER = CLUSTER_DOWN * CLUSTER_ACROSS;

template <class Order> struct Grid {
  int batch, row, column;
  unsigned count, down, across, item = blockIdx.x / CLUSTER;
  bool second = false;

  INLINE Grid(int batches, int rows, int columns)
      : count(batches),
        down((rows - 1u) / (ROWS * CLUSTER_DOWN) + 1),
        across((columns - 1u) / (COLUMNS * CLUSTER_ACROSS) + 1) {}

  INLINE bool next() {
    const unsigned height = FOLDED ? (down + 1) / 2 : down, place = item % (height * across);
    if (item >= count * height * across) return false;
    const unsigned rank = blockIdx.x % CLUSTER;
    auto [i, j] = Order::place(place, height, across);
    batch = item / (height * across);
    if (FOLDED) {
      second = !second && 2 * i + 1 != down;
      if (second) i = down - 1 - i;
    }
    if (!second) item += gridDim.x / CLUSTER;
    row = (i * CLUSTER_DOWN + rank % CLUSTER_DOWN) * ROWS;
    column = (j * CLUSTER_ACROSS + rank / CLUSTER_DOWN) * COLUMNS;
    return true;
  }
};

// Registers. A warp holds slabs of 16 rows. A thread has two rows of each slab, and two columns of every eight.

INLINE int lane() { return threadIdx.x % 32; }
INLINE int row_of(int r) { return r / 2 * 16 * WARPS_DOWN + r % 2 * 8 + lane() / 4; }
INLINE int column_of(int c) { return c / 2 * 8 + c % 2 + lane() % 4 * 2; }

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

  template <class F> INLINE Packed(F value) {
    UNROLLED for (int c = 0; c < C; c += 2) UNROLLED for (int r = 0; r < R; r++) at[r][c / 2] =
        Format::pair(value(r, c), value(r, c + 1));
  }
  INLINE float operator()(int r, int c) const { return Format::value(at[r][c / 2] >> c % 2 * 16); }
};

template <int R, int C, class Join, class F> INLINE Tile<float, R, 1> reduced(Join join, F value) {
  Tile<float, R, 1> total(value);
  UNROLLED for (int c = 1; c < C; c++) UNROLLED for (int r = 0; r < R; r++) total.at[r][0] =
      join(total(r, 0), value(r, c));
  UNROLLED for (int apart = 1; apart < 4; apart *= 2) UNROLLED for (int r = 0; r < R; r++) total.at[r][0] =
      join(total(r, 0), __shfl_xor_sync(~0u, total(r, 0), apart));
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
      auto both = Format::pair(value(r, c), value(r, c + 1));
      if (array.has(place(r, c))) *reinterpret_cast<decltype(both)*>(array.address(place(r, c))) = both;
    } else {
      const auto one = Format::word(value(r, c));
      if (array.has(place(r, c))) *array.address(place(r, c)) = one;
    }
  }
}

// Shared memory. A tile is LINES runs of LENGTH bytes, cut into panels WIDTH bytes wide. The swizzle is TMA's unless
// another is given.

extern __shared__ __align__(1024) char shared_memory[];
INLINE unsigned shared_address(int offset) { return unsigned(__cvta_generic_to_shared(shared_memory)) + offset; }

template <int LINES_, int LENGTH_, int WIDTH_, int SHIFT = 3, int MASK = WIDTH_ - 16> struct Shared {
  static constexpr int LINES = LINES_, LENGTH = LENGTH_, WIDTH = WIDTH_;
  unsigned address;

  static INLINE unsigned plain(unsigned line, unsigned byte) {
    return (byte / WIDTH * LINES + line) * WIDTH + byte % WIDTH;
  }
  INLINE unsigned swizzled(unsigned line, unsigned byte) const {
    return address + plain(line, byte ^ (line * WIDTH >> SHIFT & MASK));
  }
};

// A shared tile as `multiply` reads it: from a row of a or a column of b on, with K along its lines or across them.
template <bool ALONG_K, class S> struct Operand {
  S tile;
  int first;
};

template <bool ALONG_K, class S> INLINE Operand<ALONG_K, S> operand(S tile, int first) { return {tile, first}; }
