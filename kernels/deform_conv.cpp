#include "host.h"
#include "deform_conv.h"

KERNEL(deform_conv_forward, DeformConvArgs) {
  parallel_for(a.positions, threads, [&](i64 position) {
    for (int slot = 0; slot < items_per_position(a); ++slot) {
      Sample s = locate(a, position, slot);
      for_each_pack(s.begin, s.end,
                    [&](auto width, i64 channel) { gather<width()>(a, s, channel, [](int, const auto&) {}); });
    }
  });
}

static void scatter_channels(const DeformConvArgs& a, i64 begin, i64 end) {
  for (i64 position = 0; position < a.positions; ++position)
    for (int slot = 0; slot < items_per_position(a); ++slot) {
      Sample s = locate(a, position, slot);
      for_each_pack(greater(begin, s.begin), lesser(end, s.end), [&](auto width, i64 channel) {
        auto grad = load<width()>(a.columns + s.column + channel);
        for (int corner = 0; corner < 4; ++corner)
          if (s.corners[corner] >= 0) accumulate(a.grad_input + s.corners[corner] + channel, s.weights[corner], grad);
      });
    }
}

// Two passes, because the scatter divides by channel and the sums over channels by position.
KERNEL(deform_conv_backward, DeformConvArgs) {
  if (a.grad_input) parallel_channels(a.channels, threads, [&](i64 begin, i64 end) { scatter_channels(a, begin, end); });
  parallel_for(a.positions, threads, [&](i64 position) {
    for (int slot = 0; slot < items_per_position(a); ++slot) {
      Sample s = locate(a, position, slot);
      A dots[4] = {};
      for_each_pack(s.begin, s.end, [&](auto width, i64 channel) {
        auto grad = load<width()>(a.columns + s.column + channel);
        gather<width()>(a, s, channel, [&](int corner, const auto& pixels) { dots[corner] += dot(grad, pixels); });
      });
      store_sample_gradients(a, s, position, slot, dots);
    }
  });
}
