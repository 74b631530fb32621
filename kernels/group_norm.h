// GroupNorm in three steps: sums for each channel, from them a few factors, and one pass that applies those.
// Forward and backward differ only in the sums and the factors. B images, P pixels, C channels, G groups.
// Only CUDA has this op: on a CPU, PyTorch's own reads channels-last.
#pragma once

struct GroupNormArgs {
  const T* input;   // [B, P, C]
  const T* grad;    // the same shape: that of the result. Null in forward
  T* output;        // the same shape: the result, or the input's gradient
  const A* weight;  // [C]
  const A* bias;    // [C]
  A* statistics;    // [B, G, 2]: the mean and the reciprocal deviation, which forward writes
  A* sums;          // [B, slabs, 2, C]: of u and u * x over a slab of pixels, where x is the input less its `centre`,
                    // and u is x in forward and the gradient in backward
  A* factors;       // [B, 3, C]: the output is [0] * input + [1] + [2] * grad
  A* grad_affine;   // [B, 2, C]: each image's share in the gradients of weight and bias
  i64 batch;
  i64 pixels;
  i64 channels;
  i64 groups;
  i64 slabs;
  f64 epsilon;
};

// Taken off before summing, so that a large mean does not drown the variance. Forward has only a sample to go by.
INLINE A centre(const GroupNormArgs& a, i64 image, int group) {
  if (a.grad) return a.statistics[(image * a.groups + group) * 2];
  return widen(a.input[(image * a.pixels + a.pixels / 2) * a.channels + group * int(a.channels / a.groups)]);
}
