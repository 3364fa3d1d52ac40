// Host code that runs a layer's command list (rnnfuse/backends/gpu/commands.py) on NVIDIA's driver
// and cuBLAS.
//
// A command list is built once. A call supplies its *variables*, which are sizes and tensors, and
// each argument of a command is a constant or an offset from a variable. A CUDA graph would not do:
// it can take a cuBLAS call only by stream capture, during which CUDA fails every other thread's
// wait for the device. NVIDIA's functions come here as addresses, so nothing links to them.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "cpu/tensors.h"

namespace rnnfuse::commands {

using Word = std::int64_t;
using Words = std::vector<Word>;

// These are mirrored in rnnfuse/backends/gpu/native.py.
enum Variable { kConstant = -1, kStep, kSteps };
enum Function { kGemm, kLaunch, kZero, kCopy, kSetMath, kPush, kPop, kExchangeMode, kFunctions };

using Value = std::pair<int, Word>;  // a variable, and what is added to it unless it is null
using Command = std::pair<int, std::vector<Value>>;
using Section = std::pair<bool, std::vector<Command>>;  // whether it is repeated at every step
using Alignment = std::pair<int, int>;                  // a variable's, in bytes
using Failure = std::pair<int, int>;                    // a function and its status; 0 if none

// CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Word stream;
  void* attributes;
  unsigned attribute_count;
};

// The parameters of cublasGemmStridedBatchedEx that follow the handle.
using GemmArguments = std::tuple<int, int, int, int, int,  // two transposes, m, n, k
                                 Word,                     // alpha
                                 Word, int, int, Word,     // A
                                 Word, int, int, Word,     // B
                                 Word,                     // beta
                                 Word, int, int, Word,     // C
                                 int, int, int>;           // count, compute type, algorithm

// What a run asks of Python: PyTorch's current GPU, that GPU's current stream, the thread's cuBLAS
// handle (`None` for a list without products), and to raise for a `Failure`.
using Hooks = std::array<pybind11::object, 4>;
enum Hook { kCurrentGpu, kCurrentStream, kBlasHandle, kRaise };

class CommandList {
 public:
  // `owner` keeps alive what the constants point to.
  CommandList(const TensorReader& reader, int gpu, Word context, Words functions, Hooks hooks,
              int math_mode, std::vector<Section> sections, std::vector<Alignment> alignments,
              pybind11::object owner)
      : reader_(reader),
        gpu_(gpu),
        context_(context),
        functions_(std::move(functions)),
        hooks_(std::move(hooks)),
        math_mode_(math_mode),
        sections_(std::move(sections)),
        alignments_(std::move(alignments)),
        owner_(std::move(owner)) {}

  // Takes the variables. False, with nothing launched, if one is misaligned or the GPU not current.
  pybind11::object run(PyObject* const* arguments) const {
    const Items given(arguments[0]);
    Words variables(given.size);
    for (Py_ssize_t k = 0; k < given.size; ++k) {
      variables[k] = PyLong_Check(given[k])
                         ? PyLong_AsLongLong(given[k])
                         : reinterpret_cast<Word>(reader_.view(given[k]).address());
    }
    bool ready = hooks_[kCurrentGpu]().cast<int>() == gpu_;
    for (const auto& [variable, bytes] : alignments_) ready &= variables.at(variable) % bytes == 0;
    if (ready) {
      const auto [function, status] = run_in_context(variables);
      if (status) hooks_[kRaise](function, status);
    }
    return pybind11::bool_(ready);
  }

 private:
  static constexpr int kRelaxedCapture = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED

  template <class Action>
  struct Finally {
    Finally(Action action) : action(action) {}
    ~Finally() { action(); }
    Action action;
  };

  // Stops at the first failure.
  Failure run_in_context(Words& variables) const {
    // Autograd's thread may have no context.
    if (const int status = call(kPush, context_)) return {kPush, status};
    const Finally pop{[&] {
      Word popped;
      call(kPop, &popped);
    }};
    const Word stream = hooks_[kCurrentStream](gpu_).cast<Word>();
    // A thread's cuBLAS handle is made at first use, and a product may load code or allocate. A
    // strict graph capture, in any thread, would forbid that. Launches are captured in every mode.
    int mode = kRelaxedCapture;
    if (const int status = call(kExchangeMode, &mode)) return {kExchangeMode, status};
    const Finally restore{[&] { call(kExchangeMode, &mode); }};
    Word handle = 0;
    if (!hooks_[kBlasHandle].is_none()) {
      handle = hooks_[kBlasHandle]().cast<Word>();
      if (const int status = call(kSetMath, handle, math_mode_)) return {kSetMath, status};
    }
    const pybind11::gil_scoped_release release;
    return enqueue_all(variables, handle, stream);
  }

  Failure enqueue_all(Words& variables, Word handle, Word stream) const {
    Words words;
    std::vector<void*> parameters;
    for (const auto& [repeated, commands] : sections_) {
      const Word repeats = repeated ? variables.at(kSteps) : 1;
      for (Word step = 0; step < repeats; ++step) {
        variables.at(kStep) = step;
        for (const auto& [function, values] : commands) {
          words.clear();
          for (const auto& [variable, offset] : values) {
            const Word base = variable == kConstant ? 0 : variables.at(variable);
            words.push_back(variable == kConstant || base ? base + offset : 0);
          }
          if (const int status = enqueue(function, words, parameters, handle, stream)) {
            return {function, status};
          }
        }
      }
    }
    return {0, 0};
  }

  int enqueue(int function, Words& words, std::vector<void*>& parameters, Word handle,
              Word stream) const {
    switch (function) {
      case kGemm:
        return multiply(handle, words,
                        std::make_index_sequence<std::tuple_size_v<GemmArguments>>());
      case kZero:  // address, bytes
        return call(kZero, words.at(0), static_cast<unsigned char>(0), words.at(1), stream);
      case kCopy:  // destination, source, bytes
        return call(kCopy, words.at(0), words.at(1), words.at(2), stream);
      default: {  // a configuration, a kernel, and its arguments
        LaunchConfig config = *reinterpret_cast<const LaunchConfig*>(words.at(0));
        config.stream = stream;
        // The driver copies each parameter at once, by its size. So a kernel may take the words as
        // one struct or one by one, and an `int` is the low half of its word.
        parameters.clear();
        for (size_t k = 2; k < words.size(); ++k) parameters.push_back(&words[k]);
        return call(kLaunch, &config, words.at(1), parameters.data(), Word{0});
      }
    }
  }

  template <size_t... k>
  int multiply(Word handle, const Words& words, std::index_sequence<k...>) const {
    return call(kGemm, handle, static_cast<std::tuple_element_t<k, GemmArguments>>(words.at(k))...);
  }

  template <class... Arguments>
  int call(Function function, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(functions_.at(function))(arguments...);
  }

  const TensorReader& reader_;
  const int gpu_;
  const Word context_;
  const Words functions_;
  const Hooks hooks_;
  const int math_mode_;
  const std::vector<Section> sections_;
  const std::vector<Alignment> alignments_;
  const pybind11::object owner_;
};

}  // namespace rnnfuse::commands
