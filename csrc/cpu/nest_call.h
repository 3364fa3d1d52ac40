// One pass of a generated loop-nest kernel, as the extension hands it to each thread.
#pragma once

#include <cstdint>

namespace rnnfuse::nests {

struct Call {
  int64_t steps, segments;  // a segment starts at each step whose state is saved
  bool reverse;
  int64_t tasks;
  int64_t group;  // this many tasks in a row go to one thread
  int threads;
  const int64_t* sizes;  // of the parallel axes
  // Each tensor's address, or 0, and then the bytes between the threads' own copies of it.
  const int64_t* tensors;
  char* saved;

  // A step before the first or after the last is only prefetched.
  int64_t time(int64_t step) const { return reverse ? steps - 1 - step : step; }
  bool has(int k) const { return tensors[2 * k] != 0; }
  template <class T>
  T* tensor(int k, int thread) const {
    return reinterpret_cast<T*>(tensors[2 * k] + thread * tensors[2 * k + 1]);
  }
};

// False if it has met what PyTorch would raise for, such as an index out of range.
using Pass = bool (*)(const Call& call, int thread, char* scratch);

// Runs a pass on torch's threads, each with its own `scratch_bytes` of memory.
bool run(Pass pass, const Call& call, int torch_threads, int64_t scratch_bytes);

}  // namespace rnnfuse::nests
