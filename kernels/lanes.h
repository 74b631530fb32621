// One of the processor's vector registers, full of floats. Compilers keep arrays of these in registers, but pass
// arrays of single floats, and vectors that are wider than a register, through the stack.
#pragma once
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "numeric.h"

// A loop that must be unrolled, so that the arrays which it indexes stay in registers.
#define EACH(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); ++i)

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
typedef f32 Lanes __attribute__((vector_size(LANES * sizeof(f32))));
typedef Lanes UnalignedLanes __attribute__((aligned(sizeof(f32))));

template <class X> INLINE Lanes load_lanes(const X* from) {
  f32 values[LANES];
  for (int i = 0; i < LANES; ++i) values[i] = widen(from[i]);
  return *reinterpret_cast<UnalignedLanes*>(values);
}

template <class X> INLINE void store_lanes(X* to, Lanes lanes) {
  f32 values[LANES];
  *reinterpret_cast<UnalignedLanes*>(values) = lanes;
  for (int i = 0; i < LANES; ++i) round_into(to[i], values[i]);
}

INLINE Lanes load_lanes(const f32* from) { return *reinterpret_cast<const UnalignedLanes*>(from); }
INLINE void store_lanes(f32* to, Lanes lanes) { *reinterpret_cast<UnalignedLanes*>(to) = lanes; }

// `widen` and `round_into`, on all lanes at once.
typedef u16 HalfBits __attribute__((vector_size(LANES * sizeof(u16))));
typedef unsigned Bits __attribute__((vector_size(sizeof(Lanes))));

INLINE Lanes load_lanes(const bf16* from) {
  HalfBits halves;
  memcpy(&halves, from, sizeof halves);
  return (Lanes)(__builtin_convertvector(halves, Bits) << 16);
}

INLINE void store_lanes(bf16* to, Lanes lanes) {
  Bits bits = (Bits)lanes, is_nan = (Bits)(lanes != lanes);
  Bits rounded = (is_nan & 0x7fc00000u) | (~is_nan & (bits + 0x7fff + (bits >> 16 & 1)));
  HalfBits halves = __builtin_convertvector(rounded >> 16, HalfBits);
  memcpy(to, &halves, sizeof halves);
}

// Compilers do not vectorise fp16 conversions on x86 by themselves.
#if defined(__AVX512F__)
INLINE Lanes load_lanes(const f16* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
INLINE void store_lanes(f16* to, Lanes lanes) { _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(lanes, 0)); }
#elif defined(__F16C__)
INLINE Lanes load_lanes(const f16* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
INLINE void store_lanes(f16* to, Lanes lanes) { _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(lanes, 0)); }
#endif

INLINE Lanes multiply_add(f32 a, Lanes b, Lanes c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c);
#elif defined(__aarch64__)
  return (Lanes)vfmaq_n_f32((float32x4_t)c, (float32x4_t)b, a);
#else
  return a * b + c;
#endif
}

// Alternates the lanes of the two, beginning at lane FIRST of each.
template <int FIRST, int... I> INLINE Lanes zip(Lanes a, Lanes b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FIRST + I / 2 + I % 2 * LANES)...);
#else
  typedef int Places __attribute__((vector_size(sizeof(Lanes))));
  return __builtin_shuffle(a, b, Places{(FIRST + I / 2 + I % 2 * LANES)...});
#endif
}

// Turns LANES rows of LANES values into as many rows of `to`.
template <class X, class Y> INLINE void transpose(const X* from, i64 from_stride, Y* to, i64 to_stride) {
  Lanes rows[LANES], zipped[LANES];
  EACH(i, LANES) rows[i] = load_lanes(from + i * from_stride);
  EACH(round, __builtin_ctz(LANES)) {
    EACH(i, LANES / 2) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + LANES / 2], std::make_integer_sequence<int, LANES>());
      zipped[2 * i + 1] = zip<LANES / 2>(rows[i], rows[i + LANES / 2], std::make_integer_sequence<int, LANES>());
    }
    EACH(i, LANES) rows[i] = zipped[i];
  }
  EACH(i, LANES) store_lanes(to + i * to_stride, rows[i]);
}
