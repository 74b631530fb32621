// A box is compared only with kept boxes: those of earlier batches a tile at a time, until one suppresses it.
#include "host.h"
#include "nms.h"

struct KeptBoxes {
  std::vector<BoxArray<TILE>> tiles;
  i64 count = 0;

  void add(const Box& box) {
    if (count % TILE == 0) {
      tiles.emplace_back();
      for (int i = 0; i < TILE; ++i) tiles.back().set(i, {NAN, NAN, NAN, NAN});  // suppresses nothing
    }
    tiles.back().set(count++ % TILE, box);
  }

  bool suppress(const Box& box, A threshold) const {
    for (const BoxArray<TILE>& tile : tiles) {
      int hits = 0;
      for (int i = 0; i < TILE; ++i) hits += suppresses(tile.get(i), box, threshold);
      if (hits) return true;
    }
    return false;
  }
};

// Keeps at most `room` of the boxes [begin, end), and returns how many.
static i64 suppress_group(const NmsArgs& a, i64 list, i64 begin, i64 end, i64 room, int threads) {
  constexpr int BATCH = 256;
  const T* boxes = a.boxes + 4 * list * a.length;
  A threshold = a.threshold;
  KeptBoxes kept;
  for (i64 first = begin; first < end && kept.count < room; first += BATCH) {
    // Testing a batch against what was kept before it is most of the work, and needs no order.
    int size = lesser<i64>(BATCH, end - first), alive[BATCH];
    BoxArray<BATCH> batch;
    parallel_for(size, kept.tiles.size() > 4 ? threads : 1, [&](i64 i) {
      Box box = load_box(boxes, first + i);
      batch.set(i, box);
      alive[i] = is_candidate(a, list, first + i) && !kept.suppress(box, threshold);
    });
    for (int i = 0; i < size && kept.count < room; ++i) {
      if (!alive[i]) continue;
      Box box = batch.get(i);
      kept.add(box);
      a.keep[list * a.length + first + i] = true;
      for (int later = i + 1; later < size; ++later) alive[later] &= !suppresses(box, batch.get(later), threshold);
    }
  }
  return kept.count;
}

KERNEL(nms_greedy, NmsArgs) {
  parallel_for(a.lists, threads, [&](i64 list) {
    for (i64 begin = 0, end = 0, room = a.limit; begin < a.length; begin = end) {
      while (end < a.length && group_of(a, list, end) == group_of(a, list, begin)) ++end;
      room -= suppress_group(a, list, begin, end, room, a.lists == 1 ? threads : 1);
    }
  });
}
