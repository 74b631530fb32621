#include "host.h"
#include "roi_align.h"

KERNEL(roi_align_forward, RoiAlignArgs) {
  parallel_for(a.roi_count, threads, [&](i64 index) {
    Roi roi = read_roi(a, index);
    T* pooled = a.pooled + index * a.bins_y * a.bins_x * a.channels;
    for (int bin_y = 0; bin_y < a.bins_y; ++bin_y)
      for (int bin_x = 0; bin_x < a.bins_x; ++bin_x, pooled += a.channels)
        for_each_pack(0, a.channels, [&](auto width, i64 channel) {
          store(pooled + channel, pool_bin<width()>(a, roi, bin_y, bin_x, channel));
        });
  });
}

// One row of a RoI's bins, and its share in one row of a map.
struct Strip {
  i64 roi;
  int bin_y;
  A weight;
};

static std::vector<std::vector<Strip>> strips_by_row(const RoiAlignArgs& a, int level) {
  std::vector<std::vector<Strip>> rows(a.batch * a.heights[level]);
  for (i64 index = 0; index < a.roi_count; ++index) {
    Roi roi = read_roi(a, index);
    if (roi.image < 0 || roi.level != level) continue;
    for (int bin_y = 0; bin_y < a.bins_y; ++bin_y) {
      auto add = [&](int y, A weight) {
        std::vector<Strip>& row = rows[roi.image * roi.y.size + y];
        if (row.empty() || row.back().roi != index || row.back().bin_y != bin_y) row.push_back({index, bin_y, 0});
        row.back().weight += weight * roi.sample_weight;
      };
      for_each_sample(roi.y, bin_y, [&](const Taps& y) {
        add(y.low, y.low_weight);
        add(y.high, y.high_weight);
      });
    }
  }
  return rows;
}

// A task sums one row of a map in the cache and writes it once, so no fp32 copy of the map exists.
KERNEL(roi_align_backward, RoiAlignArgs) {
  for (int level = 0; level < a.level_count; ++level) {
    std::vector<std::vector<Strip>> rows = strips_by_row(a, level);
    i64 row_size = a.widths[level] * a.channels;
    parallel_for(rows.size(), threads, [&](i64 row) {
      static thread_local std::vector<A> scratch;
      scratch.assign(row_size, 0);
      A* sums = scratch.data();
      for (const Strip& strip : rows[row]) {
        Axis axis = read_roi(a, strip.roi).x;
        const T* grads = a.pooled + (strip.roi * a.bins_y + strip.bin_y) * a.bins_x * a.channels;
        for (int bin_x = 0; bin_x < a.bins_x; ++bin_x, grads += a.channels)
          for_each_sample(axis, bin_x, [&](const Taps& x) {
            for_each_pack(0, a.channels, [&](auto width, i64 channel) {
              auto grad = load<width()>(grads + channel);
              accumulate(sums + x.low * a.channels + channel, strip.weight * x.low_weight, grad);
              accumulate(sums + x.high * a.channels + channel, strip.weight * x.high_weight, grad);
            });
          });
      }
      T* grad_row = a.grad_maps[level] + row * row_size;
      for_each_pack(0, row_size, [&](auto width, i64 i) { store(grad_row + i, load<width()>(sums + i)); });
    });
  }
}
