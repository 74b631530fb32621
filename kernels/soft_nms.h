// Soft-NMS of N boxes: take the best, lower the scores of those that overlap it, drop those that fall too low, repeat.
// Each step needs the one before it, so there is a kernel for the CPU only.
#pragma once
#include "box.h"

enum Method { NAIVE, LINEAR, GAUSSIAN };  // as in reference.py

struct SoftNmsArgs {
  const T* boxes;  // [N, 4]
  A* scores;       // [N], lowered in place
  i64* order;      // [N], filled with -1: the kept boxes, in the order in which they are taken
  i64 length;
  i64 method;
  f64 threshold;
  f64 sigma;
  f64 min_score;
};

// The factor on the score of a box with this IoU. An IoU of NaN, as between two empty boxes, lowers nothing.
INLINE A decay(const SoftNmsArgs& a, A overlap) {
  if (a.method == GAUSSIAN) return overlap > 0 ? exp(-(overlap * overlap) / A(a.sigma)) : 1;
  if (overlap >= A(a.threshold)) return a.method == LINEAR ? 1 - overlap : 0;
  return 1;
}
