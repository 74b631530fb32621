#include "scheduler.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr size_t STACK_BYTES = 256 << 10;

using Registers = void* [5];  // what __builtin_setjmp saves

struct Fibre {
  enum { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, RETURNED } state;
  Registers registers;
  bool started;
  int line, source;
  unsigned mask;
  unsigned long long value, result;
};

Fibre fibres[1024];
Registers scheduler;
std::vector<unsigned> ready;
std::mt19937 order;
unsigned current, thread_count, at_block_barrier, returned;
const Kernel* kernel;
const void* arguments;

// A fault ends the process, as it ends a context on a GPU.
[[noreturn]] void fault(const char* what) {
  fprintf(stderr, "CUDA emulator: %s (block %u, thread %u)\n", what, blockIdx.x, current);
  _exit(1);
}

// Unlike swapcontext, these make no system call, and AddressSanitizer does not intercept them.
__attribute__((noipa)) void jump(Registers to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_stacks(Registers from, Registers to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void yield() { switch_stacks(fibres[current].registers, scheduler); }

void fibre_main() {
  for (;;) {
    kernel->run(arguments);
    fibres[current].state = Fibre::RETURNED;
    ++returned;
    yield();
  }
}

__attribute__((noipa)) void start_fibre() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES;
  if (context.uc_stack.ss_sp == MAP_FAILED) fault("no memory for a stack");
  mprotect(context.uc_stack.ss_sp, getpagesize(), PROT_NONE);
  makecontext(&context, fibre_main, 0);
  fibres[current].started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void wake(unsigned thread) {
  fibres[thread].state = Fibre::READY;
  ready.push_back(thread);
}

void release_warp_if_complete(unsigned first, unsigned mask) {
  unsigned arrived = 0, votes = 0;
  for (unsigned lane = 0; lane < 32 && first + lane < thread_count; ++lane) {
    const Fibre& fibre = fibres[first + lane];
    if (!(mask >> lane & 1) || fibre.state == Fibre::RETURNED) continue;
    if (fibre.state != Fibre::AT_WARP_BARRIER || fibre.mask != mask) return;
    arrived |= 1u << lane;
    votes |= unsigned(fibre.value != 0) << lane;
  }
  for (unsigned lane = 0; lane < 32; ++lane) {
    if (!(arrived >> lane & 1)) continue;
    Fibre& fibre = fibres[first + lane];
    if (fibre.source > 31 || (fibre.source >= 0 && !(arrived >> fibre.source & 1)))
      fault("a shuffle reads a lane that takes no part");
    fibre.result = fibre.source < 0 ? votes : fibres[first + fibre.source].value;
    wake(first + lane);
  }
}

void release_block() {
  int line = -1;
  for (unsigned thread = 0; thread < thread_count; ++thread) {
    if (fibres[thread].state != Fibre::AT_BLOCK_BARRIER) continue;
    if (line >= 0 && fibres[thread].line != line) fault("threads wait at different barriers");
    line = fibres[thread].line;
    wake(thread);
  }
  at_block_barrier = 0;
}

// The thread that just stopped may be the last that others were waiting for.
void release_waiting() {
  unsigned first = current / 32 * 32;
  if (fibres[current].state == Fibre::AT_WARP_BARRIER) release_warp_if_complete(first, fibres[current].mask);
  if (fibres[current].state == Fibre::RETURNED)
    for (unsigned thread = first; thread < std::min(first + 32, thread_count); ++thread)
      if (fibres[thread].state == Fibre::AT_WARP_BARRIER && fibres[thread].mask >> current % 32 & 1)
        release_warp_if_complete(first, fibres[thread].mask);
  if (at_block_barrier && at_block_barrier + returned == thread_count) release_block();
}

Dim3 unflatten(size_t index, Dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

// A thread runs as far as it can, so whatever a missing barrier allows to happen soon does.
void run_block() {
  at_block_barrier = returned = 0;
  for (unsigned thread = 0; thread < thread_count; ++thread) wake(thread);
  while (!ready.empty()) {
    std::swap(ready[order() % ready.size()], ready.back());
    current = ready.back();
    ready.pop_back();
    threadIdx = unflatten(current, blockDim);
    if (fibres[current].started) switch_stacks(scheduler, fibres[current].registers);
    else start_fibre();
    release_waiting();
  }
  if (returned != thread_count) fault("deadlock at a barrier");
}

}  // namespace

void run_grid(const Kernel& launched, const void* launch_arguments, Dim3 grid, Dim3 block, SharedMemory shared) {
  kernel = &launched, arguments = launch_arguments, gridDim = grid, blockDim = block;
  thread_count = block.x * block.y * block.z;
  std::vector<size_t> blocks(size_t(grid.x) * grid.y * grid.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), order);
  for (size_t index : blocks) {
    blockIdx = unflatten(index, grid);
    memset(shared.data, 0xff, shared.bytes);  // NaN in every float type
    run_block();
  }
}

void block_barrier(int line) {
  fibres[current].state = Fibre::AT_BLOCK_BARRIER;
  fibres[current].line = line;
  ++at_block_barrier;
  yield();
}

unsigned long long warp_barrier(unsigned mask, unsigned long long value, int source) {
  if (!(mask >> current % 32 & 1)) fault("a thread is missing from its own mask");
  Fibre& fibre = fibres[current];
  fibre.state = Fibre::AT_WARP_BARRIER, fibre.mask = mask, fibre.value = value, fibre.source = source;
  yield();
  return fibre.result;
}

extern "C" void emulator_seed(unsigned seed) { order.seed(seed); }
