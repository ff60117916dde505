#include <cmath>

#include "worker.hpp"

namespace samebits {
namespace {

double value_at(const Matrix& m, int64_t row, int64_t column) {
  double x;
  std::memcpy(&x, m.from(row, column).data, sizeof x);
  return x;
}

// A corner of the matrix, padded with zeros.
void copy(const Matrix& m, int rows, int columns, double* out, int padded_rows, int pitch) {
  for (int i = 0; i < padded_rows; ++i)
    for (int j = 0; j < pitch; ++j) out[i * pitch + j] = i < rows && j < columns ? value_at(m, i, j) : 0;
}

}  // namespace

Float64Worker::Float64Worker(const Product& product, const Tiling& tiling, const Kernels& kernels,
                             const std::atomic<bool>& cancelled)
    : p_(product),
      tiling_(tiling),
      kernels_(kernels),
      cancelled_(cancelled),
      a_(tiling.rows * tiling.depth),
      b_(tiling.depth * kernels.width),
      c_(tiling.rows * tiling.columns) {}

void Float64Worker::run(int64_t task) {
  const Patch patch(p_, tiling_, task);
  const int rows = patch.rows, width = kernels_.width;
  const auto outputs = [&](const Operand& x, int j) { return p_.item(x, patch.index).from(patch.top, patch.left + j); };

  for (int j = 0; j < patch.columns; j += width) {
    if (p_.c) copy(outputs(*p_.c, j), rows, part(patch.columns, j, width), c_ + j * rows, rows, width);
    else std::fill_n(c_ + j * rows, rows * width, 0);
  }

  const Matrix a = p_.item(p_.a, patch.index), b = p_.item(p_.b, patch.index);
  for (int64_t k = 0; k < p_.k; k += tiling_.depth) {
    if (cancelled_) return;
    const int given = part(p_.k, k, tiling_.depth), depth = int(round_up(given, p_.unit.k));
    copy(a.from(patch.top, k), rows, given, a_, rows, depth);
    for (int j = 0; j < patch.columns; j += width) {
      copy(b.from(k, patch.left + j), given, part(patch.columns, j, width), b_, depth, width);
      kernels_.chain_float64(c_ + j * rows, rows, depth, a_, b_);
    }
  }

  const uint64_t nan =
      uint64_t(p_.unit.nan >> 31) << 63 | uint64_t(0x7ff) << 52 | uint64_t(p_.unit.nan & 0x7fffff) << 29;
  const Matrix d = outputs(p_.d, 0), bias = p_.bias ? outputs(*p_.bias, 0) : d;
  for (int j = 0; j < patch.columns; j += width)
    for (int i = 0; i < rows; ++i) {
      const int across = part(patch.columns, j, width);
      uint64_t words[4 * max_lanes] = {};
      for (int q = 0; q < across; ++q) {
        double x = c_[j * rows + i * width + q];
        if (p_.bias) x += value_at(bias, i, j + q);
        std::memcpy(words + q, std::isnan(x) ? static_cast<const void*>(&nan) : &x, sizeof x);
      }
      if (d.item_size < 8) kernels_.encode64(p_.d.format, Rounding::nearest_even, p_.saturate, words, width);
      for (int q = 0; q < across; ++q) std::memcpy(d.from(i, j + q).data, words + q, d.item_size);  // little-endian
    }
}

}  // namespace samebits
