// Runs a grid on one host thread: block after block, each of its threads a fibre, both in shuffled order.
#pragma once
#include <stddef.h>

struct Dim3 { unsigned x, y, z; };

struct Kernel {
  void (*run)(const void* arguments);
  size_t argument_bytes;
  unsigned max_threads;
};

struct SharedMemory {
  void* data;
  size_t bytes;
};

extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

void run_grid(const Kernel& kernel, const void* arguments, Dim3 grid, Dim3 block, SharedMemory shared);

// Threads that have returned count as having arrived at either barrier, as they do from Volta on.
void block_barrier(int line);

// Returns the value that lane `source` brought or, for -1, one bit for each lane whose value is not zero.
unsigned long long warp_barrier(unsigned mask, unsigned long long value, int source);
