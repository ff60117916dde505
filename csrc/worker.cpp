#include "worker.hpp"

#include <utility>

namespace samebits {
namespace {

constexpr Format float32 = {8, 23, 127, 0, Specials::ieee, 0x7f7fffff};

}  // namespace

Worker::Worker(const Product& product, int64_t batch, const Tiling& tiling, const Kernels& kernels,
               const std::atomic<bool>& cancelled)
    : p_(product),
      batch_(batch),
      tiling_(tiling),
      kernels_(kernels),
      cancelled_(cancelled),
      width_(kernels.width),
      a_pitch_(int(round_up(tiling.depth, max_lanes)) | max_lanes),  // an odd count of cache lines
      a_(tiling.pairs ? tiling.depth * width_ : tiling.rows * a_pitch_),
      a_exponents_(tiling.rows * a_pitch_),
      b_(tiling.depth * width_),
      b_exponents_(tiling.depth * width_ / 4),
      c_(tiling.rows * tiling.columns),
      spare_(std::max(tiling.rows, product.unit.k) * width_),
      a_scales_(product.a_scales ? tiling.rows * a_pitch_ : 0),
      b_scales_(product.b_scales ? tiling.depth * width_ : 0),
      scratch_((5 * product.unit.block + 1) * width_),
      a_surveys_(divide_up(tiling.rows, tile_rows)) {}

// A corner of the matrix as float32, padded with zeros.
void Worker::pack(const Operand& x, Matrix from, int rows, int columns, uint32_t* out, int padded_rows,
                  int pitch) const {
  kernels_.pack(x.format, from, rows, columns, out, pitch);
  std::fill(out + rows * pitch, out + padded_rows * pitch, 0);
}

// Flushes packed operands if the unit does, and puts each instruction's in the order that it takes them.
void Worker::prepare(const Format& format, uint32_t* values, int depth, int words_each) {
  if (p_.unit.flush_inputs) kernels_.flush(p_.unit, format, values, depth * words_each);
  if (p_.order.empty()) return;
  const int k = p_.unit.k;
  for (uint32_t* at = values; at < values + depth * words_each; at += k * words_each) {
    std::copy_n(at, k * words_each, &spare_[0]);
    if (words_each == 1)
      for (int i = 0; i < k; ++i) at[i] = spare_[p_.order[i]];
    else
      for (int i = 0; i < k; ++i) std::copy_n(spare_ + p_.order[i] * words_each, words_each, at + i * words_each);
  }
}

void Worker::advance(Tile tile) {
  const Unit& unit = p_.unit;
  const auto chain = tiling_.pairs ? kernels_.chain_pairs : kernels_.chain;
  if (!unit.late) return chain(unit, tile);

  uint32_t* const c = std::exchange(tile.c, spare_);
  for (int left = std::exchange(tile.depth, unit.k); left > 0; left -= unit.k) {
    std::fill_n(tile.c, tile.rows * width_, 0);
    chain(unit, tile);
    kernels_.add(unit.accumulator, unit.nan, c, tile.c, tile.rows * width_);
    tile.b += unit.k * width_;
    tile.b_exponents += unit.k * width_ / 4;
    tile.a += tiling_.pairs ? unit.k * width_ : unit.k;
    tile.a_exponents += unit.k;
  }
}

// From accumulators to the result's codes. The bias, if there is one, is in `spare_`.
void Worker::finish(uint32_t* c, int count) const {
  if (p_.bias) kernels_.add(float32, p_.unit.nan, c, spare_, count);
  if (p_.d.format.fraction_bits < 23) kernels_.encode32(p_.d.format, Rounding::nearest_even, p_.saturate, c, count);
}

void Worker::run_panels(int64_t task) {
  const Patch patch(p_, tiling_, task);
  const int64_t index = patch.index, top = patch.top, left = patch.left;
  const int rows = patch.rows, columns = patch.columns, scale_block = std::max(p_.unit.scale_block, 1);
  const auto pack_outputs = [&](const Operand& x, int j, uint32_t* out) {
    pack(x, item(x, index).from(top, left + j), rows, part(columns, j, width_), out, rows, width_);
  };

  for (int j = 0; j < columns; j += width_) {
    if (p_.c) pack_outputs(*p_.c, j, c_ + j * rows);
    else std::fill_n(c_ + j * rows, rows * width_, 0);
  }

  const Matrix a = item(p_.a, index), b = item(p_.b, index);
  for (int64_t k = 0; k < p_.k; k += tiling_.depth) {
    if (cancelled_) return;
    const int given = part(p_.k, k, tiling_.depth), depth = int(round_up(given, p_.unit.k));
    const int scales = int(divide_up(given, scale_block));
    if (p_.a_scales)
      pack(*p_.a_scales, item(*p_.a_scales, index).from(top, k / scale_block), rows, scales, a_scales_, rows, a_pitch_);
    for (int i = 0; i < rows; i += tile_rows) {
      const int count = part(rows, i, tile_rows), at = i * a_pitch_;
      pack(p_.a, a.from(top + i, k), count, given, a_ + at, count, a_pitch_);
      for (int row = 0; row < count; ++row) prepare(p_.unit.a, a_ + at + row * a_pitch_, depth, 1);
      a_surveys_[i / tile_rows] = kernels_.survey_a(p_.unit, a_ + at, a_exponents_ + at, count * a_pitch_);
    }
    for (int j = 0; j < columns; j += width_) {
      const int across = part(columns, j, width_);
      pack(p_.b, b.from(k, left + j), given, across, b_, depth, width_);
      prepare(p_.unit.b, b_, depth, width_);
      if (p_.b_scales)
        pack(*p_.b_scales, item(*p_.b_scales, index).from(k / scale_block, left + j), scales, across, b_scales_,
             depth / scale_block, width_);
      const Survey b_survey = kernels_.survey_b(p_.unit, b_, b_exponents_, depth, across);
      for (int i = 0; i < rows; i += tile_rows)
        advance({c_ + j * rows + i * width_, part(rows, i, tile_rows), across, depth, a_ + i * a_pitch_,
                 a_exponents_ + i * a_pitch_, a_pitch_, b_, b_exponents_, a_surveys_[i / tile_rows], b_survey, scratch_,
                 p_.a_scales ? a_scales_ + i * a_pitch_ : nullptr, b_scales_});
    }
  }

  for (int j = 0; j < columns; j += width_) {
    if (p_.bias) pack_outputs(*p_.bias, j, spare_);
    finish(c_ + j * rows, rows * width_);
    write_codes(item(p_.d, index).from(top, left + j), rows, part(columns, j, width_), c_ + j * rows, width_);
  }
}

void Worker::run_pairs(int64_t task) {
  const int64_t per_item = p_.m * p_.n, first = task * width_;
  const int count = part(batch_ * per_item, first, width_);
  struct Output {
    int64_t index, row, column;
  } outputs[4 * max_lanes];
  outputs[0] = {first / per_item, first % per_item / p_.n, first % p_.n};
  for (int lane = 1; lane < count; ++lane) {
    Output next = outputs[lane - 1];
    if (++next.column == p_.n) next.column = 0, ++next.row;
    if (next.row == p_.m) next.row = 0, ++next.index;
    outputs[lane] = next;
  }

  // `column` gives the values that one lane takes from its matrix, as the first column of a matrix.
  const auto pack_lanes = [&](const Operand& x, auto column, int given, int depth, uint32_t* out) {
    if (count < width_ || given < depth) std::fill_n(out, depth * width_, 0);
    for (int lane = 0; lane < count; ++lane)
      read_column(column(item(x, outputs[lane].index), outputs[lane]), given, out + lane, width_);
    kernels_.decode(x.format, out, given * width_);
  };
  const auto own = [](Matrix m, Output at) { return m.from(at.row, at.column); };

  if (p_.c) pack_lanes(*p_.c, own, 1, 1, c_);
  else std::fill_n(&c_[0], width_, 0);
  for (int64_t k = 0; k < p_.k; k += tiling_.depth) {
    if (cancelled_) return;
    const int given = part(p_.k, k, tiling_.depth), depth = int(round_up(given, p_.unit.k));
    pack_lanes(p_.a, [k](Matrix m, Output at) { return m.from(at.row, k).transposed(); }, given, depth, a_);
    pack_lanes(p_.b, [k](Matrix m, Output at) { return m.from(k, at.column); }, given, depth, b_);
    prepare(p_.unit.a, a_, depth, width_);
    prepare(p_.unit.b, b_, depth, width_);
    advance({c_, 1, count, depth, a_, a_exponents_, 0, b_, b_exponents_, {}, {}, scratch_, nullptr, nullptr});
  }
  if (p_.bias) pack_lanes(*p_.bias, own, 1, 1, spare_);
  finish(c_, width_);
  for (int lane = 0; lane < count; ++lane)
    write_codes(own(item(p_.d, outputs[lane].index), outputs[lane]), 1, 1, c_ + lane, 1);
}

}  // namespace samebits
