// One warp per row.
#include "device.h"
#include "fold.h"

KERNEL(fold_forward, FoldArgs) {
  if (thread_index() / 32 >= a.row_count) return;
  Row row = find_row(a, thread_index() / 32, threadIdx.x % 32 == 0);
  for (i64 i = threadIdx.x % 32 * PACK; i < row.length; i += 32 * PACK) fold<PACK>(row, i);
}

KERNEL(fold_backward, FoldArgs) {
  if (thread_index() / 32 >= a.row_count) return;
  Row row = find_row(a, thread_index() / 32, false);
  for (i64 i = threadIdx.x % 32 * PACK; i < row.length; i += 32 * PACK) unfold<PACK>(row, i);
}
