// A ResNet's stem, forward only: the 7x7 convolution of stride 2, its bias, the ReLU and the 3x3 maximum of stride 2.
// The convolution's result is the network's largest map, and here it never leaves the cache. Only the CPU has this op.
#pragma once

struct StemArgs {
  const T* images;  // [B, H, W, 3]
  const A* weight;  // [7, 7, 3, 64], by column and then row
  const A* bias;    // [64]
  T* output;        // [B, ceil(H / 4), ceil(W / 4), 64]
  i64 batch;
  i64 height;
  i64 width;
};
