// Matches N boxes (anchors or proposals) in each of B images to its G ground truths, with no IoU matrix.
#pragma once
#include "box.h"

constexpr i64 BACKGROUND = -1, IGNORED = -2;

struct MatchArgs {
  const T* boxes;        // [B, N, 4], or [N, 4] for all images
  const T* gt_boxes;     // [B, G, 4]
  const bool* gt_valid;  // [B, G]
  A* gt_best;            // [B, G], zeroed: match_best leaves each one's highest IoU here. Null: no rescue
  i64* matches;          // [B, N]: a ground truth's index, BACKGROUND or IGNORED
  i64 batch;
  i64 box_count;
  i64 boxes_per_image;  // N, or 0 where the images share their boxes
  i64 gt_count;
  f64 low;
  f64 high;
};

// The first of the best ground truths wins. A box that is the best some ground truth has is `rescued`:
// it keeps its match however low the IoU.
INLINE void consider(A overlap, A gt_best, int gt, A& best, int& best_gt, int& rescued) {
  rescued |= (overlap == gt_best) & (overlap > 0);
  best_gt = overlap > best ? gt : best_gt;
  best = overlap > best ? overlap : best;
}

INLINE i64 verdict(const MatchArgs& a, A best, int best_gt, int rescued) {
  if (rescued || best >= A(a.high)) return best_gt;
  return best < A(a.low) ? BACKGROUND : IGNORED;
}
