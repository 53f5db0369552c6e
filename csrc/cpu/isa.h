// Which build of the CPU kernels runs. The state lives in a small library of its own, shared by the
// kernels and by the Python module.
#pragma once

namespace rdfml {

// Each includes the ones before it. Python has them in the same order.
enum class Isa { Baseline, Avx2, Avx512, Avx512Bf16 };

__attribute__((visibility("default"))) Isa best_isa();
__attribute__((visibility("default"))) Isa current_isa();
// The caller sees to it that `isa` is no later than the best.
__attribute__((visibility("default"))) void set_isa(Isa isa);

}  // namespace rdfml
