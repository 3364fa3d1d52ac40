// The `Kernels` of rnnfuse/layer/contract.py on the CPU. A layer's spec is laid out once as a
// `Call`; a pass then allocates what it returns, fills in the length and the addresses, and runs.
#pragma once

#include <optional>
#include <tuple>

#include "cpu/memory.h"
#include "cpu/run.h"
#include "cpu/tensors.h"

namespace rnnfuse {

using Counts = std::tuple<int, int, int, int>;  // a `Division`

class PreparedLayer {
  using Object = pybind11::object;

 public:
  enum Shared { kBatch, kX, kParameters, kDropoutMask, kShared };
  enum Forward { kInitial = kShared, kFinal, kSequences, kSave, kForwardArguments };
  enum Backward {
    kTape = kShared,
    kGradSequences,
    kGradFinal,
    kGradInitial,
    kGradX,
    kNeedsWeightGrads,
    kBackwardArguments
  };

  // `interceptor`, unless `None`, runs in place of the kernels, as a build for another processor
  // does. It gets the bytes of the `Call`, and a nest of the tensors that it points into.
  PreparedLayer(const TensorReader& reader, pybind11::handle spec, int cell, uintptr_t generated,
                int dtype, int input_matrix, int matrices, bool fused_dot, Index tape_width,
                int instruction_set, std::optional<Counts> division, Object interceptor)
      : reader_(reader),
        kernels_(*instruction_sets().at(instruction_set).kernels),
        division_(division),
        tape_width_(tape_width),
        interceptor_(interceptor),
        torch_(pybind11::module_::import("torch")),
        threads_(torch_.attr("get_num_threads")),
        empty_like_(torch_.attr("empty_like")),
        new_empty_(torch_.attr("Tensor").attr("new_empty")) {
    const auto field = [&](const char* name) { return spec.attr(name).cast<Index>(); };
    call_.cell = cell, call_.generated = reinterpret_cast<const Layout*>(generated);
    call_.dtype = Dtype(dtype);
    call_.input_matrix = Matrices(input_matrix), call_.matrices = Matrices(matrices);
    call_.fused_dot = fused_dot;
    call_.wide_parameters = !spec.attr("parameter_dtype").is(spec.attr("dtype"));
    call_.recomputed = field("recomputed");
    call_.reverse = field("reverse"), call_.batch_first = field("batch_first");
    call_.directions = field("directions"), call_.batch = field("size");
    call_.input_size = field("input_size"), call_.hidden = field("hidden");
    call_.output_width = field("output_width");
    projects_input_ = spec.attr("present")[pybind11::int_(0)].cast<bool>();
    skipped_bytes_ = field("first") * call_.batch * std::max(stored_bytes(call_.dtype), 4);
  }

  Object forward(PyObject* const* arguments) const {
    Call call = bind(arguments, arguments[kInitial], arguments[kFinal], arguments[kSequences]);
    const Object tape = PyObject_IsTrue(arguments[kSave])
                            ? pybind11::make_tuple(new_tape(arguments[kX], call.rows))
                            : pybind11::tuple();
    call.tape = address(Items(tape.ptr())[0]);
    launch(call, arguments, kForwardArguments, tape);
    return tape;
  }

  Object backward(PyObject* const* arguments) const {
    Call call =
        bind(arguments, arguments[kGradFinal], arguments[kGradInitial], arguments[kGradSequences]);
    call.is_backward = true;
    call.tape = address(Items(arguments[kTape])[0]);
    const Items parameters(arguments[kParameters]);
    const bool needs_weight_grads = PyObject_IsTrue(arguments[kNeedsWeightGrads]);
    pybind11::list weight_grads(parameters.size);
    for (Py_ssize_t k = 0; k < parameters.size; ++k) {
      const pybind11::handle parameter = parameters[k];
      weight_grads[k] =
          needs_weight_grads && !parameter.is_none() ? empty_like_(parameter) : pybind11::none();
    }
    by_direction(call.grad_parameters, Items(weight_grads.ptr()));

    // Each direction writes its own gradient of x, since they may run at once.
    const pybind11::handle first = arguments[kGradX];
    const bool both = call.directions == 2 && !first.is_none();
    const Object second = both ? new_empty_(first, first.attr("shape")) : pybind11::none();
    call.grad_x[0] = steps_of(first.ptr(), call), call.grad_x[1] = steps_of(second.ptr(), call);
    launch(call, arguments, kBackwardArguments, pybind11::make_tuple(weight_grads, second));
    if (both) first.attr("add_")(second);
    return std::move(weight_grads);
  }

  // How threads would share a forward call of this length.
  Counts divide(int threads, Index steps, Index rows) const {
    Call call = call_;
    call.threads = threads, call.steps = steps, call.rows = rows;
    call.parameters[0][0] = projects_input_ ? this : nullptr;  // only its presence counts
    const Division by = division_for(call);
    return {by.groups, by.shards, by.members, by.producers};
  }

 private:
  static constexpr Index kSmallestPooled = 4 << 20;  // bytes; malloc itself recycles smaller blocks
  enum BatchField { kSteps, kSize, kBatchFirst, kBatchSizes, kLengths, kRestarts };

  Division division_for(const Call& call) const {
    if (!division_) return choose_division(call, kernels_);
    const auto [groups, shards, members, producers] = *division_;
    return {groups, shards, members, producers};
  }

  Call bind(PyObject* const* arguments, PyObject* state_in, PyObject* state_out,
            PyObject* per_step) const {
    Call call = call_;
    const Items batch(arguments[kBatch]), in(state_in), out(state_out), sequences(per_step);
    call.threads = threads_().cast<int>();
    call.steps = PyLong_AsLongLong(batch[kSteps]);
    call.batch_sizes = reinterpret_cast<const int64_t*>(address(batch[kBatchSizes]));
    call.lengths = reinterpret_cast<const int64_t*>(address(batch[kLengths]));
    call.rows = call.batch_sizes ? reader_.view(arguments[kX]).shape[0] : call.steps * call.batch;
    call.x = steps_of(arguments[kX], call), call.restarts = steps_of(batch[kRestarts], call);
    by_direction(call.parameters, Items(arguments[kParameters]));

    const auto own_part = [&](PyObject* state, int k) {
      char* whole = address(state);
      return whole ? whole + skipped_bytes_ * (k == 0 ? call.output_width : call.hidden) : nullptr;
    };
    call.dropout_mask = own_part(arguments[kDropoutMask], 0);
    for (int k = 0; k < out.size; ++k) {
      call.state_in[k] = own_part(in[k], k), call.state_out[k] = own_part(out[k], k);
      call.sequences[k] = steps_of(sequences[k], call);
    }
    return call;
  }

  void launch(const Call& call, PyObject* const* arguments, int count, const Object& made) const {
    if (interceptor_.is_none()) {
      const pybind11::gil_scoped_release release;
      return run(call, kernels_, division_for(call));
    }
    pybind11::list tensors(made);
    for (int k = 0; k < count; ++k) tensors.append(arguments[k]);
    interceptor_(pybind11::bytes(reinterpret_cast<const char*>(&call), sizeof call), tensors);
  }

  Object new_tape(pybind11::handle x, Index rows) const {
    const Index bytes = rows * tape_width_ * stored_bytes(call_.dtype);
    if (bytes < kSmallestPooled) return new_empty_(x, rows, tape_width_);
    const Object block = pybind11::type::of<PooledBlock>()(bytes);
    const Object flat = torch_.attr("frombuffer")(block, pybind11::arg("dtype") = x.attr("dtype"));
    return flat.attr("resize_")(rows, tape_width_);
  }

  Steps steps_of(PyObject* tensor, const Call& call) const {
    const TensorView view = reader_.view(tensor);
    if (view.dimensions == 3) return {view.address(), view.strides[0], view.strides[1]};
    const Index inner = call.batch_sizes ? 1 : call.batch_first ? call.steps : call.batch;
    const Index stride = view.dimensions == 2 ? view.strides[0] : 0;
    return {view.address(), inner * stride, stride};
  }

  char* address(PyObject* tensor) const { return reader_.view(tensor).address(); }

  template <class Pointer>
  void by_direction(Pointer (&to)[2][kMaxParameters], Items tensors) const {
    const int each = tensors.size / call_.directions;
    for (int d = 0; d < call_.directions; ++d) {
      for (int k = 0; k < each; ++k) to[d][k] = address(tensors[d * each + k]);
    }
  }

  const TensorReader& reader_;
  const Kernels& kernels_;
  const std::optional<Counts> division_;
  const Index tape_width_;
  const Object interceptor_, torch_, threads_, empty_like_, new_empty_;
  Call call_{};
  bool projects_input_;
  Index skipped_bytes_;  // of the stack's state before this layer's, for each unit of width
};

}  // namespace rnnfuse
