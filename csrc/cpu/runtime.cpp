#include "cpu/runtime.h"

#include <torch/csrc/stable/ops.h>

#include <vector>

#include "common/block.h"
#include "common/bn_stats.h"
#include "common/leaky_norm.h"
#include "common/pgd.h"
#include "common/proto.h"
#include "common/thin_conv.h"
#include "common/winograd.h"
#include "cpu/isa.h"

namespace rdfml {

void parallel_ranges(int64_t tasks, int64_t grain, RangeFunction function, const void* closure) {
  if (tasks <= grain) return function(closure, 0, tasks);
  torch::stable::parallel_for(0, tasks, grain,
                              [=](int64_t begin, int64_t end) { function(closure, begin, end); });
}

float* thread_workspace(int64_t count) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  lines.resize(greater(lines.size(), ceil_div(count, 16)));
  return reinterpret_cast<float*>(lines.data());
}

template <class Args>
void launch(const Args& args, Context& context) {
  switch (current_isa()) {
#ifdef __x86_64__
    case Isa::Avx512Bf16:
      return avx512_bf16::run(args, context);
    case Isa::Avx512:
      return avx512::run(args, context);
    case Isa::Avx2:
      return avx2::run(args, context);
#endif
    default:
      return baseline::run(args, context);
  }
}

template void launch(const Moments&, Context&);
template void launch(const StatGap&, Context&);
template void launch(const MomentsBackward&, Context&);
template void launch(const BlockForward&, Context&);
template void launch(const BlockReduce&, Context&);
template void launch(const BlockBackward&, Context&);
template void launch(const ProtoForward&, Context&);
template void launch(const ProtoBackward&, Context&);
template void launch(const PgdStep&, Context&);
template void launch(const LeakyNorm&, Context&);
template void launch(const LeakyNormBackward&, Context&);
template void launch(const ThinConv&, Context&);
template void launch(const WinogradConv&, Context&);
template void launch(const WinogradWeightGrad&, Context&);

}  // namespace rdfml
