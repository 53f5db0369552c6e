// The torch-free part of the extension: facts about the build, and process-wide switches.
#include <pybind11/pybind11.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "cpu/isa.h"

namespace {

void retain_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 256 << 20);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
#endif
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  using rdfml::Isa;
  pybind11::enum_<Isa>(m, "Isa")
      .value("baseline", Isa::Baseline)
      .value("avx2", Isa::Avx2)
      .value("avx512", Isa::Avx512)
      .value("avx512_bf16", Isa::Avx512Bf16);
  m.def("best_isa", &rdfml::best_isa);
  m.def("current_isa", &rdfml::current_isa);
  m.def("set_isa", &rdfml::set_isa);
  m.def("retain_freed_memory", &retain_freed_memory);
  m.attr("compiler") = RDFML_COMPILER;
  m.attr("torch_version") = RDFML_TORCH_VERSION;
  m.attr("cuda_architectures") = RDFML_CUDA_ARCHITECTURES;
}
