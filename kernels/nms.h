// Greedy non-maximum suppression in S independent lists of N boxes, each in order of falling score.
#pragma once
#include "box.h"

constexpr int TILE = 64;  // boxes per word of bits; a list has W = ceil(N / TILE) tiles

struct NmsArgs {
  const T* boxes;     // [S, N, 4]
  const bool* valid;  // [S, N], or null. Other boxes are neither kept nor suppress any
  const i64* groups;  // [S, N], or null. Only equal groups suppress each other, and they stand together
  bool* keep;         // [S, N], zeroed
  u64* overlaps;      // CUDA only, [S, W, N]: which earlier boxes of a tile would suppress a box
  u64* kept_bits;     // CUDA only, [S, W]
  i64 lists;
  i64 length;
  i64 limit;  // keep at most this many in a list
  f64 threshold;  // exact in A
};

INLINE bool is_candidate(const NmsArgs& a, i64 list, i64 index) {
  return index < a.length && (!a.valid || a.valid[list * a.length + index]);
}

INLINE i64 group_of(const NmsArgs& a, i64 list, i64 index) { return a.groups ? a.groups[list * a.length + index] : 0; }

INLINE bool suppresses(const Box& kept, const Box& box, A threshold) { return iou(kept, box) > threshold; }
