// All pairs within a strip are compared in parallel into bits, which a sweep then settles. The host never waits.
#include "device.h"
#include "nms.h"

constexpr int MOST_TILES = 8192 / TILE;

// A block compares BLOCK boxes of the strip with one tile: of the strip, or of those before it, which are settled.
template <class Shape> INLINE void compare(const NmsArgs& a) {
  __shared__ Shape tile_boxes[TILE];
  __shared__ i64 tile_groups[TILE];
  __shared__ bool tile_counts[TILE];
  i64 end = a.first + a.strip;
  unsigned tiles = (end + TILE - 1) / TILE, spans = (a.strip + BLOCK - 1) / BLOCK;
  i64 list = blockIdx.x / spans / tiles, first = i64(blockIdx.x / spans % tiles) * TILE;
  i64 span_first = a.first + blockIdx.x % spans * BLOCK, index = span_first + threadIdx.x;
  bool settled = first < a.first;
  if (first >= span_first + BLOCK) return;
  if (settled && group_of(a, list, first + TILE - 1) != group_of(a, list, span_first)) return;

  if (threadIdx.x < TILE && first + threadIdx.x < end) {
    load_into(tile_boxes[threadIdx.x], a, list, first + threadIdx.x);
    tile_groups[threadIdx.x] = group_of(a, list, first + threadIdx.x);
    tile_counts[threadIdx.x] = !settled || a.keep[list * a.length + first + threadIdx.x];
  }
  __syncthreads();
  if (index < first || index >= end || !is_candidate(a, list, index)) return;

  Shape box;
  load_into(box, a, list, index);
  i64 group = group_of(a, list, index);
  u64 bits = 0;
  for (int i = lesser<i64>(TILE, index - first) - 1; i >= 0 && tile_groups[i] == group; --i)
    if (tile_counts[i] && suppresses(tile_boxes[i], box, a.threshold)) bits |= 1ull << i;
  i64 row = list * ((a.strip + TILE - 1) / TILE) + (first - a.first) / TILE;
  if (!settled) a.overlaps[row * a.strip + index - a.first] = bits;
  else if (bits) a.dropped[list * a.length + index] = true;
}

KERNEL(nms_compare, NmsArgs) { compare<Box>(a); }
KERNEL(nms_compare_rotated, NmsArgs) { compare<RotatedBox>(a); }

// Tile by tile: the block tests its boxes against all that were kept before, then one thread settles the tile.
// With several sweepers, each takes the groups that begin in its own tile, and follows the last of them to its end.
KERNEL(nms_sweep, NmsArgs) {
  __shared__ u64 within_tile[TILE], kept_bits[MOST_TILES];
  __shared__ unsigned gone_bits[BLOCK / 32];
  int strip = a.strip, tiles = (strip + TILE - 1) / TILE, own_tile = blockIdx.x % unsigned(a.sweepers);
  int lane = threadIdx.x % TILE, slice = threadIdx.x / TILE;
  i64 list = blockIdx.x / unsigned(a.sweepers), start = list * a.length + a.first;
  bool counting = a.taken && a.sweepers == 1;
  i64 room = a.limit - (counting ? a.taken[list] : 0);
  const u64* overlaps = a.overlaps + list * tiles * strip;
  auto group = [&](int place) { return group_of(a, list, a.first + place); };
  auto is_own = [&](int place) {
    if (a.sweepers == 1) return true;
    if (own_tile > 0 && group(place) == group(own_tile * TILE - 1)) return false;
    return place / TILE == own_tile || group(place) == group(own_tile * TILE + TILE - 1);
  };

  for (int tile = own_tile; tile < tiles && room > 0 && (tile == own_tile || is_own(tile * TILE)); ++tile) {
    int place = tile * TILE + lane;
    bool candidate = place < strip && is_own(place) && is_candidate(a, list, a.first + place) &&
                     !(a.dropped && a.dropped[start + place]);
    if (slice == 0) within_tile[lane] = candidate ? overlaps[tile * strip + place] : 0;
    u64 hits = 0;
    if (candidate) {
#pragma unroll 8
      for (int earlier = own_tile + slice; earlier < tile; earlier += BLOCK / TILE)
        hits |= overlaps[earlier * strip + place] & kept_bits[earlier];
    }
    unsigned votes = __ballot_sync(WHOLE_WARP, !candidate || hits != 0);
    if (threadIdx.x % 32 == 0) gone_bits[threadIdx.x / 32] = votes;
    __syncthreads();

    if (threadIdx.x == 0) {
      u64 gone = 0, kept = 0;
      UNROLL for (int warp = 0; warp < BLOCK / 32; ++warp) gone |= u64(gone_bits[warp]) << (warp % 2 * 32);
      int places = lesser<i64>(room, TILE);
#pragma unroll 16
      for (int i = 0; i < TILE; ++i) {
        bool keep = places > 0 && !(gone >> i & 1) && !(within_tile[i] & kept);
        kept |= u64(keep) << i;
        places -= keep;
      }
      kept_bits[tile] = kept;
      if (counting) a.taken[list] += __popcll(kept);
    }
    __syncthreads();

    u64 kept = kept_bits[tile];
    if (slice == 0 && (kept >> lane & 1)) a.keep[start + place] = true;
    room -= __popcll(kept);
  }
}
