// The calls between the stubs and bridge.py.
#include <cstdio>
#include <cstdlib>

#include "gpu.h"

namespace simulated {
namespace {

using Dispatcher = int (*)(const char* name, const std::int64_t* words, int count);
Dispatcher dispatcher = nullptr;

}  // namespace

int call_python(const char* name, const std::int64_t* words, int count) {
  if (!dispatcher) {
    std::fprintf(stderr, "simulated GPU: %s was called, but sitecustomize.py has not run\n", name);
    std::abort();
  }
  return dispatcher(name, words, count);
}

extern "C" {

void simulated_connect(Dispatcher python) { dispatcher = python; }

int simulated_submit(cudaStream_t stream, std::int64_t work) {
  return submit(stream, [work] { forward<int>("run_work", work); });
}

// What any launch through the runtime does first. Gives the fault of an earlier kernel.
int simulated_enter_runtime() {
  bind_context();
  return immortal<Health>().fault;
}

int simulated_context_device() { return context_device(); }
void simulated_fault(int status) { immortal<Health>().fault = status; }
void simulated_hang() { immortal<Health>().hung = true; }
double simulated_seconds() { return immortal<Health>().ticks * kSecondsPerTick; }
void simulated_advance_clock(long ticks) { immortal<Health>().ticks += ticks; }

}  // extern "C"

}  // namespace simulated
