#include "host.h"
#include "finish.h"

KERNEL(finish_forward, FinishArgs) {
  parallel_for(a.pixels, threads, [&](i64 pixel) {
    for_each_pack(0, a.channels, [&](auto width, i64 channel) { finish<width()>(a, pixel, channel); });
  });
}
