// All pairs are compared in parallel into bits. One block per list then sweeps them, so the host never waits.
#include "device.h"
#include "nms.h"

// A block compares BLOCK boxes with one tile.
KERNEL(nms_compare, NmsArgs) {
  __shared__ Box tile_boxes[TILE];
  __shared__ i64 tile_groups[TILE];
  i64 tiles = (a.length + TILE - 1) / TILE, spans = (a.length + BLOCK - 1) / BLOCK;
  i64 span = blockIdx.x % spans, tile = blockIdx.x / spans % tiles, list = blockIdx.x / spans / tiles;
  i64 first = tile * TILE, index = span * BLOCK + threadIdx.x;
  if (first >= (span + 1) * BLOCK) return;

  if (threadIdx.x < TILE && first + threadIdx.x < a.length) {
    tile_boxes[threadIdx.x] = load_box(a.boxes, list * a.length + first + threadIdx.x);
    tile_groups[threadIdx.x] = group_of(a, list, first + threadIdx.x);
  }
  __syncthreads();
  if (index < first || !is_candidate(a, list, index)) return;

  Box box = load_box(a.boxes, list * a.length + index);
  i64 group = group_of(a, list, index);
  int earlier = lesser<i64>(TILE, index - first);
  u64 bits = 0;
  for (int i = 0; i < earlier; ++i)
    if (tile_groups[i] == group && suppresses(tile_boxes[i], box, a.threshold)) bits |= 1ull << i;
  a.overlaps[(list * tiles + tile) * a.length + index] = bits;
}

// Tile by tile: the block tests its boxes against all that were kept before, then one thread settles the tile.
KERNEL(nms_sweep, NmsArgs) {
  __shared__ u64 within_tile[TILE];
  __shared__ unsigned dropped[BLOCK / 32];
  i64 list = blockIdx.x, tiles = (a.length + TILE - 1) / TILE, room = a.limit;
  const u64* overlaps = a.overlaps + list * tiles * a.length;
  u64* kept_bits = a.kept_bits + list * tiles;
  int lane = threadIdx.x % TILE, slice = threadIdx.x / TILE;

  for (i64 tile = 0; tile < tiles && room > 0; ++tile) {
    i64 index = tile * TILE + lane;
    bool candidate = is_candidate(a, list, index);
    if (slice == 0) within_tile[lane] = candidate ? overlaps[tile * a.length + index] : 0;
    u64 hits = 0;
    if (candidate) {
#pragma unroll 8
      for (i64 earlier = slice; earlier < tile; earlier += BLOCK / TILE)
        hits |= overlaps[earlier * a.length + index] & kept_bits[earlier];
    }
    unsigned votes = __ballot_sync(0xffffffffu, !candidate || hits != 0);
    if (threadIdx.x % 32 == 0) dropped[threadIdx.x / 32] = votes;
    __syncthreads();

    if (threadIdx.x == 0) {
      u64 gone = 0, kept = 0;
      UNROLL for (int warp = 0; warp < BLOCK / 32; ++warp) gone |= u64(dropped[warp]) << (warp % 2 * 32);
      int places = lesser<i64>(room, TILE);
#pragma unroll 16
      for (int i = 0; i < TILE; ++i) {
        bool keep = places > 0 && !(gone >> i & 1) && !(within_tile[i] & kept);
        kept |= u64(keep) << i;
        places -= keep;
      }
      kept_bits[tile] = kept;
    }
    __syncthreads();

    u64 kept = kept_bits[tile];
    if (slice == 0 && (kept >> lane & 1)) a.keep[list * a.length + index] = true;
    room -= __popcll(kept);
  }
}
