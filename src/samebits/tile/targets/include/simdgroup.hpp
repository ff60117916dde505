// Metal: threads copy tiles into threadgroup memory, and SIMD-groups multiply them as 8 x 8 simdgroup_matrix values.
// Apple's compiler never saw this, so it keeps to C++14 with no lambdas and no member functions that have a `this`.
// The kernel defines ROWS, COLUMNS, WARPS_DOWN and THREADS first.

#include <metal_simdgroup_matrix>
#include <metal_stdlib>

#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
// A thread's rows r and columns c.
#define EACH(R, C) UNROLLED for (int c = 0; c < C; c++) UNROLLED for (int r = 0; r < R; r++)
#ifdef LONG_ROWS  // a SIMD-group holds whole rows, and a thread eight columns of every 256
#define row_of(r) ((r) * WARPS_DOWN)
#define column_of(c) ((c) / 8 * 256 + (c) % 8 + lane * 8)
#else  // a thread has one row of each slab of 8, and two columns of every eight
#define row_of(r) ((r) * 8 * WARPS_DOWN + (lane >> 2 & 4) + (lane >> 1 & 3))
#define column_of(c) ((c) / 2 * 8 + (c) % 2 + (lane >> 1 & 4) + (lane & 1) * 2)
#endif

namespace samebits {

INLINE float from_bits(unsigned x) { return as_type<float>(x); }
INLINE unsigned to_bits(float x) { return as_type<unsigned>(x); }
INLINE float fused(float x, float y, float z) { return metal::fma(x, y, z); }
INLINE float root(float x) { return metal::precise::sqrt(x); }
INLINE float nearest_whole(float x) { return metal::rint(x); }
INLINE float from_half(unsigned short x) { return float(as_type<half>(x)); }
INLINE unsigned short to_half(float x) { return as_type<unsigned short>(half(x)); }

#include "indices.hpp"
#include "scalars.hpp"

#include "random.hpp"

template <class Format> INLINE float rounded(float x) { return Format::value(Format::word(x)); }

// A row-major array of signed words.
template <class Format, class Pointer, int N> struct Array {
  Pointer data;
  int size[N];
};

// -1 for a place outside it.
template <class Format, class Pointer, int N> INLINE long offset_of(Array<Format, Pointer, N> x, Place<N> place) {
  long offset = 0;
  bool inside = true;
  UNROLLED for (int i = 0; i < N; i++) {
    inside = inside && unsigned(place.at[i]) < unsigned(x.size[i]);
    offset = offset * x.size[i] + (inside ? place.at[i] : 0);
  }
  return inside ? offset : -1;
}

template <class Format, class Pointer, int N> INLINE float read_at(Array<Format, Pointer, N> x, Place<N> place) {
  const long offset = offset_of(x, place);
  return offset < 0 ? 0.0f : Format::value(as_type<typename Format::Word>(x.data[offset]));
}

template <class Pointer, int N> INLINE int integer_at(Array<int32, Pointer, N> x, Place<N> place) {
  const long offset = offset_of(x, place);
  return offset < 0 ? 0 : as_type<int>(x.data[offset]);
}

template <class Format, class Pointer, int N>
INLINE void write_at(Array<Format, Pointer, N> x, Place<N> place, float value) {
  const long offset = offset_of(x, place);
  if (offset >= 0) x.data[offset] = Format::word(value);
}

struct Corner {
  int batch, row, column;
};

template <class Order> INLINE Corner corner_of(unsigned block, int rows, int columns) {
  const unsigned down = (rows - 1) / ROWS + 1, across = (columns - 1) / COLUMNS + 1;
  const Cell cell = Order::place(block % (down * across), down, across);
  return {int(block / (down * across)), int(cell.row) * ROWS, int(cell.column) * COLUMNS};
}

// Registers

template <class T, int R, int C> struct Tile {
  T at[R][C];
};

template <bool SUM> INLINE float joined(float x, float y) { return SUM ? x + y : maximum(x, y); }

// Of the lanes that share a row.
template <bool SUM> INLINE float along_row(float x) {
#ifdef LONG_ROWS
  UNROLLED for (int apart = 1; apart < 32; apart *= 2) x = joined<SUM>(x, metal::simd_shuffle_xor(x, ushort(apart)));
  return x;
#else
  x = joined<SUM>(x, metal::simd_shuffle_xor(x, ushort(1)));
  return joined<SUM>(x, metal::simd_shuffle_xor(x, ushort(8)));
#endif
}

// Threadgroup memory. A tile is LINES runs of LENGTH elements, which start PITCH apart.

template <class T, int LINES, int LENGTH, int PITCH> struct Shared {
  threadgroup char* address;
};

template <class T, int LINES, int LENGTH, int PITCH, class Format, class Pointer, int N>
INLINE void fetch(Shared<T, LINES, LENGTH, PITCH> tile, Array<Format, Pointer, N> x, Place<N> corner, int index) {
  for (int run = index; run < LINES * LENGTH / 8; run += THREADS) {
    const int line = run / (LENGTH / 8), first = run % (LENGTH / 8) * 8;
    Place<N> place = corner;
    place.at[N - 2] += line;
    place.at[N - 1] += first;
    const long offset = offset_of(x, place);
    const int count = offset < 0 ? 0 : x.size[N - 1] - place.at[N - 1];
    threadgroup T* to = (threadgroup T*)tile.address + line * PITCH + first;
    if (count >= 8) {
      UNROLLED for (int i = 0; i < 8; i++) to[i] = as_type<T>(x.data[offset + i]);
    } else {
      for (int i = 0; i < 8; i++) to[i] = i < count ? as_type<T>(x.data[offset + i]) : as_type<T>(short(0));
    }
  }
}

INLINE void receive() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

// A shared tile as `multiply` reads it: from a row of a or a column of b on, with K along its lines or across them.
template <bool ALONG_K, class T, int PITCH> struct Operand {
  const threadgroup T* data;
};

template <bool ALONG_K, class T, int LINES, int LENGTH, int PITCH>
INLINE Operand<ALONG_K, T, PITCH> operand(Shared<T, LINES, LENGTH, PITCH> tile, int first) {
  return {(const threadgroup T*)tile.address + first * (ALONG_K ? PITCH : 1)};
}

// 8 rows of a or columns of b, and 8 terms.
template <class Format, bool IS_B, bool ALONG_K, class T, int PITCH>
INLINE void piece(thread metal::simdgroup_matrix<T, 8, 8>& found, Operand<ALONG_K, T, PITCH> x, int offset, int step) {
  const threadgroup T* start = x.data + (ALONG_K ? offset * PITCH + 8 * step : 8 * step * PITCH + offset);
  metal::simdgroup_load(found, start, ulong(PITCH), ulong2(0, 0), ALONG_K == IS_B);
}

template <class Format, bool IS_B, class T, int R, int C>
INLINE void piece(thread metal::simdgroup_matrix<T, 8, 8>& found, const thread Tile<float, R, C>& x, int offset,
                  int step) {
  found.thread_elements()[0] = as_type<T>(Format::word(x.at[offset / (8 * WARPS_DOWN)][2 * step]));
  found.thread_elements()[1] = as_type<T>(Format::word(x.at[offset / (8 * WARPS_DOWN)][2 * step + 1]));
}

// d += a @ b
template <class Format, class T, int STEPS, int R, int C, class A, class B>
INLINE void multiply(thread Tile<float, R, C>& d, A a, B b) {
  metal::simdgroup_matrix<float, 8, 8> sums[R][C / 2];
  EACH(R, C) sums[r][c / 2].thread_elements()[c % 2] = d.at[r][c];
  UNROLLED for (int step = 0; step < STEPS; step++) {
    metal::simdgroup_matrix<T, 8, 8> left[R], right;
    UNROLLED for (int r = 0; r < R; r++) piece<Format, false>(left[r], a, 8 * WARPS_DOWN * r, step);
    UNROLLED for (int c = 0; c < C / 2; c++) {
      piece<Format, true>(right, b, 8 * c, step);
      UNROLLED for (int r = 0; r < R; r++) metal::simdgroup_multiply_accumulate(sums[r][c], left[r], right, sums[r][c]);
    }
  }
  EACH(R, C) d.at[r][c] = sums[r][c / 2].thread_elements()[c % 2];
}

}  // namespace samebits
