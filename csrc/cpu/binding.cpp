// The extension's Python bindings. rnnfuse/_cpu.pyi has the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/fast_call.h"
#include "cpu/layer.h"
#include "cpu/memory.h"
#include "cpu/nest_call.h"
#include "cpu/system.h"
#include "cpu/tensors.h"
#include "cuda/command_list.h"

namespace py = pybind11;

namespace rnnfuse {
namespace {

py::dict describe(const Layout& cell) {
  using namespace py::literals;
  py::list initial, taped, maps, vectors, norms;
  for (int k = 0; k < cell.states; ++k) initial.append(cell.initial[k]);
  for (int k = 0; k < cell.operands; ++k) taped.append(cell.taped_operand(k));
  for (int m = 0; m < cell.maps; ++m) {
    const Map& map = cell.map[m];
    maps.append(py::make_tuple(map.matrix, map.stage, map.operand, map.adjoint, map.narrow_operand,
                               map.narrow_result));
  }
  for (int k = 0; k < cell.vectors; ++k) {
    vectors.append(py::make_tuple(cell.vector[k].tensor, cell.vector[k].adjoint));
  }
  for (int n = 0; n < cell.norms; ++n) {
    norms.append(
        py::make_tuple(cell.norm[n].stage, cell.norm[n].values, int{cell.norm[n].reduction}));
  }
  return py::dict("stages"_a = cell.stages, "inputs"_a = cell.inputs, "operands"_a = cell.operands,
                  "tape"_a = cell.tape, "adjoints"_a = cell.adjoints, "initial"_a = initial,
                  "maps"_a = maps, "vectors"_a = vectors, "norms"_a = norms, "held"_a = cell.held,
                  "unprojected"_a = cell.unprojected, "taped"_a = taped);
}

py::dict limits() {
  using namespace py::literals;
  return py::dict("stages"_a = kMaxStages, "inputs"_a = kMaxInputs, "states"_a = kMaxStates,
                  "operands"_a = kMaxOperands, "maps"_a = kMaxMaps, "norms"_a = kMaxNorms,
                  "values of a norm"_a = kMaxNormValues, "vectors"_a = kMaxVectors,
                  "adjoints"_a = kMaxAdjoints, "parameters"_a = kMaxParameters);
}

bool run_nests(uintptr_t passes, int number, int64_t steps, int64_t segments, bool reverse,
               int64_t tasks, int64_t group, int threads, int torch_threads,
               const std::vector<int64_t>& sizes,
               const std::vector<std::tuple<int64_t, int64_t, bool>>& arguments, uintptr_t saved,
               int64_t scratch_bytes) {
  std::vector<nests::Argument> tensors;
  for (const auto& [address, thread_bytes, is_batch_first] : arguments) {
    tensors.push_back({address, thread_bytes, is_batch_first});
  }
  const nests::Call call{steps,   segments,     reverse,        tasks,       group,
                         threads, sizes.data(), tensors.data(), (char*)saved};
  const py::gil_scoped_release released;
  return nests::run(reinterpret_cast<const nests::Pass*>(passes)[number], call, torch_threads,
                    scratch_bytes);
}

}  // namespace
}  // namespace rnnfuse

PYBIND11_MODULE(_cpu, module) {
  using namespace py::literals;
  py::dict layouts, vector_bytes, fused_dots;
  py::list bfloat_dots;
  for (const auto& cell : rnnfuse::layouts()) layouts[cell.name] = rnnfuse::describe(cell.layout);
  for (const auto& set : rnnfuse::instruction_sets()) {
    vector_bytes[set.name] = set.kernels->vector_bytes;
    if (set.fused_dot) fused_dots[set.name] = set.fused_dot;
    if (set.bfloat_dot) bfloat_dots.append(set.name);
  }
  module.attr("layouts") = layouts;
  module.attr("limits") = rnnfuse::limits();
  module.attr("vector_bytes") = vector_bytes;
  module.attr("fused_dots") = fused_dots;
  module.attr("bfloat_dots") = bfloat_dots;
  py::class_<rnnfuse::PooledBlock>(module, "PooledBlock", py::buffer_protocol(), py::module_local())
      .def(py::init<int64_t>())
      .def_buffer(
          [](rnnfuse::PooledBlock& block) { return py::buffer_info(block.data(), block.size()); });
  py::class_<rnnfuse::TensorReader>(module, "TensorReader", py::module_local())
      .def(py::init<py::tuple, py::object, py::object>())
      .def("describer", rnnfuse::bound<&rnnfuse::TensorReader::describe, 2>);
  using rnnfuse::PreparedLayer;
  py::class_<PreparedLayer>(module, "PreparedLayer", py::module_local())
      .def(py::init<const rnnfuse::TensorReader&, py::handle, int, uintptr_t, int, int, int, bool,
                    int64_t, int, std::optional<rnnfuse::Counts>, py::object>(),
           "reader"_a, "spec"_a, py::kw_only(), "cell"_a, "generated"_a, "dtype"_a,
           "input_matrix"_a, "matrices"_a, "fused_dot"_a, "tape_width"_a, "instruction_set"_a,
           "division"_a, "interceptor"_a, py::keep_alive<1, 2>())
      .def("forward_pass",
           rnnfuse::bound<&PreparedLayer::forward, PreparedLayer::kForwardArguments>)
      .def("backward_pass",
           rnnfuse::bound<&PreparedLayer::backward, PreparedLayer::kBackwardArguments>)
      .def("divide", &PreparedLayer::divide);
  module.def("prefer_huge_pages", [](intptr_t address, int64_t bytes) {
    rnnfuse::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
  module.def("exercise", [](int instruction_set, int dtype, int matrices, bool fused_dot) {
    const auto& kernels = *rnnfuse::instruction_sets().at(instruction_set).kernels;
    return kernels.exercise(rnnfuse::Dtype(dtype), rnnfuse::Matrices(matrices), fused_dot);
  });
  module.def("run_nests", rnnfuse::run_nests);
  module.def("release_memory", rnnfuse::release_memory);
  namespace commands = rnnfuse::commands;
  py::class_<commands::CommandList>(module, "CommandList", py::module_local())
      .def(py::init<const rnnfuse::TensorReader&, int, commands::Word, commands::Words,
                    commands::Hooks, int, std::vector<commands::Section>,
                    std::vector<commands::Alignment>, py::object>(),
           "reader"_a, py::kw_only(), "gpu"_a, "context"_a, "functions"_a, "hooks"_a, "math_mode"_a,
           "sections"_a, "alignments"_a, "owner"_a, py::keep_alive<1, 2>())
      .def("runner", rnnfuse::bound<&commands::CommandList::run, 1>);
}
