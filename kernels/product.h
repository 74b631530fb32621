// Small matrix products on the CPU, for operands that are already in its cache. Rows of results have WIDTH columns.
#pragma once
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A loop that must be unrolled, so that the arrays which it indexes stay in registers.
#define EACH(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); ++i)

// A register of floats, and how many of them a row of the result keeps in registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 4;
#else
constexpr int LANES = 4, REGISTERS = 2;
#endif
typedef f32 Lanes __attribute__((vector_size(LANES * sizeof(f32))));
typedef Lanes UnalignedLanes __attribute__((aligned(sizeof(f32))));

constexpr int WIDTH = 64;
constexpr int ROWS = 6;  // that are summed at once: with their operands they fill the registers

template <class X> INLINE Lanes load_lanes(const X* from) { return bit_cast<Lanes>(load<LANES>(from)); }
template <class X> INLINE void store_lanes(X* to, Lanes lanes) { store(to, bit_cast<Pack<LANES>>(lanes)); }
INLINE Lanes load_lanes(const f32* from) { return *reinterpret_cast<const UnalignedLanes*>(from); }
INLINE void store_lanes(f32* to, Lanes lanes) { *reinterpret_cast<UnalignedLanes*>(to) = lanes; }

// NaN stays, so that an overflow remains visible.
INLINE Lanes rectified(Lanes lanes) { return lanes < 0 ? Lanes{} : lanes; }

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

template <int COUNT, int ROW_STEP, int DEPTH_STEP>
INLINE void multiply_rows(const f32* left, const f32* right, f32* result, int depth, bool add, const f32*& next) {
  for (int column = 0; column < WIDTH; column += LANES * REGISTERS) {
    Lanes sums[COUNT][REGISTERS];
    EACH(i, COUNT * REGISTERS) sums[i / REGISTERS][i % REGISTERS] = Lanes{};
    for (int k = 0; k < depth; ++k, next += LANES * REGISTERS / 4) {
      __builtin_prefetch(next, 0, 2);
      const Lanes* factors = reinterpret_cast<const Lanes*>(right + k * WIDTH + column);
      EACH(i, COUNT * REGISTERS) {
        Lanes& sum = sums[i / REGISTERS][i % REGISTERS];
        sum = multiply_add(left[i / REGISTERS * ROW_STEP + k * DEPTH_STEP], factors[i % REGISTERS], sum);
      }
    }
    EACH(i, COUNT * REGISTERS) {
      Lanes& to = reinterpret_cast<Lanes*>(result + i / REGISTERS * WIDTH + column)[i % REGISTERS];
      to = add ? to + sums[i / REGISTERS][i % REGISTERS] : sums[i / REGISTERS][i % REGISTERS];
    }
  }
}

// result[rows, WIDTH] = left[rows, depth] right[depth, WIDTH], added to what is there if `add`.
// `left` has the two given strides. The other two are dense, and aligned to 64 bytes.
// Meanwhile the floats from `next` on are fetched into the cache: for every 24 rows, as many as `right` holds.
template <int ROW_STEP, int DEPTH_STEP>
__attribute__((noinline)) void multiply(const f32* left, const f32* right, f32* result, int rows, int depth, bool add,
                                        const f32* next) {
  int row = 0;
  for (; row + ROWS <= rows; row += ROWS)
    multiply_rows<ROWS, ROW_STEP, DEPTH_STEP>(left + row * ROW_STEP, right, result + row * WIDTH, depth, add, next);
  for (; row + 2 <= rows; row += 2)
    multiply_rows<2, ROW_STEP, DEPTH_STEP>(left + row * ROW_STEP, right, result + row * WIDTH, depth, add, next);
  if (row < rows)
    multiply_rows<1, ROW_STEP, DEPTH_STEP>(left + row * ROW_STEP, right, result + row * WIDTH, depth, add, next);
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

// Turns LANES rows of LANES values into as many rows of `to`, whose rows have WIDTH columns.
template <class X> INLINE void transpose(const X* from, i64 stride, f32* to) {
  Lanes rows[LANES], zipped[LANES];
  EACH(i, LANES) rows[i] = load_lanes(from + i * stride);
  EACH(round, __builtin_ctz(LANES)) {
    EACH(i, LANES / 2) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + LANES / 2], std::make_integer_sequence<int, LANES>());
      zipped[2 * i + 1] = zip<LANES / 2>(rows[i], rows[i + LANES / 2], std::make_integer_sequence<int, LANES>());
    }
    EACH(i, LANES) rows[i] = zipped[i];
  }
  EACH(i, LANES) *reinterpret_cast<Lanes*>(to + i * WIDTH) = rows[i];
}
