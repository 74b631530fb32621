#include "host.h"
#include "winograd.h"

constexpr int RUN = 16;
typedef A Run __attribute__((vector_size(RUN * sizeof(A))));  // neighbouring channels, with arithmetic operators

// Calls write(y, x, run) for the transform of the values that read(y, x, run) gives.
template <class Transform, class Read, class Write> INLINE void transform(Read read, Write write) {
  constexpr int IN = Transform::IN, OUT = Transform::OUT;
  Run rows[IN][OUT], line[IN], result[OUT];
  for (int y = 0; y < IN; ++y) {
    for (int x = 0; x < IN; ++x) read(y, x, line[x]);
    Transform::apply(line, rows[y]);
  }
  for (int x = 0; x < OUT; ++x) {
    for (int y = 0; y < IN; ++y) line[y] = rows[y][x];
    Transform::apply(line, result);
    for (int y = 0; y < OUT; ++y) write(y, x, result[y]);
  }
}

template <class X> INLINE void load_run(Run& run, const X* from) {
  Pack<RUN> pack = load<RUN>(from);
  memcpy(&run, &pack, sizeof run);
}

template <class X> INLINE void store_run(X* to, const Run& run) {
  Pack<RUN> pack;
  memcpy(&pack, &run, sizeof run);
  store(to, pack);
}

// The SIDE x SIDE pixels around a tile's centre; null off the map.
template <int SIDE> struct Window {
  T* pixels[SIDE][SIDE];

  Window(const WinogradArgs& a, i64 tile) {
    i64 columns = (a.width + 3) / 4, rows = (a.height + 3) / 4, row = tile / columns;
    i64 image = row / rows, top = row % rows * 4 + 2 - SIDE / 2, left = tile % columns * 4 + 2 - SIDE / 2;
    for (i64 y = top; y < top + SIDE; ++y)
      for (i64 x = left; x < left + SIDE; ++x) {
        bool inside = y >= 0 && y < a.height && x >= 0 && x < a.width;
        pixels[y - top][x - left] = inside ? a.map + ((image * a.height + y) * a.width + x) * a.channels : nullptr;
      }
  }
};

template <class Transform> static void to_tiles(const WinogradArgs& a, int threads) {
  parallel_for(a.count, threads, [&](i64 i) {
    Window<Transform::IN> window(a, a.first + i);
    for (i64 channel = 0; channel < a.channels; channel += RUN)
      transform<Transform>(
          [&](int y, int x, Run& run) {
            if (window.pixels[y][x]) load_run(run, window.pixels[y][x] + channel);
            else run = Run{};
          },
          [&](int y, int x, const Run& run) { store_run(a.tiles + (6 * y + x) * a.plane + i * a.channels + channel, run); });
  });
}

KERNEL(winograd_input, WinogradArgs) { to_tiles<InputTransform>(a, threads); }

KERNEL(winograd_gradient, WinogradArgs) { to_tiles<GradientTransform>(a, threads); }

KERNEL(winograd_output, WinogradArgs) {
  parallel_for(a.count, threads, [&](i64 i) {
    Window<4> window(a, a.first + i);
    for (i64 channel = 0; channel < a.channels; channel += RUN) {
      Run bias = {};
      if (a.bias) load_run(bias, a.bias + channel);
      transform<OutputTransform>(
          [&](int y, int x, Run& run) { load_run(run, a.tiles + (6 * y + x) * a.plane + i * a.channels + channel); },
          [&](int y, int x, const Run& run) {
            if (window.pixels[y][x]) store_run(window.pixels[y][x] + channel, run + bias);
          });
    }
  });
}
