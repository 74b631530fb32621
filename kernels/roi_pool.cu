// One team per bin.
#include "device.h"
#include "roi_pool.h"
#include "scatter.h"

KERNEL(roi_pool_forward, RoiPoolArgs) {
  i64 index = team_index();
  if (index >= a.roi_count * a.bins_y * a.bins_x) return;
  Bin bin = read_bin(a, index);
  for (i64 channel = team_lane() * PACK; channel < a.channels; channel += TEAM * PACK)
    pool_bin<PACK>(a, bin, index, channel);
}

template <class Sums> INLINE void unpool(const RoiPoolArgs& a, const Sums& grad_map) {
  i64 index = team_index();
  if (index >= a.roi_count * a.bins_y * a.bins_x) return;
  Bin bin = read_bin(a, index);
  for (i64 channel = team_lane() * PACK; channel < a.channels; channel += TEAM * PACK)
    unpool_bin<PACK>(a, bin, index, channel, [&](i64 offset, A grad) { grad_map.add(offset, grad); });
}

KERNEL(roi_pool_backward, RoiPoolArgs) { unpool(a, FloatSums{a.grad_map}); }

KERNEL(roi_pool_backward_exact, RoiPoolArgs) { unpool(a, ExactSums{reinterpret_cast<u64*>(a.grad_map), a.unit}); }
