// Loading and launching kernels. Those that come through the driver are rnnfuse's, and go to
// kernels.py. Those that come through the runtime are PyTorch's, which aten.py should have served.
#include <dlfcn.h>

#include <string>

#include "gpu.h"

struct CUfunc_st {
  std::int64_t kernel;  // Python's number for it
  int device;
  int shared_bytes = 48 * 1024;
  int largest_cluster = 8;
};

struct CUmod_st : CUfunc_st {};

namespace simulated {
namespace {

constexpr int kLargestCluster = 16;
constexpr unsigned kMostThreads = 1024;
constexpr unsigned kLargestGridYZ = 65535;

int attribute(CUdevice_attribute which) {
  int value = 0;
  cuDeviceGetAttribute(&value, which, context_device());
  return value;
}

CUresult check_context(const CUfunc_st* function = nullptr) {
  if (context_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (function && function->device != context_device()) return CUDA_ERROR_INVALID_HANDLE;
  return static_cast<CUresult>(immortal<Health>().fault.load());
}

struct LaunchOptions {
  unsigned cluster = 1;
  bool cooperative = false;
};

CUresult read_options(const CUlaunchConfig& config, CUfunction function, LaunchOptions& options) {
  for (unsigned k = 0; k < config.numAttrs; ++k) {
    const CUlaunchAttributeValue& value = config.attrs[k].value;
    if (config.attrs[k].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) {
      options.cooperative = value.cooperative;
    } else if (config.attrs[k].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      options.cluster = value.clusterDim.x;
      const bool fits = attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) &&
                        int(options.cluster) <= function->largest_cluster &&
                        config.gridDimX % options.cluster == 0;
      if (!fits || value.clusterDim.y * value.clusterDim.z != 1) {
        return CUDA_ERROR_INVALID_CLUSTER_SIZE;
      }
    } else {
      return CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}

CUresult not_simulated() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t refuse_pytorchs_kernel() {
  forward<int>("report_pytorchs_kernel", 0);
  return result(cudaErrorNotSupported);
}

}  // namespace
}  // namespace simulated

using namespace simulated;

// cuda-bindings and PyTorch find the driver's functions through these two.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* found) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  if (!*function) *function = reinterpret_cast<void*>(not_simulated);
  if (found) *found = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* found) {
  cuGetProcAddress(name, function, version, flags, nullptr);
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (const CUresult status = check_context()) return status;
  if (const cudaError_t status = check_no_capture()) return static_cast<CUresult>(status);
  *module = new CUmod_st{{0, context_device()}};
  return forward<CUresult>(__func__, &(*module)->kernel, image);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (const CUresult status = check_context(module)) return status;
  *function = module;
  return forward<CUresult>(__func__, module->kernel, name);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  *value = 0;  // the kernels declare no static shared memory
  return which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? check_context(function) : not_simulated();
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (const CUresult status = check_context(function)) return status;
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
      value <= attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)) {
    function->shared_bytes = value;
  } else if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED && value == 1 &&
             attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)) {
    function->largest_cluster = kLargestCluster;
  } else {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

// A multiprocessor holds one block.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  *blocks = unsigned(threads) <= kMostThreads && shared_bytes <= size_t(function->shared_bytes);
  return check_context(function);
}

CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction function, const CUlaunchConfig*) {
  *size = function->largest_cluster;
  return check_context(function);
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function,
                                      const CUlaunchConfig* config) {
  LaunchOptions options;
  if (const CUresult status = check_context(function)) return status;
  if (const CUresult status = read_options(*config, function, options)) return status;
  *clusters = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) / options.cluster;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* given, CUfunction function, void** parameters,
                          void** extra) {
  const CUlaunchConfig& config = *given;
  LaunchOptions options;
  if (const CUresult status = check_context(function)) return status;
  if (const CUresult status = read_options(config, function, options)) return status;
  const long blocks = 1L * config.gridDimX * config.gridDimY * config.gridDimZ;
  const bool valid = blocks > 0 && config.gridDimY <= kLargestGridYZ &&
                     config.gridDimZ <= kLargestGridYZ && config.blockDimX > 0 &&
                     config.blockDimX <= kMostThreads && config.blockDimY * config.blockDimZ == 1 &&
                     int(config.sharedMemBytes) <= function->shared_bytes;
  if (!valid || extra) return CUDA_ERROR_INVALID_VALUE;
  const int multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  const int resident_blocks = multiprocessors / options.cluster * options.cluster;
  if (options.cooperative && blocks > resident_blocks) {
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  }
  return forward<CUresult>(__func__, function->kernel, parameters, config.hStream, resident_blocks,
                           config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX,
                           config.sharedMemBytes, options.cluster, options.cooperative);
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t bytes, CUstream stream) {
  if (const CUresult status = check_context()) return status;
  return forward<CUresult>("cuMemsetD8Async", start, value, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (const CUresult status = check_context()) return status;
  return forward<CUresult>("cuMemcpyDtoDAsync", to, from, bytes, stream);
}

// A kernel of PyTorch's fails loudly, where doing nothing would give a wrong number.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_pytorchs_kernel();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return refuse_pytorchs_kernel();
}

// nvcc turns `kernel<<<...>>>()` into this call first, and skips the launch if it fails.
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, CUstream_st*) {
  return refuse_pytorchs_kernel();
}
