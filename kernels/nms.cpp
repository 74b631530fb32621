// A box is compared only with kept boxes: those of earlier batches a tile at a time, until one suppresses it.
#include "host.h"
#include "nms.h"

constexpr int BATCH = 256;

static bool any_suppresses(const std::vector<BoxArray<TILE>>& tiles, const Box& box, A threshold) {
  for (const BoxArray<TILE>& tile : tiles) {
    int hits = 0;
    for (int i = 0; i < TILE; ++i) hits += suppresses(tile.get(i), box, threshold);
    if (hits) return true;
  }
  return false;
}

// Clears `alive` for the boxes from `kept` + 1 to `size` that it suppresses.
static void suppress_later(const BoxArray<BATCH>& batch, int kept, int size, A threshold, int* alive) {
  Box box = batch.get(kept);
  for (int i = kept + 1; i < size; ++i) alive[i] &= !suppresses(box, batch.get(i), threshold);
}

// Of rotated boxes, a cheap bound rules out nearly all pairs. The rest are gathered, and measured NEAR at a time.
constexpr int NEAR = 16, WORD = 32;

// Whether `box` may share more than that part of their summed areas with `other`, by the hull around `other`.
INLINE bool may_share(const RotatedBox& box, const RotatedBox& other, A part) {
  constexpr A SLACK = 1.001;  // against rounding
  A dx = other.x - box.x, dy = other.y - box.y;
  A x = fabs(multiply_add(dx, box.cos, dy * -box.sin)), y = fabs(multiply_add(dx, box.sin, dy * box.cos));
  A cos = fabs(multiply_add(other.cos, box.cos * SLACK, other.sin * (box.sin * SLACK)));
  A sin = fabs(multiply_add(other.sin, box.cos * SLACK, other.cos * (-box.sin * SLACK)));
  A width = multiply_add(other.half_width, cos, multiply_add(other.half_height, sin, box.half_width * SLACK - x));
  A height = multiply_add(other.half_width, sin, multiply_add(other.half_height, cos, box.half_height * SLACK - y));
  A hull = clamp<A>(width, 0, 2 * box.half_width) * lesser(height, 2 * box.half_height);
  return lesser(hull, lesser(area(box), area(other))) > part / SLACK * (area(box) + area(other));
}

// A bit for each of WORD boxes from `first` on: whether its IoU with `box` may be above the threshold.
template <int N> INLINE unsigned near_bits(const RotatedBoxArray<N>& boxes, int first, RotatedBox box, A threshold) {
  if (threshold < 0) return ~0u;
  A part = threshold / (1 + threshold);
  unsigned bits = 0;
  for (int i = 0; i < WORD; ++i) bits |= unsigned(may_share(box, boxes.get(first + i), part)) << i;
  return bits;
}

static bool any_suppresses(const std::vector<RotatedBoxArray<TILE>>& tiles, const RotatedBox& box, A threshold) {
  RotatedBoxArray<NEAR> near = {};
  int count = 0;
  auto is_hit = [&] {
    int hits = 0;
    for (int i = 0; i < NEAR; ++i) hits += suppresses(near.get(i), box, threshold);
    return hits > 0;
  };
  for (const RotatedBoxArray<TILE>& tile : tiles)
    for (int first = 0; first < TILE; first += WORD)
      for (unsigned bits = near_bits(tile, first, box, threshold); bits; bits &= bits - 1) {
        near.set(count++ % NEAR, tile.get(first + __builtin_ctz(bits)));
        if (count % NEAR == 0 && is_hit()) return true;
      }
  return count % NEAR && is_hit();
}

static void suppress_later(const RotatedBoxArray<BATCH>& batch, int kept, int size, A threshold, int* alive) {
  RotatedBox box = batch.get(kept);
  int places[BATCH], count = 0;
  for (int first = (kept + 1) / WORD * WORD; first < size; first += WORD)
    for (unsigned bits = near_bits(batch, first, box, threshold); bits; bits &= bits - 1) {
      int place = places[count] = first + __builtin_ctz(bits);
      count += (place > kept) & alive[place];
    }
  for (int first = 0; first < count; first += NEAR) {
    RotatedBoxArray<NEAR> near = {};
    int hits[NEAR], used = lesser(NEAR, count - first);
    for (int i = 0; i < used; ++i) near.set(i, batch.get(places[first + i]));
    for (int i = 0; i < NEAR; ++i) hits[i] = suppresses(box, near.get(i), threshold);
    for (int i = 0; i < used; ++i) alive[places[first + i]] = !hits[i];
  }
}

template <class Shape, template <int> class Array> struct KeptBoxes {
  std::vector<Array<TILE>> tiles;
  i64 count = 0;

  void add(const Shape& box) {
    if (count % TILE == 0) {
      tiles.emplace_back();
      for (int i = 0; i < TILE; ++i) tiles.back().set(i, {NAN, NAN, NAN, NAN});  // suppresses nothing
    }
    tiles.back().set(count++ % TILE, box);
  }
};

// Keeps at most `room` of the boxes [begin, end), and returns how many.
template <class Shape, template <int> class Array>
static i64 suppress_group(const NmsArgs& a, i64 list, i64 begin, i64 end, i64 room, int threads) {
  A threshold = a.threshold;
  KeptBoxes<Shape, Array> kept;
  for (i64 first = begin; first < end && kept.count < room; first += BATCH) {
    // Testing a batch against what was kept before it is most of the work, and needs no order.
    int size = lesser<i64>(BATCH, end - first), alive[BATCH] = {};
    Array<BATCH> batch = {};
    parallel_for(size, kept.tiles.size() > 4 ? threads : 1, [&](i64 i) {
      Shape box;
      load_into(box, a, list, first + i);
      batch.set(i, box);
      alive[i] = is_candidate(a, list, first + i) && !any_suppresses(kept.tiles, box, threshold);
    });
    for (int i = 0; i < size && kept.count < room; ++i) {
      if (!alive[i]) continue;
      kept.add(batch.get(i));
      a.keep[list * a.length + first + i] = true;
      suppress_later(batch, i, size, threshold, alive);
    }
  }
  return kept.count;
}

template <class Shape, template <int> class Array> static void suppress_lists(const NmsArgs& a, int threads) {
  parallel_for(a.lists, threads, [&](i64 list) {
    for (i64 begin = 0, end = 0, room = a.limit; begin < a.length; begin = end) {
      while (end < a.length && group_of(a, list, end) == group_of(a, list, begin)) ++end;
      room -= suppress_group<Shape, Array>(a, list, begin, end, room, a.lists == 1 ? threads : 1);
    }
  });
}

KERNEL(nms_greedy, NmsArgs) { suppress_lists<Box, BoxArray>(a, threads); }
KERNEL(nms_greedy_rotated, NmsArgs) { suppress_lists<RotatedBox, RotatedBoxArray>(a, threads); }
