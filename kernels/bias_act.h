// What follows a convolution, in one pass: its bias, a residual and the ReLU. P pixels of C channels.
#pragma once

struct BiasActArgs {
  const T* sums;      // [P, sum_channels], of which the first C count. May be the output
  const A* bias;      // [C], or null
  const T* residual;  // [P, C], or null
  T* output;          // [P, C]
  i64 pixels;
  i64 channels;
  i64 sum_channels;
  i64 relu;
};

template <int N> INLINE void bias_act(const BiasActArgs& a, i64 pixel, i64 channel) {
  i64 offset = pixel * a.channels + channel;
  Pack<N> value = load<N>(a.sums + pixel * a.sum_channels + channel);
  if (a.bias) add_scaled(value, 1, load<N>(a.bias + channel));
  if (a.residual) add_scaled(value, 1, load<N>(a.residual + offset));
  store(a.output + offset, a.relu ? rectified(value) : value);
}
