// The torch-free part of the extension: facts about the build, and process-wide switches.
// It keeps to Python's limited API, so that one wheel serves every version from 3.11 on.
#include <Python.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "cpu/isa.h"

namespace {

using rdfml::Isa;

PyObject* best_isa(PyObject*, PyObject*) {
  return PyLong_FromLong(static_cast<long>(rdfml::best_isa()));
}

PyObject* current_isa(PyObject*, PyObject*) {
  return PyLong_FromLong(static_cast<long>(rdfml::current_isa()));
}

PyObject* set_isa(PyObject*, PyObject* argument) {
  const long isa = PyLong_AsLong(argument);
  if (PyErr_Occurred()) return nullptr;
  if (isa < 0 || isa > static_cast<long>(rdfml::best_isa())) {
    PyErr_SetString(PyExc_ValueError, "this processor lacks that instruction set");
    return nullptr;
  }
  rdfml::set_isa(static_cast<Isa>(isa));
  Py_RETURN_NONE;
}

PyObject* retain_freed_memory(PyObject*, PyObject*) {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 256 << 20);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
#endif
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {{"best_isa", best_isa, METH_NOARGS, nullptr},
                           {"current_isa", current_isa, METH_NOARGS, nullptr},
                           {"set_isa", set_isa, METH_O, nullptr},
                           {"retain_freed_memory", retain_freed_memory, METH_NOARGS, nullptr},
                           {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  if (module &&
      (PyModule_AddStringConstant(module, "compiler", RDFML_COMPILER) ||
       PyModule_AddStringConstant(module, "torch_version", RDFML_TORCH_VERSION) ||
       PyModule_AddStringConstant(module, "cuda_architectures", RDFML_CUDA_ARCHITECTURES))) {
    Py_CLEAR(module);
  }
  return module;
}
