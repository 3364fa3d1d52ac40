#include "cpu/run.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <atomic>

#include "cpu/memory.h"
#include "cpu/nest_call.h"
#include "cpu/storage.h"
#include "cpu/system.h"
#include "cpu/threads.h"
// After the math that the cells use.
#include "cells/all.h"

namespace rnnfuse {

// clang-format off
inline namespace baseline { extern const Kernels kernels; }
inline namespace avx2 { extern const Kernels kernels; }
inline namespace avx512 { extern const Kernels kernels; }
// clang-format on

namespace {

// Gradients that vanish over many steps pass through denormals, which some processors take a
// hundred times longer over. The caller's mode is restored.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : saved_(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr(saved_ | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_); }
#elif defined(__aarch64__)
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#endif

 private:
  uint64_t saved_;
};

const Layout& layout_of(const Call& call) {
  return call.generated ? *call.generated : layouts()[call.cell].layout;
}

void prefer_huge_outputs(const Call& call) {
  const Layout& cell = layout_of(call);
  const Index element = stored_bytes(call.dtype);
  const auto rows_of = [&](const Steps& tensor, Index width) {
    prefer_huge_pages(tensor.data, call.rows * width * element);
  };
  if (!call.is_backward) {
    for (int k = 0; k < cell.states; ++k) {
      rows_of(call.sequences[k], call.directions * (k == 0 ? call.output_width : call.hidden));
    }
    return;
  }
  for (const Steps& grad : call.grad_x) rows_of(grad, call.input_size);
  Index sizes[kMaxParameters] = {(cell.inputs - cell.unprojected) * call.hidden *
                                 (call.input_size - cell.unprojected * call.hidden)};
  for (int m = 0; m < cell.maps; ++m) {
    sizes[1 + cell.map[m].matrix] += call.hidden * call.output_width;
  }
  for (const auto& grads : call.grad_parameters) {
    for (int k = 0; k <= cell.matrices(); ++k) prefer_huge_pages(grads[k], sizes[k] * element);
  }
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> supported = [] {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
      const bool has_vnni = __builtin_cpu_supports("avx512vnni");
      // Twice the rate of floats has been measured on AMD's processors alone.
      const bool pairs = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
      sets.push_back({"avx512", &avx512::kernels, has_vnni ? "VNNI" : nullptr, pairs});
    }
    unsigned features = 0, others;  // Clang has no name for this one
    __get_cpuid_count(7, 1, &features, &others, &others, &others);
    const bool has_avx_vnni = features >> 4 & 1;
    if (has_avx2) sets.push_back({"avx2", &avx2::kernels, has_avx_vnni ? "AVX-VNNI" : nullptr});
    sets.push_back({"sse2", &baseline::kernels});
#elif defined(__aarch64__)
    sets.push_back({"neon", &baseline::kernels, has_dot_product() ? "SDOT" : nullptr});
#else
    sets.push_back({"generic", &baseline::kernels});
#endif
    return sets;
  }();
  return supported;
}

const std::vector<NamedLayout>& layouts() {
#define RNNFUSE_NAMED(name) {#name, cells::name::layout()},
  static const std::vector<NamedLayout> all{RNNFUSE_EACH_CELL(RNNFUSE_NAMED)};
#undef RNNFUSE_NAMED
  return all;
}

Division choose_division(const Call& call, const Kernels& kernels) {
  const auto among = [&](int threads) {
    return cheapest_division(call, layout_of(call), kernels.vector_bytes, threads);
  };
  const Division wanted = among(call.threads);
  if (wanted.threads() == 1) return wanted;
  // Threads that wait for each other must not take turns on one core.
  const int cores = usable_cores();
  return wanted.threads() <= cores ? wanted : among(cores);
}

void run(const Call& call, const Kernels& kernels, Division division) {
  prefer_huge_outputs(call);
  for (;;) {
    const Plan plan(call, layout_of(call), division, kernels.vector_bytes);
    const Workspace workspace(kernels.workspace_bytes(call, plan.schedule()));
    char* const scratch = workspace.data();
    const auto work = [&](int thread) {
      const FlushDenormals flush;
      kernels.work(call, plan.schedule(), scratch, thread);
    };
    const int needed = plan.schedule().threads();
    if (needed == 1) return work(0);
    // Always torch's number of threads: libgomp ends those that a smaller region leaves out.
    const int granted = run_together(std::max(call.threads, needed), needed, work);
    if (granted >= needed) return;
    // OpenMP may grant fewer, as inside another parallel region. Nothing has run yet.
    division = cheapest_division(call, layout_of(call), kernels.vector_bytes, granted);
  }
}

bool nests::run(Pass pass, const nests::Call& call, int torch_threads, int64_t scratch_bytes) {
  const Workspace workspace(call.threads * scratch_bytes + 1);
  char* const scratch = workspace.data();
  std::atomic<bool> succeeded = true;
  const auto work = [&](int thread) {
    const FlushDenormals flush;
    if (!pass(call, thread, scratch + thread * scratch_bytes)) succeeded = false;
  };
  // No thread waits for another, so one can do all their work if OpenMP grants too few.
  if (call.threads == 1 || run_together(torch_threads, call.threads, work) < call.threads) {
    for (int thread = 0; thread < call.threads; ++thread) work(thread);
  }
  return succeeded;
}

}  // namespace rnnfuse
