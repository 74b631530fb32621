// One team per item.
#include "device.h"
#include "deform_roi_pool.h"
#include "scatter.h"

KERNEL(deform_roi_pool_forward, DeformRoiPoolArgs) {
  if (team_index() >= a.items) return;
  Bin bin = read_bin(a, team_index());
#pragma unroll 1
  for (int channel = team_lane() * PACK; channel < a.group_channels; channel += TEAM * PACK)
    pool_bin<PACK>(a, bin, channel);
}

// One walk over a bin's pixels serves the gradients of map, offset and mask. sums_of(level) is a map's gradient.
template <class SumsOf> INLINE void differentiate(const DeformRoiPoolArgs& a, SumsOf sums_of) {
  bool busy = team_index() < a.items;  // an idle team stays, with a bin of no samples, since whole warps exchange values
  Bin bin = {};
  if (busy) bin = read_bin(a, team_index());
  const T* map = a.maps[bin.level];
  auto grad_map = sums_of(bin.level);
  bool scattering = a.grad_maps[0], has_dots = a.offset || a.mask;
  Dots dots = {};
#pragma unroll 1
  for (int first = 0; first < a.group_channels; first += TEAM * PACK) {
    int channel = first + team_lane() * PACK;
    bool has_channels = busy && channel < a.group_channels;
    Pack<PACK> grad = filled<PACK>(0);
    if (has_channels) grad = load<PACK>(a.pooled + bin.target + channel);
    Pack<PACK> interleaved = interleave(grad);
    for_each_pixel(a, bin, [&](i64 offset, const Tap& y, const Tap& x) {
      Vector<T, PACK> stored = {};
      load_if(has_dots && has_channels, stored, map + offset + channel);  // under way during the atomics
      if (scattering) scatter(grad_map, offset + first, a.group_channels - first, pixel_weight(bin, y, x), interleaved);
      dots.add(dot(grad, widened(stored)), y, x);
    });
  }
  dots = {sum_across<TEAM>(dots.value), sum_across<TEAM>(dots.downward), sum_across<TEAM>(dots.rightward)};
  if (busy && team_lane() == 0) store_item_gradients(a, bin, team_index(), dots);
}

KERNEL(deform_roi_pool_backward, DeformRoiPoolArgs) {
  differentiate(a, [&](int level) { return FloatSums{a.grad_maps[level]}; });
}

KERNEL(deform_roi_pool_backward_exact, DeformRoiPoolArgs) {
  differentiate(a, [&](int level) { return ExactSums{reinterpret_cast<u64*>(a.grad_maps[level]), a.units[level]}; });
}
