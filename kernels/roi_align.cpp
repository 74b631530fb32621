#include "host.h"
#include "roi_align.h"

// A pixel along one axis, and what a bin's samples together take from it.
struct Tap {
  int pixel;
  A weight;
};

// The taps of some bins along one axis. Neighbouring samples share pixels, so 2 x 2 samples need about 9 loads, not 16.
struct BinTaps {
  std::vector<Tap> taps;
  std::vector<size_t> starts = {0};  // of each bin's taps, and then their end

  void reserve(i64 bins) { taps.reserve(4 * bins), starts.reserve(bins + 1); }
  void clear() { taps.clear(), starts.resize(1); }

  void append(const Axis& axis, int bins, A scale) {
    for (int bin = 0; bin < bins; ++bin) {
      for_each_sample(axis, bin, [&](const Taps& sample) {
        add(sample.low, sample.low_weight * scale);
        add(sample.high, sample.high_weight * scale);
      });
      starts.push_back(taps.size());
    }
  }

  // The samples come in order, so a pixel that the bin has already is among its last two.
  INLINE void add(int pixel, A weight) {
    for (size_t i = greater(starts.back() + 2, taps.size()) - 2; i < taps.size(); ++i)
      if (taps[i].pixel == pixel) return void(taps[i].weight += weight);
    taps.push_back({pixel, weight});
  }

  struct Range {
    const Tap *first, *last;
    const Tap* begin() const { return first; }
    const Tap* end() const { return last; }
  };
  INLINE Range of(i64 bin) const { return {taps.data() + starts[bin], taps.data() + starts[bin + 1]}; }
};

KERNEL(roi_align_forward, RoiAlignArgs) {
  i64 channels = a.channels, roi_size = a.bins_y * a.bins_x * channels;
  prefer_huge_pages(a.pooled, a.roi_count * roi_size);
  parallel_for(a.roi_count, threads, [&](i64 index) {
    Roi roi = read_roi(a, index);
    T* pooled = a.pooled + index * roi_size;
    if (roi.image < 0) return void(std::fill_n(pooled, roi_size, T{}));
    BinTaps taps;  // of the rows of bins, and then of the columns
    taps.reserve(a.bins_y + a.bins_x);
    taps.append(roi.y, a.bins_y, roi.sample_weight);
    taps.append(roi.x, a.bins_x, 1);
    i64 row_size = roi.x.size * channels;
    const T* map = a.maps[roi.level] + roi.image * roi.y.size * row_size;
    for (int bin_y = 0; bin_y < a.bins_y; ++bin_y)
      for (int bin_x = 0; bin_x < a.bins_x; ++bin_x, pooled += channels)
        for_each_pack(0, channels, [&](auto width, i64 channel) {
          auto sum = filled<width()>(0);
          for (Tap y : taps.of(bin_y)) {
            const T* row = map + y.pixel * row_size + channel;
            for (Tap x : taps.of(a.bins_y + bin_x))
              add_scaled(sum, y.weight * x.weight, load<width()>(row + x.pixel * channels));
          }
          store(pooled + channel, sum);
        });
  });
}

// One row of a RoI's bins, and its share in one row of a map.
struct Strip {
  i64 roi;
  int bin_y;
  A weight;
};

// Adds the gradient of the strips [first, end), which are one RoI's, to a row of the map.
static void scatter(const RoiAlignArgs& a, const Strip* first, const Strip* end, const BinTaps& columns, A* row) {
  i64 channels = a.channels, strip_size = a.bins_x * channels;
  const T* grads = a.pooled + first->roi * a.bins_y * strip_size;
  for (int bin_x = 0; bin_x < a.bins_x; ++bin_x, grads += channels)
    for_each_pack(0, channels, [&](auto width, i64 channel) {
      auto sum = filled<width()>(0);
      for (const Strip* strip = first; strip < end; ++strip)
        add_scaled(sum, strip->weight, load<width()>(grads + strip->bin_y * strip_size + channel));
      for (Tap x : columns.of(first->roi * a.bins_x + bin_x))
        accumulate(row + x.pixel * channels + channel, x.weight, sum);
    });
}

// A task sums one row of a map in the cache and writes it once, so no fp32 copy of the map exists.
KERNEL(roi_align_backward, RoiAlignArgs) {
  std::vector<std::vector<Strip>> strips[8];  // by level, and by row of all its images
  for (int level = 0; level < a.level_count; ++level) strips[level].resize(a.batch * a.heights[level]);
  BinTaps rows, columns;  // of one RoI, and of all
  for (i64 index = 0; index < a.roi_count; ++index) {
    Roi roi = read_roi(a, index);
    columns.append(roi.x, a.bins_x, 1);
    if (roi.image < 0) continue;
    rows.clear();
    rows.append(roi.y, a.bins_y, roi.sample_weight);
    for (int bin_y = 0; bin_y < a.bins_y; ++bin_y)
      for (Tap y : rows.of(bin_y))
        strips[roi.level][roi.image * roi.y.size + y.pixel].push_back({index, bin_y, y.weight});
  }

  for (int level = 0; level < a.level_count; ++level) {
    i64 row_count = strips[level].size(), row_size = a.widths[level] * a.channels;
    prefer_huge_pages(a.grad_maps[level], row_count * row_size);
    parallel_for(row_count, threads, [&](i64 row) {
      T* grad_row = a.grad_maps[level] + row * row_size;
      const Strip *first = strips[level][row].data(), *last = first + strips[level][row].size();
      if (first == last) return void(std::fill_n(grad_row, row_size, T{}));
      static thread_local std::vector<A> scratch;
      scratch.assign(row_size, 0);
      A* sums = scratch.data();
      for (const Strip* end = first; first < last; first = end) {
        while (end < last && end->roi == first->roi) ++end;
        scatter(a, first, end, columns, sums);
      }
      for_each_pack(0, row_size, [&](auto width, i64 i) { store(grad_row + i, load<width()>(sums + i)); });
    });
  }
}
