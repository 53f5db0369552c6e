// The torch-free part of the extension: build facts, process-wide switches and fusion's reads.
#include <pybind11/pybind11.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "cpu/isa.h"
#include "reads.h"

namespace {

void set_isa(int isa) {
  if (isa < 0 || isa > static_cast<int>(rdfml::best_isa())) {
    throw pybind11::value_error("this processor lacks that instruction set");
  }
  rdfml::set_isa(static_cast<rdfml::Isa>(isa));
}

// Setting either threshold stops glibc from adapting both. So the second is set only once the first
// has been accepted, which before glibc 2.35 it is only up to 32 MB.
void retain_freed_memory() {
#ifdef __GLIBC__
  if (mallopt(M_MMAP_THRESHOLD, 256 << 20) || mallopt(M_MMAP_THRESHOLD, 32 << 20)) {
    mallopt(M_TRIM_THRESHOLD, 512 << 20);
  }
#endif
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("best_isa", [] { return static_cast<int>(rdfml::best_isa()); });
  module.def("current_isa", [] { return static_cast<int>(rdfml::current_isa()); });
  module.def("set_isa", set_isa);
  module.def("retain_freed_memory", retain_freed_memory);
  pybind11::class_<rdfml::Reads>(module, "Reads")
      .def(pybind11::init<const pybind11::list&, const pybind11::module_&>())
      .def("repeat", &rdfml::Reads::repeat);
  module.attr("compiler") = RDFML_COMPILER;
  module.attr("torch_version") = RDFML_TORCH_VERSION;
  module.attr("cuda_architectures") = RDFML_CUDA_ARCHITECTURES;
}
