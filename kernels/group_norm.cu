// Every sum has a fixed order, so results repeat bit for bit.
#include "device.h"
#include "group_norm.h"

// A block takes one slab and TEAM * PACK channels. Its teams share out the pixels.
KERNEL(group_norm_sum, GroupNormArgs) {
  constexpr int TEAMS = BLOCK / TEAM, RUN = TEAM * PACK;
  __shared__ A staged[TEAMS][2 * RUN + 1];
  unsigned runs = (a.channels + RUN - 1) / RUN, slab = blockIdx.x / runs % unsigned(a.slabs);
  i64 image = blockIdx.x / runs / unsigned(a.slabs), end = a.pixels * (slab + 1) / a.slabs;
  int first = blockIdx.x % runs * RUN, channel = first + team_lane() * PACK, team = threadIdx.x / TEAM;

  Pack<PACK> plain = filled<PACK>(0), products = filled<PACK>(0), centres;
  if (channel < a.channels) {
    UNROLL for (int i = 0; i < PACK; ++i) centres.at[i] = centre(a, image, (channel + i) / int(a.channels / a.groups));
    for (i64 pixel = a.pixels * slab / a.slabs + team; pixel < end; pixel += TEAMS) {
      i64 offset = (image * a.pixels + pixel) * a.channels + channel;
      Pack<PACK> x = load<PACK>(a.input + offset);
      add_scaled(x, -1, centres);
      Pack<PACK> u = a.grad ? load<PACK>(a.grad + offset) : x;
      add_scaled(plain, 1, u);
      UNROLL for (int i = 0; i < PACK; ++i) products.at[i] = multiply_add(u.at[i], x.at[i], products.at[i]);
    }
  }
  UNROLL for (int i = 0; i < PACK; ++i) {
    staged[team][team_lane() * PACK + i] = plain.at[i];
    staged[team][RUN + team_lane() * PACK + i] = products.at[i];
  }
  __syncthreads();
  if (threadIdx.x >= 2 * RUN || first + threadIdx.x % RUN >= a.channels) return;
  A sum = 0;
  for (int other = 0; other < TEAMS; ++other) sum += staged[other][threadIdx.x];
  a.sums[((image * a.slabs + slab) * 2 + threadIdx.x / RUN) * a.channels + first + threadIdx.x % RUN] = sum;
}

// One warp per image and group.
KERNEL(group_norm_combine, GroupNormArgs) {
  i64 index = thread_index() / 32, image = index / a.groups;
  if (image >= a.batch) return;
  int lane = threadIdx.x % 32, group = index % a.groups, width = a.channels / a.groups, end = (group + 1) * width;
  A mean = centre(a, image, group), scale = a.grad ? a.statistics[2 * index + 1] : 0;

  A plain = 0, products = 0, count = A(a.pixels) * A(width);
  for (int channel = group * width; channel < end; ++channel) {
    A own_plain = 0, own_products = 0;
    for (i64 slab = lane; slab < a.slabs; slab += 32) {
      const A* sums = a.sums + (image * a.slabs + slab) * 2 * a.channels + channel;
      own_plain += sums[0], own_products += sums[a.channels];
    }
    own_plain = sum_across<32>(own_plain), own_products = sum_across<32>(own_products);
    A weight = a.grad ? a.weight[channel] : 1;
    plain += weight * own_plain / count, products += weight * own_products / count;
    if (a.grad && lane == 0) {
      a.grad_affine[image * 2 * a.channels + channel] = own_products * scale;
      a.grad_affine[(image * 2 + 1) * a.channels + channel] = own_plain;
    }
  }
  if (!a.grad) {
    A variance = products - plain * plain;
    mean += plain, scale = 1 / sqrt((variance < 0 ? 0 : variance) + A(a.epsilon));  // NaN stays
    if (lane == 0) a.statistics[2 * index] = mean, a.statistics[2 * index + 1] = scale;
  }
  for (int channel = group * width + lane; channel < end; channel += 32) {
    A* factors = a.factors + image * 3 * a.channels + channel;
    A gain = a.weight[channel] * scale, slope = a.grad ? -products * scale * scale * scale : gain;
    factors[0] = slope;
    factors[a.channels] = (a.grad ? -plain * scale : a.bias[channel]) - slope * mean;
    factors[2 * a.channels] = gain;
  }
}

// One thread per pack.
KERNEL(group_norm_apply, GroupNormArgs) {
  i64 offset = thread_index() * PACK, pixel = offset / a.channels, image = pixel / a.pixels;
  if (image >= a.batch) return;
  const A* factors = a.factors + image * 3 * a.channels + (offset - pixel * a.channels);
  Pack<PACK> value = load<PACK>(factors + a.channels);
  auto add = [&](const Pack<PACK>& factor, const Pack<PACK>& term) {
    UNROLL for (int i = 0; i < PACK; ++i) value.at[i] = multiply_add(factor.at[i], term.at[i], value.at[i]);
  };
  add(load<PACK>(factors), load<PACK>(a.input + offset));
  if (a.grad) add(load<PACK>(factors + 2 * a.channels), load<PACK>(a.grad + offset));
  store(a.output + offset, value);
}
