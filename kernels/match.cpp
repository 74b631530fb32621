// A task takes a run of boxes through all ground truths, vectorised over the boxes.
#include "host.h"
#include "match.h"

constexpr int RUN = 256;

// Calls task(image, first, size, boxes) for each run.
template <class Task> static void for_each_run(const MatchArgs& a, int threads, Task task) {
  i64 runs = (a.box_count + RUN - 1) / RUN;
  parallel_for(a.batch * runs, threads, [&](i64 index) {
    i64 image = index / runs, first = index % runs * RUN;
    int size = lesser<i64>(RUN, a.box_count - first);
    BoxArray<RUN> boxes;
    for (int i = 0; i < size; ++i) boxes.set(i, load_box(a.boxes, image * a.boxes_per_image + first + i));
    task(image, first, size, boxes);
  });
}

KERNEL(match_best, MatchArgs) {
  // Positive floats order as their bits do, and a maximum of integers vectorises.
  using Bits = std::conditional_t<sizeof(A) == 4, int, i64>;
  for_each_run(a, threads, [&](i64 image, i64, int size, const BoxArray<RUN>& boxes) {
    for (i64 slot = image * a.gt_count; slot < (image + 1) * a.gt_count; ++slot) {
      if (!a.gt_valid[slot]) continue;
      Box gt_box = load_box(a.gt_boxes, slot);
      Bits best = 0;
      for (int i = 0; i < size; ++i) best = greater(best, bit_cast<Bits>(greater<A>(0, iou(gt_box, boxes.get(i)))));
      Bits* shared = reinterpret_cast<Bits*>(a.gt_best + slot);
      Bits seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
      while (seen < best && !__atomic_compare_exchange_n(shared, &seen, best, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
    }
  });
}

KERNEL(match_assign, MatchArgs) {
  for_each_run(a, threads, [&](i64 image, i64 first, int size, const BoxArray<RUN>& boxes) {
    A best[RUN];
    int best_gt[RUN], rescued[RUN];
    for (int i = 0; i < size; ++i) best[i] = -1, best_gt[i] = BACKGROUND, rescued[i] = 0;
    for (int gt = 0; gt < a.gt_count; ++gt) {
      i64 slot = image * a.gt_count + gt;
      if (!a.gt_valid[slot]) continue;
      Box gt_box = load_box(a.gt_boxes, slot);
      A gt_best = a.gt_best ? a.gt_best[slot] : 0;
      for (int i = 0; i < size; ++i) consider(iou(gt_box, boxes.get(i)), gt_best, gt, best[i], best_gt[i], rescued[i]);
    }
    for (int i = 0; i < size; ++i) a.matches[image * a.box_count + first + i] = verdict(a, best[i], best_gt[i], rescued[i]);
  });
}
