// RoIPool: each bin is the maximum over whole pixels. B images, C channels, K RoIs.
// An empty bin, or a RoI that is not finite or names no image, pools to zero.
#pragma once

struct RoiPoolArgs {
  const T* map;   // [B, H, W, C]
  A* grad_map;    // the same shape, zeroed. With a `unit`, 64-bit integers
  f64* unit;      // for roi_pool_backward_exact; see ExactSums
  const A* rois;  // [K, 5]: image, x1, y1, x2, y2
  T* pooled;      // [K, bins_y, bins_x, C]: the result, or in backward its gradient
  int* winners;   // the same shape: y * W + x of the maximum, or -1
  i64 batch;
  i64 height;
  i64 width;
  i64 channels;
  i64 roi_count;
  i64 bins_y;
  i64 bins_x;
  f64 scale;
  i64 mmcv_bins;  // the box is not rounded before it is cut into bins
};

struct Span { int begin, end; };

struct Bin {
  Span y, x;
  i64 image_offset;
};

INLINE Span bin_span(A from, A to, A scale, int bin, i64 bins, i64 size) {
  if (from - from != to - to) return {0, 0};  // NaN or infinite
  int first = int(clamp<A>(round(from * scale), -FAR, FAR)), last = int(clamp<A>(round(to * scale), -FAR, FAR));
  A bin_size = A(greater(last - first + 1, 1)) / A(bins);
  return {clamp(first + int(floor(A(bin) * bin_size)), 0, int(size)),
          clamp(first + int(ceil(A(bin + 1) * bin_size)), 0, int(size))};
}

// The far corner's pixel belongs to the box, and an inverted box is empty.
INLINE Span mmcv_bin_span(A from, A to, A scale, int bin, i64 bins, i64 size) {
  A start = from * scale, length = (to + 1) * scale - start, bin_size = length / A(bins);
  if (!(length > 0) || length - length != 0) return {0, 0};
  auto clip = [&](A edge) { return lesser(int(clamp<A>(edge, 0, FAR)), int(size)); };
  return {clip(floor(A(bin) * bin_size + start)), clip(ceil(A(bin + 1) * bin_size + start))};
}

INLINE Bin read_bin(const RoiPoolArgs& a, i64 index) {
  i64 bins = a.bins_y * a.bins_x;
  const A* row = a.rois + 5 * (index / bins);
  if (!(row[0] >= 0 && row[0] < A(a.batch))) return {};
  auto span = [&](A from, A to, int bin, i64 count, i64 size) {
    if (a.mmcv_bins) return mmcv_bin_span(from, to, a.scale, bin, count, size);
    return bin_span(from, to, a.scale, bin, count, size);
  };
  return {span(row[2], row[4], index % bins / a.bins_x, a.bins_y, a.height),
          span(row[1], row[3], index % a.bins_x, a.bins_x, a.width),
          i64(row[0]) * a.height * a.width * a.channels};
}

// The first maximum wins, and NaN beats every number so that an overflow stays visible.
template <int N> INLINE void pool_bin(const RoiPoolArgs& a, const Bin& bin, i64 index, i64 channel) {
  bool empty = bin.y.begin >= bin.y.end || bin.x.begin >= bin.x.end;
  Pack<N> best = filled<N>(empty ? 0 : bit_cast<f32>(0xff800000u));  // minus infinity
  Vector<int, N> winners;
  UNROLL for (int i = 0; i < N; ++i) winners.at[i] = empty ? -1 : bin.y.begin * int(a.width) + bin.x.begin;
  for (int y = bin.y.begin; y < bin.y.end; ++y)
    for (int x = bin.x.begin; x < bin.x.end; ++x) {
      int pixel = y * int(a.width) + x;
      Pack<N> values = load<N>(a.map + bin.image_offset + pixel * a.channels + channel);
      UNROLL for (int i = 0; i < N; ++i) {
        bool wins = (values.at[i] > best.at[i]) | (values.at[i] != values.at[i]);
        best.at[i] = wins ? values.at[i] : best.at[i];
        winners.at[i] = wins ? pixel : winners.at[i];
      }
    }
  store(a.pooled + index * a.channels + channel, best);
  store_vector(a.winners + index * a.channels + channel, winners);
}

// Calls add(offset, gradient) for the pixel that won in each of N channels.
template <int N, class Add> INLINE void unpool_bin(const RoiPoolArgs& a, const Bin& bin, i64 index, i64 channel, Add add) {
  Pack<N> grad = load<N>(a.pooled + index * a.channels + channel);
  Vector<int, N> winners = load_vector<N>(a.winners + index * a.channels + channel);
  UNROLL for (int i = 0; i < N; ++i) {
    int pixel = winners.at[i];
    if (pixel >= 0) add(bin.image_offset + pixel * a.channels + channel + i, grad.at[i]);
  }
}
