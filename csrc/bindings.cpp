// The module leadout.kernels._native.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "attention_tasks.h"
#include "dispatch.h"
#include "flat_batch.h"
#include "program.h"
#include "sampling.h"
#include "selected_panels.h"

namespace nb = nanobind;
using namespace leadout;

namespace {

using FloatsIn = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using RowsIn = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using FloatsOut = nb::ndarray<nb::numpy, float>;
using StoredRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ByteView = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

Values values_of(const FloatsIn& array) { return {array.data(), array.size()}; }
auto as_pair(Ranked ranked) { return std::pair(std::move(ranked.ids), std::move(ranked.scores)); }

FloatsOut new_floats(std::initializer_list<size_t> shape) {
  size_t count = 1;
  for (size_t side : shape) count *= side;
  float* data = new float[count];
  return {data, shape,
          nb::capsule(data, [](void* p) noexcept { delete[] static_cast<float*>(p); })};
}

const KernelSet& kernel_set(const std::string& name) {
  static const std::vector<const KernelSet*> sets = runnable_kernel_sets();
  for (const KernelSet* set : sets)
    if (name == set->name) return *set;
  throw std::invalid_argument("this CPU cannot run that instruction set");
}

void bind_storage(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("F32", Format::F32)
      .value("BF16", Format::BF16)
      .value("F16", Format::F16)
      .value("Q8_0", Format::Q8_0)
      .value("Q6_0", Format::Q6_0)
      .value("Q5_0", Format::Q5_0)
      .value("Q4_0", Format::Q4_0)
      .value("Q5_1", Format::Q5_1)
      .value("Q4_1", Format::Q4_1)
      .value("Q6_K", Format::Q6_K)
      .value("Q5_K", Format::Q5_K)
      .value("Q4_K", Format::Q4_K)
      .value("Q3_K", Format::Q3_K)
      .value("Q2_K", Format::Q2_K)
      .value("IQ4_NL", Format::IQ4_NL)
      .value("IQ4_XS", Format::IQ4_XS)
      .value("MXFP4", Format::MXFP4);
  module.def("run_bytes", [](Format format) { return layout_of(format).run_bytes(); });
  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<size_t>())
      .def(
          "view", [](Buffer& self) { return ByteView(self.data(), {self.size()}); },
          nb::rv_policy::reference_internal);
  nb::class_<Arena>(module, "Arena").def(nb::init<bool>(), nb::arg("packs") = true);
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<Arena&, Format, int, int>())
      .def_prop_ro("format", [](Matrix& self) { return self.weights().format; })
      .def_prop_ro("outputs", [](Matrix& self) { return self.weights().outputs; })
      .def_prop_ro("inputs", [](Matrix& self) { return self.weights().inputs; })
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def("tasks", [](Matrix& self, int rows) { return Split(self.weights(), rows).tasks; })
      .def(
          "view", [](Matrix& self) { return ByteView(self.weights().data, {self.bytes()}); },
          nb::rv_policy::reference_internal)
      .def(
          "pack",
          [](Matrix& self, Cpu& cpu, Format stored, const StoredRows& rows, size_t first,
             bool requantizing) {
            return self.pack(cpu, stored, rows.data(), rows.shape(1), first, rows.shape(0),
                             requantizing);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg("first") = 0, nb::arg("requantizing") = false,
          Unlocked());
  nb::class_<CacheShape>(module, "CacheShape")
      .def("__init__",
           [](CacheShape* self, int layers, int heads, int head_size, int element_bytes) {
             if (layers < 1 || heads < 1 || head_size < 1 || head_size > kMaxHeadSize ||
                 (element_bytes != 1 && element_bytes != 2 && element_bytes != 4))
               throw std::invalid_argument("no cache can have this shape");
             new (self) CacheShape{layers, heads, head_size, element_bytes};
           })
      .def_ro("layers", &CacheShape::layers)
      .def_ro("heads", &CacheShape::heads)
      .def_ro("head_size", &CacheShape::head_size)
      .def_ro("element_bytes", &CacheShape::element_bytes)
      .def_prop_ro("page_bytes", [](CacheShape& self) { return self.page_bytes(); });
  nb::class_<RecurrentShape>(module, "RecurrentShape")
      .def("__init__",
           [](RecurrentShape* self, int layers, int key_heads, int value_heads, int key_size,
              int value_size, int taps) {
             if (std::min({layers, key_heads, value_heads, key_size, value_size, taps}) < 1 ||
                 std::max(key_size, value_size) > kMaxHeadSize ||
                 value_heads > kMaxRecurrentHeads || value_heads % key_heads || taps > kMaxTaps)
               throw std::invalid_argument("no recurrent layer can have this shape");
             new (self) RecurrentShape{layers, key_heads, value_heads, key_size, value_size, taps};
           })
      .def_prop_ro("state_bytes",
                   [](RecurrentShape& self) { return 4 * self.layers * self.state_floats(); })
      .def_prop_ro("input_bytes",
                   [](RecurrentShape& self) { return 4 * self.layers * self.input_floats(); });
  module.attr("MAX_TAPS") = kMaxTaps;
  module.attr("MAX_RECURRENT_HEADS") = kMaxRecurrentHeads;
  nb::class_<PageDirectory>(module, "PageDirectory")
      .def(nb::init<size_t>())
      .def("add", &PageDirectory::add)
      .def("add_address", &PageDirectory::add_address)
      .def("remove", &PageDirectory::remove)
      .def("buffer", &PageDirectory::buffer)
      .def("address", [](PageDirectory& self, int number) {
        return reinterpret_cast<uintptr_t>(self.address(number, self.page_bytes()));
      });
  nb::class_<Pages>(module, "Pages")
      .def(nb::init<std::shared_ptr<PageDirectory>, int, std::vector<int>>())
      .def("address_of_slot", [](Pages& self, int slot) {
        size_t index = size_t(slot / kBlock - self.first);
        require(slot >= 0 && index < self.numbers.size(), "a slot lies outside the cache");
        return reinterpret_cast<uintptr_t>(
            self.pool->address(self.numbers[index], self.pool->page_bytes()));
      });
  module.attr("PAGE_SLOTS") = kBlock;
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
}

void bind_cpu(nb::module_& module) {
  module.def("split_attention", [](int key_heads, int sharing, int spans, int rows, int threads) {
    require(std::min({key_heads, sharing, spans, rows, threads}) > 0, "counts must be positive");
    AttentionSplit split = split_attention(key_heads, sharing, spans, rows, threads);
    return std::pair(split.rows, split.heads);
  });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : runnable_kernel_sets()) names.push_back(set->name);
    return names;
  });
  nb::class_<Cpu>(module, "Cpu")
      .def("__init__",
           [](Cpu* self, const std::string& name, int threads) {
             if (threads < 1) throw std::invalid_argument("a pool needs a thread");
             new (self) Cpu(kernel_set(name), threads);
           })
      .def_prop_ro("instruction_set", [](Cpu& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](Cpu& self) { return self.pool.size(); })
      .def(
          "read",
          [](Cpu& self, const Buffer& buffer, unsigned streams, int ahead) {
            self.read(buffer, int(std::min(streams, 64u)), ahead);
          },
          Unlocked())
      .def("multiply_in_registers", &Cpu::multiply_in_registers, Unlocked())
      .def("multiply_panels",
           [](Cpu& self, const Matrix& matrix, FloatsIn row, const std::vector<int>& panels) {
             require(row.size() == size_t(matrix.weights().inputs),
                     "a matrix does not fit its input");
             FloatsOut out = new_floats({panels.size() * kBlock});
             nb::gil_scoped_release unlocked;
             multiply_panels(self, matrix, row.data(), panels, out.data());
             return out;
           })
      .def("move_slots", &move_slots, Unlocked());
}

std::vector<FloatsOut> run_program(Program& program, const std::vector<Span>& spans,
                                   const std::vector<std::pair<int, RowsIn>>& given,
                                   const std::vector<int>& wanted) {
  Batch batch(spans, program.shapes());
  std::vector<Program::Outside<const float>> inputs;
  for (const auto& [index, rows] : given) {
    if (rows.shape(0) != program.count(index, batch) || int(rows.shape(1)) != program.width(index))
      throw std::invalid_argument("an input has the wrong shape");
    inputs.push_back({index, rows.data()});
  }
  std::vector<FloatsOut> arrays;
  std::vector<Program::Outside<float>> results;
  for (int index : wanted) {
    arrays.push_back(new_floats({program.count(index, batch), size_t(program.width(index))}));
    results.push_back({index, arrays.back().data()});
  }
  nb::gil_scoped_release unlocked;
  program.run(batch, inputs, results);
  return arrays;
}

void bind_program(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("SILU", Activation::Silu)
      .value("RELU", Activation::Relu)
      .value("GELU", Activation::Gelu)
      .value("GELU_TANH", Activation::GeluTanh)
      .value("TANH", Activation::Tanh)
      .value("SIGMOID", Activation::Sigmoid);
  nb::enum_<Sees>(module, "Sees").value("ANCESTORS", Sees::Ancestors).value("SOURCE", Sees::Source);
  nb::class_<RecurrentSpan>(module, "RecurrentSpan")
      .def(nb::init<Pages, int, int, Pages, std::vector<std::pair<int, int>>>());
  nb::class_<Span>(module, "KernelSpan")
      .def(nb::init<std::vector<int>, int, std::vector<Pages>, int, std::vector<int>,
                    std::vector<Pages>, int, std::optional<RecurrentSpan>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("recurrent") = nb::none());
  nb::class_<Program::CacheLayer>(module, "CacheLayer")
      .def(nb::init<int, int>())
      .def_ro("group", &Program::CacheLayer::group)
      .def_ro("layer", &Program::CacheLayer::layer);
  nb::class_<StateShapes>(module, "StateShapes")
      .def(nb::init<std::vector<CacheShape>, std::optional<RecurrentShape>>(), nb::arg(),
           nb::arg().none());
  nb::class_<Linear>(module, "KernelLinear")
      .def(nb::init<std::shared_ptr<Matrix>, Program::Vector>());
  nb::class_<Expert>(module, "KernelExpert").def(nb::init<Linear, Linear, Linear, float>());
  nb::class_<Experts>(module, "KernelExperts")
      .def(nb::init<std::vector<Expert>, int, bool, Activation, float, float>());
  nb::class_<Program::Product>(module, "Product").def(nb::init<Linear, int>());
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Cpu>, StateShapes>())
      .def("add_register", &Program::add_register)
      .def("embed", &Program::embed)
      .def("normalize", &Program::normalize)
      .def("normalize_heads", &Program::normalize_heads)
      .def("multiply", &Program::multiply)
      .def("activate", &Program::activate)
      .def("add", &Program::add)
      .def("join", &Program::join)
      .def("columns", &Program::columns)
      .def("scale", &Program::scale)
      .def("convolve_rows", &Program::convolve_rows)
      .def("scale_rows", &Program::scale_rows)
      .def("scale_by_position", &Program::scale_by_position)
      .def("mix_experts", &Program::mix_experts)
      .def("recur", &Program::recur)
      .def("rotate", &Program::rotate)
      .def("store", &Program::store)
      .def("attend", &Program::attend)
      .def("select", &Program::select)
      .def("run", &run_program);
  nb::class_<PassNeeds>(module, "PassNeeds")
      .def(nb::init<int, int, bool, std::vector<AttentionKind>, bool>());
  module.def("flatten", [](const std::vector<Span>& spans, const StateShapes& shapes,
                           const PassNeeds& needs) {
    FlatBatch flat(Batch(spans, shapes), shapes, needs);
    return std::pair(nb::bytes(flat.bytes.data(), flat.bytes.size()), std::move(flat.shape));
  });
}

void bind_sampling(nb::module_& module) {
  module.def("distribution", [](const std::string& set, FloatsIn logits, double temperature,
                                int top_k, double top_p, double min_p) {
    FloatsOut probs = new_floats({logits.size()});
    distribution(kernel_set(set), values_of(logits), {temperature, top_k, top_p, min_p},
                 probs.data());
    return probs;
  });
  module.def("log_softmax", [](const std::string& set, FloatsIn logits) {
    FloatsOut out = new_floats({logits.size()});
    log_softmax(kernel_set(set), values_of(logits), out.data());
    return out;
  });
  module.def("top",
             [](FloatsIn values, int count) { return as_pair(top(values_of(values), count)); });
  module.def("gumbel_top", [](FloatsIn weights, uint64_t key, int count) {
    return as_pair(gumbel_top(values_of(weights), key, count));
  });
  module.def("total", [](FloatsIn values) { return total(values_of(values)); });
  module.def("mix", &mix);
  module.def("uniform", &uniform);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a model that lives until exit is no leak
  bind_storage(module);
  bind_cpu(module);
  bind_program(module);
  bind_sampling(module);
}
