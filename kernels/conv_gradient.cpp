#include "host.h"
#include "product.h"
#include "conv_gradient.h"

constexpr int PANELS = 4;  // of outputs in a task, which share each gathered panel of the input

struct alignas(64) Panel { A at[WIDTH][WIDTH]; };

// For each of `count` positions of the result from `first` on, the channels that one tap reads there.
static void gather(const ConvGradientArgs& a, i64 first, int count, i64 tap, i64 channel, Panel& to) {
  i64 rows = a.result_size[0], columns = a.result_size[1];
  i64 column = first % columns, row = first / columns % rows, image = first / columns / rows;
  i64 top = tap / a.kernel[1] - a.padding[0], left = tap % a.kernel[1] - a.padding[1];
  for (int i = 0; i < count; ++i) {
    i64 y = top + row * a.stride[0], x = left + column * a.stride[1];
    if (y < 0 || y >= a.size[0] || x < 0 || x >= a.size[1]) store(to.at[i], filled<WIDTH>(0));
    else store(to.at[i], load<WIDTH>(a.input + ((image * a.size[0] + y) * a.size[1] + x) * a.inputs + channel));
    if (++column == columns) column = 0, ++row;
    if (row == rows) row = 0, ++image;
  }
}

// A task sums over all positions, for WIDTH columns of the weight and up to PANELS * WIDTH of its rows.
KERNEL(conv_gradient_weight, ConvGradientArgs) {
  i64 positions = a.batch * a.result_size[0] * a.result_size[1], length = a.kernel[0] * a.kernel[1] * a.inputs;
  i64 across = length / WIDTH, down = (a.outputs / WIDTH + PANELS - 1) / PANELS;
  prefer_huge_pages(a.grad_weight, a.outputs * length);
  parallel_for(down * across, threads, [&](i64 task) {
    i64 column = task % across * WIDTH, output = task / across * PANELS * WIDTH;
    int panels = lesser<i64>(PANELS, (a.outputs - output) / WIDTH);
    Panel pixels, sums[PANELS];
    for (i64 first = 0; first < positions; first += WIDTH) {
      int count = lesser<i64>(WIDTH, positions - first);
      gather(a, first, count, column / a.inputs, column % a.inputs, pixels);
      for (int panel = 0; panel < panels; ++panel) {
        const A* grad = a.grad + (output + panel * WIDTH) * positions + first * WIDTH;
        multiply<1, WIDTH>(grad, pixels.at[0], sums[panel].at[0], WIDTH, count, first > 0, grad + count * WIDTH);
      }
    }
    for (int row = 0; row < panels * WIDTH; ++row)
      store(a.grad_weight + (output + row) * length + column, load<WIDTH>(sums[row / WIDTH].at[row % WIDTH]));
  });
}

// A task sums over all positions, for N channels. The rows that its taps share stay in the cache.
KERNEL(conv_gradient_depthwise, ConvGradientArgs) {
  constexpr int N = 16;
  i64 rows = a.result_size[0], columns = a.result_size[1], taps = a.kernel[0] * a.kernel[1];
  parallel_for(a.inputs / N, threads, [&](i64 task) {
    std::vector<Pack<N>> sums(taps, filled<N>(0));
    for (i64 row = 0; row < a.batch * rows; ++row) {
      for (i64 tap = 0; tap < taps; ++tap) {
        i64 y = row % rows * a.stride[0] + tap / a.kernel[1] - a.padding[0], left = tap % a.kernel[1] - a.padding[1];
        if (y < 0 || y >= a.size[0]) continue;
        const T* pixels = a.input + (row / rows * a.size[0] + y) * a.size[1] * a.inputs + task * N;
        const A* grad = a.grad + row * columns * a.inputs + task * N;
        Pack<N> sum = filled<N>(0);
        for (i64 column = 0, x = left; column < columns && x < a.size[1]; ++column, x += a.stride[1]) {
          if (x < 0) continue;
          Pack<N> product = load<N>(pixels + x * a.inputs);
          update(product, load<N>(grad + column * a.inputs), [](auto pixel, auto slope) { return pixel * slope; });
          add_scaled(sum, 1, product);
        }
        add_scaled(sums[tap], 1, sum);
      }
    }
    for (i64 i = 0; i < N * taps; ++i) round_into(a.grad_weight[task * N * taps + i], sums[i % taps].at[i / taps]);
  });
}
