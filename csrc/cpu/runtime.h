// Threads, and the entry points of each instruction set's build of the kernels.
#pragma once

#include "common/core.h"

namespace rdfml {

#define RDFML_DECLARE_ISA(name)                 \
  namespace name {                              \
  template <class Args>                         \
  void run(const Args& args, Context& context); \
  }
RDFML_DECLARE_ISA(baseline)
RDFML_DECLARE_ISA(avx2)
RDFML_DECLARE_ISA(avx512)
RDFML_DECLARE_ISA(avx512_bf16)
#undef RDFML_DECLARE_ISA

// Waking a second thread costs about as much as streaming this many elements.
constexpr int64_t kElementsPerThread = 32768;

using RangeFunction = void (*)(const void* closure, int64_t begin, int64_t end);
void parallel_ranges(int64_t tasks, int64_t grain, RangeFunction function, const void* closure);

// Calls body(task) for each task in [0, tasks) on torch's threads; each touches `cost` elements.
template <class F>
void parallel_for(int64_t tasks, int64_t cost, const F& body) {
  const auto range = [](const void* closure, int64_t begin, int64_t end) __attribute__((flatten)) {
    // Inlined and copied, what the body captures can stay in registers across its stores.
    const F local = *static_cast<const F*>(closure);
    for (int64_t task = begin; task < end; ++task) local(task);
  };
  parallel_ranges(tasks, ceil_div(kElementsPerThread, greater(cost, 1)), range, &body);
}

int64_t thread_count();

// Room for `count` floats that this thread keeps from call to call, so that it is still in cache.
float* thread_workspace(int64_t count);

// Cuts [0, size) into parts. The cut follows from the shape alone, so sums come out with the same
// bits on any number of threads.
struct Partition {
  int64_t size, step, parts;

  RDFML_INLINE Partition(int64_t size, int64_t least_step, int64_t most_parts = 64)
      : size(size),
        step(greater(greater(least_step, 1), ceil_div(size, most_parts))),
        parts(ceil_div(size, step)) {}
  RDFML_INLINE int64_t begin(int64_t part) const { return part * step; }
  RDFML_INLINE int64_t end(int64_t part) const { return lesser(size, (part + 1) * step); }
  RDFML_INLINE int64_t length(int64_t part) const { return end(part) - begin(part); }
};

}  // namespace rdfml
