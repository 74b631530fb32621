// One team per bin.
#include "device.h"
#include "roi_align.h"

KERNEL(roi_align_forward, RoiAlignArgs) {
  i64 bin = team_index(), bins = a.bins_y * a.bins_x;
  if (bin >= a.roi_count * bins) return;
  Roi roi = read_roi(a, bin / bins);
  int bin_y = bin % bins / a.bins_x, bin_x = bin % a.bins_x;
  for (i64 channel = team_lane() * PACK; channel < a.channels; channel += TEAM * PACK)
    store(a.pooled + bin * a.channels + channel, pool_bin<PACK>(a, roi, bin_y, bin_x, channel));
}

KERNEL(roi_align_backward, RoiAlignArgs) {
  i64 bin = team_index(), bins = a.bins_y * a.bins_x;
  if (bin >= a.roi_count * bins) return;
  Roi roi = read_roi(a, bin / bins);
  int bin_y = bin % bins / a.bins_x, bin_x = bin % a.bins_x;
  A* grad_map = static_cast<A*>(a.grad_maps[roi.level]);
  for (i64 first = 0; first < a.channels; first += TEAM * PACK) {
    i64 channel = first + team_lane() * PACK;
    Pack<PACK> grad = channel < a.channels ? load<PACK>(a.pooled + bin * a.channels + channel) : filled<PACK>(0);
    grad = interleave(grad);
    for_each_tap(a, roi, bin_y, bin_x,
                 [&](i64 offset, A weight) { scatter(grad_map + offset + first, a.channels - first, weight, grad); });
  }
}
