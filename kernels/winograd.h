// Winograd's F(4x4, 3x3): a 3x3 convolution as 36 matrix products with a quarter of the multiplications.
// A tile is 4x4 output pixels, or the 6x6 input pixels under them. These are the transforms around the products.
// Only the CPU has this op: cuDNN picks such algorithms itself.
#pragma once

struct WinogradArgs {
  T* map;         // [B, H, W, C]
  A* tiles;       // [36, count, C]
  const A* bias;  // [C], or null
  i64 height;
  i64 width;
  i64 channels;  // a multiple of 16
  i64 first;     // tiles count by image, row and column
  i64 count;
  i64 plane;  // from one of the 36 to the next
};

// Each transform maps a row of IN values to OUT, and is applied to the rows of a tile and then to its columns.
struct InputTransform {
  static constexpr int IN = 6, OUT = 6;
  template <class V> static INLINE void apply(const V* x, V* y) {
    V a = x[4] - 4 * x[2], b = x[3] - 4 * x[1], c = x[4] - x[2], d = 2 * (x[3] - x[1]);
    y[0] = 4 * (x[0] - x[2]) + c, y[1] = a + b, y[2] = a - b, y[3] = c + d, y[4] = c - d, y[5] = (x[5] - x[3]) - 2 * d;
  }
};

struct OutputTransform {
  static constexpr int IN = 6, OUT = 4;
  template <class V> static INLINE void apply(const V* x, V* y) {
    V a = x[1] + x[2], b = x[1] - x[2], c = x[3] + x[4], d = x[3] - x[4];
    y[0] = x[0] + a + c, y[1] = b + 2 * d, y[2] = a + 4 * c, y[3] = b + 8 * d + x[5];
  }
};

// The transpose of OutputTransform.
struct GradientTransform {
  static constexpr int IN = 4, OUT = 6;
  template <class V> static INLINE void apply(const V* x, V* y) {
    V a = x[0] + x[2], b = x[1] + x[3], c = x[0] + 4 * x[2], d = 2 * x[1] + 8 * x[3];
    y[0] = x[0], y[1] = a + b, y[2] = a - b, y[3] = c + d, y[4] = c - d, y[5] = x[3];
  }
};
