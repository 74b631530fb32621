// One team per item. A block's first warp locates all of its items, and in backward also writes their gradients.
#include "device.h"
#include "deform_conv.h"
#include "scatter.h"

constexpr unsigned ITEMS = BLOCK / TEAM;

INLINE unsigned item_count(const DeformConvArgs& a) { return unsigned(a.positions) * items_per_position(a); }

// The block's samples. All of its threads must call this.
INLINE const Sample* locate_items(const DeformConvArgs& a) {
  __shared__ Sample samples[ITEMS];
  unsigned item = blockIdx.x * ITEMS + threadIdx.x;
  if (threadIdx.x < ITEMS && item < item_count(a))
    samples[threadIdx.x] = locate(a, item / items_per_position(a), item % items_per_position(a));
  __syncthreads();
  return samples;
}

// Writes a pack of a column, and shows each corner's pixels to see(corner, pack).
// The four loads are predicated, not behind branches, so all are under way before the first is used.
template <class See> INLINE void gather(const DeformConvArgs& a, const Sample& s, int channel, See see) {
  Vector<T, PACK> stored[4] = {};
  UNROLL for (int corner = 0; corner < 4; ++corner)
    load_if(s.corners[corner] >= 0, stored[corner], a.input + s.corners[corner] + channel);
  Pack<PACK> sum = filled<PACK>(0);  // even off the map, an offset or mask that overflowed makes it NaN
  UNROLL for (int corner = 0; corner < 4; ++corner) {
    Pack<PACK> pixels = widened(stored[corner]);
    add_scaled(sum, s.weights[corner], pixels);
    see(corner, pixels);
  }
  store(a.columns + s.column + channel, sum);
}

KERNEL(deform_conv_forward, DeformConvArgs) {
  const Sample* samples = locate_items(a);
  if (blockIdx.x * ITEMS + threadIdx.x / TEAM >= item_count(a)) return;
  Sample s = samples[threadIdx.x / TEAM];
#pragma unroll 1
  for (int channel = team_lane() * PACK; channel < a.group_channels; channel += TEAM * PACK)
    gather(a, s, channel, [](int, const Pack<PACK>&) {});
}

// One read of the four corners serves the columns and the gradients of offset and mask.
template <class Sums> INLINE void differentiate(const DeformConvArgs& a, const Sums& grad_input) {
  __shared__ A item_dots[ITEMS][4];
  const Sample* samples = locate_items(a);
  unsigned team = threadIdx.x / TEAM;
  const Sample& s = samples[team];
  bool busy = blockIdx.x * ITEMS + team < item_count(a);  // an idle team stays, since barriers of whole warps cost less
  A dots[4] = {};
#pragma unroll 1
  for (int first = 0; first < a.group_channels; first += TEAM * PACK) {
    int channel = first + team_lane() * PACK;
    Pack<PACK> grad = filled<PACK>(0);
    if (busy && channel < a.group_channels) {
      grad = load<PACK>(a.columns + s.column + channel);
      gather(a, s, channel, [&](int corner, const Pack<PACK>& pixels) {
        UNROLL for (int i = 0; i < PACK; ++i) dots[corner] = multiply_add(grad.at[i], pixels.at[i], dots[corner]);
      });
    }
    if (!a.grad_input) continue;
    grad = interleave(grad);
    UNROLL for (int corner = 0; corner < 4; ++corner)
      if (busy && s.corners[corner] >= 0)
        scatter(grad_input, s.corners[corner] + first, a.group_channels - first, s.weights[corner], grad);
  }
  UNROLL for (int corner = 0; corner < 4; ++corner) dots[corner] = sum_across<TEAM>(dots[corner]);
  if (team_lane() == 0)
    UNROLL for (int corner = 0; corner < 4; ++corner) item_dots[team][corner] = dots[corner];
  __syncthreads();
  unsigned item = blockIdx.x * ITEMS + threadIdx.x;
  if (threadIdx.x < ITEMS && item < item_count(a))
    store_item_gradients(a, samples[threadIdx.x], item, item_dots[threadIdx.x]);
}

KERNEL(deform_conv_backward, DeformConvArgs) { differentiate(a, FloatSums{a.grad_input}); }

KERNEL(deform_conv_backward_exact, DeformConvArgs) {
  differentiate(a, ExactSums{reinterpret_cast<u64*>(a.grad_input), a.unit});
}
