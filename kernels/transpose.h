// Transposes each of `count` matrices, which takes maps from NCHW to channels-last or back. Only the CPU has this op.
#pragma once

struct TransposeArgs {
  const T* source;  // [count, rows, columns]
  T* target;        // [count, columns, rows]
  i64 count;
  i64 rows;
  i64 columns;
};
