// From a strided matrix of codes to rows of float32.
#pragma once

#include "convert.hpp"

namespace samebits {
namespace {

// Lines of `length` adjacent codes, `stride` bytes apart. `fetch` decodes a vector from an address.
template <class Code, class Fetch> struct Lines {
  // Lanes past the end of the line are zero.
  Words at(int line, int first) const {
    const char* from = data + line * stride + first * size;
    if (first + lanes <= length) return fetch(from);
    const int64_t room = (length - first) * size + (stride > 0 ? (count - 1 - line) * stride : -line * stride);
    if (room >= lanes * size) return fetch(from) & Words(AllLanes::numbers < length - first);
    char padded[lanes * size] = {};
    __builtin_memcpy(padded, from, (length - first) * size);
    return fetch(padded);
  }

  // A panel is a short piece of each of many long lines, a pattern that CPUs do not prefetch.
  void prefetch(int line, int first, int codes) const {
    const uintptr_t from = uintptr_t(data) + line * stride + first * size;
    for (int i = 0; i < codes * size; i += 64) __builtin_prefetch(reinterpret_cast<const void*>(from + i), 0, 2);
  }

  static constexpr int size = sizeof(Code);
  const char* data;
  int64_t stride;
  int count, length;
  Fetch fetch;
};

template <class Lines> void pack_rows(const Lines rows, uint32_t* out, int pitch) {
  for (int i = 0; i < rows.count; ++i) {
    rows.prefetch(i, rows.length, rows.length);
    int j = 0;
    for (; j < rows.length; j += lanes) store(out + i * pitch + j, rows.at(i, j));
    for (; j < pitch; j += lanes) store(out + i * pitch + j, Words{});
  }
}

template <class Lines> void pack_columns(const Lines columns, uint32_t* out, int pitch) {
  for (int j = 0; j < pitch; j += lanes)
    for (int i = 0; i < columns.length; i += lanes) {
      Words square[lanes] = {};
      if (j < columns.count) {
        UNROLL for (int q = 0; q < lanes; ++q) {
          if (j + q >= columns.count) continue;
          columns.prefetch(j + q, i + columns.length, 1);
          square[q] = columns.at(j + q, i);
        }
        transpose(square);
      }
      UNROLL for (int q = 0; q < lanes; ++q) if (i + q < columns.length) store(out + (i + q) * pitch + j, square[q]);
    }
}

template <class Code, class Fetch>
__attribute__((flatten)) void pack_with(Fetch fetch, const Matrix& m, int rows, int columns, uint32_t* out, int pitch) {
  constexpr int size = sizeof(Code);
  const bool by_row = m.column_stride == size || columns == 1, by_column = m.row_stride == size || rows == 1;
  if (by_row && !(by_column && rows > columns))
    return pack_rows(Lines<Code, Fetch>{m.data, m.row_stride, rows, columns, fetch}, out, pitch);
  if (by_column) return pack_columns(Lines<Code, Fetch>{m.data, m.column_stride, columns, rows, fetch}, out, pitch);
  for (int i = 0; i < rows; ++i)
    for (int j = 0; j < pitch; j += lanes) {
      Code codes[lanes] = {};
      for (int q = 0; q < min(lanes, columns - j); ++q)
        codes[q] = load<Code>(m.data + i * m.row_stride + (j + q) * m.column_stride);
      store(out + i * pitch + j, fetch(reinterpret_cast<const char*>(codes)));
    }
}

template <class Code>
void pack_codes(const Format& format, const Matrix& m, int rows, int columns, uint32_t* out, int pitch) {
  const auto fetch = [format](const char* from) { return decode(format, load_codes<Code>(from)); };
  pack_with<Code>(fetch, m, rows, columns, out, pitch);
}

void pack(const Format& format, const Matrix& m, int rows, int columns, uint32_t* out, int pitch) {
#if defined(SAMEBITS_HALVES)
  if (format.exponent_bits == 5 && format.fraction_bits == 10)
    return pack_with<uint16_t>([](const char* from) { return load_halves(from); }, m, rows, columns, out, pitch);
#endif
  if (m.item_size == 1) pack_codes<uint8_t>(format, m, rows, columns, out, pitch);
  else if (m.item_size == 2) pack_codes<uint16_t>(format, m, rows, columns, out, pitch);
  else pack_codes<uint32_t>(format, m, rows, columns, out, pitch);
}

}  // namespace
}  // namespace samebits
