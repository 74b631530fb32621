// One thread per pair.
#include "device.h"
#include "box_iou_rotated.h"

KERNEL(box_iou_rotated_forward, BoxIouRotatedArgs) {
  if (thread_index() >= a.sets * a.rows * a.columns) return;
  i64 row = thread_index() / a.columns, column = row / a.rows * a.columns + thread_index() % a.columns;
  a.ious[thread_index()] = iou(load_rotated_box(a.boxes, row), load_rotated_box(a.others, column));
}
