// A task takes a run of rows through a run of columns, vectorised over the columns.
#include "host.h"
#include "box_iou_rotated.h"

constexpr int RUN = 256;

KERNEL(box_iou_rotated_forward, BoxIouRotatedArgs) {
  i64 row_runs = (a.rows + RUN - 1) / RUN, column_runs = (a.columns + RUN - 1) / RUN;
  parallel_for(a.sets * row_runs * column_runs, threads, [&](i64 task) {
    i64 set = task / column_runs / row_runs, top = task / column_runs % row_runs * RUN, left = task % column_runs * RUN;
    int size = lesser<i64>(RUN, a.columns - left);
    RotatedBoxArray<RUN> others;
    for (int i = 0; i < size; ++i) others.set(i, load_rotated_box(a.others, set * a.columns + left + i));
    for (i64 row = set * a.rows + top; row < set * a.rows + lesser(top + RUN, a.rows); ++row) {
      RotatedBox box = load_rotated_box(a.boxes, row);
      A* ious = a.ious + row * a.columns + left;
      for (int i = 0; i < size; ++i) ious[i] = iou(box, others.get(i));
    }
  });
}
