// Device memory is host memory. It starts as NaN, so that a read of what was never written shows.
#include <cstdlib>
#include <cstring>
#include <map>

#include "gpu.h"

namespace simulated {
namespace {

constexpr size_t kAlignment = 512;
constexpr int kPinned = -1;

struct Allocation {
  size_t bytes;
  int device;  // or kPinned
};

using Allocations = std::map<const char*, Allocation>;

cudaError_t allocate(void** address, size_t bytes, int device) {
  if (const cudaError_t status = check_no_capture()) return status;
  if (posix_memalign(address, kAlignment, bytes)) return result(cudaErrorMemoryAllocation);
  std::memset(*address, 0xff, bytes);
  const auto lock = locked();
  immortal<Allocations>()[static_cast<char*>(*address)] = {bytes, device};
  return cudaSuccess;
}

cudaError_t release(void* address) {
  if (const cudaError_t status = check_no_capture()) return status;
  const auto lock = locked();
  if (address && !immortal<Allocations>().erase(static_cast<char*>(address))) {
    return result(cudaErrorInvalidValue);
  }
  std::free(address);
  return cudaSuccess;
}

cudaMemoryType type_of(const void* address) {
  cudaPointerAttributes attributes;
  cudaPointerGetAttributes(&attributes, address);
  return attributes.type;
}

}  // namespace

// Writes the start and end of each of a device's allocations, and gives their number.
extern "C" int simulated_allocations(int device, const char* (*bounds)[2], int room) {
  const auto lock = locked();
  int count = 0;
  for (const auto& [start, allocation] : immortal<Allocations>()) {
    if (allocation.device != device || count == room) continue;
    bounds[count][0] = start;
    bounds[count++][1] = start + allocation.bytes;
  }
  return count;
}

}  // namespace simulated

using namespace simulated;

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate(address, bytes, bind_context());
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate(address, bytes, kPinned);
}

cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const auto lock = locked();
  const Allocations& allocations = immortal<Allocations>();
  *attributes = {};
  auto found = allocations.upper_bound(static_cast<const char*>(address));
  if (found == allocations.begin()) return cudaSuccess;
  const auto& [start, allocation] = *--found;
  if (address < start + allocation.bytes) {
    attributes->type = allocation.device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = allocation.device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  // A copy into pageable memory returns only once it is complete.
  if (type_of(to) == cudaMemoryTypeUnregistered) {
    if (const cudaError_t status = wait_for_stream(stream)) return status;
  }
  return submit(stream, [=] { std::memmove(to, from, bytes); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  return submit(stream, [=] { std::memset(start, value, bytes); });
}
