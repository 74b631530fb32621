// Small matrix products on the CPU, for operands that are already in its cache. Rows of results have WIDTH columns.
#pragma once
#include "lanes.h"

// How many registers a row of the result keeps: 4 where the processor has 32 of them.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 4;
#else
constexpr int REGISTERS = 2;
#endif
constexpr int WIDTH = 64;
constexpr int ROWS = 6;  // that are summed at once: with their operands they fill the registers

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
