// One thread per box. A warp reads the same ground truth at once, which the cache broadcasts.
#include "device.h"
#include "match.h"

// Positive floats order as their bits do.
INLINE void raise_to(f32* to, f32 value) { atomicMax(reinterpret_cast<unsigned*>(to), bit_cast<unsigned>(value)); }
INLINE void raise_to(f64* to, f64 value) { atomicMax(reinterpret_cast<u64*>(to), bit_cast<u64>(value)); }

// Calls visit(gt, slot, IoU) for the valid ground truths of this thread's box; `slot` indexes [B, G].
template <class Visit> INLINE void for_each_gt(const MatchArgs& a, Visit visit) {
  i64 image = thread_index() / a.box_count;
  Box box = load_box(a.boxes, image * a.boxes_per_image + thread_index() % a.box_count);
  for (int gt = 0; gt < a.gt_count; ++gt) {
    i64 slot = image * a.gt_count + gt;
    if (a.gt_valid[slot]) visit(gt, slot, iou(load_box(a.gt_boxes, slot), box));
  }
}

KERNEL(match_best, MatchArgs) {
  if (thread_index() >= a.batch * a.box_count) return;
  for_each_gt(a, [&](int, i64 slot, A overlap) {
    // A stale read only costs an atomic that changes nothing.
    if (overlap > 0 && overlap > a.gt_best[slot]) raise_to(a.gt_best + slot, overlap);
  });
}

KERNEL(match_assign, MatchArgs) {
  if (thread_index() >= a.batch * a.box_count) return;
  A best = -1;
  int best_gt = BACKGROUND, rescued = 0;
  for_each_gt(a, [&](int gt, i64 slot, A overlap) {
    consider(overlap, a.gt_best ? a.gt_best[slot] : 0, gt, best, best_gt, rescued);
  });
  a.matches[thread_index()] = verdict(a, best, best_gt, rescued);
}
