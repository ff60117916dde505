// Strided matrices of codes, and copies between them and packed words.
#pragma once

#include <cstdint>
#include <cstring>

namespace samebits {

// Strides are in bytes, and may be zero or negative.
struct Matrix {
  char* data;
  int64_t row_stride, column_stride;
  int item_size;

  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, item_size};
  }
  Matrix every(int64_t rows) const { return {data, rows * row_stride, column_stride, item_size}; }
  Matrix transposed() const { return {data, column_stride, row_stride, item_size}; }
};

// Calls `visit` with a value of the unsigned type of that size.
template <class Visit> void with_code_type(int item_size, Visit visit) {
  if (item_size == 1) visit(uint8_t{});
  else if (item_size == 2) visit(uint16_t{});
  else visit(uint32_t{});
}

// Copies the start of the matrix's first column to every `pitch`-th word.
inline void read_column(const Matrix m, int rows, uint32_t* out, int pitch) {
  with_code_type(m.item_size, [=](auto code) {
    for (int i = 0; i < rows; ++i) {
      std::memcpy(&code, m.data + i * m.row_stride, sizeof code);
      out[i * pitch] = code;
    }
  });
}

inline void write_codes(const Matrix m, int rows, int columns, const uint32_t* __restrict words, int pitch) {
  with_code_type(m.item_size, [=](auto code) {
    const auto put = [&](char* at, uint32_t word) {
      code = decltype(code)(word);
      std::memcpy(at, &code, sizeof code);
    };
    if (m.column_stride == m.item_size) {
      for (int i = 0; i < rows; ++i)
        for (int j = 0; j < columns; ++j) put(m.data + i * m.row_stride + j * sizeof code, words[i * pitch + j]);
    } else {
      for (int j = 0; j < columns; ++j)
        for (int i = 0; i < rows; ++i) put(m.from(i, j).data, words[i * pitch + j]);
    }
  });
}

}  // namespace samebits
