// What the stubs of NVIDIA's runtime, driver, cuBLAS and cuDNN share.
//
// Each stub is defined under NVIDIA's own declaration, so the compiler checks its signature.
// Whatever computes is forwarded to Python. The runtime's calls never are: PyTorch makes them
// under its allocator's lock, where waiting for the interpreter's lock could deadlock.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>

namespace simulated {

constexpr int kMostDevices = 2;
constexpr double kSecondsPerTick = 1e-5;

// Autograd's threads may still call in while the process exits, so no state is ever destroyed.
template <class State>
State& immortal() {
  static State* state = new State();
  return *state;
}

inline std::unique_lock<std::recursive_mutex> locked() {
  return std::unique_lock(immortal<std::recursive_mutex>());
}

// devices.cpp

int device_count();
// The device of this thread's context, or -1 if it has none.
int context_device();
// The same, after making a context current if need be, as the runtime does.
int bind_context();
// Notes a failure for cudaGetLastError. Once a kernel has faulted, every call gives that fault.
cudaError_t result(cudaError_t status = cudaSuccess);

// streams.cpp

// Runs work now, or adds it to the graph that the stream is capturing.
cudaError_t submit(cudaStream_t stream, std::function<void()> work);
// For what CUDA calls "potentially unsafe": it fails, and ruins the capture, if one forbids it.
cudaError_t check_no_capture();
// Never returns if a kernel hangs.
cudaError_t wait_for_stream(cudaStream_t stream);

// bridge.cpp

int call_python(const char* name, const std::int64_t* words, int count);

// Calls the Python function of that name with each argument as an integer, and gives its status.
template <class Status, class... Arguments>
Status forward(const char* name, Arguments... arguments) {
  const std::int64_t words[] = {(std::int64_t)arguments...};
  return static_cast<Status>(call_python(name, words, sizeof...(arguments)));
}

// Set by Python as work runs.
struct Health {
  std::atomic<int> fault = 0;
  std::atomic<bool> hung = false;
  std::atomic<long> ticks = 0;  // the clock that events read
};

}  // namespace simulated
