// Greedy non-maximum suppression in S independent lists of N boxes, each in order of falling score.
#pragma once
#include "box.h"
#include "rotated_box.h"

constexpr int TILE = 64;  // boxes per word of bits

struct NmsArgs {
  const T* boxes;     // [S, N, 4], or [S, N, 5] for the kernels named `rotated`
  const bool* valid;  // [S, N], or null. Other boxes are neither kept nor suppress any
  const i64* groups;  // [S, N], or null. Only equal groups suppress each other, and they stand together
  bool* keep;         // [S, N], zeroed
  i64 lists;
  i64 length;
  i64 limit;  // keep at most this many in a list
  f64 threshold;  // exact in A

  // CUDA only. It settles a strip of at most 8,192 boxes at a time, so its memory grows with N and not with N^2.
  u64* overlaps;  // [S, ceil(strip / TILE), strip]: which earlier boxes of a tile of the strip would suppress a box
  bool* dropped;  // [S, N], zeroed: suppressed by an earlier strip. Null if there is only one
  i64* taken;     // [S], zeroed: how many the earlier strips kept. Null if there is only one
  i64 first;      // a multiple of the block size
  i64 strip;
  i64 sweepers;  // blocks per list: 1, or one per tile where groups are independent, because the limit is out of reach
};

INLINE bool is_candidate(const NmsArgs& a, i64 list, i64 index) {
  return index < a.length && (!a.valid || a.valid[list * a.length + index]);
}

INLINE i64 group_of(const NmsArgs& a, i64 list, i64 index) { return a.groups ? a.groups[list * a.length + index] : 0; }

INLINE void load_into(Box& box, const NmsArgs& a, i64 list, i64 index) {
  box = load_box(a.boxes, list * a.length + index);
}

INLINE void load_into(RotatedBox& box, const NmsArgs& a, i64 list, i64 index) {
  box = load_rotated_box(a.boxes, list * a.length + index);
}

template <class Shape> INLINE bool suppresses(const Shape& kept, const Shape& box, A threshold) {
  return iou(kept, box) > threshold;
}
