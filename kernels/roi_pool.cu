// One team per bin.
#include "device.h"
#include "roi_pool.h"

KERNEL(roi_pool_forward, RoiPoolArgs) {
  i64 index = team_index();
  if (index >= a.roi_count * a.bins_y * a.bins_x) return;
  Bin bin = read_bin(a, index);
  for (i64 channel = team_lane() * PACK; channel < a.channels; channel += TEAM * PACK)
    pool_bin<PACK>(a, bin, index, channel);
}

KERNEL(roi_pool_backward, RoiPoolArgs) {
  i64 index = team_index();
  if (index >= a.roi_count * a.bins_y * a.bins_x) return;
  Bin bin = read_bin(a, index);
  for (i64 channel = team_lane() * PACK; channel < a.channels; channel += TEAM * PACK)
    unpool_bin<PACK>(a, bin, index, channel, [](A* to, A grad) { atomicAdd(to, grad); });
}
