// Each CUDA thread is a fibre. A warp runs as far as it can before the next one starts, which is
// the most lopsided order that a GPU may choose, so a missing barrier gives a wrong result every
// time. Warps take turns forwards in one block and backwards in the next.
//
// This file is built without sanitisers, which would mistake a change of stack for a fault.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 128 << 10;

enum class State { Ready, AtShuffle, AtBarrier, Done };

struct Fibre {
  void* place[5];
  std::vector<char> stack;
  State state;
  uint64_t sent, received;
  int lane_mask;
};

Fibre fibres[kMostThreads];
void* scheduler[5];
const std::function<void()>* body;
std::deque<unsigned> launched;

// Unlike swapcontext, these make no system call.
__attribute__((noipa)) void jump(void** to) {
  __builtin_longjmp(to, 1);
}
__attribute__((noipa)) void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait_as(State state) {
  fibres[threadIdx.x].state = state;
  transfer(fibres[threadIdx.x].place, scheduler);
}

void live() {
  for (;; (*body)()) wait_as(State::Done);
}

__attribute__((noipa)) void create(unsigned thread) {
  fibres[thread].stack.resize(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibres[thread].stack.data(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, live, 0);
  threadIdx = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

unsigned count(State state, unsigned first, unsigned size) {
  unsigned found = 0;
  for (unsigned t = first; t < first + size; ++t) found += fibres[t].state == state;
  return found;
}

void require_all(unsigned found, unsigned expected, const char* what) {
  if (found == expected) return;
  std::fprintf(stderr, "only %u of %u threads reached a %s\n", found, expected, what);
  std::abort();
}

void run_warp(unsigned first) {
  while (true) {
    for (threadIdx.x = first; threadIdx.x < first + kWarp; ++threadIdx.x) {
      transfer(scheduler, fibres[threadIdx.x].place);
    }
    const unsigned shuffling = count(State::AtShuffle, first, kWarp);
    if (shuffling == 0) return;
    require_all(shuffling, kWarp, "shuffle");
    for (unsigned t = first; t < first + kWarp; ++t)
      fibres[t].received = fibres[t ^ fibres[t].lane_mask].sent;
  }
}

void run_block(unsigned threads, bool backwards) {
  while (true) {
    for (unsigned first = 0; first < threads; first += kWarp)
      run_warp(backwards ? threads - kWarp - first : first);
    const unsigned waiting = count(State::AtBarrier, 0, threads);
    if (waiting == 0) return;
    require_all(waiting, threads, "barrier");
  }
}

}  // namespace

void __syncthreads() {
  wait_as(State::AtBarrier);
}

uint64_t shim::exchange(uint64_t bits, int lane_mask) {
  fibres[threadIdx.x].sent = bits;
  fibres[threadIdx.x].lane_mask = lane_mask;
  wait_as(State::AtShuffle);
  return fibres[threadIdx.x].received;
}

void shim::run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  static bool backwards = false;
  body = &kernel;
  blockDim = threads;
  launched.push_back(blocks);
  for (unsigned t = 0; t < threads; ++t) {
    if (fibres[t].stack.empty()) create(t);
  }
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    run_block(threads, backwards = !backwards);
}

// The blocks of the oldest launch that has not been asked about, or zero. Tests call it by ctypes.
extern "C" __attribute__((visibility("default"))) unsigned next_launch() {
  if (launched.empty()) return 0;
  const unsigned blocks = launched.front();
  launched.pop_front();
  return blocks;
}
