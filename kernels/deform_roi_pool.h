// Deformable RoI pooling over a pyramid of L maps: each bin is moved by its own offset, and is then the mean of a grid
// of bilinear samples, times its mask. B images, C pooled channels in G offset groups, K RoIs.
// An item is one (RoI, offset group, bin). A RoI that is not finite, or names no image or level, pools to zero.
//
//                                  mmcv's sampling          DCNv2's
//   the box                        as given                 rounded to whole pixels, its far corner included
//   a sample in its part of a bin  at the centre            at the top left
//   a sample is off the map        beyond 1 pixel           beyond half a pixel
//   and then                       counts as zero           is left out of the mean
//
// With `mmcv_gradient` the offsets get mmcv's gradient, which at the map's border is not the result's: before the first
// pixel it extrapolates from the first two, and a sample in the last row or column has no slope along either axis.
#pragma once

struct DeformRoiPoolArgs {
  const T* maps[8];  // L of [B, H, W, cells, cells, C]
  A* grad_maps[8];   // the same shapes, added to; or null. With `units`, 64-bit integers
  f64* units[8];     // for deform_roi_pool_backward_exact; see ExactSums
  i64 heights[8];
  i64 widths[8];
  f64 scales[8];
  const A* rois;       // [K, 5]: image, x1, y1, x2, y2
  const i64* levels;   // [K], or null for one map
  const void* offset;  // [K, G, 2, bins_y, bins_x] as (dx, dy), in units of gamma times the box's side; or null
  const void* mask;    // [K, G, bins_y, bins_x], or null
  void* grad_offset;   // like offset
  void* grad_mask;     // like mask
  T* pooled;           // [K, bins_y, bins_x, C]: the result, or in backward its gradient
  i64 offset_dtype;
  i64 mask_dtype;
  i64 level_count;
  i64 batch;
  i64 channels;
  i64 offset_groups;
  i64 group_channels;  // C / G
  i64 cells;  // position-sensitive pooling cuts a box into cells x cells, and each reads channels of its own
  i64 items;  // below 2^31
  i64 bins_y;
  i64 bins_x;
  i64 sampling_ratio;  // samples per bin and axis; 0 or less: about one per pixel
  i64 dcnv2_sampling;
  i64 mmcv_gradient;
  f64 gamma;
};

// A bin's samples along one axis. Those in [first, end) lie on the map.
struct Axis {
  A origin, step;
  A reach;    // how many pixels a unit of offset moves them
  A divisor;  // of their sum
  int first, end, size;
};

struct Bin {
  Axis y, x;
  A sample_weight, mask;
  A empty_value;  // 0, or NaN for an offset or mask that overflowed
  int level, first_channel;
  i64 source;  // the offset of the item's first channel in the first pixel of its image
  i64 target;  // and in `pooled`
};

INLINE A position(const DeformRoiPoolArgs& a, const Axis& axis, int sample) {
  return axis.origin + (A(sample) + A(a.dcnv2_sampling ? 0 : 0.5)) * axis.step;
}

INLINE bool is_on_map(const DeformRoiPoolArgs& a, const Axis& axis, int sample) {
  A at = position(a, axis, sample), margin = a.dcnv2_sampling ? 0.5 : 1;
  return at >= -margin && at <= A(axis.size - 1) + margin;
}

// A box along one axis, in pixels of the map.
struct Extent { A start, length; };

INLINE Extent box_extent(const DeformRoiPoolArgs& a, A from, A to, A scale) {
  if (a.dcnv2_sampling) from = round(from), to = round(to) + 1;
  A start = from * scale - A(0.5);
  return {start, (to * scale - A(0.5)) - start};
}

INLINE Axis make_axis(const DeformRoiPoolArgs& a, const Extent& box, A offset, int bin, i64 bins, i64 size) {
  A length = a.dcnv2_sampling ? greater<A>(box.length, 0.1) : box.length;
  A bin_size = length / A(bins), reach = A(a.gamma) * length;
  int samples = a.sampling_ratio > 0 ? int(a.sampling_ratio) : int(clamp<A>(ceil(bin_size), 0, FAR));
  A origin = box.start + A(bin) * bin_size + reach * offset;
  Axis axis = {origin, bin_size / A(greater(samples, 1)), reach, 1, 0, samples, int(size)};
  if (samples > 2 && axis.step > A(0.5)) {  // a huge box has millions of samples, of which few can be on the map
    axis.first = int(clamp<A>((-1 - origin) / axis.step - 1, 0, FAR));
    axis.end = int(lesser<i64>(samples, axis.first + 2 * size + 8));
  }
  while (axis.first < axis.end && !is_on_map(a, axis, axis.first)) ++axis.first;
  while (axis.first < axis.end && !is_on_map(a, axis, axis.end - 1)) --axis.end;
  axis.divisor = greater(a.dcnv2_sampling ? axis.end - axis.first : samples, 1);
  return axis;
}

// Where the item's dx stands in the offsets. Its dy follows a plane of bins later.
INLINE i64 offset_index(const DeformRoiPoolArgs& a, unsigned item) {
  return 2 * i64(item) - item % unsigned(a.bins_y * a.bins_x);
}

INLINE Bin read_bin(const DeformRoiPoolArgs& a, unsigned item) {
  unsigned bins = a.bins_y * a.bins_x, groups = a.offset_groups, place = item % bins, roi = item / bins / groups;
  unsigned bin_y = place / unsigned(a.bins_x), bin_x = place % unsigned(a.bins_x);
  Bin bin = {};
  bin.first_channel = item / bins % groups * a.group_channels;
  bin.target = (i64(roi) * bins + place) * a.channels + bin.first_channel;

  const A* row = a.rois + 5 * i64(roi);
  i64 level = a.levels ? a.levels[roi] : 0;
  if (!(row[0] >= 0 && row[0] < A(a.batch) && level >= 0 && level < a.level_count)) return bin;
  Extent box_y = box_extent(a, row[2], row[4], a.scales[level]), box_x = box_extent(a, row[1], row[3], a.scales[level]);
  if (0 * box_y.length != 0 * box_x.length) return bin;  // NaN or infinite

  A dx = a.offset ? load_as(a.offset_dtype, a.offset, offset_index(a, item)) : 0;
  A dy = a.offset ? load_as(a.offset_dtype, a.offset, offset_index(a, item) + bins) : 0;
  bin.y = make_axis(a, box_y, dy, bin_y, a.bins_y, a.heights[level]);
  bin.x = make_axis(a, box_x, dx, bin_x, a.bins_x, a.widths[level]);
  bin.sample_weight = 1 / (bin.y.divisor * bin.x.divisor);
  bin.mask = a.mask ? load_as(a.mask_dtype, a.mask, item) : 1;
  bin.empty_value = 0 * dx + 0 * dy + 0 * bin.mask;
  bin.level = level;
  unsigned cells = a.cells, cell = bin_y * cells / unsigned(a.bins_y) * cells + bin_x * cells / unsigned(a.bins_x);
  i64 first_pixel = i64(row[0]) * a.heights[level] * a.widths[level];
  bin.source = (first_pixel * a.cells * a.cells + cell) * a.channels + bin.first_channel;
  return bin;
}

// What the samples along one axis take from one pixel: the sum of their weights, and its derivative by their position.
struct Tap {
  int pixel;
  A weight, slope;
  A across;  // the weight in the derivative along the other axis
};

// Neighbouring samples read the same pixels, which are visited once: DCNv2's 4 x 4 samples often need 9 loads, not 64.
template <class Visit> INLINE void for_each_tap(const DeformRoiPoolArgs& a, const Axis& axis, Visit visit) {
  Tap next = {-1, 0, 0, 0};  // what the samples so far take from the following pixel
  for (int sample = axis.first; sample < axis.end || next.pixel >= 0;) {
    Tap tap = next;
    next = {-1, 0, 0, 0};
    for (; sample < axis.end; ++sample) {
      A at = position(a, axis, sample), clamped = clamp<A>(at, 0, axis.size - 1);
      int low = lesser(int(clamped), axis.size - 1);
      if (tap.pixel >= 0 && tap.pixel != low) break;
      A fraction = clamped - A(low);
      tap.pixel = low;
      tap.weight += 1 - fraction;
      // Past the first and the last pixel the map is flat. DCNv2 also takes it to be so exactly on a pixel.
      if ((at < 0 && !a.mmcv_gradient) || low == axis.size - 1 || (a.dcnv2_sampling && fraction == 0)) {
        tap.across += a.mmcv_gradient ? 0 : 1 - fraction;
        continue;
      }
      tap.slope -= 1;
      tap.across += 1 - (at - A(low));
      next = {low + 1, next.weight + fraction, next.slope + 1, next.across + (at - A(low))};
    }
    visit(tap);
  }
}

// Calls visit(offset, y, x) for every pixel that a bin reads; the offset is that of the item's first channel in the map.
template <class Visit> INLINE void for_each_pixel(const DeformRoiPoolArgs& a, const Bin& bin, Visit visit) {
  i64 pixel_size = a.cells * a.cells * a.channels;
  for_each_tap(a, bin.y, [&](const Tap& y) {
    for_each_tap(a, bin.x, [&](const Tap& x) { visit(bin.source + (y.pixel * bin.x.size + x.pixel) * pixel_size, y, x); });
  });
}

INLINE A pixel_weight(const Bin& bin, const Tap& y, const Tap& x) {
  return bin.sample_weight * bin.mask * y.weight * x.weight;
}

template <int N> INLINE void pool_bin(const DeformRoiPoolArgs& a, const Bin& bin, i64 channel) {
  const T* map = a.maps[bin.level];
  Pack<N> sum = filled<N>(bin.empty_value);
  for_each_pixel(a, bin, [&](i64 offset, const Tap& y, const Tap& x) {
    add_scaled(sum, pixel_weight(bin, y, x), load<N>(map + offset + channel));
  });
  store(a.pooled + bin.target + channel, sum);
}

// The sum over an item's samples and channels of the gradient times the sample, and its derivatives by position.
struct Dots {
  A value, downward, rightward;

  // `product` is the gradient times one pixel, summed over some of the channels.
  INLINE void add(A product, const Tap& y, const Tap& x) {
    value += product * y.weight * x.weight;
    downward += product * y.slope * x.across;
    rightward += product * y.across * x.slope;
  }
};

INLINE void store_item_gradients(const DeformRoiPoolArgs& a, const Bin& bin, unsigned item, const Dots& dots) {
  if (a.offset) {
    A weight = bin.sample_weight * bin.mask;
    i64 index = offset_index(a, item);
    store_as(a.offset_dtype, a.grad_offset, index, dots.rightward * weight * bin.x.reach);
    store_as(a.offset_dtype, a.grad_offset, index + a.bins_y * a.bins_x, dots.downward * weight * bin.y.reach);
  }
  if (a.mask) store_as(a.mask_dtype, a.grad_mask, item, dots.value * bin.sample_weight);
}
