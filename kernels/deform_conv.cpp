#include "host.h"
#include "deform_conv.h"

// Writes N channels of a column, and shows each corner's pixels to see(corner, pack).
template <int N, class See> INLINE void gather(const DeformConvArgs& a, const Sample& s, i64 channel, See see) {
  Pack<N> sum = filled<N>(0 * s.weights[0]);  // NaN for an offset or mask that overflowed, even off the map
  for (int corner = 0; corner < 4; ++corner) {
    if (s.corners[corner] < 0) continue;
    Pack<N> pixels = load<N>(a.input + s.corners[corner] + channel);
    add_scaled(sum, s.weights[corner], pixels);
    see(corner, pixels);
  }
  store(a.columns + s.column + channel, sum);
}

KERNEL(deform_conv_forward, DeformConvArgs) {
  parallel_for(a.positions, threads, [&](i64 position) {
    for (unsigned slot = 0; slot < items_per_position(a); ++slot) {
      Sample s = locate(a, position, slot);
      for_each_pack(0, a.group_channels,
                    [&](auto width, i64 channel) { gather<width()>(a, s, channel, [](int, const auto&) {}); });
    }
  });
}

static void scatter_channels(const DeformConvArgs& a, i64 begin, i64 end) {
  for (i64 position = 0; position < a.positions; ++position)
    for (unsigned slot = 0; slot < items_per_position(a); ++slot) {
      Sample s = locate(a, position, slot);
      i64 first = slot / unsigned(a.kernel[0] * a.kernel[1]) * a.group_channels;
      i64 from = greater<i64>(begin - first, 0), to = lesser(end - first, a.group_channels);
      for_each_pack(from, to, [&](auto width, i64 channel) {
        auto grad = load<width()>(a.columns + s.column + channel);
        for (int corner = 0; corner < 4; ++corner)
          if (s.corners[corner] >= 0) accumulate(a.grad_input + s.corners[corner] + channel, s.weights[corner], grad);
      });
    }
}

// Two passes, because the scatter divides by channel and the sums over channels by position.
KERNEL(deform_conv_backward, DeformConvArgs) {
  if (a.grad_input)
    parallel_channels(a.channels, threads, [&](i64 begin, i64 end) { scatter_channels(a, begin, end); });
  parallel_for(a.positions, threads, [&](i64 position) {
    for (unsigned slot = 0; slot < items_per_position(a); ++slot) {
      Sample s = locate(a, position, slot);
      A dots[4] = {};
      for_each_pack(0, a.group_channels, [&](auto width, i64 channel) {
        auto grad = load<width()>(a.columns + s.column + channel);
        gather<width()>(a, s, channel, [&](int corner, const auto& pixels) { dots[corner] += dot(grad, pixels); });
      });
      store_item_gradients(a, s, position * items_per_position(a) + slot, dots);
    }
  });
}
