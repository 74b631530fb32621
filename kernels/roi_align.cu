#include "device.h"
#include "roi_align.h"

// One team per bin.
KERNEL(roi_align_forward, RoiAlignArgs) {
  i64 bin = team_index(), bins = a.bins_y * a.bins_x;
  if (bin >= a.roi_count * bins) return;
  Roi roi = read_roi(a, bin / bins);
  int bin_y = bin % bins / a.bins_x, bin_x = bin % a.bins_x;
  for (i64 channel = team_lane() * PACK; channel < a.channels; channel += TEAM * PACK)
    store(a.pooled + bin * a.channels + channel, pool_bin<PACK>(a, roi, bin_y, bin_x, channel));
}

// Backward gathers: a team sums what one pixel gets from the RoIs, in their order, and writes it once. So it needs no
// atomics and no fp32 copy of the maps. A block takes a patch of pixels, and up to ROUNDS * TEAM * PACK channels.
constexpr int PATCH_WIDTH = 8, PATCH_HEIGHT = BLOCK / TEAM / PATCH_WIDTH, ROUNDS = 4;

struct Patch {
  int level, top, left, first_channel;
  i64 image;
};

INLINE Patch find_patch(const RoiAlignArgs& a) {
  unsigned spans = (a.channels + ROUNDS * TEAM * PACK - 1) / (ROUNDS * TEAM * PACK), index = blockIdx.x / spans;
  for (int level = 0;; ++level) {
    unsigned rows = (a.heights[level] + PATCH_HEIGHT - 1) / PATCH_HEIGHT;
    unsigned columns = (a.widths[level] + PATCH_WIDTH - 1) / PATCH_WIDTH, count = a.batch * rows * columns;
    if (index < count)
      return {level, int(index / columns % rows * PATCH_HEIGHT), int(index % columns * PATCH_WIDTH),
              int(blockIdx.x % spans * ROUNDS * TEAM * PACK), index / columns / rows};
    index -= count;
  }
}

// False only if no sample reads a pixel in [first, first + count). The margin allows for the samples' own rounding.
INLINE bool may_reach(const Axis& axis, i64 bins, int first, int count) {
  A end = axis.start + A(bins) * axis.bin_size, margin = 1 + A(1e-6) * (fabs(axis.start) + fabs(end) + A(first));
  A low = lesser(axis.start, end) - margin, high = greater(axis.start, end) + margin;
  return axis.samples > 0 && !(high < A(first) || low > A(first) + A(count - 1));
}

// The weight with which a bin's samples read one pixel, along one axis.
INLINE A share(const Axis& axis, int bin, int pixel) {
  A sum = 0;
  for_each_sample(axis, bin, [&](const Taps& taps) {
    sum += (taps.low == pixel ? taps.low_weight : 0) + (taps.high == pixel ? taps.high_weight : 0);
  });
  return sum;
}

// Calls visit(bin, weight) for the bins that read the pixel. Each thread of the team works one out, and all visit.
template <class Visit> INLINE void for_each_reader(const Axis& axis, int bins, int pixel, Visit visit) {
  for (int first = 0; first < bins; first += TEAM) {
    A own = first + team_lane() < bins ? share(axis, first + team_lane(), pixel) : 0;
    for (unsigned readers = __ballot_sync(team_mask(), own != 0) & team_mask(); readers; readers &= readers - 1) {
      int lane = __ffs(readers) - 1;
      visit(first + lane % TEAM, __shfl_sync(team_mask(), own, lane));
    }
  }
}

KERNEL(roi_align_backward, RoiAlignArgs) {
  __shared__ Roi rois[BLOCK];
  __shared__ unsigned near[BLOCK / 32];  // a bit for each of them
  Patch patch = find_patch(a);
  int y = patch.top + threadIdx.x / TEAM / PATCH_WIDTH, x = patch.left + threadIdx.x / TEAM % PATCH_WIDTH;
  int channel = patch.first_channel + team_lane() * PACK;
  Pack<PACK> sums[ROUNDS] = {};

  for (i64 first = 0; first < a.roi_count; first += BLOCK) {
    i64 index = first + threadIdx.x;
    bool is_near = index < a.roi_count && (a.levels ? a.levels[index] : 0) == patch.level;
    if (is_near) {
      Roi roi = read_roi(a, index);
      is_near = roi.image == patch.image && may_reach(roi.y, a.bins_y, patch.top, PATCH_HEIGHT) &&
                may_reach(roi.x, a.bins_x, patch.left, PATCH_WIDTH);
      if (is_near) rois[threadIdx.x] = roi;
    }
    unsigned votes = __ballot_sync(WHOLE_WARP, is_near);
    if (threadIdx.x % 32 == 0) near[threadIdx.x / 32] = votes;
    __syncthreads();

    for (int word = 0; word < BLOCK / 32; ++word)
      for (unsigned bits = near[word]; bits; bits &= bits - 1) {
        int slot = 32 * word + __ffs(bits) - 1;
        const Roi& roi = rois[slot];
        for_each_reader(roi.y, a.bins_y, y, [&](int bin_y, A weight_y) {
          for_each_reader(roi.x, a.bins_x, x, [&](int bin_x, A weight_x) {
            const T* grad = a.pooled + (((first + slot) * a.bins_y + bin_y) * a.bins_x + bin_x) * a.channels + channel;
            Vector<T, PACK> stored[ROUNDS] = {};
            UNROLL for (int i = 0; i < ROUNDS; ++i)
              load_if(channel + i * TEAM * PACK < a.channels, stored[i], grad + i * TEAM * PACK);
            A weight = weight_y * roi.sample_weight * weight_x;
            UNROLL for (int i = 0; i < ROUNDS; ++i) add_scaled(sums[i], weight, widened(stored[i]));
          });
        });
      }
    __syncthreads();  // before the next RoIs take their place
  }
  i64 height = a.heights[patch.level], width = a.widths[patch.level];
  if (y >= height || x >= width) return;
  T* pixel = a.grad_maps[patch.level] + ((patch.image * height + y) * width + x) * a.channels;
  UNROLL for (int i = 0; i < ROUNDS; ++i)
    if (channel + i * TEAM * PACK < a.channels) store(pixel + channel + i * TEAM * PACK, sums[i]);
}
