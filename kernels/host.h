// What the CPU kernels share. No two threads ever add to one number, so results repeat bit for bit,
// with any number of threads.
#pragma once
#include <type_traits>
#include <vector>
#ifndef _OPENMP
#include <atomic>
#include <thread>
#endif

#include "numeric.h"

#define KERNEL(name, Args) extern "C" void name(const Args& a, int threads)

using Column = A;  // the CPU multiplies matrices in fp32 anyway

template <class X, int N> struct Vector { X at[N]; };

template <int N, class X> INLINE Vector<X, N> load_vector(const X* from) {
  Vector<X, N> vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <int N, class X> INLINE void store_vector(X* to, const Vector<X, N>& vector) {
  memcpy(to, &vector, sizeof vector);
}

template <int N, class X> INLINE Pack<N> load(const X* from) {
  Pack<N> pack;
  int i = 0;
  // Compilers do not vectorise fp16 conversions on x86 by themselves.
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<X, f16>)
    for (; i + 16 <= N; i += 16)
      _mm512_storeu_ps((f32*)pack.at + i, _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)(from + i))));
#elif defined(__F16C__)
  if constexpr (std::is_same_v<X, f16>)
    for (; i + 8 <= N; i += 8)
      _mm256_storeu_ps((f32*)pack.at + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(from + i))));
#endif
  for (; i < N; ++i) pack.at[i] = widen(from[i]);
  return pack;
}

template <int N, class X> INLINE void store(X* to, const Pack<N>& pack) {
  int i = 0;
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<X, f16>)
    for (; i + 16 <= N; i += 16)
      _mm256_storeu_si256((__m256i*)(to + i), _mm512_cvtps_ph(_mm512_loadu_ps(pack.at + i), 0));
#elif defined(__F16C__)
  if constexpr (std::is_same_v<X, f16>)
    for (; i + 8 <= N; i += 8)
      _mm_storeu_si128((__m128i*)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps((const f32*)pack.at + i), 0));
#endif
  for (; i < N; ++i) round_into(to[i], pack.at[i]);
}

template <int N> INLINE void accumulate(A* to, A weight, const Pack<N>& pack) {
  Pack<N> sum = load<N>(to);
  add_scaled(sum, weight, pack);
  store(to, sum);
}

// Calls visit(width, channel) to cover [begin, end) with the widest packs that fit; `width()` is a constant.
template <class Visit> INLINE void for_each_pack(i64 begin, i64 end, Visit visit) {
  for (; begin + 64 <= end; begin += 64) visit(std::integral_constant<int, 64>(), begin);
  for (; begin + 16 <= end; begin += 16) visit(std::integral_constant<int, 16>(), begin);
  for (; begin < end; ++begin) visit(std::integral_constant<int, 1>(), begin);
}

// With OpenMP this runs on PyTorch's own pool, whose idle threads would otherwise spin against ours.
template <class Task> void parallel_for(i64 count, int threads, Task task) {
  if (threads <= 1 || count <= 1) {
    for (i64 i = 0; i < count; ++i) task(i);
    return;
  }
  i64 chunk = greater<i64>(1, count / (16 * threads));
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic, chunk) num_threads(threads)
  for (i64 i = 0; i < count; ++i) task(i);
#else
  std::atomic<i64> next{0};
  auto work = [&] {
    for (i64 begin; (begin = next.fetch_add(chunk)) < count;)
      for (i64 i = begin; i < lesser(begin + chunk, count); ++i) task(i);
  };
  std::vector<std::thread> others;
  for (int i = 1; i < lesser<i64>(threads, count); ++i) others.emplace_back(work);
  work();
  for (std::thread& other : others) other.join();
#endif
}

// For scatters: gives each thread its own channels [begin, end), in whole cache lines.
template <class Task> void parallel_channels(i64 channels, int threads, Task task) {
  i64 share = greater<i64>(1, (channels + 16 * threads - 1) / (16 * threads)) * 16;
  parallel_for((channels + share - 1) / share, threads,
               [&](i64 i) { task(i * share, lesser((i + 1) * share, channels)); });
}
