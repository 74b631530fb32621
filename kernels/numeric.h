// Number types, shared by the CPU and CUDA. Each file is compiled once per dtype, with STORAGE naming it.
// A kernel loads T, computes in A and rounds once on the store.
//
// Contraction is off in both compilers, so that coordinates and IoU round alike on every device.
// The channel loops ask for their fused multiply-adds by name.
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#else
#include <math.h>
#include <string.h>
#ifdef __F16C__
#include <immintrin.h>
#endif
#define INLINE inline __attribute__((always_inline))
#define UNROLL
#endif

using i64 = long long;
using u64 = unsigned long long;
using u16 = unsigned short;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
using f32 = float;
using f64 = double;

template <class Storage> struct Arithmetic { using Type = f32; };
template <> struct Arithmetic<f64> { using Type = f64; };
using T = STORAGE;
using A = Arithmetic<T>::Type;

template <class To, class From> INLINE To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

#if defined(__CUDACC__)
INLINE f32 widen(f16 x) { f32 wide; asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits)); return wide; }
INLINE void round_into(f16& out, f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x)); }
#elif defined(__F16C__)
INLINE f32 widen(f16 x) { return _cvtsh_ss(x.bits); }
INLINE void round_into(f16& out, f32 x) { out.bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
#else
#ifdef __aarch64__
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif
INLINE f32 widen(f16 x) { NativeHalf half; memcpy(&half, &x, 2); return half; }
INLINE void round_into(f16& out, f32 x) { NativeHalf half = x; memcpy(&out, &half, 2); }
#endif

INLINE f32 widen(bf16 x) { return bit_cast<f32>(unsigned(x.bits) << 16); }
INLINE void round_into(bf16& out, f32 x) {
  unsigned bits = bit_cast<unsigned>(x);
  out.bits = (x != x ? 0x7fc00000u : bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}
INLINE f32 widen(f32 x) { return x; }
INLINE f64 widen(f64 x) { return x; }
INLINE void round_into(f32& out, f32 x) { out = x; }
INLINE void round_into(f64& out, f64 x) { out = x; }

// For small tensors whose dtype is independent of T. The order is that of DTYPES in sources.py.
enum Dtype { F16, BF16, F32, F64 };

INLINE A load_as(i64 dtype, const void* data, i64 index) {
  if (dtype == F16) return widen(static_cast<const f16*>(data)[index]);
  if (dtype == BF16) return widen(static_cast<const bf16*>(data)[index]);
  if (dtype == F32) return static_cast<const f32*>(data)[index];
  return static_cast<const f64*>(data)[index];
}

INLINE void store_as(i64 dtype, void* data, i64 index, A value) {
  if (dtype == F16) round_into(static_cast<f16*>(data)[index], value);
  else if (dtype == BF16) round_into(static_cast<bf16*>(data)[index], value);
  else if (dtype == F32) static_cast<f32*>(data)[index] = value;
  else static_cast<f64*>(data)[index] = value;
}

template <class X> INLINE X lesser(X a, X b) { return b < a ? b : a; }
template <class X> INLINE X greater(X a, X b) { return a < b ? b : a; }

// NaN becomes `low`, so the result is always safe to convert to an integer.
template <class X> INLINE X clamp(X x, X low, X high) { return x > low ? lesser(x, high) : low; }

// Beyond any map, yet the sum of two still fits an int.
constexpr A FAR = 1 << 29;

INLINE A multiply_add(A a, A b, A c) {
#if defined(__CUDACC__) || defined(__FMA__) || defined(__aarch64__)
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

// N neighbouring channels of one pixel. host.h and device.h load, store and add them.
template <int N> struct Pack { A at[N]; };

// Summed pairwise, which vectorises without letting the compiler reorder anything.
template <int N> INLINE A total(const Pack<N>& pack) {
  if constexpr (N == 1) {
    return pack.at[0];
  } else {
    Pack<N / 2> half;
    UNROLL for (int i = 0; i < N / 2; ++i) half.at[i] = pack.at[i] + pack.at[i + N / 2];
    return total(half);
  }
}

template <int N> INLINE A dot(const Pack<N>& a, const Pack<N>& b) {
  Pack<N> products;
  UNROLL for (int i = 0; i < N; ++i) products.at[i] = a.at[i] * b.at[i];
  return total(products);
}
