// RoIAlign over a pyramid of L maps: each bin is the mean of a grid of bilinear samples.
// B images, C channels, K RoIs. A RoI that is not finite, or names no image or level, pools to zero.
#pragma once

struct RoiAlignArgs {
  const T* maps[8];    // L of [B, H, W, C]
  T* grad_maps[8];     // the same shapes, overwritten
  i64 heights[8];
  i64 widths[8];
  f64 scales[8];
  const A* rois;      // [K, 5]: image, x1, y1, x2, y2
  const i64* levels;  // [K], or null for one map
  T* pooled;          // [K, bins_y, bins_x, C]: the result, or in backward its gradient
  i64 level_count;
  i64 batch;
  i64 channels;
  i64 roi_count;
  i64 bins_y;
  i64 bins_x;
  i64 sampling_ratio;  // samples per bin and axis; 0 or less: about one per pixel
  i64 aligned;
};

struct Axis {
  A start, bin_size, step;
  int samples, size;
};

struct Roi {
  Axis y, x;
  A sample_weight;
  int level;
  i64 image;  // -1: pools to zero
};

// A sample's two neighbouring pixels along one axis.
struct Taps {
  int low, high;
  A low_weight, high_weight;
};

INLINE Axis make_axis(const RoiAlignArgs& a, A from, A to, A scale, i64 bins, i64 size) {
  A shift = a.aligned ? 0.5 : 0;
  A start = from * scale - shift;
  A length = (to * scale - shift) - start;
  A bin_size = (a.aligned ? length : greater<A>(length, 1)) / A(bins);
  int samples = a.sampling_ratio > 0 ? int(a.sampling_ratio) : int(clamp<A>(ceil(bin_size), 0, FAR));
  if (length - length != 0) samples = 0;  // NaN or infinite
  return {start, bin_size, bin_size / A(greater(samples, 1)), samples, int(size)};
}

INLINE Roi read_roi(const RoiAlignArgs& a, i64 index) {
  const A* row = a.rois + 5 * index;
  i64 level = a.levels ? a.levels[index] : 0;
  bool valid = row[0] >= 0 && row[0] < A(a.batch) && level >= 0 && level < a.level_count;
  Roi roi;
  roi.level = valid ? level : 0;
  roi.image = valid ? i64(row[0]) : -1;
  roi.y = make_axis(a, row[2], row[4], a.scales[roi.level], a.bins_y, a.heights[roi.level]);
  roi.x = make_axis(a, row[1], row[3], a.scales[roi.level], a.bins_x, a.widths[roi.level]);
  roi.sample_weight = 1 / greater<A>(A(roi.y.samples) * A(roi.x.samples), 1);
  return roi;
}

// Visits the samples of one bin that lie on the map.
template <class Visit> INLINE void for_each_sample(const Axis& axis, int bin, Visit visit) {
  A start = axis.start + A(bin) * axis.bin_size;
  int first = 0, end = axis.samples;
  if (end > 2 && axis.step > A(0.5)) {
    // A huge box has millions of samples, but only this many can be on the map.
    first = int(clamp<A>((-1 - start) / axis.step - 1, 0, FAR));
    end = int(lesser<i64>(end, first + 2 * i64(axis.size) + 8));
  }
  for (int i = first; i < end; ++i) {
    A position = start + (A(i) + A(0.5)) * axis.step;
    if (!(position >= -1 && position <= A(axis.size))) continue;
    position = clamp<A>(position, 0, axis.size - 1);
    int low = lesser(int(position), axis.size - 1);
    A fraction = position - A(low);
    visit(Taps{low, lesser(low + 1, axis.size - 1), 1 - fraction, fraction});
  }
}

// Calls visit(offset, weight) for every pixel that a bin reads; the offset is that of channel 0 in the map.
template <class Visit> INLINE void for_each_tap(const RoiAlignArgs& a, const Roi& roi, int bin_y, int bin_x, Visit visit) {
  if (roi.image < 0) return;
  for_each_sample(roi.y, bin_y, [&](const Taps& y) {
    i64 top = (roi.image * roi.y.size + y.low) * roi.x.size;
    i64 bottom = (roi.image * roi.y.size + y.high) * roi.x.size;
    A top_weight = y.low_weight * roi.sample_weight, bottom_weight = y.high_weight * roi.sample_weight;
    for_each_sample(roi.x, bin_x, [&](const Taps& x) {
      visit((top + x.low) * a.channels, top_weight * x.low_weight);
      visit((top + x.high) * a.channels, top_weight * x.high_weight);
      visit((bottom + x.low) * a.channels, bottom_weight * x.low_weight);
      visit((bottom + x.high) * a.channels, bottom_weight * x.high_weight);
    });
  });
}

template <int N> INLINE Pack<N> pool_bin(const RoiAlignArgs& a, const Roi& roi, int bin_y, int bin_x, i64 channel) {
  const T* map = a.maps[roi.level] + channel;
  Pack<N> sum = filled<N>(0);
  for_each_tap(a, roi, bin_y, bin_x, [&](i64 offset, A weight) { add_scaled(sum, weight, load<N>(map + offset)); });
  return sum;
}
