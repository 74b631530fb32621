// The IoU of each of N rotated boxes with each of M others, in S independent sets.
#pragma once
#include "rotated_box.h"

struct BoxIouRotatedArgs {
  const T* boxes;   // [S, N, 5]
  const T* others;  // [S, M, 5]
  A* ious;          // [S, N, M]
  i64 sets;
  i64 rows;
  i64 columns;
};
