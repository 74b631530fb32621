// One thread per pack.
#include "device.h"
#include "finish.h"

KERNEL(finish_forward, FinishArgs) {
  i64 packs = a.channels / PACK, pixel = thread_index() / packs;
  if (pixel < a.pixels) finish<PACK>(a, pixel, (thread_index() - pixel * packs) * PACK);
}
