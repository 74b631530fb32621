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

template <int N, class X> INLINE void load_if(bool wanted, Vector<X, N>& vector, const X* from) {
  if constexpr (sizeof vector == 16) {  // as words, or the compiler unpacks it behind a branch
    uint4 words = {};
    if (wanted) words = *reinterpret_cast<const uint4*>(from);
    vector = bit_cast<Vector<X, N>>(words);
  } else if (wanted) {
    vector = load_vector<N>(from);
  }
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

template <int N, class X> INLINE Pack<N> widened(const Vector<X, N>& stored) {
  Pack<N> pack;
  UNROLL for (int i = 0; i < N; ++i) pack.at[i] = widen(stored.at[i]);
  return pack;
}

template <int N, class X> INLINE Pack<N> load(const X* from) { return widened(load_vector<N>(from)); }

template <int N, class X> INLINE void store(X* to, const Pack<N>& pack) {
  Vector<X, N> rounded;
  UNROLL for (int i = 0; i < N; ++i) round_into(rounded.at[i], pack.at[i]);
  store_vector(to, rounded);
}

INLINE i64 thread_index() { return i64(blockIdx.x) * BLOCK + threadIdx.x; }
INLINE i64 team_index() { return thread_index() / TEAM; }
INLINE int team_lane() { return threadIdx.x % TEAM; }
INLINE unsigned team_mask() { return ((1u << TEAM) - 1) << (threadIdx.x % 32 / TEAM * TEAM); }

constexpr unsigned WHOLE_WARP = 0xffffffffu;

// The sum over each N neighbouring threads. The whole warp must call this.
template <int N> INLINE A sum_across(A value) {
  UNROLL for (int distance = N / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

template <int N> INLINE Pack<N> filled(A value) {
  Pack<N> pack;
  UNROLL for (int i = 0; i < N; ++i) pack.at[i] = value;
  return pack;
}

template <int N> INLINE void add_scaled(Pack<N>& sum, A weight, const Pack<N>& pack) {
  UNROLL for (int i = 0; i < N; ++i) sum.at[i] = multiply_add(weight, pack.at[i], sum.at[i]);
}

// NaN stays, so that an overflow remains visible.
template <int N> INLINE Pack<N> rectified(Pack<N> pack) {
  UNROLL for (int i = 0; i < N; ++i) pack.at[i] = pack.at[i] < 0 ? 0 : pack.at[i];
  return pack;
}
