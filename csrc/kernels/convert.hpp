// Conversions of whole buffers, in place.
#pragma once

#include "simd.hpp"

namespace samebits {
namespace {

// Each works on a copy of the format, which the stores could otherwise be thought to change.
void decode_words(const Format& format, uint32_t* words, int count) {
  const Format f = format;
  for (int i = 0; i < count; i += lanes) store(words + i, decode(f, load<Words>(words + i)));
}

template <class V, class Word>
void encode_words(const Format& format, Rounding rounding, bool saturate, Word* words, int count) {
  const Format f = format;
  for (int i = 0; i < count; i += sizeof(V) / sizeof(Word))
    store(words + i, encode(f, rounding, saturate, load<V>(words + i)));
}

void flush_words(const Unit& unit, const Format& format, uint32_t* words, int count) {
  for (int i = 0; i < count; i += lanes) store(words + i, flush_operand(unit, format, load<Words>(words + i)));
}

}  // namespace
}  // namespace samebits
