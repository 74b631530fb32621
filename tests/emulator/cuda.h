// The part of CUDA C++ that the kernels use, for a host compiler. It is included ahead of an unchanged .cu file.
#pragma once
#include <math.h>
#include <string.h>

#include "scheduler.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
// All threads of a block are fibres of one host thread. This makes the module's TLS segment its shared memory,
// which the driver can measure, and spoil before each block.
#define __shared__ static thread_local

#define __syncthreads() block_barrier(__LINE__)

inline void __syncwarp(unsigned mask) { warp_barrier(mask, 0, -1); }

template <class X> X __shfl_sync(unsigned mask, X value, int lane) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = warp_barrier(mask, bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class X> X __shfl_xor_sync(unsigned mask, X value, int distance) {
  return __shfl_sync(mask, value, int(threadIdx.x % 32) ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) { return warp_barrier(mask, vote, -1); }

struct alignas(16) uint4 { unsigned x, y, z, w; };

inline void __stwb(uint4* to, uint4 value) { *to = value; }

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }

// Fibres switch only at barriers, so these are atomic as they stand.
template <class X> X atomicAdd(X* to, X value) {
  X old = *to;
  *to = old + value;
  return old;
}

#if __CUDA_ARCH__ >= 900
struct alignas(16) float4 { float x, y, z, w; };

inline void atomicAdd(float4* to, float4 value) {
  *to = {to->x + value.x, to->y + value.y, to->z + value.z, to->w + value.w};
}
#endif

template <class X> X atomicMax(X* to, X value) {
  X old = *to;
  *to = old < value ? value : old;
  return old;
}

// The loader allocates a host thread's TLS segment on first use.
extern "C" void allocate_shared_memory() {
  static thread_local volatile char anchor;
  anchor = 0;
}

#define EXPORT_KERNEL(name, Args)                                                                    \
  extern "C" const Kernel name##_kernel = {[](const void* a) { name(*static_cast<const Args*>(a)); }, \
                                           sizeof(Args), BLOCK};
