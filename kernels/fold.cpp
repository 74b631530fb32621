#include "host.h"
#include "fold.h"

KERNEL(fold_forward, FoldArgs) {
  for (int layer = 0; layer < 32; ++layer) prefer_huge_pages(a.folded[layer], a.rows[layer] * a.lengths[layer]);
  parallel_for(a.row_count, threads, [&](i64 index) {
    Row row = find_row(a, index, true);
    for_each_pack(0, row.length, [&](auto width, i64 i) { fold<width()>(row, i); });
  });
}

KERNEL(fold_backward, FoldArgs) {
  for (int layer = 0; layer < 32; ++layer) prefer_huge_pages(a.weights[layer], a.rows[layer] * a.lengths[layer]);
  parallel_for(a.row_count, threads, [&](i64 index) {
    Row row = find_row(a, index, false);
    for_each_pack(0, row.length, [&](auto width, i64 i) { unfold<width()>(row, i); });
  });
}
