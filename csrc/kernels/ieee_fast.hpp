// Units made of IEEE operations, which the CPU has too: FMA chains, short exact sums and rounded trees.
#pragma once

#include "fast.hpp"
#include "general.hpp"

namespace samebits {
namespace {

// Takes each row's strips through the whole depth in registers. `next` covers `count` products.
template <int count, class Next> __attribute__((noinline, flatten)) void run_chains(const Tile& tile, Next next) {
  const Tile t = tile;
  for (int row = 0; row < t.rows; ++row) {
    const uint32_t* const a = t.a + row * t.a_pitch;
    Floats c[strips];
    UNROLL for (int s = 0; s < strips; ++s) c[s] = load<Floats>(t.c + row * width + s * lanes);
    for (int k = 0; k < t.depth; k += count) UNROLL for (int s = 0; s < strips; ++s) {
        Floats x[count], y[count];
        UNROLL for (int i = 0; i < count; ++i) x[i] = broadcast(a[k + i]),
                                               y[i] = load<Floats>(t.b + (k + i) * width + s * lanes);
        c[s] = next(x, y, c[s]);
      }
    UNROLL for (int s = 0; s < strips; ++s) store(t.c + row * width + s * lanes, c[s]);
  }
}

template <int leaves> Floats tree_sum(const Floats* x, const Floats* y) {
  if constexpr (leaves == 1) return *x * *y;
  else return tree_sum<leaves / 2>(x, y) + tree_sum<leaves / 2>(x + leaves / 2, y + leaves / 2);
}

template <int leaves> void run_tree(const Tile& tile) {
  run_chains<leaves>(tile, [](const Floats* x, const Floats* y, Floats c) { return c + tree_sum<leaves>(x, y); });
}

// No ordinary value is flushed, so a unit that flushes differs only in starting from +0.
bool try_tree(const Unit& unit, const Tile& tile) {
  if (unit.group > 8 || !is_ordinary(unit, tile, -126, 80)) return false;
  if (unit.flush_results) settle(unit, tile);
  if (unit.group == 1) run_tree<1>(tile);
  else if (unit.group == 2) run_tree<2>(tile);
  else if (unit.group == 4) run_tree<4>(tile);
  else run_tree<8>(tile);
  settle(unit, tile, unit.negative_zero);
  return true;
}

bool try_fma(const Unit& unit, const Tile& tile) {
  if (unit.block != 1 || unit.rounding != Rounding::nearest_even) return false;
  if (unit.accumulator.fraction_bits == 23) {
    const bool is_ieee = !unit.flush_results && !unit.product_overflow && !unit.operand_nan && unit.negative_zero;
    if (!is_ieee && !is_ordinary(unit, tile, -126, 80)) return false;
    run_chains<1>(tile, [](const Floats* x, const Floats* y, Floats c) { return fma(*x, *y, c); });
  } else {
    if (unit.a.fraction_bits + unit.b.fraction_bits > 22 || !unit.negative_zero || !is_ordinary(unit, tile, -126, 80))
      return false;
    run_chains<1>(tile,
                  [round = Narrowing(unit.accumulator, unit.result_bits)](const Floats* x, const Floats* y, Floats c) {
                    const Floats product = *x * *y, sum = c + product, part = sum - c;
                    const Floats d = round.to_nearest(round_to_odd(sum, (c - (sum - part)) + (product - part)));
                    return (Ints(c) & exponent_field) == exponent_field ? c : d;
                  });
  }
  settle(unit, tile, unit.negative_zero);
  return true;
}

// Exact sums are nearly always exact in plain float64 too, and the CPU's inexact flag says when one
// was not. The rounding to float32 is done in integers, so that it leaves the flag alone.
bool try_exact_sums(const Unit& unit, const Tile& tile) {
  if (unit.block == 1 || unit.rounding != Rounding::nearest_even || unit.result_bits != 23 ||
      !is_ordinary(unit, tile, -126, 80))
    return false;
  constexpr int vectors = width / half_lanes;
  for (int row = 0; row < tile.rows; ++row) {
    Tile one = tile;
    one.rows = 1, one.c += row * width, one.a += row * tile.a_pitch;
    alignas(vector_bytes) uint32_t after[width];
    const FpState state;
    Doubles c[vectors];
    UNROLL for (int v = 0; v < vectors; ++v) c[v] = widen(one.c + v * half_lanes);
    for (int first = 0; first < one.depth; first += unit.block) {
      for (int k = first; k < first + unit.block; ++k) {
        const Doubles x = widen_one(one.a[k]);
        UNROLL for (int v = 0; v < vectors; ++v) c[v] += x * widen(one.b + k * width + v * half_lanes);
      }
      UNROLL for (int v = 0; v < vectors; ++v) c[v] =
          Doubles((LongWords(c[v]) + 0x0fffffff + (LongWords(c[v]) >> 29 & 1)) & ~uint64_t(0x1fffffff));
    }
    UNROLL for (int v = 0; v < vectors; ++v) store(after + v * half_lanes, shorten(c[v]));
    asm volatile("" : : "r"(after) : "memory");  // so that the sums are done before the flag is read
    if (state.inexact()) chain_general(unit, one, false);
    else __builtin_memcpy(one.c, after, sizeof after), settle(unit, one);
  }
  return true;
}

void chain_float64(double* c, int rows, int depth, const double* a, const double* b) {
  constexpr int each = lanes / 2, vectors = width / each;
  for (int row = 0; row < rows; ++row, c += width, a += depth) {
    Doubles sums[vectors];
    UNROLL for (int v = 0; v < vectors; ++v) sums[v] = load<Doubles>(c + v * each);
    for (int k = 0; k < depth; ++k) {
      const Doubles x = Doubles(Longs{} + load<int64_t>(a + k));
      UNROLL for (int v = 0; v < vectors; ++v) sums[v] = fma(x, load<Doubles>(b + k * width + v * each), sums[v]);
    }
    UNROLL for (int v = 0; v < vectors; ++v) store(c + v * each, sums[v]);
  }
}

}  // namespace
}  // namespace samebits
