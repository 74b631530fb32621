// Muon's update of up to 32 fp32 matrices. ops/muon.py has the same steps in PyTorch. Only the CPU has this op.
// Each matrix is cut into blocks of `rows` rows, 64 or 128. Its length is a multiple of 64, and no less than `rows`.
#pragma once

struct MuonArgs {
  A* weights[32];  // [blocks * rows, length]; so are the next two
  const A* gradients[32];
  A* momenta[32];
  i64 lengths[32];
  i64 ends[32];  // the blocks of this matrix and of all before it
  i64 block_count;
  i64 rows;
  const bool* taken;    // one value. If false, nothing changes
  const A* decay;       // one value, which multiplies the weights
  const A* step_sizes;  // for each matrix, about the root mean square of its update
  f64 beta;
  f64 least_momentum;
  f64 coefficients[3];  // of x, x^3 and x^5 in a Newton-Schulz round
  i64 rounds;
};
