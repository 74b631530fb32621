#include "host.h"
#include "roi_pool.h"

KERNEL(roi_pool_forward, RoiPoolArgs) {
  parallel_for(a.roi_count * a.bins_y * a.bins_x, threads, [&](i64 index) {
    Bin bin = read_bin(a, index);
    for_each_pack(0, a.channels, [&](auto width, i64 channel) { pool_bin<width()>(a, bin, index, channel); });
  });
}

KERNEL(roi_pool_backward, RoiPoolArgs) {
  parallel_channels(a.channels, threads, [&](i64 begin, i64 end) {
    for (i64 index = 0; index < a.roi_count * a.bins_y * a.bins_x; ++index) {
      Bin bin = read_bin(a, index);
      for_each_pack(begin, end, [&](auto width, i64 channel) {
        unpool_bin<width()>(a, bin, index, channel, [&](i64 offset, A grad) { a.grad_map[offset] += grad; });
      });
    }
  });
}
