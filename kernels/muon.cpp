// A task takes one block through all steps, so its gradient, momentum and weight each cross the memory bus once.
#include "host.h"
#include "product.h"
#include "muon.h"

constexpr int MOST_ROWS = 128;

// WIDTH columns of a matrix. The spare row makes neighbouring panels use different cache sets.
struct alignas(64) Panel { A at[MOST_ROWS + 1][WIDTH]; };

struct Square {
  Panel panels[MOST_ROWS / WIDTH];
  INLINE A& at(int row, int column) { return panels[column / WIDTH].at[row][column % WIDTH]; }
};

// Calls visit(offset, lanes) along the rows of a block. `lanes` is that place in the block's panels.
template <class Visit> INLINE void for_each_place(int rows, i64 length, Panel* panels, Visit visit) {
  for (int row = 0; row < rows; ++row)
    for (i64 panel = 0; panel < length / WIDTH; ++panel)
      EACH(i, WIDTH / LANES) {
        visit(row * length + panel * WIDTH + i * LANES, reinterpret_cast<Lanes*>(panels[panel].at[row])[i]);
      }
}

// result = left right, for `count` panels of `right`. Each may go to the place of the one before it.
static void multiply_panels(const Square& left, const Panel* right, Panel* result, i64 count, int rows) {
  for (i64 i = 0; i < count; ++i)
    for (int k = 0; k < rows; k += WIDTH)
      multiply<WIDTH, 1>(left.panels[k / WIDTH].at[0], right[i].at[k], result[i].at[0], rows, WIDTH, k > 0,
                         right[lesser(i + 1, count - 1)].at[0]);
}

// The block times its transpose. The quarter below the diagonal is a copy of the one above.
static void gram_matrix(const Panel* block, i64 count, int rows, Square& gram) {
  Panel turned;
  for (i64 i = 0; i < count; ++i)
    for (int first = 0; first < rows; first += WIDTH) {
      for (int row = 0; row < WIDTH; row += LANES)
        for (int column = 0; column < WIDTH; column += LANES)
          transpose(&block[i].at[first + row][column], WIDTH, &turned.at[column][row], WIDTH);
      multiply<WIDTH, 1>(block[i].at[0], turned.at[0], &gram.at(0, first), first + WIDTH, WIDTH, i > 0,
                         block[lesser(i + 1, count - 1)].at[0]);
    }
  for (int row = WIDTH; row < rows; ++row)
    for (int column = 0; column < WIDTH; ++column) gram.at(row, column) = gram.at(column, row);
}

// matrix = scale matrix + other_scale other + diagonal I.
static void combine(Square& matrix, A scale, const Square& other, A other_scale, A diagonal, int rows) {
  for (int panel = 0; panel < rows / WIDTH; ++panel)
    for (int row = 0; row < rows; ++row)
      for (int i = 0; i < WIDTH; ++i) {
        A& value = matrix.panels[panel].at[row][i];
        value = scale * value + other_scale * other.panels[panel].at[row][i];
      }
  for (int row = 0; row < rows; ++row) matrix.at(row, row) += diagonal;
}

// Returns the matrix that makes a block orthogonal. Of four `squares`, the first comes with the block's Gram matrix.
static const Square& orthogonaliser(const MuonArgs& a, Square* squares) {
  Square *gram = squares, *factor = squares + 1, *product = squares + 2, *spare = squares + 3;
  auto apply_factor = [&](Square*& matrix) {
    multiply_panels(*factor, matrix->panels, spare->panels, a.rows / WIDTH, a.rows);
    std::swap(matrix, spare);
  };
  A squared_norm = 0;
  for (int row = 0; row < a.rows; ++row) squared_norm += gram->at(row, row);
  squared_norm = greater<A>(squared_norm, 1e-30);
  combine(*gram, 1 / squared_norm, *gram, 0, 0, a.rows);
  for (int round = 0; round < a.rounds; ++round) {
    multiply_panels(*gram, gram->panels, factor->panels, a.rows / WIDTH, a.rows);
    combine(*factor, a.coefficients[2], *gram, a.coefficients[1], a.coefficients[0], a.rows);
    if (round == 0) combine(*product = *factor, 1 / sqrt(squared_norm), *factor, 0, 0, a.rows);
    else apply_factor(product);
    if (round + 1 == a.rounds) break;
    apply_factor(gram);
    multiply_panels(*gram, factor->panels, spare->panels, a.rows / WIDTH, a.rows);
    std::swap(gram, spare);
  }
  return *product;
}

KERNEL(muon_update, MuonArgs) {
  if (!*a.taken) return;
  parallel_for(a.block_count, threads, [&](i64 index) {
    int matrix = 0;
    while (index >= a.ends[matrix]) ++matrix;
    i64 length = a.lengths[matrix], count = length / WIDTH;
    i64 first = (index - (matrix ? a.ends[matrix - 1] : 0)) * a.rows * length;
    static thread_local std::vector<Panel> panels;  // kept, since fresh pages are slow
    static thread_local std::vector<Square> squares(4);
    panels.resize(greater<size_t>(panels.size(), count + 1));
    Panel *changes = panels.data(), *direction = changes + 1;

    const A* gradients = a.gradients[matrix] + first;
    A *momenta = a.momenta[matrix] + first, share = 1 - a.beta, least = a.least_momentum;
    for_each_place(a.rows, length, direction, [=](i64 offset, Lanes& nesterov) {
      Lanes gradient = load_lanes(gradients + offset), momentum = load_lanes(momenta + offset);
      momentum = multiply_add(share, gradient - momentum, momentum);
      momentum = (momentum >= -least) & (momentum <= least) ? Lanes{} : momentum;
      store_lanes(momenta + offset, momentum);
      nesterov = multiply_add(share, gradient - momentum, momentum);
    });

    gram_matrix(direction, count, a.rows, squares[0]);
    multiply_panels(orthogonaliser(a, squares.data()), direction, changes, count, a.rows);

    A *weights = a.weights[matrix] + first, decay = *a.decay, step = a.step_sizes[matrix] * sqrt(A(length));
    for_each_place(a.rows, length, changes, [=](i64 offset, Lanes change) {
      store_lanes(weights + offset, multiply_add(-step, change, decay * load_lanes(weights + offset)));
    });
  });
}
