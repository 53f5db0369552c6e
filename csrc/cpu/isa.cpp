#include "cpu/isa.h"

#include <atomic>

namespace rdfml {

Isa best_isa() {
#ifdef RDFML_AVX
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::Baseline;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return Isa::Avx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? Isa::Avx512Bf16 : Isa::Avx512;
#else
  return Isa::Baseline;
#endif
}

namespace {
std::atomic<Isa> selected{best_isa()};
}

Isa current_isa() {
  return selected.load(std::memory_order_relaxed);
}

void set_isa(Isa isa) {
  selected = isa;
}

}  // namespace rdfml
