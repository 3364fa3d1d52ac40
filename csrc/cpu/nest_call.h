// One pass of a generated loop-nest kernel, as the extension hands it to each thread.
#pragma once

#include <cstdint>

namespace rnnfuse::nests {

struct Argument {
  int64_t address;       // 0 for a gradient that there is none of
  int64_t thread_bytes;  // between the threads' own copies
  bool is_batch_first;   // in memory. Otherwise time is outermost.
};

struct Call {
  int64_t steps, segments;  // a segment starts at each step whose state is saved
  bool reverse;
  int64_t tasks;
  int64_t group;  // this many tasks in a row go to one thread
  int threads;
  const int64_t* sizes;  // of the parallel axes
  const Argument* tensors;
  char* saved;

  // A step before the first or after the last is only prefetched.
  int64_t time(int64_t step) const { return reverse ? steps - 1 - step : step; }
  bool has(int k) const { return tensors[k].address != 0; }
  // Which row of tensor k holds step t of one of `batch` sequences.
  int64_t row(int k, int64_t t, int64_t sequence, int64_t batch) const {
    return tensors[k].is_batch_first ? sequence * steps + t : t * batch + sequence;
  }
  template <class T>
  T* tensor(int k, int thread) const {
    return reinterpret_cast<T*>(tensors[k].address + thread * tensors[k].thread_bytes);
  }
};

// False if it has met what PyTorch would raise for, such as an index out of range.
using Pass = bool (*)(const Call& call, int thread, char* scratch);

// Runs a pass on torch's threads, each with its own `scratch_bytes` of memory.
bool run(Pass pass, const Call& call, int torch_threads, int64_t scratch_bytes);

}  // namespace rnnfuse::nests
