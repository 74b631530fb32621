// What the CUDA kernels share. The launcher defines BLOCK (threads per block), TEAM and PACK.
//
// A team of TEAM neighbouring threads works on one item, such as a RoI's bin. Each thread takes PACK channels
// at a time: 16 bytes, so a team reads a whole cache line, or 1 where the count or address does not allow that.
#pragma once
#include "numeric.h"

// Two blocks leave a thread 128 registers. Without a number, the assembler spills to fit one more block.
#define KERNEL(name, Args) \
  extern "C" __global__ void __launch_bounds__(BLOCK, 2) name(const __grid_constant__ Args a)

using Column = T;  // matrix products in the storage dtype reach the tensor cores

template <class X, int N> struct alignas(N * sizeof(X) < 16 ? N * sizeof(X) : 16) Vector { X at[N]; };

template <int N, class X> INLINE Vector<X, N> load_vector(const X* from) {
  return *reinterpret_cast<const Vector<X, N>*>(from);
}

// A plain assignment would do, but after a branch the compiler splits it into one store per element.
template <int N, class X> INLINE void store_vector(X* to, const Vector<X, N>& vector) {
  if constexpr (sizeof vector >= 16) {
    auto words = bit_cast<Vector<uint4, sizeof vector / 16>>(vector);
    UNROLL for (int i = 0; i < int(sizeof vector / 16); ++i) __stwb(reinterpret_cast<uint4*>(to) + i, words.at[i]);
  } else {
    *reinterpret_cast<Vector<X, N>*>(to) = vector;
  }
}

template <int N, class X> INLINE Pack<N> load(const X* from) {
  Vector<X, N> stored = load_vector<N>(from);
  Pack<N> pack;
  UNROLL for (int i = 0; i < N; ++i) pack.at[i] = widen(stored.at[i]);
  return pack;
}

template <int N, class X> INLINE void store(X* to, const Pack<N>& pack) {
  Vector<X, N> rounded;
  UNROLL for (int i = 0; i < N; ++i) round_into(rounded.at[i], pack.at[i]);
  store_vector(to, rounded);
}

INLINE i64 thread_index() { return i64(blockIdx.x) * BLOCK + threadIdx.x; }
INLINE i64 team_index() { return thread_index() / TEAM; }
INLINE int team_lane() { return threadIdx.x % TEAM; }
INLINE unsigned team_mask() { return ((1u << TEAM) - 1) << (threadIdx.x % 32 / TEAM * TEAM); }

INLINE A team_sum(A value) {
  UNROLL for (int distance = TEAM / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(team_mask(), value, distance);
  return value;
}

// Deals the team's channels out again, so that a thread holds channels lane, lane + TEAM, ... Each atomic of the
// team then falls into one memory sector instead of TEAM of them. The whole team must call this.
INLINE Pack<PACK> interleave(Pack<PACK> pack) {
  if constexpr (PACK > 1) {
    __shared__ A staged[BLOCK / TEAM][TEAM * (PACK + 1)];  // padded, so that a warp's teams read different banks
    A* row = staged[threadIdx.x / TEAM];
    UNROLL for (int i = 0; i < PACK; ++i) row[team_lane() * PACK + i] = pack.at[i];
    __syncwarp(team_mask());
    UNROLL for (int i = 0; i < PACK; ++i) pack.at[i] = row[i * TEAM + team_lane()];
    __syncwarp(team_mask());
  }
  return pack;
}

// Adds an interleaved pack at `to`, the team's first channel, of which `remaining` are left in the pixel.
INLINE void scatter(A* to, i64 remaining, A weight, const Pack<PACK>& interleaved) {
  UNROLL for (int i = 0; i < PACK; ++i) {
    int channel = i * TEAM + team_lane();
    if (channel < remaining) atomicAdd(to + channel, weight * interleaved.at[i]);
  }
}
