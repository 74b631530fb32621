#include "host.h"
#include "transpose.h"

constexpr int BAND = 256;  // the rows of a task

KERNEL(transpose_copy, TransposeArgs) {
  i64 rows = a.rows, columns = a.columns, bands = (rows + BAND - 1) / BAND;
  prefer_huge_pages(a.target, a.count * rows * columns);
  parallel_for(a.count * bands, threads, [&](i64 task) {
    i64 matrix = task / bands * rows * columns, first = task % bands * BAND, end = lesser(first + BAND, rows);
    for (i64 row = first; row < end; row += LANES)
      for (i64 column = 0; column < columns; column += LANES) {
        const T* from = a.source + matrix + row * columns + column;
        T* to = a.target + matrix + column * rows + row;
        int height = lesser<i64>(LANES, end - row), width = lesser<i64>(LANES, columns - column);
        if (IN_LANES<LANES> && height == LANES && width == LANES) {
          transpose(from, columns, to, rows);
          continue;
        }
        for (int y = 0; y < height; ++y)
          for (int x = 0; x < width; ++x) to[x * rows + y] = from[y * columns + x];
      }
  });
}
