// What the CPU kernels share. No two threads ever add to one number, so results repeat bit for bit,
// with any number of threads.
#pragma once
#include <algorithm>
#include <type_traits>
#include <vector>
#ifndef _OPENMP
#include <atomic>
#include <thread>
#endif

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "lanes.h"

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

// Whether a pack is worked on a register at a time.
template <int N> constexpr bool IN_LANES = std::is_same_v<A, f32> && N % LANES == 0;

template <int N, class X> INLINE Pack<N> load(const X* from) {
  Pack<N> pack;
  if constexpr (IN_LANES<N>) {
    EACH(i, N / LANES) store_lanes(pack.at + i * LANES, load_lanes(from + i * LANES));
  } else {
    for (int i = 0; i < N; ++i) pack.at[i] = widen(from[i]);
  }
  return pack;
}

template <int N, class X> INLINE void store(X* to, const Pack<N>& pack) {
  if constexpr (IN_LANES<N>) {
    EACH(i, N / LANES) store_lanes(to + i * LANES, load_lanes(pack.at + i * LANES));
  } else {
    for (int i = 0; i < N; ++i) round_into(to[i], pack.at[i]);
  }
}

// Sets each value of `pack` to change(that value, that of `other`). `change` takes both numbers and Lanes.
template <int N, class Change> INLINE void update(Pack<N>& pack, const Pack<N>& other, Change change) {
  if constexpr (IN_LANES<N>) {
    EACH(i, N / LANES) {
      store_lanes(pack.at + i * LANES, change(load_lanes(pack.at + i * LANES), load_lanes(other.at + i * LANES)));
    }
  } else {
    for (int i = 0; i < N; ++i) pack.at[i] = change(pack.at[i], other.at[i]);
  }
}

template <int N> INLINE Pack<N> filled(A value) {
  Pack<N> pack;
  if constexpr (IN_LANES<N>) {
    EACH(i, N / LANES) store_lanes(pack.at + i * LANES, f32(value) - Lanes{});  // a sum would turn -0 into 0
  } else {
    std::fill_n(pack.at, N, value);
  }
  return pack;
}

template <int N> INLINE void add_scaled(Pack<N>& sum, A weight, const Pack<N>& pack) {
  update(sum, pack, [=](auto before, auto value) { return multiply_add(weight, value, before); });
}

// NaN stays, so that an overflow remains visible.
template <int N> INLINE Pack<N> rectified(const Pack<N>& pack) {
  Pack<N> result = filled<N>(0);
  update(result, pack, [](auto zero, auto value) { return value < zero ? zero : value; });
  return result;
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

// Asks Linux for huge pages under a large result. Faulting in small ones can take longer than the kernel's own work.
template <class X> void prefer_huge_pages(X* data, i64 count) {
#ifdef MADV_HUGEPAGE
  constexpr size_t PAGE = 2 << 20;
  size_t begin = (size_t(data) + PAGE - 1) / PAGE * PAGE, end = size_t(data + count) / PAGE * PAGE;
  if (end > begin + PAGE) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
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
