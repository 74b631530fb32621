// One team per item.
#include "device.h"
#include "deform_conv.h"

KERNEL(deform_conv_forward, DeformConvArgs) {
  i64 position = team_index() / items_per_position(a);
  if (position >= a.positions) return;
  Sample s = locate(a, position, team_index() % items_per_position(a));
  for (i64 channel = s.begin + team_lane() * PACK; channel < s.end; channel += TEAM * PACK)
    gather<PACK>(a, s, channel, [](int, const Pack<PACK>&) {});
}

// One read of the four corners serves the columns and the gradients of offset and mask.
KERNEL(deform_conv_backward, DeformConvArgs) {
  i64 position = team_index() / items_per_position(a);
  if (position >= a.positions) return;
  int slot = team_index() % items_per_position(a);
  Sample s = locate(a, position, slot);
  A dots[4] = {};
  for (i64 first = s.begin; first < s.end; first += TEAM * PACK) {
    i64 channel = first + team_lane() * PACK;
    Pack<PACK> grad = filled<PACK>(0);
    if (channel < s.end) {
      grad = load<PACK>(a.columns + s.column + channel);
      gather<PACK>(a, s, channel, [&](int corner, const Pack<PACK>& pixels) { dots[corner] += dot(grad, pixels); });
    }
    if (!a.grad_input) continue;
    grad = interleave(grad);
    UNROLL for (int corner = 0; corner < 4; ++corner)
      if (s.corners[corner] >= 0)
        scatter(a.grad_input + s.corners[corner] + first, s.end - first, s.weights[corner], grad);
  }
  UNROLL for (int corner = 0; corner < 4; ++corner) dots[corner] = team_sum(dots[corner]);
  if (team_lane() == 0) store_sample_gradients(a, s, position, slot, dots);
}
