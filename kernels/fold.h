// The weights of up to 32 convolutions as they are multiplied: times the scale of a frozen BatchNorm, in T, and with
// rows of zeros after their own. A row is one output channel. Backward takes their gradients the other way.
#pragma once

struct FoldArgs {
  A* weights[32];  // [rows, length]
  T* folded[32];   // [padded rows, length]
  const A* norm_weights[32];  // [rows], or null without a norm; so are the next four
  const A* norm_biases[32];
  const A* means[32];
  const A* variances[32];
  A* shifts[32];  // the norm's shift, which forward writes
  f64 epsilons[32];
  i64 rows[32];
  i64 lengths[32];
  i64 ends[32];  // the padded rows of this layer and all before it
  i64 row_count;
};

struct Row {
  A* weights;
  T* folded;
  i64 length;
  A scale;
  bool padding;
};

// Row `index` of all layers. One caller for each should ask it to `write_shift`.
INLINE Row find_row(const FoldArgs& a, i64 index, bool write_shift) {
  int layer = 0;
  while (index >= a.ends[layer]) ++layer;
  i64 row = index - (layer ? a.ends[layer - 1] : 0), length = a.lengths[layer];
  bool padding = row >= a.rows[layer];
  A scale = 1;
  if (a.means[layer] && !padding) {
    scale = a.norm_weights[layer][row] * (1 / sqrt(a.variances[layer][row] + A(a.epsilons[layer])));
    if (write_shift) a.shifts[layer][row] = a.norm_biases[layer][row] - a.means[layer][row] * scale;
  }
  return {a.weights[layer] + (padding ? 0 : row * length), a.folded[layer] + row * length, length, scale, padding};
}

template <int N> INLINE Pack<N> scaled(Pack<N> pack, A scale) {
  UNROLL for (int i = 0; i < N; ++i) pack.at[i] *= scale;
  return pack;
}

template <int N> INLINE void fold(const Row& row, i64 i) {
  store(row.folded + i, row.padding ? filled<N>(0) : scaled(load<N>(row.weights + i), row.scale));
}

template <int N> INLINE void unfold(const Row& row, i64 i) {
  if (!row.padding) store(row.weights + i, scaled(load<N>(row.folded + i), row.scale));
}
