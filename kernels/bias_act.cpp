#include "host.h"
#include "bias_act.h"

KERNEL(bias_act_forward, BiasActArgs) {
  parallel_for(a.pixels, threads, [&](i64 pixel) {
    for_each_pack(0, a.channels, [&](auto width, i64 channel) { bias_act<width()>(a, pixel, channel); });
  });
}
