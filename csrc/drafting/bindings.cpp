// The Python module leadout.kernels._drafting.
#include <nanobind/nanobind.h>

namespace nb = nanobind;

NB_MODULE(_drafting, module) {
  module.doc() = "The work that a decoding step does for each node of a draft tree.";
  nb::set_leak_warnings(false);  // an engine that lives until exit is no leak
}
