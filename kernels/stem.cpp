#include "host.h"
#include "product.h"
#include "stem.h"

constexpr int BAND = 16;   // rows of the output in a task. Two bands both compute the row between them
constexpr int COLUMN = 21;  // values in a column of the window: 7 pixels of 3 channels

struct alignas(64) Pixel : Pack<WIDTH> {};

// NaN wins, so that an overflow stays visible.
INLINE void raise_to(Pack<WIDTH>& best, const Pack<WIDTH>& other) {
  update(best, other, [](Lanes most, Lanes value) { return (value > most) | (value != value) ? value : most; });
}

// Row y of the convolution, with the maximum taken along it. In `strip` each window's values lie together.
static void pooled_row(const StemArgs& a, i64 image, i64 y, std::vector<A>& strip, std::vector<Pixel>& sums) {
  for (int tap = 0; tap < 7; ++tap) {
    i64 row = 2 * y - 3 + tap;
    bool inside = row >= 0 && row < a.height;
    const T* pixels = a.images + (image * a.height + (inside ? row : 0)) * a.width * 3;
    for (i64 x = 0; x < a.width; ++x)
      store(&strip[(x + 3) * COLUMN + 3 * tap], inside ? load<3>(pixels + 3 * x) : filled<3>(0));
  }
  multiply<2 * COLUMN, 1>(strip.data(), a.weight, sums[0].at, sums.size(), 7 * COLUMN, false, strip.data());
  for (size_t x = 0; 2 * x < sums.size(); ++x) {
    Pixel best = sums[2 * x];
    raise_to(best, sums[x ? 2 * x - 1 : 0]);
    raise_to(best, sums[lesser(2 * x + 1, sums.size() - 1)]);
    sums[x] = best;  // no later maximum reads this place
  }
}

KERNEL(stem_forward, StemArgs) {
  i64 rows = (a.height + 3) / 4, columns = (a.width + 3) / 4, bands = (rows + BAND - 1) / BAND;
  parallel_for(a.batch * bands, threads, [&](i64 task) {
    std::vector<A> strip((a.width + 6) * COLUMN);
    std::vector<Pixel> above((a.width + 1) / 2), middle(above), below(above);
    i64 image = task / bands, first = task % bands * BAND;
    pooled_row(a, image, greater<i64>(2 * first - 1, 0), strip, below);
    for (i64 row = first; row < lesser(first + BAND, rows); ++row) {
      above.swap(below);
      pooled_row(a, image, 2 * row, strip, middle);
      pooled_row(a, image, lesser(2 * row + 1, (a.height - 1) / 2), strip, below);
      for (i64 x = 0; x < columns; ++x) {
        raise_to(middle[x], above[x]);
        raise_to(middle[x], below[x]);
        add_scaled(middle[x], 1, load<WIDTH>(a.bias));
        store(a.output + ((image * rows + row) * columns + x) * WIDTH, rectified(middle[x]));
      }
    }
  });
}
