// A box is compared only with the boxes kept so far, a tile at a time, until one suppresses it.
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

  bool suppress(const Box& box, i64 first_tile, A threshold) const {
    for (i64 tile = first_tile; tile < i64(tiles.size()); ++tile) {
      int hits = 0;
      for (int i = 0; i < TILE; ++i) hits += suppresses(tiles[tile].get(i), box, threshold);
      if (hits) return true;
    }
    return false;
  }
};

// Keeps at most `room` of the boxes [begin, end), and returns how many.
static i64 suppress_group(const NmsArgs& a, i64 list, i64 begin, i64 end, i64 room, int threads) {
  constexpr int BATCH = 256;
  const T* boxes = a.boxes + 4 * list * a.length;
  KeptBoxes kept;
  for (i64 first = begin; first < end && kept.count < room; first += BATCH) {
    // Testing a batch against what was kept before it is most of the work, and needs no order.
    i64 size = lesser<i64>(BATCH, end - first), settled_tiles = kept.count / TILE;
    bool alive[BATCH];
    parallel_for(size, settled_tiles > 4 ? threads : 1, [&](i64 i) {
      alive[i] = is_candidate(a, list, first + i) && !kept.suppress(load_box(boxes, first + i), 0, a.threshold);
    });
    for (i64 i = 0; i < size && kept.count < room; ++i) {
      Box box = load_box(boxes, first + i);
      if (!alive[i] || kept.suppress(box, settled_tiles, a.threshold)) continue;
      kept.add(box);
      a.keep[list * a.length + first + i] = true;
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
