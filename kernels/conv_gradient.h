// The gradient of a convolution's weight, for I input and O output channels that are multiples of 64, or for
// a depthwise one with a multiple of 16. Only the CPU has this op: with a stride, PyTorch's reaches half the speed of a
// matrix product, and its depthwise one is slow for a window wider than 3.
#pragma once

struct ConvGradientArgs {
  const T* input;  // [B, H, W, I]
  const A* grad;   // of the result: [O / 64, B, rows, columns, 64], or depthwise [B, rows, columns, O]
  T* grad_weight;  // [O, kernel[0], kernel[1], I], or depthwise [O, kernel[0], kernel[1]]
  i64 batch;
  i64 inputs;
  i64 outputs;
  i64 size[2];  // H and W; all pairs are (y, x)
  i64 result_size[2];
  i64 kernel[2];
  i64 stride[2];
  i64 padding[2];
};
