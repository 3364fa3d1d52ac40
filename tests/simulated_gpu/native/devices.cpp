// The devices, their contexts, and errors.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "gpu.h"

namespace simulated {
namespace {

constexpr int kKiB = 1024;

// PyTorch's static destructors call in after the main thread's own have run.
thread_local std::vector<CUcontext>& contexts = *new std::vector<CUcontext>;
thread_local cudaError_t last_error = cudaSuccess;

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(device + 1L); }

int architecture() {
  const char* chosen = std::getenv("SIMULATED_GPU_ARCH");
  return chosen ? std::atoi(chosen) : 90;
}

// Few multiprocessors, so that a grid that fills the device is quick to emulate.
cudaDeviceProp properties(int device) {
  const int arch = architecture();
  cudaDeviceProp found = {};
  std::strcpy(found.name, "Simulated GPU");
  found.uuid.bytes[0] = device + 1;
  found.major = arch / 10;
  found.minor = arch % 10;
  found.multiProcessorCount = 20;
  found.totalGlobalMem = 16L << 30;
  found.l2CacheSize = 1 << 20;
  found.warpSize = 32;
  found.regsPerMultiprocessor = 64 * kKiB;
  found.maxThreadsPerBlock = 1024;
  found.maxThreadsPerMultiProcessor = 2048;
  found.sharedMemPerBlock = 48 * kKiB;
  found.sharedMemPerBlockOptin = (arch >= 90 ? 227 : arch == 80 ? 163 : arch > 80 ? 99 : 64) * kKiB;
  found.sharedMemPerMultiprocessor = found.sharedMemPerBlockOptin + kKiB;
  found.clusterLaunch = arch >= 90;
  found.cooperativeLaunch = 1;
  return found;
}

}  // namespace

int device_count() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return kMostDevices;
  if (!*visible || *visible == '-') return 0;
  return std::strchr(visible, ',') ? kMostDevices : 1;
}

int context_device() { return contexts.empty() ? -1 : reinterpret_cast<long>(contexts.back()) - 1; }

int bind_context() {
  if (context_device() < 0) cuCtxSetCurrent(context_of(0));
  return context_device();
}

cudaError_t result(cudaError_t status) {
  if (const int fault = immortal<Health>().fault) status = static_cast<cudaError_t>(fault);
  if (status != cudaSuccess) last_error = status;
  return status;
}

}  // namespace simulated

using namespace simulated;

// The runtime.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return *count ? cudaSuccess : result(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = std::max(context_device(), 0);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return result(cudaErrorInvalidDevice);
  cuCtxSetCurrent(context_of(device));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  *found = properties(device);
  return cudaSuccess;
}

// The runtime and the driver number their attributes, and their errors, alike.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const CUresult status = cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device);
  return static_cast<cudaError_t>(status);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = properties(bind_context()).totalGlobalMem;
  return result();
}

// The driver.

CUresult cuInit(unsigned) { return device_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const cudaDeviceProp found = properties(device);
  const std::pair<CUdevice_attribute, int> known[] = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, found.major},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, found.minor},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, found.multiProcessorCount},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, found.warpSize},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, found.regsPerMultiprocessor},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, found.sharedMemPerBlockOptin},
      {CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, found.clusterLaunch},
      {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, found.cooperativeLaunch},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, CU_COMPUTEMODE_DEFAULT},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1000000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1000000},
  };
  for (const auto& [name, answer] : known) {
    if (name == attribute) return *value = answer, CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!contexts.empty()) contexts.pop_back();
  if (context) contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!context) return CUDA_ERROR_INVALID_VALUE;
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* popped) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (popped) *popped = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}
