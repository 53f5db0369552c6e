// Takes a trace's reads again, before each call of a fused model. See rdfml_ext/fusion/reads.py.
// A small network has thousands, which in Python would take longer than its kernels.
#pragma once

#include <pybind11/pybind11.h>

#include <bit>
#include <cstdint>
#include <vector>

namespace rdfml {

namespace py = pybind11;

class Reads {
 public:
  // `entry`, `own_table` and `any_filled` are those of fusion/readers.py, and are done here.
  Reads(const py::list& steps, const py::module_& readers) : absent_(readers.attr("ABSENT")) {
    for (py::handle item : steps) {
      const py::object read = item.attr("read");
      const Reader reader = read.is(readers.attr("entry"))        ? Reader::kEntry
                            : read.is(readers.attr("own_table"))  ? Reader::kOwnTable
                            : read.is(readers.attr("any_filled")) ? Reader::kAnyFilled
                                                                  : Reader::kOther;
      steps_.push_back({reader, read, item.attr("parent").cast<size_t>(), item.attr("key"),
                        item.attr("by_type").cast<bool>(), item.attr("is_data").cast<bool>(),
                        item.attr("expected")});
      if (steps_.back().parent >= steps_.size()) throw py::value_error("a step reads a later one");
    }
  }

  // What each step finds from `root`, or None if anything has changed.
  py::object repeat(const py::object& root) const {
    py::list found;
    found.append(root);
    try {
      for (const Step& step : steps_) {
        const py::object value = read(step, PyList_GET_ITEM(found.ptr(), step.parent));
        const bool holds = step.by_type   ? py::type::handle_of(value).is(step.expected)
                           : step.is_data ? is_alike(value, step.expected)
                                          : value.is(step.expected);
        if (!holds) return py::none();
        found.append(value);
      }
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_LookupError)) return py::none();
      throw;
    }
    return found;
  }

 private:
  enum class Reader { kEntry, kOwnTable, kAnyFilled, kOther };
  struct Step {
    Reader reader;
    py::object read;
    size_t parent;
    py::object key;
    bool by_type, is_data;
    py::object expected;
  };

  static py::handle look_up(py::handle table, py::handle key) {
    PyObject* value = PyDict_GetItemWithError(table.ptr(), key.ptr());
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }

  static bool is_alike(py::handle value, py::handle expected) {
    PyObject *a = value.ptr(), *b = expected.ptr();
    if (a == b || Py_TYPE(a) != Py_TYPE(b)) return a == b;
    if (PyFloat_Check(a)) {  // Zeros have signs, and a NaN is like itself.
      return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
             std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
    }
    if (!PyTuple_Check(a)) return value.equal(expected);
    if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
      if (!is_alike(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
    }
    return true;
  }

  py::object read(const Step& step, py::handle parent) const {
    if (step.reader == Reader::kEntry) {
      const py::handle value = look_up(parent, step.key);
      return value ? py::reinterpret_borrow<py::object>(value) : absent_;
    }
    if (step.reader == Reader::kOwnTable) {
      PyObject* table = PyObject_GenericGetAttr(parent.ptr(), table_name_.ptr());
      if (!table) throw py::error_already_set();
      return py::reinterpret_steal<py::object>(table);
    }
    if (step.reader == Reader::kOther) return step.read(parent, step.key);
    for (py::handle key : step.key.cast<py::tuple>()) {
      const py::handle value = look_up(parent, key);
      if (value && py::bool_(py::reinterpret_borrow<py::object>(value))) return py::bool_(true);
    }
    return py::bool_(false);
  }

  std::vector<Step> steps_;
  py::object absent_;
  py::object table_name_ =
      py::reinterpret_steal<py::object>(PyUnicode_InternFromString("__dict__"));
};

}  // namespace rdfml
