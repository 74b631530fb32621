#include "host.h"
#include "deform_roi_pool.h"

KERNEL(deform_roi_pool_forward, DeformRoiPoolArgs) {
  parallel_for(a.items, threads, [&](i64 item) {
    Bin bin = read_bin(a, item);
    for_each_pack(0, a.group_channels, [&](auto width, i64 channel) { pool_bin<width()>(a, bin, channel); });
  });
}

static void scatter_channels(const DeformRoiPoolArgs& a, i64 begin, i64 end) {
  for (i64 item = 0; item < a.items; ++item) {
    Bin bin = read_bin(a, item);
    i64 from = greater<i64>(begin - bin.first_channel, 0), to = lesser(end - bin.first_channel, a.group_channels);
    for_each_pack(from, to, [&](auto width, i64 channel) {
      auto grad = load<width()>(a.pooled + bin.target + channel);
      for_each_pixel(a, bin, [&](i64 offset, const Tap& y, const Tap& x) {
        accumulate(a.grad_maps[bin.level] + offset + channel, pixel_weight(bin, y, x), grad);
      });
    });
  }
}

// Two passes, because the scatter divides by channel and the sums over channels by item.
KERNEL(deform_roi_pool_backward, DeformRoiPoolArgs) {
  if (a.grad_maps[0])
    parallel_channels(a.channels, threads, [&](i64 begin, i64 end) { scatter_channels(a, begin, end); });
  if (!a.offset && !a.mask) return;
  parallel_for(a.items, threads, [&](i64 item) {
    Bin bin = read_bin(a, item);
    Dots dots = {};
    for_each_pack(0, a.group_channels, [&](auto width, i64 channel) {
      auto grad = load<width()>(a.pooled + bin.target + channel);
      for_each_pixel(a, bin, [&](i64 offset, const Tap& y, const Tap& x) {
        dots.add(dot(grad, load<width()>(a.maps[bin.level] + offset + channel)), y, x);
      });
    });
    store_item_gradients(a, bin, item, dots);
  });
}
