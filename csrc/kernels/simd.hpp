// Vector types of the instruction set being built, and the few operations that have no operator.
//
// Everything under kernels/ has internal linkage and uses no library templates: the linker could
// otherwise pick an AVX-512 copy of a shared function for a CPU without it.
#pragma once

#if defined(SAMEBITS_AVX512) || defined(SAMEBITS_AVX2)
#include <immintrin.h>
#elif defined(SAMEBITS_NEON)
#include <arm_neon.h>
#endif

#include "../kernels.hpp"

#define UNROLL _Pragma("GCC unroll 16")

namespace samebits {
namespace {

#if defined(SAMEBITS_AVX512)
constexpr int vector_bytes = 64;
#elif defined(SAMEBITS_AVX2)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

constexpr int lanes = vector_bytes / 4;
constexpr int strips = 4;  // float vectors across a panel: their exponents fill one byte vector
constexpr int width = strips * lanes;

typedef uint8_t Bytes __attribute__((vector_size(vector_bytes)));
typedef int32_t Ints __attribute__((vector_size(vector_bytes)));
typedef uint32_t Words __attribute__((vector_size(vector_bytes)));
typedef int64_t Longs __attribute__((vector_size(vector_bytes)));
typedef uint64_t LongWords __attribute__((vector_size(vector_bytes)));
typedef float Floats __attribute__((vector_size(vector_bytes)));
typedef float HalfFloats __attribute__((vector_size(vector_bytes / 2)));
typedef double Doubles __attribute__((vector_size(vector_bytes)));

// Fields of a float32.
constexpr int32_t sign_bit = INT32_MIN;
constexpr int32_t magnitude_bits = 0x7fffffff;
constexpr int32_t exponent_field = 0x7f800000;
constexpr int32_t nan_word = 0x7fffffff;

constexpr int32_t power_of_two(int exponent) { return (exponent + 127) << 23; }

constexpr int min_exponent(const Format& format) { return 1 - format.bias; }

// The float32 bits of a format's largest finite value.
constexpr int32_t largest(const Format& format) {
  return int32_t(format.max_code << (23 - format.fraction_bits)) + power_of_two(-format.bias);
}

template <class V> V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V> void store(void* to, V v) { __builtin_memcpy(to, &v, sizeof v); }

template <class V> V max(V a, V b) { return a > b ? a : b; }
template <class V> V min(V a, V b) { return a < b ? a : b; }

inline Ints splat(int32_t x) { return Ints{} + x; }
inline Doubles splat(double x) { return Doubles(Longs{} + load<int64_t>(&x)); }

inline Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

inline uint32_t greatest(Words x) {
  uint32_t each[lanes], most = 0;
  store(each, x);
  for (int i = 0; i < lanes; ++i) most = max(most, each[i]);
  return most;
}

inline Doubles magnitude(Doubles x) { return Doubles(Longs(x) & INT64_MAX); }
inline Doubles with_sign_of(Doubles sign, Doubles size) {
  return Doubles((Longs(sign) & INT64_MIN) | Longs(size));
}

// One vector of codes, each in the low bits of its lane.
template <class Code> Words load_codes(const char* from) {
  if constexpr (sizeof(Code) == 4) return load<Words>(from);
#if defined(SAMEBITS_AVX512)
  if constexpr (sizeof(Code) == 2) return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
#elif defined(SAMEBITS_AVX2)
  if constexpr (sizeof(Code) == 2) return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  typedef Code Codes __attribute__((vector_size(lanes * sizeof(Code))));
  return __builtin_convertvector(load<Codes>(from), Words);
#endif
}

// One vector of fp16 values as float32, where the CPU has an instruction for that.
#if defined(SAMEBITS_AVX512)
#define SAMEBITS_HALVES
inline Words load_halves(const char* from) { return Words(_mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from))); }
#elif defined(SAMEBITS_AVX2)
#define SAMEBITS_HALVES
inline Words load_halves(const char* from) { return Words(_mm256_cvtph_ps(load<__m128i>(from))); }
#elif defined(SAMEBITS_NEON)
#define SAMEBITS_HALVES
inline Words load_halves(const char* from) { return Words(vcvt_f32_f16(load<float16x4_t>(from))); }
#endif

template <int... i> struct Lanes {
  static constexpr Ints numbers = {i...};

  // The low or the high halves of x and y, interleaved.
  template <int half> static Words zip(Words x, Words y) {
#if defined(__clang__)
    return __builtin_shufflevector(x, y, (half * lanes / 2 + i / 2 + i % 2 * lanes)...);
#else
    return __builtin_shuffle(x, y, Ints{(half * lanes / 2 + i / 2 + i % 2 * lanes)...});
#endif
  }
};
template <int n, int... i> struct CountLanes : CountLanes<n - 1, n - 1, i...> {};
template <int... i> struct CountLanes<0, i...> : Lanes<i...> {};
using AllLanes = CountLanes<lanes>;

inline void transpose(Words (&rows)[lanes]) {
  UNROLL for (int round = 0; round < __builtin_ctz(lanes); ++round) {
    Words zipped[lanes];
    UNROLL for (int i = 0; i < lanes / 2; ++i) {
      zipped[2 * i] = AllLanes::zip<0>(rows[i], rows[i + lanes / 2]);
      zipped[2 * i + 1] = AllLanes::zip<1>(rows[i], rows[i + lanes / 2]);
    }
    UNROLL for (int i = 0; i < lanes; ++i) rows[i] = zipped[i];
  }
}

inline Bytes saturating_add(Bytes a, Bytes b) {
#if defined(SAMEBITS_AVX512)
  return Bytes(_mm512_adds_epu8(__m512i(a), __m512i(b)));
#elif defined(SAMEBITS_AVX2)
  return Bytes(_mm256_adds_epu8(__m256i(a), __m256i(b)));
#elif defined(SAMEBITS_NEON)
  return Bytes(vqaddq_u8(uint8x16_t(a), uint8x16_t(b)));
#else
  return min(b, Bytes(~a)) + a;
#endif
}

// Drops the fraction of a value below 2^52, in any rounding mode. Inf and NaN pass.
inline Doubles whole_part(Doubles x) {
#if defined(SAMEBITS_AVX512)
  return _mm512_maskz_roundscale_pd(0xff, x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
#elif defined(SAMEBITS_AVX2)
  return _mm256_round_pd(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
#elif defined(SAMEBITS_NEON)
  return Doubles(vrndq_f64(float64x2_t(x)));
#else
  const Doubles size = magnitude(x), near = (size + 0x1p52) - 0x1p52;
  return with_sign_of(x, magnitude(near > size ? near - 1.0 : near));
#endif
}

}  // namespace
}  // namespace samebits
