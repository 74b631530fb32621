// Winograd's F(4x4, 3x3): a 3x3 convolution as 36 matrix products with a quarter of the multiplications.
// A tile is 4x4 output pixels, or the 6x6 input pixels under them. I input and O output channels, multiples of 16.
// Only the CPU has this op: cuDNN picks such algorithms itself.
#pragma once

struct WinogradArgs {
  T* input;         // [B, H, W, I]
  T* output;        // [B, H, W, O]: the result, or its gradient
  const T* weight;  // [O, 3, 3, I]; if `transposed`, [I, 3, 3, O] with the taps turned by half a turn
  const A* bias;    // [O], or null
  T* residual;      // as the output, or null
  A* grad_weight;   // [parts, O, 9, I]. Each part sums a share of the tiles; only narrow layers have several
  i64 batch;
  i64 height;
  i64 width;
  i64 inputs;
  i64 outputs;
  i64 relu;
  i64 transposed;
  i64 parts;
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

struct WeightTransform {
  static constexpr int IN = 3, OUT = 6;
  template <class V> static INLINE void apply(const V* x, V* y) {
    V a = (x[0] + x[2]) * A(-1. / 6), b = x[1] * A(1. / 6), c = x[0] * A(1. / 24) + x[2] * A(1. / 6), d = b * A(0.5);
    y[0] = x[0] * A(0.25), y[1] = a - b, y[2] = a + b, y[3] = c + d, y[4] = c - d, y[5] = x[2];
  }
};

// The transpose of WeightTransform.
struct WeightGradientTransform {
  static constexpr int IN = 6, OUT = 3;
  template <class V> static INLINE void apply(const V* x, V* y) {
    V a = (x[1] + x[2]) * A(-1. / 6), b = (x[3] + x[4]) * A(1. / 24);
    y[0] = x[0] * A(0.25) + a + b, y[1] = (x[2] - x[1]) * A(1. / 6) + (x[3] - x[4]) * A(1. / 12);
    y[2] = a + 4 * b + x[5];
  }
};
