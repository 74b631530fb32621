// Adding gradients to a map from many CUDA threads at once.
#pragma once

// From sm_90 on, one atomic adds four floats.
constexpr int ATOMIC = __CUDA_ARCH__ >= 900 && sizeof(A) == 4 && PACK % 4 == 0 ? 4 : 1;

// Deals the team's channels out again in runs of ATOMIC, so that each atomic of the team fills whole memory sectors
// instead of touching TEAM of them. The whole warp must call this.
INLINE Pack<PACK> interleave(Pack<PACK> pack) {
  if constexpr (PACK > ATOMIC) {
    // Padded, so that a warp's teams read different banks.
    __shared__ Vector<A, ATOMIC> staged[BLOCK / TEAM][TEAM * (PACK / ATOMIC + 1)];
    auto* row = staged[threadIdx.x / TEAM];
    auto runs = bit_cast<Vector<Vector<A, ATOMIC>, PACK / ATOMIC>>(pack);
    UNROLL for (int i = 0; i < PACK / ATOMIC; ++i) row[team_lane() * (PACK / ATOMIC) + i] = runs.at[i];
    __syncwarp(WHOLE_WARP);
    UNROLL for (int i = 0; i < PACK / ATOMIC; ++i) runs.at[i] = row[i * TEAM + team_lane()];
    __syncwarp(WHOLE_WARP);
    pack = bit_cast<Pack<PACK>>(runs);
  }
  return pack;
}

// Sums in floating point, whose last bits depend on the order of the atomics.
struct FloatSums {
  A* sums;

  INLINE void add(i64 offset, A value) const { atomicAdd(sums + offset, value); }

  template <int N> INLINE void add_run(i64 offset, A weight, const A* values) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (N == 4) {
      auto term = [&](int i) { return f32(weight * values[i]); };
      atomicAdd(reinterpret_cast<float4*>(sums + offset), float4{term(0), term(1), term(2), term(3)});
    }
#endif
    if constexpr (N == 1) add(offset, weight * values[0]);
  }
};

// Sums in 64-bit integers, which are the same in any order. sums.py chooses the unit, and converts them back.
struct ExactSums {
  u64* sums;
  f64* unit;  // [2]: its reciprocal, and the unit itself, which becomes NaN if a term is not finite

  INLINE void add(i64 offset, A value) const {
    f64 units = value * unit[0];
    if (units - units != 0) unit[1] = units - units;
    else if (units != 0) atomicAdd(sums + offset, u64(i64(rint(units))));
  }

  template <int N> INLINE void add_run(i64 offset, A weight, const A* values) const {
    UNROLL for (int i = 0; i < N; ++i) add(offset + i, weight * values[i]);
  }
};

// Adds an interleaved pack at `offset`, the team's first channel, of which `remaining` are left in the pixel.
template <class Sums>
INLINE void scatter(const Sums& to, i64 offset, int remaining, A weight, const Pack<PACK>& interleaved) {
  i64 first = offset + team_lane() * ATOMIC;
  auto add = [&](int i) { to.template add_run<ATOMIC>(first + i * TEAM, weight, interleaved.at + i); };
  if (remaining >= TEAM * PACK) {  // the usual case, without a branch for each atomic
    UNROLL for (int i = 0; i < PACK; i += ATOMIC) add(i);
  } else {
    UNROLL for (int i = 0; i < PACK; i += ATOMIC)
      if (team_lane() * ATOMIC + i * TEAM < remaining) add(i);
  }
}
