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
