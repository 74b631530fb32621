// One thread per pack.
#include "device.h"
#include "bias_act.h"

KERNEL(bias_act_forward, BiasActArgs) {
  i64 packs = a.channels / PACK, pixel = thread_index() / packs;
  if (pixel < a.pixels) bias_act<PACK>(a, pixel, (thread_index() - pixel * packs) * PACK);
}
