// A transformed operand is 2 to 4 times the size of its source, so a trip through memory costs as much as its products.
// A task therefore transforms one operand, multiplies it and transforms the result, all in its core's cache.
// Only the other operand, which all tasks share, is transformed ahead.
#include "host.h"
#include "product.h"
#include "winograd.h"

#define NOT_INLINED __attribute__((noinline))  // these are long, and each copy would add seconds to the build

constexpr int TILES = 24;  // the rows of a product

// 36 matrices. One more cache line between them makes them use different cache sets.
template <int HEIGHT> struct alignas(64) Planes {
  A at[36][HEIGHT * WIDTH + 16];
  INLINE Lanes& lanes(int y, int x, int row, int column) {
    return *reinterpret_cast<Lanes*>(&at[6 * y + x][row * WIDTH + column]);
  }
};

struct alignas(64) CacheLine { char bytes[64]; };
enum Buffer { SHARED, OPERAND, SUMS };
static thread_local std::vector<CacheLine> buffers[3];  // kept, since fresh pages cost more than the transforms

// Room for `count` of X in one of this thread's buffers.
template <class X> X* buffer(Buffer which, i64 count) {
  size_t lines = count * sizeof(X) / sizeof(CacheLine);
  if (buffers[which].size() < lines) buffers[which] = std::vector<CacheLine>(lines);
  return reinterpret_cast<X*>(buffers[which].data());
}

// A range of tiles, or of channels.
struct Span {
  i64 first;
  int count;
};

INLINE i64 blocks(i64 count, i64 size) { return (count + size - 1) / size; }
INLINE Span block(i64 index, int size, i64 end) { return {index * size, int(lesser<i64>(size, end - index * size))}; }
INLINE i64 tile_count(const WinogradArgs& a) { return a.batch * blocks(a.height, 4) * blocks(a.width, 4); }

// Calls write(y, x, lanes) for the transform of the values that read(y, x) gives.
template <class Transform, class Read, class Write> INLINE void transform(Read read, Write write) {
  constexpr int IN = Transform::IN, OUT = Transform::OUT;
  Lanes rows[IN][OUT], line[IN], result[OUT];
  EACH(y, IN) {
    EACH(x, IN) line[x] = read(y, x);
    Transform::apply(line, rows[y]);
  }
  EACH(x, OUT) {
    EACH(y, IN) line[y] = rows[y][x];
    Transform::apply(line, result);
    EACH(y, OUT) write(y, x, result[y]);
  }
}

// The SIDE x SIDE pixels around a tile's centre, as offsets into a map of that many channels; -1 off the map.
template <int SIDE> struct Window {
  i64 pixels[SIDE][SIDE];

  Window(const WinogradArgs& a, i64 tile, i64 channels) {
    i64 columns = blocks(a.width, 4), rows = blocks(a.height, 4), row = tile / columns;
    i64 image = row / rows, top = row % rows * 4 + 2 - SIDE / 2, left = tile % columns * 4 + 2 - SIDE / 2;
    for (i64 y = top; y < top + SIDE; ++y)
      for (i64 x = left; x < left + SIDE; ++x) {
        bool inside = y >= 0 && y < a.height && x >= 0 && x < a.width;
        pixels[y - top][x - left] = inside ? ((image * a.height + y) * a.width + x) * channels : -1;
      }
  }
};

// One tile into one row. Channel c goes to `to[c / WIDTH]`, and columns beyond the last channel become zero.
template <class Transform, int HEIGHT>
NOT_INLINED void transform_tile(const WinogradArgs& a, const T* map, i64 channels, i64 tile, Planes<HEIGHT>* to) {
  Window<Transform::IN> window(a, tile, channels);
  for (i64 channel = 0; channel < blocks(channels, WIDTH) * WIDTH; channel += LANES)
    transform<Transform>(
        [&](int y, int x) {
          bool inside = window.pixels[y][x] >= 0 && channel < channels;
          return inside ? load_lanes(map + window.pixels[y][x] + channel) : Lanes{};
        },
        [&](int y, int x, Lanes lanes) { to[channel / WIDTH].lanes(y, x, tile % HEIGHT, channel % WIDTH) = lanes; });
}

// A row for each input and a column for each output. Columns beyond the last output are zero.
template <int HEIGHT>
NOT_INLINED void transform_weights(const WinogradArgs& a, Span inputs, Span outputs, Planes<HEIGHT>& to) {
  alignas(64) A taps[9][LANES][WIDTH];
  if (outputs.count < WIDTH) memset(taps, 0, sizeof taps);
  for (int first = 0; first < inputs.count; first += LANES) {
    i64 input = inputs.first + first, stride = 9 * a.inputs;
    for (int output = 0; output < outputs.count && !a.transposed; output += LANES)
      for (int tap = 0; tap < 9; ++tap)
        transpose(a.weight + (outputs.first + output) * stride + tap * a.inputs + input, stride,
                  &taps[tap][0][output], WIDTH);
    for (int i = 0; i < 9 * LANES && a.transposed; ++i)
      for (int output = 0; output < outputs.count; output += LANES)
        store_lanes(&taps[8 - i % 9][i / 9][output],
                    load_lanes(a.weight + (input * 9 + i) * a.outputs + outputs.first + output));
    for (int i = 0; i < LANES; ++i)
      for (int output = 0; output < WIDTH; output += LANES)
        transform<WeightTransform>([&](int y, int x) { return load_lanes(&taps[3 * y + x][i][output]); },
                                   [&](int y, int x, Lanes lanes) { to.lanes(y, x, first + i, output) = lanes; });
  }
}

NOT_INLINED void write_output(const WinogradArgs& a, Planes<TILES>& sums, Span tiles, Span outputs) {
  for (int tile = 0; tile < tiles.count; ++tile) {
    Window<4> window(a, tiles.first + tile, a.outputs);
    for (int output = 0; output < outputs.count; output += LANES) {
      Lanes bias = a.bias ? load_lanes(a.bias + outputs.first + output) : Lanes{};
      transform<OutputTransform>(
          [&](int y, int x) { return sums.lanes(y, x, tile, output); },
          [&](int y, int x, Lanes sum) {
            if (window.pixels[y][x] < 0) return;
            i64 offset = window.pixels[y][x] + outputs.first + output;
            Lanes value = sum + bias;
            if (a.residual) value += load_lanes(a.residual + offset);
            if (a.relu) value = value < 0 ? Lanes{} : value;  // NaN stays
            store_lanes(a.output + offset, value);
          });
    }
  }
}

// For many tiles. A task takes a block of them through all channels.
static void convolve_sharing_weights(const WinogradArgs& a, int threads) {
  i64 depths = blocks(a.inputs, WIDTH), widths = blocks(a.outputs, WIDTH);
  auto* weights = buffer<Planes<WIDTH>>(SHARED, widths * depths);
  parallel_for(widths * depths, threads, [&](i64 i) {
    transform_weights(a, block(i % depths, WIDTH, a.inputs), block(i / depths, WIDTH, a.outputs), weights[i]);
  });
  parallel_for(blocks(tile_count(a), TILES), threads, [&](i64 task) {
    Span span = block(task, TILES, tile_count(a));
    auto *tiles = buffer<Planes<TILES>>(OPERAND, depths), *sums = buffer<Planes<TILES>>(SUMS, 1);
    for (int i = 0; i < span.count; ++i) transform_tile<InputTransform>(a, a.input, a.inputs, span.first + i, tiles);
    for (i64 column = 0; column < widths; ++column) {
      Planes<WIDTH>* right = weights + column * depths;
      for (int plane = 0; plane < 36; ++plane)
        for (i64 k = 0; k < depths; ++k)
          multiply<WIDTH, 1>(tiles[k].at[plane], right[k].at[plane], sums->at[plane], span.count,
                             block(k, WIDTH, a.inputs).count, k > 0,
                             k + 1 < depths ? right[k + 1].at[plane] : std::end(right->at[plane]));
      write_output(a, *sums, span, block(column, WIDTH, a.outputs));
    }
  });
}

// For few tiles or a large weight. A task takes a block of outputs through `share` of the tile blocks [first, end).
static void convolve_sharing_tiles(const WinogradArgs& a, i64 first, i64 end, i64 share, int threads) {
  constexpr int DEPTH = WIDTH / 2;
  i64 depths = blocks(a.inputs, WIDTH), widths = blocks(a.outputs, WIDTH);
  auto* tiles = buffer<Planes<TILES>>(SHARED, (end - first) * depths);
  parallel_for(lesser(end * TILES, tile_count(a)) - first * TILES, threads, [&](i64 i) {
    transform_tile<InputTransform>(a, a.input, a.inputs, first * TILES + i, tiles + i / TILES * depths);
  });
  parallel_for(blocks(end - first, share) * widths, threads, [&](i64 task) {
    Span outputs = block(task % widths, WIDTH, a.outputs), own = block(task / widths, share, end - first);
    auto span = [&](i64 i) { return block(first + own.first + i, TILES, tile_count(a)); };
    auto* weights = buffer<Planes<DEPTH>>(OPERAND, 1);
    auto* sums = buffer<Planes<TILES>>(SUMS, own.count);
    for (i64 k = 0; k < blocks(a.inputs, DEPTH); ++k) {
      Span inputs = block(k, DEPTH, a.inputs);
      transform_weights(a, inputs, outputs, *weights);
      for (int plane = 0; plane < 36; ++plane)
        for (int i = 0; i < own.count; ++i) {
          auto& left = tiles[(own.first + i) * depths + inputs.first / WIDTH].at[plane];
          multiply<WIDTH, 1>(left + inputs.first % WIDTH, weights->at[plane], sums[i].at[plane], span(i).count,
                             inputs.count, k > 0, std::end(left));
        }
    }
    for (int i = 0; i < own.count; ++i) write_output(a, sums[i], span(i), outputs);
  });
}

// How the work is cut up follows the number of threads, but the order of a sum never does.
KERNEL(winograd_convolve, WinogradArgs) {
  prefer_huge_pages(a.output, a.batch * a.height * a.width * a.outputs);
  constexpr i64 CACHED = 3;  // blocks of tiles whose sums fit a core's cache
  i64 count = blocks(tile_count(a), TILES);
  if (count > CACHED && a.inputs * a.outputs <= 256 * 256) return convolve_sharing_weights(a, threads);
  i64 shares = blocks(threads, blocks(a.outputs, WIDTH));  // at once, to give every thread a task
  i64 share = blocks(count, greater(shares, blocks(count, CACHED)));
  for (i64 first = 0; first < count; first += shares * share)
    convolve_sharing_tiles(a, first, lesser(first + shares * share, count), share, threads);
}

constexpr int SUMMED = 64;  // the tiles that one product of the weight's gradient sums

// Adds a block of outputs by inputs to the weight's gradient, or sets it.
NOT_INLINED void write_gradient(const WinogradArgs& a, Planes<WIDTH>& sums, A* grad, Span outputs, Span inputs,
                                bool add) {
  for (int output = 0; output < outputs.count; ++output)
    for (int input = 0; input < inputs.count; input += LANES)
      transform<WeightGradientTransform>(
          [&](int y, int x) { return sums.lanes(y, x, output, input); },
          [&](int y, int x, Lanes lanes) {
            A* to = grad + ((outputs.first + output) * 9 + 3 * y + x) * a.inputs + inputs.first + input;
            store_lanes(to, add ? load_lanes(to) + lanes : lanes);
          });
}

KERNEL(winograd_weight_gradient, WinogradArgs) {
  i64 rows = blocks(a.outputs, WIDTH), columns = blocks(a.inputs, WIDTH), count = blocks(tile_count(a), SUMMED);
  i64 size = rows + columns;  // of the operands of a block of tiles: first the gradient's, then the input's
  auto prepare = [&](i64 tile, Planes<SUMMED>* operands) {
    transform_tile<GradientTransform>(a, a.output, a.outputs, tile, operands);
    transform_tile<InputTransform>(a, a.input, a.inputs, tile, operands + rows);
  };
  // A cell is `height` outputs by WIDTH inputs. Lower ones give more threads a task.
  int height = WIDTH;
  while (a.parts == 1 && height > 8 && blocks(a.outputs, height) * columns < threads) height /= 2;
  i64 cells = blocks(a.outputs, height) * columns;
  auto outputs = [&](i64 cell) { return block(cell / columns, height, a.outputs); };
  auto inputs = [&](i64 cell) { return block(cell % columns, WIDTH, a.inputs); };
  auto add_product = [&](Planes<SUMMED>* operands, i64 tiles, i64 cell, int plane, Planes<WIDTH>& sums, bool add) {
    const A* left = operands[outputs(cell).first / WIDTH].at[plane] + outputs(cell).first % WIDTH;
    auto& right = operands[rows + cell % columns].at[plane];
    int depth = block(tiles, SUMMED, tile_count(a)).count;
    multiply<1, WIDTH>(left, right, sums.at[plane], outputs(cell).count, depth, add, std::end(right));
  };

  if (a.parts > 1)  // a narrow layer: all its sums fit a core's cache, so nothing is shared
    return parallel_for(a.parts, threads, [&](i64 part) {
      auto* operands = buffer<Planes<SUMMED>>(OPERAND, size);
      auto* sums = buffer<Planes<WIDTH>>(SUMS, cells);
      i64 first = count * part / a.parts;
      for (i64 i = first; i < count * (part + 1) / a.parts; ++i) {
        for (i64 tile = i * SUMMED; tile < lesser((i + 1) * SUMMED, tile_count(a)); ++tile) prepare(tile, operands);
        for (i64 cell = 0; cell < cells; ++cell)
          for (int plane = 0; plane < 36; ++plane) add_product(operands, i, cell, plane, sums[cell], i > first);
      }
      A* grad = a.grad_weight + part * a.outputs * 9 * a.inputs;
      for (i64 cell = 0; cell < cells; ++cell) write_gradient(a, sums[cell], grad, outputs(cell), inputs(cell), false);
    });

  constexpr i64 AT_ONCE = 3;
  auto* operands = buffer<Planes<SUMMED>>(SHARED, lesser(AT_ONCE, count) * size);
  for (i64 first = 0; first < count; first += AT_ONCE) {
    i64 tiles = lesser(AT_ONCE * SUMMED, tile_count(a) - first * SUMMED);
    parallel_for(tiles, threads, [&](i64 i) { prepare(first * SUMMED + i, operands + i / SUMMED * size); });
    parallel_for(cells, threads, [&](i64 cell) {
      auto* sums = buffer<Planes<WIDTH>>(SUMS, 1);
      for (int plane = 0; plane < 36; ++plane)
        for (i64 i = 0; i * SUMMED < tiles; ++i) add_product(operands + i * size, first + i, cell, plane, *sums, i > 0);
      write_gradient(a, *sums, a.grad_weight, outputs(cell), inputs(cell), first > 0);
    });
  }
}
